//! Opens a connection as the URL, the environment and the password file say. sqlx reads those as libpq does.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tokio::net::UnixStream;
use tranche_common::address::Address;
use tranche_common::{Error, Result};

use super::wire::{Connection, encrypted};
use crate::socket::{self, Io};
use crate::tls::{self, Authority, Checks};

/// A pooler such as PgBouncer refuses most others.
const SETTINGS: [(&str, &str); 3] = [("client_encoding", "UTF8"), ("DateStyle", "ISO, MDY"), ("TimeZone", "UTC")];

fn options(address: &Address, host: &str, port: Option<u16>) -> Result<PgConnectOptions> {
    let mut url = url::Url::parse("postgres:///").map_err(|error| Error::failed(error.to_string()))?;
    let given = [("host", Some(host)), ("user", address.user.as_deref()), ("password", address.password.as_deref())];
    let given = given.into_iter().chain([("dbname", Some(address.path.as_str()))]);
    url.query_pairs_mut()
        .append_pair("application_name", "tranche")
        .extend_pairs(given.filter_map(|(key, value)| Some((key, value.filter(|value| !value.is_empty())?))))
        .extend_pairs(port.map(|port| ("port", port.to_string())))
        .extend_pairs(&address.options);
    PgConnectOptions::from_url(&url).map_err(|error| match error {
        sqlx::Error::Configuration(cause) => Error::invalid(cause.to_string()),
        other => Error::failed(other.to_string()),
    })
}

/// The password, `hostaddr` and the certificates, which sqlx shows only in a URL.
fn hidden(options: &PgConnectOptions) -> HashMap<String, String> {
    // It would not escape these two.
    let url = options.clone().username("user").host("host").to_url_lossy();
    let password = url.password().map(|password| ("password".into(), percent_decode_str(password).decode_utf8_lossy()));
    let pairs =
        url.query_pairs().map(|(key, value)| (key, value.strip_prefix("file: ").unwrap_or(&value).to_owned().into()));
    pairs.chain(password).map(|(key, value)| (key.into_owned(), value.into_owned())).collect()
}

/// `near` is the folder of a socket that leads to the host.
pub async fn dial(address: &Address, host: String, port: Option<u16>, near: Option<String>) -> Result<Connection> {
    let options = options(address, &host, port)?;
    let hidden = hidden(&options);
    let given = |key: &str| hidden.get(key).map(String::as_str);
    let (host, port) = (options.get_host().trim_matches(['[', ']']), options.get_port());
    let folder = near.as_ref().map(Path::new).or(options.get_socket().map(Path::new));
    let unreachable = |error: std::io::Error| Error::passing(error.to_string());
    let mut stream: Box<dyn Io> = match folder.or(host.starts_with('/').then(|| Path::new(host))) {
        Some(folder) => {
            Box::new(UnixStream::connect(folder.join(format!(".s.PGSQL.{port}"))).await.map_err(unreachable)?)
        }
        None => Box::new(socket::dial((given("hostaddr").unwrap_or(host), port)).await.map_err(unreachable)?),
    };
    // As in libpq, an authority that is named is checked.
    let names_authority = address.options.iter().any(|(key, _)| key == "sslrootcert");
    let tls = match options.get_ssl_mode() {
        PgSslMode::Disable => None,
        PgSslMode::Allow | PgSslMode::Prefer => Some((Checks::Nothing, false)),
        PgSslMode::Require if !names_authority => Some((Checks::Nothing, true)),
        PgSslMode::Require | PgSslMode::VerifyCa => Some((Checks::Authority, true)),
        PgSslMode::VerifyFull => Some((Checks::AuthorityAndName, true)),
    };
    if let Some((checks, is_required)) = tls {
        let connector = || {
            let authorities: Vec<_> =
                given("sslrootcert").map(Authority::Pem).into_iter().chain([Authority::System]).collect();
            if given("sslcert").is_some() != given("sslkey").is_some() {
                return Err(Error::invalid("`sslcert` and `sslkey` go together"));
            }
            Ok(Arc::new(tls::config(checks, &authorities, given("sslcert").zip(given("sslkey")))?).into())
        };
        stream = encrypted(stream, host, is_required, connector).await?;
    }
    let chosen = [
        ("database", options.get_database()),
        ("application_name", options.get_application_name()),
        ("options", options.get_options()),
    ];
    let settings: Vec<_> = chosen.into_iter().filter_map(|(key, value)| Some((key, value?))).chain(SETTINGS).collect();
    Connection::log_in(stream, options.get_username(), given("password").unwrap_or_default(), &settings).await
}
