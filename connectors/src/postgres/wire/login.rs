//! From an open socket to a connection that takes statements.

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsConnector;
use tranche_common::{Error, Result};

use super::messages::{Messages, broken, garbled, tls_failed};
use super::{Connection, scram};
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
                    if !body.mechanisms().any(|name| Ok(name == scram::NAME)).map_err(|_| garbled())? {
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
        let opening = scram::opening(&uuid::Uuid::new_v4().simple().to_string());
        self.messages.queue(|out| frontend::sasl_initial_response(scram::NAME, opening.as_bytes(), out))?;
        let Message::AuthenticationSaslContinue(challenge) = self.next().await? else { return Err(garbled()) };
        let (reply, expected) = scram::reply(&opening, challenge.data(), password).ok_or_else(|| {
            Error::failed("the server's SCRAM challenge is malformed, or has over 10 million iterations")
        })?;
        self.messages.queue(|out| frontend::sasl_response(reply.as_bytes(), out))?;
        match self.next().await? {
            Message::AuthenticationSaslFinal(proof) if proof.data() == expected.as_bytes() => Ok(()),
            _ => Err(Error::denied("the server did not prove that it knows the password")),
        }
    }
}
