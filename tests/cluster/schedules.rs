//! Jobs that a cluster starts by itself.

use serde_json::Value;

use super::{keyless, root};
use crate::rig::{Cluster, End, Process, Server, wait_until, words};

fn runs(cluster: &Cluster) -> Vec<Value> {
    cluster.tranche("runs").succeeded()["runs"].as_array().unwrap().clone()
}

#[test]
fn a_due_run_is_neither_doubled_nor_skipped_when_the_leader_dies() {
    let (rig, state) = (keyless(Server::MariaDb, Server::Files, 10), End::new(Server::Postgres15));
    let flags = format!("--state {} --key-file key", state.url);
    let mut cluster = Cluster::new(rig.folder.path(), 1, &flags);
    let _worker = cluster.worker(&root(&rig));
    cluster.tranche("schedules --remove nightly").exited(2, &["no schedule"]);
    rig.job("schedule: often").tranche(&words("run job.yaml")).exited(2, &["needs a cluster"]);
    cluster.tranche("submit job.yaml").exited(2, &["five fields"]);
    // Once a minute, a few seconds from now.
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let due = now() + 6;
    rig.job(&format!("name: nightly, schedule: '{} * * * * *'", due % 60));
    let stored = cluster.tranche("submit job.yaml").succeeded();
    cluster.coordinators[0].signal("KILL");
    wait_until("it is overdue", || now() > due);
    // This leader dies between starting the run and noting that it has.
    let line = format!("coordinator --listen 127.0.0.1:{} {flags}", cluster.ports[0]);
    assert_eq!(
        Process::start(&cluster.folder, &words(&line), &[("TRANCHE_CRASH_AT", "scheduled:1")]).wait().code,
        None
    );
    cluster.coordinators[0] = cluster.coordinator(0);
    let schedule = || cluster.tranche("schedules").succeeded()["schedules"][0].clone();
    wait_until("the due time is passed", || schedule()["dueAt"] != stored["schedules"][0]["dueAt"]);
    cluster.watch(schedule()["lastRun"].as_str().unwrap()).succeeded();
    assert_eq!(cluster.tranche("schedules --remove nightly").succeeded()["schedules"], serde_json::json!([]));
    assert_eq!(runs(&cluster).len(), 1);
    rig.assert_copied("t");
}

#[test]
fn scheduled_runs_never_overlap() {
    let rig = keyless(Server::Postgres15, Server::Files, 300);
    let cluster = Cluster::single(rig.folder.path());
    let _worker = cluster.worker(&root(&rig));
    rig.job("schedule: '* * * * * *', mode: replace, verify: content, limits: {rowsPerSecond: 200}");
    cluster.tranche("submit job.yaml").succeeded();
    wait_until("three have run", || runs(&cluster).len() > 2);
    for pair in runs(&cluster).windows(2) {
        assert!(pair[1]["state"] == "succeeded" && pair[1]["endedAt"].as_str() <= pair[0]["startedAt"].as_str());
    }
}
