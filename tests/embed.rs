//! `embed`, from every SQL source.

use serde_json::{Value, json};

use crate::rig::{Rig, Server, python};

/// The documents of a table that was written as JSON Lines, in the order of `id`.
fn documents(rig: &Rig, table: &str) -> Vec<Value> {
    let files = crate::rig::tree(&rig.sink.folder.path().join(table));
    let texts = files
        .into_iter()
        .filter(|(name, _)| name.ends_with(".jsonl"))
        .map(|(_, bytes)| String::from_utf8(bytes).unwrap());
    let mut found: Vec<Value> = texts
        .flat_map(|text| text.lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<_>>())
        .collect();
    found.sort_by_key(|document| document["id"].as_i64());
    found
}

fn shop(source: Server, sink: Server) -> Rig {
    let rig = Rig::new(source, sink);
    rig.source.sql(
        "CREATE TABLE buyers (id integer PRIMARY KEY, name varchar(9)); \
         CREATE TABLE orders (id integer PRIMARY KEY, buyer integer, FOREIGN KEY (buyer) REFERENCES buyers (id)); \
         CREATE TABLE items (id integer PRIMARY KEY, sale integer, pos integer, price decimal(6,2), FOREIGN KEY (sale) REFERENCES orders (id)); \
         CREATE TABLE tags (id integer PRIMARY KEY, item integer, word varchar(9)); \
         INSERT INTO buyers VALUES (7, 'Ann'), (8, 'Bo'); \
         INSERT INTO orders VALUES (1, 7), (2, NULL), (3, 7); \
         INSERT INTO items VALUES (10, 1, 1, 1.25), (11, 1, 2, 2.75), (12, 3, 1, NULL), (13, NULL, 1, 9); \
         INSERT INTO tags VALUES (1, 10, 'b'), (2, 10, 'a \"'), (3, 12, NULL), (4, 99, 'lost'), (5, 98, 'lost')",
    );
    rig
}

const ORDERS: &str = "tables: [{from: orders, exclude: [buyer], embed: [\
    {from: items, as: lines, orderBy: [pos desc], exclude: [id], embed: [{from: tags, join: {id: item}, value: word}]}, \
    {from: buyers, as: buyer, one: true}, \
    {from: items, as: ids, value: id, separator: '+', where: price > 1}]}]";

fn orders() -> [Value; 3] {
    let lines = json!([{"pos": 2, "price": 2.75, "tags": []}, {"pos": 1, "price": 1.25, "tags": ["b", "a \""]}]);
    [
        json!({"id": 1, "lines": lines, "buyer": {"name": "Ann"}, "ids": "10+11"}),
        json!({"id": 2, "lines": [], "buyer": null, "ids": ""}),
        json!({"id": 3, "lines": [{"pos": 1, "price": null, "tags": [null]}], "buyer": {"name": "Ann"}, "ids": ""}),
    ]
}

on!(every_shape_nests_by_its_foreign_key_and_orphans_are_counted: Postgres15, Postgres18, MariaDb, MySql, Sqlite, SqlServer);
fn every_shape_nests_by_its_foreign_key_and_orphans_are_counted(server: Server) {
    for more in ["rangeRows: 2, batchRows: 1", "consistency: snapshot", "consistency: none"] {
        let rig = shop(server, Server::Files);
        if server == Server::SqlServer {
            rig.source.sql("ALTER DATABASE CURRENT SET ALLOW_SNAPSHOT_ISOLATION ON");
        }
        let warnings =
            rig.job(&format!("writeAs: jsonl, verify: content, {more}, {ORDERS}")).run().succeeded()["warnings"]
                .to_string();
        assert_eq!(documents(&rig, "orders"), orders());
        for wanted in
            ["1 row(s) for `lines` have no parent", "2 row(s) for `tags` have no parent", "no index starts with `item`"]
        {
            assert!(warnings.contains(wanted), "{warnings}");
        }
    }
}

#[test]
fn parquet_holds_lists_and_structs_and_a_changed_child_is_found() {
    let rig = shop(Server::Postgres15, Server::Files);
    rig.job(&format!("verify: content, {ORDERS}")).run().succeeded();
    let script = format!(
        "import json, pyarrow.parquet as p; print(json.dumps(p.read_table('{}').to_pylist(), default=float))",
        rig.sink.files("orders")[0].display()
    );
    assert_eq!(serde_json::from_str::<Value>(&python(&script)).unwrap(), json!(orders()));
    rig.source.sql("UPDATE tags SET word = 'c' WHERE id = 3");
    rig.tranche(&["verify", "job.yaml"]).exited(3, &["id = 3"]);
}

on!(a_table_takes_children_as_json: Postgres18, MariaDb, MySql, Sqlite, SqlServer);
fn a_table_takes_children_as_json(sink: Server) {
    let rig = shop(Server::Postgres15, sink);
    rig.job(&format!("verify: content, {ORDERS}")).run().succeeded();
    let column = if sink.is_mysql() { "`lines`" } else { "lines" };
    let lines = rig.sink.sql(&format!("SELECT {column} FROM orders ORDER BY id"));
    let lines: Vec<Value> = lines.iter().map(|text| serde_json::from_str(text).unwrap()).collect();
    assert_eq!(lines, orders().map(|order| order["lines"].clone()));
}

