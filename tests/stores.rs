//! What every store of files must do, as a source and as a sink.

use std::time::Duration;

use crate::rig::{Cluster, Ended, Kind, Rig, Server, Store, tree, wait_until};

macro_rules! on_stores {
    ($test:ident: $($kind:ident),+) => {
        #[allow(non_snake_case)]
        mod $test {
            $(#[test] fn $kind() { super::$test(crate::rig::Kind::$kind) })+
        }
    };
}

fn job(rig: &Rig, source: &str, sink: &str, keys: &str) {
    std::fs::write(rig.folder.path().join("job.yaml"), format!("{{source: '{source}', sink: '{sink}', {keys}}}"))
        .unwrap();
}

fn run(rig: &Rig, source: &str, sink: &str, keys: &str) -> Ended {
    job(rig, source, sink, keys);
    rig.run()
}

fn names(rig: &Rig, url: &str) -> Vec<String> {
    let listed = rig.tranche(&["ls", url]).succeeded();
    listed["entries"].as_array().unwrap().iter().map(|entry| entry["name"].as_str().unwrap().to_owned()).collect()
}

fn files_go_in_and_come_back(store: &Store) {
    let rig = Rig::new(Server::Files, Server::Files);
    rig.put(&[("empty", ""), ("a b/100% [dräft] #1.csv", "x,y\r\n"), ("a b/c/.hidden", "h")]);
    let mut random = fastrand::Rng::with_seed(1);
    std::fs::write(
        rig.source.folder.path().join("large"),
        std::iter::repeat_with(|| random.u8(..)).take(9 << 20).collect::<Vec<_>>(),
    )
    .unwrap();
    let all = "verify: content, files: [{from: '**', incremental: true}]";
    for (source, sink) in [(&rig.source.url, &store.url("files")), (&store.url("files"), &rig.sink.url)] {
        assert_eq!([(); 2].map(|()| run(&rig, source, sink, all).succeeded()["rowsWritten"].clone()), [4, 0]);
    }
    rig.put(&[("empty", "no more")]);
    for (source, sink) in [(&rig.source.url, &store.url("files")), (&store.url("files"), &rig.sink.url)] {
        assert_eq!(run(&rig, source, sink, all).succeeded()["rowsWritten"], 1);
    }
    assert!(tree(rig.sink.folder.path()) == tree(rig.source.folder.path()));
    assert_eq!(names(&rig, &store.url("files")), ["a b", "empty", "large"]);
}

fn a_table_survives_a_crash_at_each_step(store: &Store) {
    let rig = Rig::new(Server::Sqlite, Server::Sqlite);
    rig.source.fill("t", 600);
    job(&rig, &rig.source.url, &store.url("tables"), "mode: replace, rangeRows: 200, verify: content");
    rig.run().succeeded();
    for point in ["prepare:1", "after-commit:2", "reveal:1", "publish-swapped:1", "clean-up:1"] {
        assert_eq!(rig.crash_at(point).code, None, "{point}");
    }
    rig.run().succeeded();
    let names = names(&rig, &store.url("tables/t"));
    assert!(names[0] == "_manifest.json" && names[1..].iter().all(|name| name.ends_with(".parquet")), "{names:?}");
    let staged = format!("staging: '{}', rangeRows: 200", store.url("staging"));
    run(&rig, &store.url("tables"), &rig.sink.url, &staged).succeeded();
    rig.assert_copied("t");
    assert_eq!(self::names(&rig, &store.url("staging")), [""; 0]);
}

on_stores!(a_store_keeps_files_and_tables: Folder, S3, Google, Azure, Sftp, Ftp, Ftps, Hdfs);
fn a_store_keeps_files_and_tables(kind: Kind) {
    let store = Store::new(kind);
    files_go_in_and_come_back(&store);
    a_table_survives_a_crash_at_each_step(&store);
}

on_stores!(a_wrong_login_or_a_stranger_is_refused: S3, Azure, Sftp, Ftp, Ftps);
fn a_wrong_login_or_a_stranger_is_refused(kind: Kind) {
    let (store, rig) = (Store::new(kind), Rig::new(Server::Sqlite, Server::Files));
    rig.source.fill("t", 1);
    let (right, wrong, words) = match kind {
        Kind::S3 => ("tranche-secret", "other-secret", "403"),
        Kind::Azure => ("dHJh", "AAAA", "403"),
        Kind::Sftp => ("/known", "/none", "Host key verification failed"),
        Kind::Ftp => ("secret", "secret2", "530"),
        _ => ("ca.pem", "stranger.pem", "certificate"),
    };
    rig.tranche(&["copy", &rig.source.url, &store.url("x").replace(right, wrong)]).exited(1, &[words]);
}

on_stores!(killed_and_frozen_workers_and_a_restart_leave_each_row_once_and_nothing_else: S3, Azure);
fn killed_and_frozen_workers_and_a_restart_leave_each_row_once_and_nothing_else(kind: Kind) {
    let (mut store, rig) = (Store::new(kind), Rig::new(Server::MariaDb, Server::Files));
    // Wide rows, so that a file is being uploaded in parts when its worker dies.
    rig.source.sql(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, note text); INSERT INTO t SELECT n, REPEAT(MD5(n), 600) FROM {}",
        rig.source.numbers(9000)
    ));
    rig.source.analyze("t");
    let cluster = Cluster::single(rig.folder.path());
    let mut workers = [(); 2].map(|()| cluster.worker("--slots 1"));
    job(
        &rig,
        &rig.source.url,
        &store.url(""),
        "rangeRows: 1800, writeAs: {compression: none}, limits: {rowsPerSecond: 800}",
    );
    let run = cluster.submit("job.yaml");
    wait_until("an upload is under way", || store.client("print(names())").contains(".upload"));
    workers[0].signal("KILL");
    workers[1].signal("STOP");
    workers[0] = cluster.worker("--slots 2");
    cluster.wait_for_rows(&run, 1);
    // Azurite saves what it has only when it is asked to stop.
    store.processes[0].signal(if kind == Kind::Azure { "TERM" } else { "KILL" });
    std::thread::sleep(Duration::from_secs(1));
    store.start();
    cluster.watch(&run).succeeded();
    workers[1].signal("CONT");
    let check = "import io, json, duckdb, pyarrow, pyarrow.parquet as parquet\n\
        listed = ['t/' + file['name'] for run in json.loads(read('t/_manifest.json'))['runs'] for file in run['files']]\n\
        t = pyarrow.concat_tables(parquet.read_table(io.BytesIO(read(name))) for name in listed)\n\
        print(set(names()) - set(listed), duckdb.sql('SELECT count(*), count(DISTINCT id), bool_and(note = repeat(md5(id::text), 600)) FROM t').fetchall())";
    wait_until("the frozen worker has joined again", || {
        workers[1].stderr().matches("joined").count() > 1 || cluster.busy().len() == 2
    });
    wait_until("nothing is left over", || {
        let left = store.client("print([name for name in names() if '_tranche' in name])");
        println!("left over: {left}");
        left == "[]"
    });
    assert_eq!(store.client(check), "{'t/_manifest.json'} [(9000, 9000, True)]");
}

