//! Connections and their errors.

use async_trait::async_trait;
use futures::TryStreamExt;
use sqlx::postgres::{PgConnectOptions, PgDatabaseError, PgSslMode};
use sqlx::{AssertSqlSafe, Column as _, ConnectOptions, Either, PgConnection, Row as _};
use tranche_common::address::Address;
use tranche_common::schema::TableName;
use tranche_common::{Error, ErrorKind, Result};

use super::Postgres;
use crate::sql::{Intent, Row, Session, first_host, join};
use crate::tunnel::Socket;

/// Names the column of the row that ends the answers to deferred statements.
const DIVIDER: &str = "_tranche_divider";

pub fn failed(error: sqlx::Error) -> Error {
    let Some(server) = error.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>()) else {
        return match error {
            sqlx::Error::Io(cause) if cause.kind() == std::io::ErrorKind::InvalidData => tls_failed(&cause),
            sqlx::Error::Tls(cause) => tls_failed(&cause),
            sqlx::Error::Io(cause) => Error::passing(cause.to_string()),
            sqlx::Error::Protocol(cause) => Error::passing(cause),
            sqlx::Error::Configuration(cause) => Error::invalid(cause.to_string()),
            other => Error::failed(other.to_string()),
        };
    };
    let code = server.code();
    let kind = match (code.get(..2).unwrap_or_default(), code) {
        (_, "57014") if server.message().contains("timeout") => ErrorKind::Failed,
        ("08" | "40" | "57", _) | (_, "53300" | "55P03" | "25P03" | "25P04") => ErrorKind::Passing,
        ("28", _) | (_, "42501" | "25006") => ErrorKind::Denied,
        ("21" | "22" | "23", _) | (_, "54000" | "P0001") => ErrorKind::Data,
        ("3D" | "3F" | "42", _) => ErrorKind::Invalid,
        _ => ErrorKind::Failed,
    };
    // Only a failed `COPY` knows the column, and tells it in its context.
    let column = server.r#where().and_then(|context| context.split_once(", column ")?.1.split([':', '\n']).next());
    let column = column.map(|column| format!("column `{column}`: ")).unwrap_or_default();
    let detail = server.detail().map(|detail| format!(": {:.300}", detail.trim_end_matches('.'))).unwrap_or_default();
    let error = Error::new(kind, format!("{column}{}{detail} (SQLSTATE {code})", server.message()));
    match code {
        "57014" if kind == ErrorKind::Failed => {
            error.advise("Lower `batchRows`, or raise the server's statement_timeout")
        }
        "53100" => error.advise("Make room on the server's disk"),
        _ => error,
    }
}

/// Whether [`failed`] made the error of this code, or of one in this class.
pub fn has_state(error: &Error, start: &str) -> bool {
    error.message.rsplit_once("(SQLSTATE ").is_some_and(|(_, code)| code.starts_with(start))
}

fn tls_failed(cause: &dyn std::fmt::Display) -> Error {
    Error::failed(format!("TLS failed: {cause}")).advise("`sslmode` and `sslrootcert` say what is checked")
}

fn options(address: &Address, host: &str, port: Option<u16>) -> Result<PgConnectOptions> {
    let mut url = url::Url::parse("postgres:///").map_err(|error| Error::failed(error.to_string()))?;
    let given = [("host", Some(host)), ("user", address.user.as_deref()), ("password", address.password.as_deref())];
    let given = given.into_iter().chain([("dbname", Some(address.path.as_str()))]);
    url.query_pairs_mut()
        .append_pair("application_name", "tranche")
        .extend_pairs(given.filter_map(|(key, value)| Some((key, value.filter(|value| !value.is_empty())?))))
        .extend_pairs(port.map(|port| ("port", port.to_string())))
        .extend_pairs(&address.options);
    let options = PgConnectOptions::from_url(&url).map_err(failed)?.disable_statement_logging();
    // As in libpq, an authority that is named is checked.
    let names_authority = address.options.iter().any(|(key, _)| key == "sslrootcert");
    Ok(match options.get_ssl_mode() {
        PgSslMode::Require if names_authority => options.ssl_mode(PgSslMode::VerifyCa),
        PgSslMode::Allow => options.ssl_mode(PgSslMode::Prefer),
        _ => options,
    })
}

#[async_trait]
impl Session for Postgres {
    async fn connect(address: &Address, _intent: Intent) -> Result<Self> {
        let connect = |host: String, port, near: Option<String>| async move {
            near.into_iter()
                .fold(options(address, &host, port)?, PgConnectOptions::socket)
                .connect()
                .await
                .map_err(failed)
        };
        Ok(Self {
            connection: first_host(address, (5432, Socket::PostgresFolder), connect).await?,
            in_transaction: false,
            deferred: String::new(),
            joins_snapshot: false,
            database_id: None,
            foreseen: Default::default(),
        })
    }

    async fn execute(&mut self, sql: &str) -> Result<u64> {
        self.run(sql, false).await.map(|(count, _)| count)
    }

    async fn defer(&mut self, sql: &str) -> Result<()> {
        self.deferred.extend([sql, "; "]);
        Ok(())
    }

    async fn catch_up(&mut self) -> Result<()> {
        let deferred = std::mem::take(&mut self.deferred);
        if deferred.is_empty() { Ok(()) } else { self.execute(&deferred).await.map(drop) }
    }

    /// Binding the parameters would take a round trip of its own.
    async fn query(&mut self, sql: &str, parameters: &[&str]) -> Result<Vec<Row>> {
        self.run(&filled(sql, parameters), true).await.map(|(_, rows)| rows)
    }

    async fn database_id(&mut self) -> Result<String> {
        if self.database_id.is_none() {
            self.current_schema().await?;
        }
        Ok(self.database_id.clone().unwrap_or_default())
    }

