//! Connections and their errors.

use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use mysql_async::prelude::Queryable;
use mysql_async::{ClientIdentity, Conn, DriverError, IoError, OptsBuilder, SslOpts, Value};
use tranche_common::address::Address;
use tranche_common::{Error, ErrorKind, Result};

use super::MySql;
use crate::sql::{Intent, Row, Session, first_host};
use crate::tunnel::Socket;

const PORT: u16 = 3306;

/// Not strict, since `LOAD DATA LOCAL` cannot be: every write checks the server's warnings instead.
const WRITING_MODE: &str = "NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES,NO_ENGINE_SUBSTITUTION";
/// These would pad values, or refuse a stored date as a range's bound.
const NOT_FOR_READING: [&str; 5] =
    ["PAD_CHAR_TO_FULL_LENGTH", "NO_ZERO_DATE", "NO_ZERO_IN_DATE", "TRADITIONAL", "EMPTY_STRING_IS_NULL"];

pub fn failed(error: mysql_async::Error) -> Error {
    use mysql_async::Error::{Driver, Io, Server};
    let server = match error {
        Server(server) => server,
        Io(IoError::Io(cause)) if cause.kind() != std::io::ErrorKind::InvalidData => {
            return Error::passing(cause.to_string());
        }
        Driver(DriverError::ConnectionClosed | DriverError::PacketOutOfOrder) => {
            return Error::passing("the connection was closed");
        }
        Io(cause) => {
            return Error::failed(format!("TLS failed: {cause}")).advise("`ssl-mode` and `ssl-ca` say what is checked");
        }
        other => return Error::failed(other.to_string()),
    };
    let kind = match (server.code, server.state.get(..2).unwrap_or_default()) {
        (1044 | 1045 | 1142 | 1143 | 1227 | 1290 | 1370 | 1698 | 3159, _) | (_, "28") => ErrorKind::Denied,
        (1040 | 1053 | 1203 | 1205 | 1213 | 1226 | 1317 | 1927 | 4031, _) => ErrorKind::Passing,
        (1153, _) => ErrorKind::Failed,
        (1412, _) => ErrorKind::Changed,
        (1265 | 1366 | 1416 | 1526 | 3819, _) | (_, "22" | "23" | "45") => ErrorKind::Data,
        (_, "08" | "40" | "70") => ErrorKind::Passing,
        (_, "3D" | "42") => ErrorKind::Invalid,
        _ => ErrorKind::Failed,
    };
    let error = Error::new(kind, format!("{} (error {})", server.message, server.code));
    match server.code {
        1114 | 1021 => error.advise("Make room on the server's disk"),
        _ => error,
    }
}

/// The options of the `mysql` client, in any of the spellings that its drivers use.
async fn connect(address: &Address, host: String, port: Option<u16>, near: Option<String>) -> Result<Conn> {
    let near = near.and_then(|near| near.parse::<std::net::SocketAddr>().ok());
    let mut options = OptsBuilder::default()
        .ip_or_hostname(if host.is_empty() { "localhost".to_owned() } else { host })
        .resolved_ips(near.map(|near| vec![near.ip()]))
        .tcp_port(near.map(|near| near.port()).or(port).unwrap_or(PORT))
        .user(address.user.clone())
        .pass(address.password.clone().or_else(|| std::env::var("MYSQL_PWD").ok()))
        .db_name(Some(&address.path).filter(|name| !name.is_empty()))
        .prefer_socket(false)
        .client_found_rows(true)
        .max_allowed_packet(Some(1 << 30))
        .tcp_keepalive(Some(Duration::from_secs(30)));
    let (mut mode, mut authority, mut certificate, mut key) = (None, None, None, None);
    for (name, value) in &address.options {
        match name.to_lowercase().replace(['-', '_'], "").as_str() {
            "sslmode" => mode = Some(value.to_lowercase().replace(['-', '_'], "")),
            "sslca" | "sslrootcert" => authority = Some(PathBuf::from(value)),
            "sslcert" => certificate = Some(PathBuf::from(value)),
            "sslkey" => key = Some(PathBuf::from(value)),
            "socket" => options = options.socket(Some(value)),
            "user" => options = options.user(Some(value)),
            "password" => options = options.pass(Some(value)),
            // Passing over one of these could leave the connection less safe than was asked for.
            other if other.contains("ssl") || other.contains("tls") => {
                return Err(Error::invalid(format!(
                    "`{name}` is not known. TLS is set by ssl-mode, ssl-ca, ssl-cert and ssl-key"
                )));
            }
            _ => {}
        }
    }
    // One file may hold both.
    let key = key.or(certificate.clone());
    let identity = certificate.zip(key).map(|(certificate, key)| ClientIdentity::new(certificate.into(), key.into()));
    let mode = mode.unwrap_or_else(|| if authority.is_some() { "verifyca" } else { "preferred" }.to_owned());
    let tls = SslOpts::default().with_client_identity(identity).with_disable_built_in_roots(authority.is_some());
    let tls = tls.with_root_certs(authority.into_iter().map(Into::into).collect());
    let tls = match mode.as_str() {
        "disabled" | "disable" => None,
        "preferred" | "prefer" | "required" | "require" => Some(tls.with_danger_accept_invalid_certs(true)),
        "verifyca" => Some(tls.with_danger_skip_domain_validation(true)),
        "verifyidentity" | "verifyfull" => Some(tls),
        _ => {
            return Err(Error::invalid("`ssl-mode` takes DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY"));
        }
    };
    match Conn::new(options.clone().ssl_opts(tls.clone())).await {
        // The driver passes over a wrong name only if rustls's message holds this word, which it does as the name.
        Err(error) if mode == "verifyca" && error.to_string().contains("not valid for name") => {
            let tls = tls.map(|tls| tls.with_danger_tls_hostname_override(Some("NotValidForName")));
            Conn::new(options.ssl_opts(tls)).await
        }
        Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer)) if mode.starts_with("prefer") => {
            Conn::new(options).await
        }
        connected => connected,
    }
    .map_err(failed)
}

