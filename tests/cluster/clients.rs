//! Other programs as clients: the examples, pyarrow and a JSON Schema validator.

use std::process::Command;

use serde_json::json;

use super::security::{READ, SUBMIT, guarded};
use super::{keyless, root};
use crate::rig::{Cluster, Ended, Process, Rig, Server, certificate, servers_home};

/// Runs a program from the repository's root, with the clients that `tests/servers` installs on the path.
fn program(arguments: &[&str], environment: &[(&str, &str)]) -> Ended {
    let mut command = Command::new("env");
    command.args(arguments).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).env_clear();
    command.env("PATH", format!("{0}/python/bin:{0}/grpcurl/bin:/usr/bin:/bin", servers_home().display()));
    Process::of(command.envs(environment.iter().copied())).wait()
}

#[test]
fn the_python_and_grpcurl_examples_start_and_follow_a_run() {
    let rig = keyless(Server::Postgres15, Server::Files, 100);
    let cluster = Cluster::new(rig.folder.path(), 2, "--state cluster-state --key-file key");
    let _worker = cluster.worker(&root(&rig));
    let [leader, standby] =
        [cluster.leader(), 1 - cluster.leader()].map(|index| format!("127.0.0.1:{}", cluster.ports[index]));
    let stubs = rig.folder.path().to_str().unwrap();
    program(&["examples/make-stubs", stubs], &[]).succeeded();
    let python = ["python", "examples/submit.py", &standby, &rig.source.url, &rig.sink.url, "t"];
    assert_eq!(program(&python, &[("PYTHONPATH", stubs)]).succeeded()["rowsWritten"], "100");
    let grpcurl = ["examples/submit.sh", &leader, &rig.source.url, &rig.sink.url, "t"];
    assert_eq!(program(&grpcurl, &[]).succeeded()["state"], "STATE_SUCCEEDED");
    rig.assert_copied("t");

    let call = |to: &str, method: &str, body: &str| program(&["grpcurl", "-plaintext", "-d", body, to, method], &[]);
    assert_eq!(call(&standby, "grpc.health.v1.Health/Check", "{}").succeeded()["status"], "SERVING");
    assert!(call(&standby, "tranche.v1.RunService/ListRuns", "{}").stderr.contains("Unavailable"));
    let page = |body: serde_json::Value| call(&leader, "tranche.v1.RunService/ListRuns", &body.to_string()).succeeded();
    let first = page(json!({"pageSize": 1}));
    let second = page(json!({"pageSize": 1, "pageToken": first["nextPageToken"]}));
    assert!(second["runs"][0]["id"].as_str() < first["runs"][0]["id"].as_str() && second["nextPageToken"].is_null());
}

#[test]
fn pyarrow_reads_a_table_range_by_range_and_is_refused_like_any_client() {
    let rig = keyless(Server::Postgres15, Server::Files, 5000);
    rig.source.sql(
        "ALTER TABLE t ADD price numeric(9,2) DEFAULT 1.5, ADD tags int[] DEFAULT '{1,2}', ADD at timestamptz DEFAULT 'epoch'; \
         CREATE TABLE empty (id int PRIMARY KEY); CREATE TABLE bad AS SELECT 'infinity'::date AS day",
    );
    let (cluster, _workers) = guarded(&rig, ["", ""]);
    let (url, authority) = (format!("grpc+tls://127.0.0.1:{}", cluster.ports[0]), certificate("ca.pem"));
    let read = |token: &str, job: &str| {
        program(
            &["python", "examples/read_flight.py", &url, job],
            &[("TRANCHE_TOKEN", token), ("TRANCHE_CA", &authority)],
        )
    };
    let job = |table: &str| format!("{{source: '{}', rangeRows: 1000, tables: [{table}]}}", rig.source.url);
    let table = read(SUBMIT, &job("{from: t, where: id > 100, rename: {note: text}}")).succeeded();
    assert!(table["endpoints"].as_u64() >= Some(4) && table["rows"] == 4900, "{table}");
    let first =
        json!({"id": 101, "text": "row 101", "price": "1.50", "tags": [1, 2], "at": "1970-01-01 00:00:00+00:00"});
    assert_eq!(table["first"], json!([first]));
    assert_eq!(read(SUBMIT, &job("empty")).succeeded()["columns"], json!(["id"]));
    read(SUBMIT, &job("bad")).exited(1, &["invalidDates"]);
    read("", &job("t")).exited(1, &["a token or a client certificate is needed"]);
    read("wrong", &job("t")).exited(1, &["not among the server's credentials"]);
    read(READ, &job("t")).exited(1, &["needs `submit`"]);
    read(SUBMIT, &format!("{{source: 'sqlite://{}/x.db', tables: t}}", rig.sink.url)).exited(1, &["outside the roots"]);

    let workers = cluster.start_in(&cluster.folder, "workers", &[("TRANCHE_TOKEN", READ)]).wait().succeeded();
    let worker = workers["workers"][0]["flightUrl"].as_str().unwrap().replace("https", "grpc+tls");
    let get = "import sys; sys.path.append('examples'); import read_flight as r; \
               r.connect(sys.argv[1]).do_get(r.flight.Ticket(b'guess'), r.call_options()).read_all()";
    for (token, words) in
        [("", "is needed"), ("wrong", "not among"), (READ, "needs `submit`"), (SUBMIT, "ticket is unknown")]
    {
        program(&["python", "-B", "-c", get, &worker], &[("TRANCHE_TOKEN", token), ("TRANCHE_CA", &authority)])
            .exited(1, &[words]);
    }
}

#[test]
fn the_json_schema_and_the_reader_agree() {
    let rig = Rig::new(Server::Sqlite, Server::Files);
    rig.source.fill("t", 1);
    let file = |name: &str| rig.folder.path().join(name).display().to_string();
    std::fs::write(file("schema.json"), rig.tranche(&["schema"]).succeeded().to_string()).unwrap();
    for (keys, is_right) in [
        ("tables: t, mode: replace, writeAs: parquet, invalidDates: 'null', retry: 3, badRows: fail", true),
        (
            "tables: [{from: t, addColumns: {a: {variable: runId}, b: 7}, splitBy: id}], limits: {bytesPerSecond: 5MB}",
            true,
        ),
        ("tables: [{from: t, rangerows: 5}]", false),
        ("mode: append", false),
        ("parallelCopies: many", false),
        ("settings: {mode: replace}", false),
    ] {
        let read = rig.job(keys).tranche(&["plan", "job.yaml"]);
        let checked = program(&["check-jsonschema", "--schemafile", &file("schema.json"), &file("job.yaml")], &[]);
        assert_eq!((read.code, checked.code), if is_right { (Some(0), Some(0)) } else { (Some(2), Some(1)) }, "{keys}");
    }
}
