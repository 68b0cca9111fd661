//! TLS that checks as much of the server's certificate as the URL asks.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_rustls::rustls;
use tranche_common::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Checks {
    Nothing,
    Authority,
    AuthorityAndName,
}

#[derive(Debug)]
struct Verifier {
    checks: Checks,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.checks >= Checks::Authority {
            let certificate = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&certificate, &self.roots, chain, now, self.algorithms.all)?;
            if self.checks == Checks::AuthorityAndName {
                verify_server_name(&certificate, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.unless_unchecked(|| verify_tls12_signature(message, certificate, signed, &self.algorithms))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.unless_unchecked(|| verify_tls13_signature(message, certificate, signed, &self.algorithms))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

impl Verifier {
    /// Older servers make themselves certificates of version 1, which rustls cannot even parse.
    fn unless_unchecked<E>(
        &self,
        check: impl FnOnce() -> Result<HandshakeSignatureValid, E>,
    ) -> Result<HandshakeSignatureValid, E> {
        if self.checks == Checks::Nothing { Ok(HandshakeSignatureValid::assertion()) } else { check() }
    }
}

/// The build holds two providers, so a library that takes the process's own must be told which that is.
pub fn choose_provider() {
    #[allow(deprecated, reason = "the database drivers use ring too")]
    let _ = ring::default_provider().install_default();
}

/// Whose signature makes a certificate good.
pub enum Authority<'a> {
    System,
    Pem(&'a str),
}

impl<'a> From<Option<&'a str>> for Authority<'a> {
    fn from(named: Option<&'a str>) -> Self {
        named.map_or(Self::System, Self::Pem)
    }
}

/// `pem` is a file's path, or else its text.
fn read_pem<T: PemObject>(pem: &str) -> Result<Vec<T>> {
    if pem.contains("-----BEGIN") {
        // The library's error would quote a line of the key.
        let items = T::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>();
        return items.map_err(|_| {
            Error::invalid("a certificate or key that is given as text is not PEM. Keep its line breaks")
        });
    }
    let items = T::pem_file_iter(pem).and_then(Iterator::collect);
    items.map_err(|error| Error::invalid(format!("cannot read {pem} as PEM: {error}")))
}

/// `identity` is a certificate and its key.
pub fn config(checks: Checks, authorities: &[Authority], identity: Option<(&str, &str)>) -> Result<ClientConfig> {
    let failed = |error| Error::invalid(format!("cannot set up TLS: {error}"));
    let mut roots = RootCertStore::empty();
    for authority in authorities.iter().filter(|_| checks >= Checks::Authority) {
        roots.add_parsable_certificates(match authority {
            Authority::System => rustls_native_certs::load_native_certs().certs,
            Authority::Pem(pem) => read_pem(pem)?,
        });
    }
    #[allow(deprecated, reason = "the other drivers use ring too")]
    let provider = Arc::new(ring::default_provider());
    let verifier = Arc::new(Verifier { checks, roots, algorithms: provider.signature_verification_algorithms });
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().map_err(failed)?;
    let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
    Ok(match identity {
        Some((certificate, key)) => {
            let key = read_pem::<PrivateKeyDer>(key)?.into_iter().next();
            let key = key.ok_or_else(|| Error::invalid("the client certificate needs its unencrypted key as PEM"))?;
            builder.with_client_auth_cert(read_pem(certificate)?, key).map_err(failed)?
        }
        None => builder.with_no_client_auth(),
    })
}