fn as_text(row: mysql_async::Row) -> Row {
    let values = row.unwrap().into_iter().map(|value| match value {
        Value::NULL => None,
        Value::Bytes(bytes) => Some(String::from_utf8_lossy(&bytes).into_owned()),
        other => Some(other.as_sql(true)),
    });
    Row(values.collect())
}

#[async_trait]
impl Session for MySql {
    const QUOTE: char = '`';

    async fn connect(address: &Address, intent: Intent) -> Result<Self> {
        let connect = |host, port, near| connect(address, host, port, near);
        let mut connection = first_host(address, (PORT, Socket::Loopback), connect).await?;
        let facts = "SELECT VERSION(), DATABASE(), @@sql_mode, @@local_infile + 0, @@max_allowed_packet";
        let facts = connection.query_first(facts).await.map_err(failed)?.map_or(Row(Vec::new()), as_text);
        // A `where` must mean what it means to its author, so a reader keeps the server's dialect.
        let own_mode = facts.text(2).split(',').filter(|flag| !flag.is_empty() && !NOT_FOR_READING.contains(flag));
        let reading_mode = own_mode.chain(["ALLOW_INVALID_DATES"]).collect::<Vec<_>>().join(",");
        let mut session = Self {
            connection,
            engine: if facts.text(0).contains("MariaDB") { "mariadb" } else { "mysql" },
            database: facts.optional(1).map(str::to_owned),
            sql_mode: if intent == Intent::Read { reading_mode } else { WRITING_MODE.to_owned() },
            collations: Vec::new(),
            loads_files: facts.number(3) == Some(1),
            max_packet: facts.number(4).unwrap_or(1 << 20) as usize,
        };
        let settings = format!(
            "SET NAMES utf8mb4; SET sql_mode = '{}', time_zone = '+00:00', autocommit = 1, sql_notes = 1, sql_safe_updates = 0, \
             sql_select_limit = 18446744073709551615, sql_quote_show_create = 1, max_sort_length = 16384, \
             net_read_timeout = 3600, net_write_timeout = 3600, wait_timeout = 86400",
            session.sql_mode,
        );
        session.execute(&settings).await?;
        Ok(session)
    }

    async fn execute(&mut self, sql: &str) -> Result<u64> {
        self.connection.query_drop(sql).await.map_err(failed)?;
        Ok(self.connection.affected_rows())
    }

    async fn query(&mut self, sql: &str, parameters: &[&str]) -> Result<Vec<Row>> {
        let rows = match parameters {
            [] => self.connection.query(sql).await,
            _ => self.connection.exec(sql, parameters.to_vec()).await,
        };
        Ok(rows.map_err(failed)?.into_iter().map(as_text).collect())
    }

    async fn database_id(&mut self) -> Result<String> {
        let sql = "SELECT CONCAT_WS(' ', 'mysql', @@hostname, @@port, @@datadir, @@server_id)";
        Ok(self.value(sql, &[]).await?.unwrap_or_default())
    }

    /// For connections that write, whose `sql_mode` is known.
    fn literal(text: &str) -> String {
        Value::from(text).as_sql(false)
    }
}

impl MySql {
    /// Runs a statement that may be refused without harm. Gives the server's refusal.
    pub async fn attempt(&mut self, sql: &str) -> Result<Option<Error>> {
        match self.execute(sql).await {
            Err(error) if error.kind == ErrorKind::Passing => Err(error),
            outcome => Ok(outcome.err()),
        }
    }
}
