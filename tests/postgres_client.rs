//! Each way of logging in to PostgreSQL, and the turns of its protocol that a copy seldom takes.

use std::os::unix::fs::PermissionsExt;

use crate::rig::{Rig, Server, certificate};

/// The source's URL for another user. Users belong to the whole server, and outlive a test.
fn url_of(rig: &Rig, user: &str, password: &str, stored_as: &str) -> String {
    let password = password.replace('\'', "''");
    rig.source.sql(&format!(
        "SET password_encryption = '{stored_as}'; DROP ROLE IF EXISTS \"{user}\"; \
         CREATE ROLE \"{user}\" LOGIN PASSWORD '{password}'"
    ));
    rig.source.url.replace("tranche:secret", &user.replace('/', "%2F"))
}

on!(a_password_is_proven_in_each_way_and_from_each_place: Postgres15, Postgres18);
fn a_password_is_proven_in_each_way_and_from_each_place(server: Server) {
    let (rig, password) = (Rig::new(server, Server::Files), "it's 100% é/?#@");
    let file = rig.folder.path().join("passwords");
    std::fs::write(&file, format!("127.0.0.1:*:*:*:{password}\n")).unwrap();
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    for (user, stored_as) in [("by/scram", "scram-sha-256"), ("by_md5", "md5"), ("in_clear", "md5")] {
        let url = url_of(&rig, user, password, stored_as);
        let list = |url: &str, environment| rig.start_with(&["ls", url], &[environment]).wait();
        list(&url, ("PGPASSWORD", password)).succeeded();
        list(&format!("{url}?sslmode=disable"), ("PGPASSFILE", file.to_str().unwrap())).succeeded();
        list(&url, ("PGPASSWORD", "wrong")).exited(1, &["password authentication failed", "Check the user"]);
    }
}

#[test]
fn a_password_that_is_hashed_many_times_logs_in() {
    let rig = Rig::new(Server::Postgres18, Server::Files);
    rig.source.sql(
        "SET scram_iterations = 200000; SET password_encryption = 'scram-sha-256'; \
         DROP ROLE IF EXISTS careful; CREATE ROLE careful LOGIN PASSWORD 'secret'",
    );
    rig.tranche(&["ls", &rig.source.url.replace("tranche:", "careful:")]).succeeded();
}

on!(a_client_certificate_logs_in: Postgres15, Postgres18);
fn a_client_certificate_logs_in(server: Server) {
    let rig = Rig::new(server, Server::Files);
    let url = url_of(&rig, "client", "unused", "md5");
    let (pem, key) = (certificate("client.pem"), certificate("client.key"));
    rig.tranche(&["ls", &format!("{url}?sslcert={pem}&sslkey={key}")]).succeeded();
    let texts = [&pem, &key].map(|path| std::fs::read_to_string(path).unwrap());
    rig.start_with(&["ls", &url], &[("PGSSLCERT", &texts[0]), ("PGSSLKEY", &texts[1])]).wait().succeeded();
    let one_line = format!("Bag Attributes\n{}", texts[1].replace('\n', " "));
    let refused = rig.start_with(&["ls", &url], &[("PGSSLCERT", &pem), ("PGSSLKEY", &one_line)]).wait();
    assert!(refused.stderr.len() < 400, "{}", refused.stderr);
    refused.exited(2, &["PEM"]);
    rig.tranche(&["ls", &format!("{url}?sslcert={pem}")]).exited(2, &["`sslcert` and `sslkey` go together"]);
    rig.tranche(&["ls", &url]).exited(1, &["requires a valid client certificate"]);
}

#[test]
fn hostaddr_is_dialled_and_options_reach_the_server() {
    let rig = Rig::new(Server::Postgres15, Server::Files);
    rig.source.sql("CREATE SCHEMA aside; CREATE TABLE aside.hidden (id int)");
    let url = rig.source.url.replace("127.0.0.1", "nowhere.invalid");
    let listed = rig.tranche(&["ls", &format!("{url}?hostaddr=127.0.0.1&options=-csearch_path%3Daside")]);
    assert!(listed.stdout.contains("hidden") && !listed.stdout.contains("aside.hidden"), "{}", listed.stderr);
}

#[test]
fn a_load_goes_on_while_the_server_sends_more_notices_than_a_socket_holds() {
    let rig = Rig::new(Server::Postgres15, Server::Postgres15);
    rig.source.sql("CREATE TABLE t AS SELECT n AS id, repeat('x', 1000) AS body FROM generate_series(1, 4000) n");
    rig.sink.sql(
        "CREATE TABLE t (id int, body text); \
         CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE NOTICE '%', repeat('n', 20000); RETURN new; END$$; \
         CREATE TRIGGER tell BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION tell()",
    );
    rig.job("mode: insert_direct, tables: [{from: t, splitBy: id}]").run().succeeded();
    rig.assert_copied("t");
}

#[test]
fn a_hook_that_copies_from_the_client_fails_and_one_that_copies_to_it_passes() {
    let rig = Rig::new(Server::Postgres15, Server::Postgres15);
    rig.source.fill("t", 10);
    rig.sink.sql("CREATE TABLE other AS SELECT 1 AS id");
    rig.job("before: COPY other FROM STDIN").run().exited(1, &["`COPY FROM STDIN`"]);
    rig.job("before: COPY other TO STDOUT").run().succeeded();
    rig.assert_copied("t");
}
