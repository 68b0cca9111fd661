//! From an open socket to a connection that takes statements.

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsConnector;
use tranche_common::{Error, Result};

use super::Connection;
use super::messages::{Messages, broken, garbled, tls_failed};
use crate::socket::Io;

/// Asks the server for TLS. `connector` is called only if it agrees.
pub async fn encrypted(
    mut stream: Box<dyn Io>,
    host: &str,
    is_required: bool,
    connector: impl FnOnce() -> Result<TlsConnector>,
) -> Result<Box<dyn Io>> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    stream.write_all(&request).await.map_err(broken)?;
    // One byte alone is read, so that none that came in the clear can pass for an encrypted one.
    match stream.read_u8().await.map_err(broken)? {
        b'S' => {
            let name = host.to_owned().try_into().map_err(tls_failed)?;
            Ok(Box::new(connector()?.connect(name, stream).await.map_err(broken)?))
        }
        b'N' if is_required => Err(tls_failed("the server does not offer it")),
        b'N' => Ok(stream),
        _ => Err(garbled()),
    }
}

fn unknown_method() -> Error {
    Error::denied("the server asks for a way of logging in that is not known")
        .advise("Tranche takes scram-sha-256, md5, password, cert, peer and trust")
}

impl Connection {
    pub async fn log_in(stream: Box<dyn Io>, user: &str, password: &str, settings: &[(&str, &str)]) -> Result<Self> {
        let mut connection = Self { messages: Messages::new(stream), unanswered: 1, is_loading: false, version: 0 };
        let settings = [("user", user)].into_iter().chain(settings.iter().copied());
        connection.messages.queue(|out| frontend::startup_message(settings, out))?;
        loop {
            let proof = match connection.next().await? {
                Message::ReadyForQuery(_) => return Ok(connection),
                Message::AuthenticationOk | Message::BackendKeyData(_) => continue,
                Message::AuthenticationCleartextPassword => password.to_owned(),
                Message::AuthenticationMd5Password(body) => md5_hash(user.as_bytes(), password.as_bytes(), body.salt()),
                Message::AuthenticationSasl(body) => {
                    if !body.mechanisms().any(|name| Ok(name == SCRAM_SHA_256)).map_err(|_| garbled())? {
                        return Err(unknown_method());
                    }
                    connection.scram(password).await?;
                    continue;
                }
                Message::AuthenticationGss | Message::AuthenticationSspi => return Err(unknown_method()),
                _ => return Err(garbled()),
            };
            connection.messages.queue(|out| frontend::password_message(proof.as_bytes(), out))?;
        }
    }

    async fn scram(&mut self, password: &str) -> Result<()> {
        let unproven = |error| Error::denied(format!("the server did not prove that it knows the password: {error}"));
        let mut scram = ScramSha256::new(password.as_bytes(), ChannelBinding::unsupported());
        self.messages.queue(|out| frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out))?;
        let Message::AuthenticationSaslContinue(body) = self.next().await? else { return Err(garbled()) };
        scram.update(body.data()).map_err(unproven)?;
        self.messages.queue(|out| frontend::sasl_response(scram.message(), out))?;
        let Message::AuthenticationSaslFinal(body) = self.next().await? else { return Err(garbled()) };
        scram.finish(body.data()).map_err(unproven)
    }
}