    /// The server takes far longer to plan the catalog's query than to run it for one more table.
    async fn look_ahead(&mut self, names: &[&TableName]) -> Result<()> {
        if names.len() > 1 {
            self.foreseen = names.iter().map(|name| (*name).clone()).zip(self.find_tables(names).await?).collect();
        }
        Ok(())
    }

    fn is_reusable(&self) -> bool {
        self.foreseen.is_empty()
    }

    fn from_hex(digits: &str) -> String {
        format!("decode('{digits}', 'hex')")
    }

    /// This form reads the same whatever `standard_conforming_strings` is.
    fn literal(text: &str) -> String {
        let quoted = format!("'{}'", text.replace('\'', "''"));
        if text.contains('\\') { format!("E{}", quoted.replace('\\', "\\\\")) } else { quoted }
    }
}

/// With a literal for each `$1` and `$2`. SQL that has parameters holds no text of the user's.
fn filled(sql: &str, parameters: &[&str]) -> String {
    let mut parts = sql.split('$');
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |filled, part| {
        let number = part.get(..1).and_then(|digit| digit.parse::<usize>().ok());
        match number.and_then(|number| parameters.get(number.checked_sub(1)?)) {
            Some(parameter) => format!("{filled}({}::text){}", Postgres::literal(parameter), &part[1..]),
            None => filled + "$" + part,
        }
    })
}

impl Postgres {
    /// Sends `sql` behind what was deferred. Gives the number of rows that it matched, and those that it gave.
    async fn run(&mut self, sql: &str, keeps_rows: bool) -> Result<(u64, Vec<Row>)> {
        let (ahead, joins_snapshot) = (std::mem::take(&mut self.deferred), std::mem::take(&mut self.joins_snapshot));
        let failed_ahead = |error| match failed(error) {
            error if joins_snapshot && error.kind != ErrorKind::Passing => {
                Error { kind: ErrorKind::SnapshotLost, ..error }
            }
            error => error,
        };
        let script = if ahead.is_empty() { sql.to_owned() } else { format!("{ahead}SELECT NULL AS {DIVIDER}; {sql}") };
        let mut answers = sqlx::raw_sql(AssertSqlSafe(script)).fetch_many(&mut self.connection);
        while !ahead.is_empty()
            && let Some(answer) = answers.try_next().await.map_err(failed_ahead)?
        {
            if answer.right().is_some_and(|row| row.columns().iter().any(|column| column.name() == DIVIDER)) {
                answers.try_next().await.map_err(failed)?;
                break;
            }
        }
        let (mut count, mut rows) = (0, Vec::new());
        while let Some(answer) = answers.try_next().await.map_err(failed)? {
            match answer {
                Either::Left(ending) => count += ending.rows_affected(),
                Either::Right(row) if keeps_rows => {
                    let values = (0..row.len()).map(|index| row.try_get_unchecked(index).map_err(failed));
                    rows.push(Row(values.collect::<Result<_>>()?));
                }
                Either::Right(_) => {}
            }
        }
        Ok((count, rows))
    }

    /// For `COPY` and prepared statements, which take nothing along.
    pub async fn driver(&mut self) -> Result<&mut PgConnection> {
        self.catch_up().await?;
        Ok(&mut self.connection)
    }

    /// Learns the database's id in the same round trip.
    pub async fn current_schema(&mut self) -> Result<Option<String>> {
        let sql = "SELECT current_schema(), \
                   concat_ws(' ', 'postgres', extract(epoch FROM pg_postmaster_start_time()), current_database())";
        let mut values = self.query(sql, &[]).await?.into_iter().flat_map(|row| row.0);
        let schema = values.next().flatten();
        self.database_id = values.next().flatten();
        Ok(schema)
    }

    pub fn version(&self) -> u32 {
        self.connection.server_version_num().unwrap_or_default() / 10_000
    }

    /// Runs a statement inside the open transaction, which survives its failure. Gives the server's refusal.
    pub async fn attempt(&mut self, sql: &str) -> Result<Option<Error>> {
        match self.execute(&format!("SAVEPOINT attempt; {sql}\n; RELEASE attempt")).await {
            Ok(_) => Ok(None),
            Err(error) if error.kind == ErrorKind::Passing => Err(error),
            Err(error) => match self.execute("ROLLBACK TO attempt; RELEASE attempt").await {
                Ok(_) => Ok(Some(error)),
                Err(later) if later.kind == ErrorKind::Passing => Err(later),
                // The savepoint was never reached.
                Err(_) => Err(error),
            },
        }
    }

    /// Queries the catalog with no search path, so that every name in the answer has its schema.
    pub async fn catalog<T: serde::de::DeserializeOwned + Send>(&mut self, sql: &str, parameter: &str) -> Result<T> {
        let (start, end) = match self.in_transaction {
            true => ("SAVEPOINT catalog", "ROLLBACK TO catalog; RELEASE catalog"),
            false => ("BEGIN", "COMMIT"),
        };
        // All in one round trip. The comments are left out, where a line break in the literal would end one.
        let code = join(sql.lines().filter(|line| !line.trim_start().starts_with("--")), "\n", str::to_owned);
        let script = format!("{start}; {}; SET LOCAL search_path = pg_catalog; {code}\n; {end}", super::PINNED);
        self.json(&script, &[parameter]).await
    }
}

#[cfg(test)]
mod tests {
    use super::filled;

    #[test]
    fn a_parameter_stays_text_whatever_it_holds() {
        assert_eq!(filled("f($2, $1)$", &["it's $2", "a\\b"]), r"f((E'a\\b'::text), ('it''s $2'::text))$");
        assert_eq!(filled("SELECT \"$1\", $$é$$", &[]), "SELECT \"$1\", $$é$$");
    }
}
