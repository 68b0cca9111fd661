//! Rows to and from files.

use crate::rig::{End, Rig, Server, assert_same, python, tree, words};

const TYPED: &str = r#"CREATE TABLE t (id int PRIMARY KEY, small smallint, flag boolean, price numeric(9,2), exact numeric, ratio float8, note text,
        raw bytea, day date, at timestamp, instant timestamptz, clock time, code uuid, doc jsonb);
    INSERT INTO t VALUES (1, -3, true, 1.50, 1e-30, 0.1, E' a,"b"\r\n\\ 🌱', '\x00ff', '2024-02-29', '2024-01-01 01:02:03.000004',
        '2024-01-01 00:00+02', '12:00:01', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '{"a": [1, "x"]}'), (2, 0, false, 0, 7, 'NaN', '', '', NULL, NULL, NULL, NULL, NULL, '"text"');
    INSERT INTO t (id) SELECT generate_series(3, 500)"#;

#[test]
fn every_format_gives_back_what_it_was_given() {
    let rig = Rig::new(Server::Postgres15, Server::Files);
    rig.source.sql(TYPED);
    for (index, format) in [
        "parquet",
        "avro",
        "avro, compression: zstd",
        "csv",
        "csv, compression: bzip2",
        "jsonl",
        "jsonl, compression: gzip",
    ]
    .iter()
    .enumerate()
    {
        let single = index % 2 == 0;
        rig.job(&format!("tables: t, to: f{index}, rangeRows: 100, verify: content, writeAs: {{type: {format}, singleFile: {single}}}")).run().succeeded();
        assert_eq!(tree(&rig.sink.folder.path().join(format!("f{index}"))).len() == 2, single);
        rig.tranche(&words("verify job.yaml")).succeeded();
        rig.source.sql("DROP TABLE IF EXISTS back; CREATE TABLE back (LIKE t)");
        rig.tranche(&["copy", &rig.sink.url, &rig.source.url, "--table", &format!("f{index}"), "--to", "back"])
            .succeeded();
        assert_eq!(rig.source.table("back"), rig.source.table("t"), "{format}");
    }
    let read = format!(
        "import duckdb\n\
         print([duckdb.sql(f\"SELECT count(*), max(price)::double FROM '{0}/{{files}}'\").fetchall()[0] for files in ['f0/*.parquet', 'f3/*.csv', 'f6/*.jsonl.gz']])",
        rig.sink.url
    );
    assert_eq!(python(&read), "[(500, 1.5), (500, 1.5), (500, 1.5)]");
    rig.job("tables: t, to: plain, writeAs: {type: avro, compression: gzip}").run().succeeded();
    let read = format!(
        "import fastavro, glob; print(*[row['price'] for row in fastavro.reader(open(*glob.glob('{}/plain/*.avro'), 'rb'))][:2])",
        rig.sink.url
    );
    assert_eq!(python(&read), "1.50 0.00");
}

#[test]
fn partitions_stay_inside_their_folder_and_read_back() {
    let rig = Rig::new(Server::Sqlite, Server::Files);
    rig.source.sql("CREATE TABLE t (id integer PRIMARY KEY, area text); INSERT INTO t VALUES (1, '../..'), (2, 'a/b=c'), (3, NULL), (4, ''), (5, 'a/b=c'), (6, 'a/b=c')");
    (0..2).for_each(|_| {
        _ = rig.job("mode: replace, partitionBy: area, verify: content, writeAs: {maxRowsPerFile: 2}").run().succeeded()
    });
    let files = tree(rig.sink.folder.path());
    let folders: Vec<_> = files.keys().map(|name| name.rsplit_once('/').unwrap().0).collect();
    assert_eq!(
        folders,
        ["t", "t/area=..%2F..", "t/area=", "t/area=__HIVE_DEFAULT_PARTITION__", "t/area=a%2Fb%3Dc", "t/area=a%2Fb%3Dc"]
    );
    let back = End::new(Server::Sqlite);
    rig.tranche(&["copy", &rig.sink.url, &back.url]).succeeded();
    assert_eq!(back.table("t"), rig.source.table("t"));
}