on!(parents_that_differ_only_in_spelling_each_get_the_children_once: Postgres18, MariaDb, MySql, Sqlite);
fn parents_that_differ_only_in_spelling_each_get_the_children_once(server: Server) {
    let rig = Rig::new(server, Server::Files);
    let loose = match server {
        Server::Sqlite => "text COLLATE NOCASE",
        Server::Postgres18 => "citext",
        _ => "varchar(9) COLLATE utf8mb4_general_ci",
    };
    if server.is_postgres() {
        rig.source.sql("CREATE EXTENSION citext");
    }
    rig.source.sql(&format!(
        "CREATE TABLE p (id integer, code {loose}); CREATE TABLE c (n integer PRIMARY KEY, code {loose}); \
         INSERT INTO p VALUES (1, 'ash'), (2, 'ASH'), (3, 'ash'), (4, NULL), (5, 'oak'); INSERT INTO c VALUES (1, 'Ash'), (2, 'aSH'), (3, NULL)"
    ));
    rig.job("writeAs: jsonl, tables: [{from: p, embed: [{from: c, join: {code: code}, value: n}]}]").run().succeeded();
    let children: Vec<_> = documents(&rig, "p").iter().map(|document| document["c"].to_string()).collect();
    assert_eq!(children, ["[1,2]", "[1,2]", "[1,2]", "[]", "[]"]);
}

#[test]
fn children_are_read_once_for_each_batch_and_a_heavy_page_is_read_again_in_parts() {
    let rig = Rig::new(Server::Postgres15, Server::Files);
    rig.source.fill("p", 3000);
    rig.source.sql(
        "CREATE EXTENSION pg_stat_statements; CREATE TABLE c (n serial PRIMARY KEY, p int REFERENCES p, body text); CREATE INDEX ON c (p); \
         INSERT INTO c (p, body) SELECT id, 'x' FROM p; INSERT INTO c (p, body) SELECT id, repeat('y', 1000000) FROM p WHERE id <= 40; ANALYZE c",
    );
    rig.job("writeAs: jsonl, tables: [{from: p, embed: [{from: c, value: body}]}]").run().succeeded();
    let sizes: Vec<_> = documents(&rig, "p").iter().map(|document| document["c"].as_array().unwrap().len()).collect();
    assert_eq!(sizes, [vec![2; 40], vec![1; 2960]].concat());
    let mine = "dbid = (SELECT oid FROM pg_database WHERE datname = current_database())";
    assert!(
        rig.source.number(&format!(
            "SELECT sum(calls) FROM pg_stat_statements WHERE {mine} AND query LIKE 'SELECT%AS _tranche_0%JOIN%'"
        )) < 20
    );
}

#[test]
fn a_child_that_cannot_arrive_makes_its_parent_a_bad_row() {
    let rig = shop(Server::MariaDb, Server::Files);
    let one = "writeAs: jsonl, tables: [{from: orders, embed: [{from: items, one: true}]}]";
    rig.job(one).run().exited(1, &["the row with id = 1", "of 2 rows", "`one: true`"]);
    rig.job("name: cast, tables: [{from: orders, embed: [{from: items, cast: {price: int32}}]}]")
        .run()
        .exited(1, &["id = 1", "`price`", "is no int32"]);
    let summary = rig.job(&format!("badRows: {{skip: 1, log: bad}}, {one}")).run().succeeded();
    assert_eq!((&summary["rowsWritten"], &summary["rowsSkipped"]), (&json!(2), &json!(1)));
}

#[test]
fn a_wrong_embed_is_refused_before_anything_is_written() {
    let rig = shop(Server::Postgres15, Server::Files);
    for (embed, words) in [
        ("{from: itmes}", "The nearest is `items`"),
        ("{from: tags}", "no foreign key joins it"),
        ("{from: tags, join: {id: itme}}", "The nearest is `item`"),
        ("{from: tags, join: {id: word}}", "its `join` or `orderBy` cannot be run"),
        ("{from: items, orderBy: [nope]}", "`orderBy` names"),
        ("{from: items, where: nope}", "the `where` cannot be run"),
        ("{from: items, as: id}", "two columns would be called `id`"),
        ("{from: items, separator: ','}", "`separator` needs `value`"),
    ] {
        rig.job(&format!("tables: [{{from: orders, embed: [{embed}]}}]")).run().exited(2, &[words]);
    }
    assert_eq!(crate::rig::tree(rig.sink.folder.path()).len(), 0);
}

#[test]
fn a_child_that_is_emptied_between_two_attempts_fails_its_parent() {
    let rig = shop(Server::MariaDb, Server::Postgres15);
    rig.job("batchRows: 1, tables: [{from: orders, embed: [{from: items}]}]").crash_at("after-checkpoint:1");
    rig.source.sql("TRUNCATE items");
    rig.run().exited(1, &["altered or emptied"]);
}
