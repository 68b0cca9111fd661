//! Which workers open which ends.

use tempfile::TempDir;

use super::{keyless, paced, root};
use crate::rig::{Cluster, End, Rig, Server, joined, wait_until};

const APART: &str = "placement: {read: {zone: here}, write: {zone: there}}";

on!(rows_cross_from_a_reading_to_a_writing_worker_although_both_die: Files, MariaDb);
fn rows_cross_from_a_reading_to_a_writing_worker_although_both_die(sink: Server) {
    let rig = keyless(Server::Postgres15, sink, 6000);
    let cluster = Cluster::single(rig.folder.path());
    let flags = ["--label zone=here".to_owned(), format!("--label zone=there --listen 127.0.0.1:0 {}", root(&rig))];
    let mut workers = flags.each_ref().map(|flags| cluster.worker(flags));
    rig.job(&format!("mode: insert_direct, {APART}, {}", paced(1000)));
    let run = cluster.submit("job.yaml");
    for (fault, signal) in ["KILL", "KILL", "TERM", "TERM"].into_iter().enumerate() {
        cluster.wait_for_rows(&run, 1000 * (fault as u64 + 1));
        workers[fault % 2].signal(signal);
        wait_until("the worker ends", || !workers[fault % 2].is_running());
        workers[fault % 2] = cluster.worker(&flags[fault % 2]);
    }
    cluster.watch(&run).succeeded();
    rig.assert_copied("t");
}

#[test]
fn large_rows_and_bad_rows_cross_as_they_would_within_one_worker() {
    let rig = Rig::new(Server::Postgres15, Server::Files);
    rig.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, note text); INSERT INTO t VALUES (1, repeat('x', 9000000)), (2, NULL); \
         CREATE TABLE bad (id int PRIMARY KEY, day date); INSERT INTO bad VALUES (7, 'infinity')",
    );
    let cluster = Cluster::single(rig.folder.path());
    let _reader = cluster.worker("--label zone=here");
    let deaf = cluster.worker(&format!("--label zone=there {}", root(&rig)));
    rig.job(APART);
    cluster.tranche("run job.yaml").exited(2, &["--listen"]);
    drop(deaf);
    let _writer = cluster.worker(&format!("--label zone=there --listen 127.0.0.1:0 {}", root(&rig)));
    cluster.tranche("run job.yaml").exited(1, &["bad: the row with id = 7", "invalidDates"]);
    assert!(rig.sink.table("t") == rig.source.table("t"));
}

#[test]
fn a_folder_that_the_workers_do_not_share_is_refused() {
    let rig = keyless(Server::Postgres15, Server::Files, 100);
    let cluster = Cluster::single(rig.folder.path());
    // One path, which is another folder in each process.
    let other = TempDir::new().unwrap();
    let _workers = [("a", rig.sink.folder.path()), ("b", other.path())].map(|(name, folder)| {
        joined(cluster.start_in(folder, &format!("worker --name {name} --label is={name} --root /proc/self/cwd"), &[]))
    });
    let job = |keys: &str| format!("{{source: '{}', sink: /proc/self/cwd, {keys}}}", rig.source.url);
    std::fs::write(rig.folder.path().join("job.yaml"), job("")).unwrap();
    cluster.tranche("run job.yaml").exited(2, &["the workers a, b do not share", "placement"]);
    std::fs::write(rig.folder.path().join("job.yaml"), job("placement: {write: {is: a}}")).unwrap();
    cluster.tranche("run job.yaml").succeeded();
    rig.assert_copied("t");
}

#[test]
fn a_workers_own_connection_is_used_by_name_and_its_cap_holds_across_runs() {
    let rig = keyless(Server::Postgres15, Server::Files, 3000);
    let sinks = [(); 3].map(|()| End::new(Server::MariaDb));
    let own = format!("shop: {{url: '{}', readOnly: true, maxConnections: 3}}", rig.source.url);
    std::fs::write(rig.folder.path().join("own.yaml"), own).unwrap();
    let cluster = Cluster::single(rig.folder.path());
    let _workers = [(); 2].map(|()| cluster.worker("--slots 8 --connections own.yaml"));
    cluster.tranche(&format!("copy stock {}", sinks[0].url)).exited(2, &["no worker has a connection called `stock`"]);
    cluster.tranche(&format!("copy {} shop", rig.source.url)).exited(2, &["readOnly"]);
    let runs = sinks.each_ref().map(|sink| {
        let job = format!("{{source: shop, sink: '{}', parallelCopies: 8, {}}}", sink.url, paced(3000));
        std::fs::write(rig.folder.path().join("job.yaml"), job).unwrap();
        cluster.submit("job.yaml")
    });
    let open =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'tranche'";
    let mut most = 0;
    wait_until("the runs end", || {
        // A connection that was just closed is listed for an instant longer.
        most = most.max((0..3).map(|_| rig.source.number(open)).min().unwrap());
        runs.iter().all(|run| cluster.status(run)["state"] != "running")
    });
    assert!((2..=3).contains(&most), "{most} connections at once");
    sinks.iter().for_each(|sink| assert!(sink.table("t") == rig.source.table("t")));
    assert_eq!(cluster.tranche("runs").succeeded()["runs"][0]["source"], "shop");
}
