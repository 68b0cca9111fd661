//! Watermarks, and state in a database.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use crate::rig::{End, Rig, Server, words};

fn stamped(source: Server, sink: Server) -> Rig {
    let rig = Rig::new(source, sink);
    let time = if source.is_postgres() { "timestamp(0)" } else { "datetime" };
    rig.source.sql(&format!("CREATE TABLE t (id integer PRIMARY KEY, at {time}); CREATE INDEX by_time ON t (at)"));
    rig
}

fn written(rig: &Rig) -> Value {
    rig.run().succeeded()["rowsWritten"].clone()
}

on!(each_run_takes_only_what_is_new_from_start_on: Postgres15, MariaDb, MySql, Sqlite);
fn each_run_takes_only_what_is_new_from_start_on(server: Server) {
    let rig = stamped(server, Server::Files);
    rig.source.sql("INSERT INTO t VALUES (1, '2023-12-31 23:59:59'), (2, '2024-01-01 00:00:00'), (3, NULL), (4, '2024-02-01T08:00:00')");
    rig.job("incremental: {column: at, start: 2024-01-01}, verify: content");
    assert_eq!([written(&rig), written(&rig)], [3, 0]);
    rig.source.sql(&format!("INSERT INTO t SELECT n + 10, '2024-02-01 08:00:01' FROM {}", rig.source.numbers(900)));
    rig.job("incremental: {column: at, start: 2024-01-01}, rangeRows: 100");
    assert_eq!(rig.crash_at("after-checkpoint:2").code, None);
    rig.tranche(&words("watermark reset job.yaml")).exited(2, &["unfinished run", "tranche cancel"]);
    assert_eq!(written(&rig), 900);
    rig.tranche(&words("verify job.yaml")).exited(0, &["equal, 903 rows"]);
    let shown = rig.tranche(&words("watermark show job.yaml")).succeeded();
    assert_eq!(shown["watermarks"], json!([{"from": "t", "to": "t", "column": "at", "value": "2024-02-01 08:00:01"}]));
    rig.tranche(&words("watermark set job.yaml soon")).exited(2, &["`soon`", "such as 2024-01-31"]);
    rig.tranche(&words("watermark set job.yaml 2024-01-15 --table t")).succeeded();
    assert_eq!(written(&rig), 901);
}

on!(a_day_or_a_second_that_can_still_get_rows_is_not_passed: Postgres18, MariaDb, Sqlite);
fn a_day_or_a_second_that_can_still_get_rows_is_not_passed(server: Server) {
    let rig = Rig::new(server, Server::Sqlite);
    rig.source.sql("CREATE TABLE t (id integer PRIMARY KEY, day date); INSERT INTO t VALUES (1, '2020-01-01'), (2, CURRENT_DATE), (3, '2999-01-01')");
    rig.job("incremental: day").run().exited(0, &["wait for a later run"]);
    assert_eq!(rig.sink.table("t"), ["1|2020-01-01"]);
    rig.job("incremental: day, mode: merge").run().succeeded();
    rig.source.sql("INSERT INTO t VALUES (4, CURRENT_DATE)");
    rig.run().succeeded();
    rig.assert_copied("t");

    let (rig, writes) = (stamped(server, Server::Files), AtomicBool::new(true));
    let now = if server.is_postgres() { "now() AT TIME ZONE 'UTC'" } else { "CURRENT_TIMESTAMP" };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..)
                .take_while(|_| writes.load(Ordering::Relaxed))
                .for_each(|id| _ = rig.source.sql(&format!("INSERT INTO t VALUES ({id}, {now})")))
        });
        let runs = [(); 3].map(|()| rig.job("incremental: at").run());
        writes.store(false, Ordering::Relaxed);
        runs.into_iter().for_each(|run| _ = run.succeeded());
    });
    std::thread::sleep(Duration::from_secs(1));
    rig.run().succeeded();
    rig.assert_copied("t");
}