#[test]
fn an_upload_ends_well_although_its_note_is_gone() {
    let (store, rig) = (Store::new(Kind::Azure), Rig::new(Server::MariaDb, Server::Files));
    rig.source.sql(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, note text); INSERT INTO t SELECT n, REPEAT(MD5(n), 600) FROM {}",
        rig.source.numbers(1800)
    ));
    let ready = rig.folder.path().join("ready");
    let remove_the_note = format!(
        "import time\nopen({ready:?}, 'w')\n\
         for _ in range(2000):\n \
           notes = [client.delete_blob(name) for name in names() if name.endswith('.upload')]\n \
           if notes: break\n \
           time.sleep(0.05)\n\
         print(len(notes))"
    );
    let keys = "writeAs: {compression: none}, limits: {rowsPerSecond: 400}, retry: {count: 0}";
    std::thread::scope(|scope| {
        let removed = scope.spawn(|| store.client(&remove_the_note));
        wait_until("the client is watching", || ready.exists());
        run(&rig, &rig.source.url, &store.url(""), keys).succeeded();
        assert_eq!(removed.join().unwrap(), "1");
    });
}

#[test]
fn rows_pass_through_a_store_between_workers_that_reach_no_port() {
    let (store, rig) = (Store::new(Kind::S3), Rig::new(Server::Postgres15, Server::MariaDb));
    rig.source.fill("t", 3000);
    let cluster = Cluster::single(rig.folder.path());
    let mut workers = ["a", "b"].map(|zone| cluster.worker(&format!("--label zone={zone}")));
    let placement = "placement: {read: {zone: a}, write: {zone: b}}";
    rig.job(&format!(
        "{placement}, staging: '{}', rangeRows: 500, batchRows: 100, limits: {{rowsPerSecond: 1000}}",
        store.url("scratch")
    ));
    let run = cluster.submit("job.yaml");
    cluster.wait_for_rows(&run, 1);
    workers[1] = cluster.worker("--label zone=b");
    cluster.watch(&run).succeeded();
    rig.assert_copied("t");
    assert_eq!(store.client("print(names())"), "[]");
}
