//! Connections and their errors.

use std::net::SocketAddr;

use async_trait::async_trait;
use tokio::net::UnixStream;
use tranche_common::address::Address;
use tranche_common::range::KeyPart;
use tranche_common::{Error, ErrorKind, Result};

use super::wire::{Cell, Connection, Login, Tls};
use super::{MySql, read};
use crate::socket::dial;
use crate::sql::{Intent, Row, Session, first_host};
use crate::tls::{self, Checks};
use crate::tunnel::Socket;

const PORT: u16 = 3306;
pub const MAKE_ROOM: &str = "Make room on the server's disk";

/// Not strict, since `LOAD DATA LOCAL` cannot be: every write checks the server's warnings instead.
const WRITING_MODE: &str = "NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES,NO_ENGINE_SUBSTITUTION";
/// These would pad values, or refuse a stored date as a range's bound.
const NOT_FOR_READING: [&str; 5] =
    ["PAD_CHAR_TO_FULL_LENGTH", "NO_ZERO_DATE", "NO_ZERO_IN_DATE", "TRADITIONAL", "EMPTY_STRING_IS_NULL"];

pub fn refused(code: u16, state: &str, message: &str) -> Error {
    let kind = match (code, state.get(..2).unwrap_or_default()) {
        (1044 | 1045 | 1142 | 1143 | 1227 | 1290 | 1370 | 1698 | 3159, _) | (_, "28") => ErrorKind::Denied,
        (1040 | 1053 | 1203 | 1205 | 1213 | 1226 | 1317 | 1927 | 4031, _) => ErrorKind::Passing,
        (1153, _) => ErrorKind::Failed,
        (1412, _) => ErrorKind::Changed,
        (1265 | 1366 | 1416 | 1526 | 3819, _) | (_, "22" | "23" | "45") => ErrorKind::Data,
        (_, "08" | "40" | "70") => ErrorKind::Passing,
        (_, "3D" | "42") => ErrorKind::Invalid,
        _ => ErrorKind::Failed,
    };
    let error = Error::new(kind, format!("{message} (error {code})"));
    match code {
        1114 | 1021 => error.advise(MAKE_ROOM),
        _ => error,
    }
}

/// The options of the `mysql` client, in any of the spellings that its drivers use.
async fn connect(address: &Address, host: String, port: Option<u16>, near: Option<String>) -> Result<Connection> {
    let environment = std::env::var("MYSQL_PWD").ok();
    let mut login = Login {
        host: if host.is_empty() { "localhost" } else { &host },
        user: address.user.as_deref(),
        password: address.password.as_deref().or(environment.as_deref()),
        database: Some(&address.path[..]).filter(|name| !name.is_empty()),
        tls: None,
    };
    let (mut mode, mut authority, mut certificate, mut key, mut socket) = (None, None, None, None, None);
    for (name, value) in &address.options {
        match name.to_lowercase().replace(['-', '_'], "").as_str() {
            "sslmode" => mode = Some(value.to_lowercase().replace(['-', '_'], "")),
            "sslca" | "sslrootcert" => authority = Some(&value[..]),
            "sslcert" => certificate = Some(&value[..]),
            "sslkey" => key = Some(&value[..]),
            "socket" => socket = Some(value),
            "user" => login.user = Some(value),
            "password" => login.password = Some(value),
            // Passing over one of these could leave the connection less safe than was asked for.
            other if other.contains("ssl") || other.contains("tls") => {
                return Err(Error::invalid(format!(
                    "`{name}` is not known. TLS is set by ssl-mode, ssl-ca, ssl-cert and ssl-key"
                )));
            }
            _ => {}
        }
    }
    let mode = mode.as_deref().unwrap_or(if authority.is_some() { "verifyca" } else { "preferred" });
    let checks = match mode {
        "disabled" | "disable" => None,
        "preferred" | "prefer" | "required" | "require" => Some(Checks::Nothing),
        "verifyca" => Some(Checks::Authority),
        "verifyidentity" | "verifyfull" => Some(Checks::AuthorityAndName),
        _ => {
            return Err(Error::invalid("`ssl-mode` takes DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY"));
        }
    };
    // One file may hold both.
    let identity = certificate.zip(key.or(certificate));
    let config = checks.map(|checks| tls::config(checks, &[authority.into()], identity)).transpose()?;
    login.tls = config
        .map(|config| Tls { connector: std::sync::Arc::new(config).into(), is_required: !mode.starts_with("prefer") });

    let unreachable = |error: std::io::Error| Error::passing(error.to_string());
    let stream = match (near.and_then(|near| near.parse::<SocketAddr>().ok()), socket) {
        (Some(near), _) => dial(near).await,
        (None, Some(socket)) => return login.over(UnixStream::connect(socket).await.map_err(unreachable)?, true).await,
        (None, None) => dial((login.host, port.unwrap_or(PORT))).await,
    };
    login.over(stream.map_err(unreachable)?, false).await
}

#[async_trait]
impl Session for MySql {
    const QUOTE: char = '`';

    async fn connect(address: &Address, intent: Intent) -> Result<Self> {
        let connect = |host, port, near| connect(address, host, port, near);
        let mut connection = first_host(address, (PORT, Socket::Loopback), connect).await?;
        let facts = "SELECT VERSION(), DATABASE(), @@sql_mode, @@local_infile + 0, @@max_allowed_packet";
        let facts = connection.query(facts).await?.pop().unwrap_or(Row(Vec::new()));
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
        self.connection.execute(sql).await
    }

    async fn query(&mut self, sql: &str, parameters: &[&str]) -> Result<Vec<Row>> {
        if parameters.is_empty() {
            return self.connection.query(sql).await;
        }
        let parameters: Vec<_> = parameters.iter().map(|text| Some(KeyPart::Text(text.to_string()))).collect();
        let as_text = |cell: Cell| match cell {
            Cell::Null => None,
            Cell::Bytes(bytes) => Some(String::from_utf8_lossy(bytes).into_owned()),
            other => Some(read::key_part(other).to_string()),
        };
        Ok(self.connection.fetch(sql, &parameters, as_text).await?.1.into_iter().map(Row).collect())
    }

    async fn database_id(&mut self) -> Result<String> {
        let sql = "SELECT CONCAT_WS(' ', 'mysql', @@hostname, @@port, @@datadir, @@server_id)";
        Ok(self.value(sql, &[]).await?.unwrap_or_default())
    }

    /// For connections that write, whose `sql_mode` is known.
    fn literal(text: &str) -> String {
        mysql_common::Value::from(text).as_sql(false)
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