on!(a_small_delta_on_an_indexed_column_costs_only_its_own_size: MariaDb, MySql);
fn a_small_delta_on_an_indexed_column_costs_only_its_own_size(server: Server) {
    let rig = stamped(server, Server::Files);
    rig.source
        .sql(&format!("INSERT INTO t SELECT n, '2024-01-01' + INTERVAL n SECOND FROM {}", rig.source.numbers(50_000)));
    rig.source.analyze("t");
    rig.job("incremental: at, rangeRows: 5000").run().succeeded();
    rig.source.sql("UPDATE t SET at = '2025-01-01' WHERE id % 5000 = 0");
    let before = rig.source.rows_read("t");
    assert_eq!(written(&rig), 10);
    assert!(rig.source.rows_read("t") - before < 100);
}

#[test]
fn what_would_lose_or_double_rows_is_refused() {
    let rig = stamped(Server::Postgres15, Server::Files);
    rig.source.sql("ALTER TABLE t ADD note text; INSERT INTO t VALUES (1, '2024-01-01')");
    rig.job("incremental: at, mode: replace").run().exited(2, &["only the last delta"]);
    rig.job("incremental: {column: at, lookback: 5m}").run().exited(2, &["`lookback`", "merge"]);
    rig.job("incremental: note").run().exited(2, &["`note` is text"]);
    rig.job("incremental: at").run().succeeded();
    rig.tranche(&words("run job.yaml --state another")).exited(2, &["no watermark", "--state"]);
    rig.job("incremental: id").run().exited(2, &["another column"]);
    rig.job("incremental: at, tables: [{from: t, where: id > 0}]").run().exited(2, &["another `where`"]);
    assert_eq!(written(rig.job("incremental: at, tables: t")), 0);
    rig.assert_copied("t");
}

#[test]
fn one_broken_table_leaves_the_others_no_staler() {
    let rig = stamped(Server::Postgres15, Server::MariaDb);
    rig.source.sql("INSERT INTO t VALUES (1, '2024-01-01'); CREATE TABLE bad AS SELECT 1 AS id, 'NaN'::float8 AS x");
    rig.job("incremental: id").run().exited(1, &["bad: "]);
    rig.source.sql("INSERT INTO t VALUES (2, '2024-01-02')");
    let summary = rig.run().exited(1, &["bad: "]);
    assert_eq!((&summary["resumed"], &summary["rowsWritten"]), (&true.into(), &2.into()));
    rig.tranche(&words("run job.yaml --restart")).exited(1, &["bad: "]);
    assert_eq!(rig.sink.table("t"), rig.source.table("t"));
}

on!(a_merge_with_a_lookback_catches_up_with_a_writer_that_commits_late: Postgres15, MariaDb);
fn a_merge_with_a_lookback_catches_up_with_a_writer_that_commits_late(server: Server) {
    let (rig, state, writes) = (stamped(server, Server::Postgres18), End::new(server), AtomicBool::new(true));
    rig.source.sql(&format!(
        "ALTER TABLE t ADD turn integer; INSERT INTO t SELECT n, NULL, 0 FROM {}",
        rig.source.numbers(3000)
    ));
    rig.job("mode: merge, incremental: {column: at, lookback: 5s}, rangeRows: 200, batchRows: 50");
    let run = || rig.start_with(&["run", "job.yaml", "--state", &state.url], &[]);
    let write = |first: u64, pause: f32| {
        let sleep = if server.is_postgres() { "SELECT pg_sleep" } else { "DO SLEEP" };
        for turn in (first..).step_by(2).take_while(|_| writes.load(Ordering::Relaxed)) {
            rig.source.sql(&format!(
                "BEGIN; UPDATE t SET at = now(), turn = {turn} WHERE id = {}; INSERT INTO t VALUES ({}, now(), {turn}); {sleep}({pause}); COMMIT",
                turn * 7 % 3000,
                turn + 5000
            ));
        }
    };
    let mut random = fastrand::Rng::with_seed(5);
    std::thread::scope(|scope| {
        scope.spawn(|| write(0, 0.01));
        scope.spawn(|| write(1, 1.5));
        let ends = (0..8).map(|turn| {
            let mut process = run();
            std::thread::sleep(Duration::from_millis(random.u64(900..1600)));
            if turn % 3 != 2 && process.is_running() {
                process.signal("KILL");
            }
            process.wait()
        });
        let ends: Vec<_> = ends.collect();
        writes.store(false, Ordering::Relaxed);
        assert!(
            ends.iter().all(|end| end.code.unwrap_or(0) == 0) && ends.iter().any(|end| end.code.is_none()),
            "{ends:?}"
        );
    });
    // The first may only finish the last one that was killed.
    (0..2).for_each(|_| _ = run().wait().succeeded());
    rig.assert_copied("t");
}

