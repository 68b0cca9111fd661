"""read_flight.py grpc://LEADER:7420 '{source: shop, tables: orders}': reads a table through a cluster.

Needs `pip install pyarrow`. For TLS, use grpc+tls:// and set TRANCHE_CA and TRANCHE_TOKEN.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow
from pyarrow import flight


def connect(location: str) -> flight.FlightClient:
    authority = os.environ.get("TRANCHE_CA")
    return flight.connect(location, tls_root_certs=Path(authority).read_bytes() if authority else None)


def call_options() -> flight.FlightCallOptions:
    token = os.environ.get("TRANCHE_TOKEN")
    return flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {token}".encode())] if token else [])


def read_range(endpoint: flight.FlightEndpoint) -> pyarrow.Table:
    return connect(endpoint.locations[0].uri.decode()).do_get(endpoint.ticket, call_options()).read_all()


def main(leader: str, job: str) -> None:
    info = connect(leader).get_flight_info(flight.FlightDescriptor.for_command(job), call_options())
    with ThreadPoolExecutor(4) as pool:
        table = pyarrow.concat_tables(pool.map(read_range, info.endpoints))
    first = table.slice(0, 1).to_pylist()
    summary = {"endpoints": len(info.endpoints), "rows": table.num_rows, "columns": table.column_names, "first": first}
    print(json.dumps(summary, default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
