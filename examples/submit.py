"""submit.py COORDINATOR[,COORDINATOR] SOURCE SINK TABLE: copies a table, and follows it through failovers.

Run `make-stubs FOLDER` first, and put FOLDER on PYTHONPATH. For TLS, set TRANCHE_CA and TRANCHE_TOKEN.
"""

import os
import sys
import time
import uuid
from pathlib import Path

import grpc
from google.protobuf.json_format import MessageToJson
from tranche.v1 import job_pb2, run_pb2, run_pb2_grpc

# A leader that has frozen is noticed by its missing pings.
PINGS = [("grpc.keepalive_time_ms", 5000), ("grpc.keepalive_timeout_ms", 5000)]


def connect(url: str) -> grpc.Channel:
    address = url.split("://")[-1]
    if "TRANCHE_CA" not in os.environ:
        return grpc.insecure_channel(address, PINGS)
    tls = grpc.ssl_channel_credentials(Path(os.environ["TRANCHE_CA"]).read_bytes())
    token = grpc.access_token_call_credentials(os.environ["TRANCHE_TOKEN"])
    return grpc.secure_channel(address, grpc.composite_channel_credentials(tls, token), PINGS)


def copy(coordinator: str, request: run_pb2.SubmitRequest) -> run_pb2.Run:
    leader = run_pb2_grpc.LeaderServiceStub(connect(coordinator)).GetLeader(run_pb2.GetLeaderRequest(), timeout=5)
    runs = run_pb2_grpc.RunServiceStub(connect(coordinator if leader.leads else leader.url or coordinator))
    run = run_pb2.Run()
    for news in runs.WatchRun(run_pb2.WatchRunRequest(run=runs.Submit(request).run)):
        run = news.run
        print(f"{run.rows_written} of about {run.estimated_rows} rows", file=sys.stderr)
    return run


def main(coordinators: str, source: str, sink: str, table: str) -> int:
    settings = job_pb2.Settings(mode=job_pb2.MODE_REPLACE)
    job = job_pb2.Job(source=source, sink=sink, tables=[{"from": table}], settings=settings)
    # With the key, a request that is sent again after a failover gives the same run.
    request = run_pb2.SubmitRequest(job=job, idempotency_key=str(uuid.uuid4()))
    while True:
        for coordinator in coordinators.split(","):
            try:
                run = copy(coordinator, request)
            except grpc.RpcError as error:
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                    raise
                print(f"looking for the leader: {error.details()}", file=sys.stderr)
                time.sleep(1)
            else:
                print(MessageToJson(run))
                return 0 if run.state == run_pb2.STATE_SUCCEEDED else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