on!(state_in_a_database_outlives_the_pod_and_keeps_a_job_to_one_run: Postgres15, MariaDb, MySql);
fn state_in_a_database_outlives_the_pod_and_keeps_a_job_to_one_run(server: Server) {
    let rig = Rig::new(server, Server::Files);
    rig.source.fill("t", 5000);
    let state = [("TRANCHE_STATE", &*rig.source.url)];
    let start = |command: &str| rig.start_with(&words(command), &state);
    rig.job("incremental: id, rangeRows: 100, limits: {rowsPerSecond: 200}");
    let first = start("run job.yaml");
    crate::rig::wait_until("rows are written", || {
        start("runs").wait().json["runs"][0]["rowsWritten"].as_u64() > Some(0)
    });
    start("run job.yaml").wait().exited(1, &["running already"]);
    rig.source.cut_connections();
    first.wait().exited(1, &["the state"]);
    rig.job("incremental: id");
    assert_eq!(start("run job.yaml").wait().succeeded()["resumed"], true);
    assert_eq!(start("run job.yaml").wait().succeeded()["rowsWritten"], 0);
    rig.assert_copied("t");
    assert!(!rig.folder.path().join(".local").exists());
}

#[test]
fn a_configuration_table_drives_the_job() {
    let rig = Rig::new(Server::Postgres15, Server::Sqlite);
    rig.source.fill("t", 3);
    rig.source.sql(
        r#"CREATE TABLE config (src text, dst text, rename jsonb, incremental text, filter text);
           INSERT INTO config VALUES ('t', 'one', '{"note": "text"}', 'id', NULL), ('t', 'two', NULL, NULL, 'id = 2')"#,
    );
    let job = |condition: &str| {
        rig.job(&format!("tablesFrom: 'SELECT src AS \"from\", dst AS \"to\", rename, incremental, filter AS \"where\" FROM config {condition}'"))
    };
    job("WHERE false").run().exited(2, &["gives no row"]);
    job("").run().succeeded();
    assert_eq!(written(job("WHERE dst = ''one''")), 0);
    assert_eq!(rig.sink.sql("SELECT text FROM one"), ["row 1", "row 2", "row 3"]);
    assert_eq!(rig.sink.table("two").len(), 1);
}

#[test]
fn a_later_time_that_sqlite_cannot_read_is_refused_and_not_passed_over() {
    let rig = Rig::new(Server::Sqlite, Server::Sqlite);
    rig.source.sql("CREATE TABLE t (id integer PRIMARY KEY, at text); INSERT INTO t VALUES (1, '2024-01-01 10:00:00')");
    rig.job("mode: merge, incremental: at").run().succeeded();
    rig.source.sql("INSERT INTO t VALUES (2, '2024-01-03T00:00:00+0100')");
    rig.run().exited(2, &["no ISO 8601 date"]);
    rig.source.sql("UPDATE t SET at = '2024-01-03T00:00:00+01:00' WHERE id = 2");
    rig.run().succeeded();
    rig.assert_copied("t");
}