#[test]
fn nested_and_unusual_parquet_columns_arrive_and_a_large_file_is_cut_by_row_groups() {
    let rig = Rig::new(Server::Files, Server::Postgres15);
    python(&format!(
        "import pyarrow as a, pyarrow.parquet as p\n\
         p.write_table(a.table({{'id': a.array(range(900), a.uint16()), 'tags': [[1, None]] * 900, 'deep': [{{'x': [[1]], 'y': None}}] * 900, \
         'pairs': a.array([[(1, 'a')]] * 900, a.map_(a.int8(), a.string())), 'at': a.array([1000] * 899 + [1], a.timestamp('ns'))}}), '{}/t.parquet', row_group_size=100)",
        rig.source.url
    ));
    rig.job("rangeRows: 200").run().exited(1, &["`at`", "cast"]);
    let summary = rig
        .job("rangeRows: 200, tables: [{from: t.parquet, cast: {at: text}}]")
        .tranche(&words("run job.yaml --restart"))
        .succeeded();
    assert_eq!(summary["tables"][0]["ranges"], 5);
    assert_eq!(
        rig.sink.sql("SELECT * FROM t WHERE id = 899"),
        [r#"899|[1, null]|{"x": [[1]], "y": null}|{"1": "a"}|1970-01-01T00:00:00.000000001"#]
    );
}

#[test]
fn a_daily_drop_loads_each_file_once_when_it_is_old_enough() {
    let rig = Rig::new(Server::Files, Server::Postgres15);
    let rows: String = (1..=3000).map(|id| format!("{id},x\n")).collect();
    rig.put(&[("in/mon.csv", &format!("id,note\n{rows}")), ("in/tue.jsonl", "[{\"NOTE\": \"y\", \"id\": -1}]")]);
    python(&format!(
        "import zipfile; zipfile.ZipFile('{}/in/wed.zip', 'w', 8).writestr('a/wed.csv', 'note;id\\nz;-2')",
        rig.source.url
    ));
    let job = |more: &str| {
        rig.job(&format!(
            "mode: insert_direct, batchRows: 500, incremental: true, tables: [{{from: in, to: t}}], {more}"
        ))
    };
    assert_eq!(job("").crash_at("after-commit:2").code, None);
    assert_eq!(rig.run().succeeded()["rowsWritten"], 3002);
    rig.put(&[("in/thu.csv", "id,note\n-3,half")]);
    let old = std::time::UNIX_EPOCH;
    rig.put(&[("in/fri.csv", "id,note\n-4,whole")]);
    std::fs::File::open(rig.source.folder.path().join("in/fri.csv")).unwrap().set_modified(old).unwrap();
    assert_eq!(job("minAge: 1h").run().succeeded()["rowsWritten"], 1);
    assert_eq!(job("").run().succeeded()["rowsWritten"], 1);
    assert_eq!(rig.sink.sql("SELECT count(*), count(DISTINCT id), count(note) FROM t"), ["3004|3004|3004"]);
}

#[test]
fn no_file_and_no_entry_is_left_out_in_silence() {
    let rig = Rig::new(Server::Files, Server::Sqlite);
    rig.put(&[("t/a.csv", "id\n1\n"), ("t/b.dat", "id\n2\n")]);
    rig.job("tables: [t]").run().exited(0, &["left out, such as t/b.dat"]);
    python(&format!(
        "import zipfile\nwith zipfile.ZipFile('{}/z.zip', 'w') as z: [z.writestr('x.csv', f'id\\n{{n}}') for n in (1, 2)]",
        rig.source.url
    ));
    rig.job("tables: [z.zip]").run().exited(1, &["two entries of one name"]);
}

#[test]
fn what_the_sample_did_not_show_is_named_and_never_changed() {
    let rig = Rig::new(Server::Files, Server::Sqlite);
    rig.put(&[("codes.csv", "code\n1\n2\n007\n"), ("keys.jsonl", "{\"a\": 1}\n{\"a\": 2}\n{\"a\": 3, \"late\": 4}\n")]);
    rig.job("readAs: {sampleRows: 2}")
        .run()
        .exited(1, &["007", "line 4 of codes.csv", "cast: {code: text}", "`late`", "sampleRows"]);
    rig.job("mode: insert").tranche(&words("run job.yaml --restart")).succeeded();
    assert_eq!(
        (rig.sink.table("codes"), rig.sink.number("SELECT sum(late) FROM keys")),
        (vec!["007".into(), "1".into(), "2".into()], 4)
    );
}

#[test]
fn a_flag_among_sampled_numbers_goes_only_into_a_column_of_flags() {
    let rig = Rig::new(Server::Files, Server::Postgres15);
    rig.put(&[("flags.csv", "n\n0\ntrue\n"), ("numbers.csv", "n\n0\ntrue\n")]);
    rig.sink.sql("CREATE TABLE flags (n boolean)");
    rig.job("mode: insert, readAs: {sampleRows: 1}").run().exited(1, &["line 3 of numbers.csv"]);
    assert_eq!(rig.sink.number("SELECT count(*) FROM flags WHERE n"), 1);
}

#[test]
fn a_spreadsheets_file_reads_with_the_keys_that_its_refusal_names() {
    let rig = Rig::new(Server::Files, Server::Postgres15);
    std::fs::write(
        rig.source.folder.path().join("t.CSV"),
        b"Sales 2024\r\n\r\nname;day;n\r\nB\xf6;31.01.2024;-\r\n;;\r\n",
    )
    .unwrap();
    rig.job("mode: replace").run().exited(1, &["line 3", "skipRows"]);
    rig.job("mode: replace, readAs: {skipRows: 2}").run().exited(1, &["encoding"]);
    rig.job("mode: replace, readAs: {skipRows: 2, encoding: windows-1252, dateFormat: '%d.%m.%Y', nullText: '-'}")
        .tranche(&words("run job.yaml --restart"))
        .succeeded();
    assert_eq!(rig.sink.sql("SELECT name, day + 1, n FROM t"), ["Bö|2024-02-01|NULL"]);
}

#[test]
fn each_value_stays_in_its_row_among_nulls_long_rows_and_bad_ones() {
    let rig = Rig::new(Server::Files, Server::Sqlite);
    let (mut random, mut wanted) = (fastrand::Rng::with_seed(3), Vec::new());
    let (mut csv, mut json) = ("id,price,day,note\n".to_owned(), String::new());
    for id in 0..3000 {
        let note = "n".repeat(if random.u8(..) == 0 { 70_000 } else { random.usize(1..9) });
        let price = [format!("{id}.5"), id.to_string()][random.usize(..2)].clone();
        let mut fields = [("price", price), ("day", format!("2024-01-{:02}", id % 31 + 1)), ("note", note)];
        fields.iter_mut().filter(|_| random.u8(..4) == 0).for_each(|(_, text)| text.clear());
        match id % 129 {
            127 => fields[0].1 = "true".into(),
            128 => fields[2].1 = "x\",\"y".into(),
            _ => wanted.push(format!("{id}|{}|{}|{}", fields[0].1, fields[1].1, fields[2].1.len())),
        }
        csv += &format!("{id},{},{},{}\n", fields[0].1, fields[1].1, fields[2].1.replace('"', ""));
        random.shuffle(&mut fields);
        let pairs = fields.iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| match *name {
            "price" => format!(r#""price": {text}, "#),
            _ => format!(r#""{name}": "{text}", "#),
        });
        json += &format!("{{{}\"id\": {id}}}\n", pairs.collect::<String>());
    }
    rig.put(&[("a.csv", &csv), ("b.jsonl", &json)]);
    for table in ["a", "b"] {
        rig.sink
            .sql(&format!("CREATE TABLE {table} (id integer PRIMARY KEY, price decimal(9,1), day date, note text)"));
    }
    rig.job("mode: insert, readAs: {sampleRows: 100}, badRows: {skip: 46, log: bad}").run().succeeded();
    for table in ["a", "b"] {
        let fields = "id, ifnull(price, ''), ifnull(day, ''), ifnull(length(note), 0)";
        assert_same(&rig.sink.sql(&format!("SELECT {fields} FROM {table} ORDER BY id")), &wanted);
    }
}

#[test]
fn the_rows_after_an_unclosed_object_are_not_skipped_with_it() {
    let rig = Rig::new(Server::Files, Server::Sqlite);
    rig.put(&[("t.jsonl", "{\"a\": 1}\n{\"a\": 2\n{\"a\": 3}\n")]);
    rig.job("badRows: {skip: 1, log: bad}").run().exited(1, &["line 2", "never closed"]);
}

#[test]
fn the_limit_on_a_ranges_files_counts_each_once() {
    let rig = Rig::new(Server::Sqlite, Server::Files);
    rig.source.fill("t", 1700);
    rig.job("mode: insert_direct, batchRows: 100, writeAs: {type: csv, maxRowsPerFile: 1}").run().succeeded();
    assert_eq!(tree(rig.sink.folder.path()).keys().filter(|name| name.ends_with(".csv")).count(), 1700);
}

#[test]
fn a_row_past_the_limit_is_refused() {
    let rig = Rig::new(Server::Files, Server::Sqlite);
    python(&format!(
        "import gzip; gzip.open('{}/t.jsonl.gz', 'wb').write(b'{{\"a\": \"' + b'x' * (65 << 20))",
        rig.source.url
    ));
    rig.job("mode: replace").run().exited(1, &["longer than 64 MiB"]);
}

#[test]
fn a_large_csv_file_is_read_in_several_ranges_that_know_their_lines() {
    let rig = Rig::new(Server::Files, Server::Postgres15);
    // Each row has two lines, of which the second looks like a row.
    let row = |id: u32| format!("{id};\"{}\r\n0;\"\"x\"\"\"\r\n", "é".repeat(2000));
    let rows: String = (1..=9000).map(row).collect();
    rig.put(&[("t.csv", &format!("\u{feff}Title\r\nid;note\r\n{rows}oops;last\r\n"))]);
    rig.job("mode: replace, readAs: {skipRows: 1, sampleRows: 10}, badRows: {skip: 1, log: bad}, verify: content");
    assert_eq!(rig.crash_at("after-commit:3").code, None);
    let run = rig.run().succeeded();
    assert!(run["tables"][0]["ranges"].as_u64().unwrap() > 1, "{run}");
    let found = rig.sink.sql("SELECT count(*), sum(id), count(DISTINCT note), max(length(note)) FROM t");
    assert_eq!(found, ["9000|40504500|1|2007"]);
    let log = tree(&rig.folder.path().join("bad")).into_values().collect::<Vec<_>>().concat();
    assert!(String::from_utf8(log).unwrap().contains("line 18003 of t.csv"));
}
