//! From an address to a session that is ready for a query.

use cdc_core::{Error, Result};
use cdc_wire::malformed;
use postgres_protocol::authentication::{
    md5_hash,
    sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256},
};
use sha2::{Digest, Sha256, Sha384, Sha512};

use super::{
    Connection, Purpose, code,
    dial::{Dialled, dial},
    error_code,
    messages::{self, not_postgres},
    options::{Address, Options, Wish},
    server_error,
};
use crate::wire::Reader;

const PROTOCOL_3_0: u32 = 3 << 16;

mod request {
    pub(super) const NOTHING_MORE: u32 = 0;
    pub(super) const CLEAR_PASSWORD: u32 = 3;
    pub(super) const MD5_PASSWORD: u32 = 5;
    pub(super) const SASL: u32 = 10;
    pub(super) const SASL_CONTINUE: u32 = 11;
    pub(super) const SASL_FINAL: u32 = 12;
}

/// With `allow` and `prefer`, a refusal is tried again the other way, as libpq does.
pub(super) async fn log_in(
    options: &Options,
    address: &Address,
    purpose: Purpose,
) -> Result<Connection> {
    let attempt =
        async |encrypt| start(dial(options, address, encrypt).await?, options, purpose).await;
    let encrypt = matches!(options.encryption, Wish::Prefer | Wish::Require);
    let may_switch = matches!(options.encryption, Wish::Allow | Wish::Prefer);
    match attempt(encrypt).await {
        Err(refusal) if may_switch && error_code(&refusal) == Some(code::NOT_AUTHORIZED) => {
            attempt(!encrypt).await.map_err(|second| match error_code(&second) {
                Some(code::NOT_AUTHORIZED) => refusal,
                _ => second,
            })
        }
        outcome => outcome,
    }
}

async fn start(dialled: Dialled, options: &Options, purpose: Purpose) -> Result<Connection> {
    let (inbox, outbox) = messages::split(dialled.socket, options.read_timeout);
    let mut connection = Connection {
        inbox,
        outbox,
        version: 0,
        is_nearby: dialled.is_nearby,
        is_standby: false,
        is_busy: false,
        prepared: Vec::new(),
    };
    let parameters = [
        ("user", &*options.user),
        ("database", &options.database),
        ("application_name", &options.application_name),
        ("options", &options.server_options),
        ("client_encoding", "UTF8"),
        ("replication", if purpose == Purpose::Replication { "database" } else { "false" }),
    ];
    let parameters = parameters.map(|(name, value)| format!("{name}\0{value}\0")).concat();
    let body = [&PROTOCOL_3_0.to_be_bytes(), parameters.as_bytes(), b"\0"].concat();
    connection.outbox.send(b"", &body).await?;

    let certificate = dialled.certificate.filter(|_| options.channel_binding != Wish::Disable);
    authenticate(&mut connection, options, certificate.as_deref()).await.map_err(|error| {
        match error_code(&error) {
            Some(code::WRONG_PASSWORD) => error.with_hint("check the URL's user and password"),
            _ => error,
        }
    })?;
    loop {
        match connection.inbox.next().await? {
            (b'Z', _) => return Ok(connection),
            (b'E', body) => return Err(server_error(body)),
            (b'S', body) => {
                let mut reader = Reader::new(body);
                match (&*reader.text()?, &*reader.text()?) {
                    ("in_hot_standby", value) => connection.is_standby = value == "on",
                    ("server_version", value) => {
                        let major = value.split(|letter: char| !letter.is_ascii_digit()).next();
                        connection.version = major.unwrap_or_default().parse().unwrap_or(0);
                    }
                    _ => {}
                }
            }
            _key_or_notice => {}
        }
    }
}

async fn authenticate(
    connection: &mut Connection,
    options: &Options,
    certificate: Option<&[u8]>,
) -> Result<()> {
    let password = || {
        options.password.as_deref().map(str::as_bytes).ok_or_else(|| {
            Error::fatal("the server asks for a password, and the URL has none")
                .with_hint("write postgres://user:password@host:5432/database")
        })
    };
    let (kind, data) = next_request(connection).await?;
    let can_bind = data.split(|byte| *byte == 0).any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
    let bound = certificate.filter(|_| kind == request::SASL && can_bind);
    if options.channel_binding == Wish::Require && bound.is_none() {
        return Err(Error::fatal("the server does not offer channel binding")
            .with_hint("it needs TLS and a SCRAM password; or drop channel_binding=require"));
    }
    match kind {
        request::NOTHING_MORE => return Ok(()),
        request::CLEAR_PASSWORD => {
            connection.outbox.send(b"p", &[password()?, b"\0"].concat()).await?
        }
        request::MD5_PASSWORD => {
            let hash = md5_hash(options.user.as_bytes(), password()?, Reader::new(&data).array()?);
            connection.outbox.send(b"p", format!("{hash}\0").as_bytes()).await?;
        }
        request::SASL => {
            let (mechanism, binding) = match (bound, certificate) {
                (Some(certificate), _) => {
                    (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(digest(certificate)))
                }
                (None, Some(_)) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                (None, None) => (SCRAM_SHA_256, ChannelBinding::unsupported()),
            };
            scram(connection, mechanism, ScramSha256::new(password()?, binding)).await?;
        }
        _ => {
            return Err(Error::fatal("the server asks for a login method that is not supported")
                .with_hint("use scram-sha-256 or cert in pg_hba.conf"));
        }
    }
    expect(connection, request::NOTHING_MORE).await.map(drop)
}

async fn scram(connection: &mut Connection, mechanism: &str, mut scram: ScramSha256) -> Result<()> {
    let failed = |cause| Error::fatal(cause).context("SCRAM");
    let length = (scram.message().len() as u32).to_be_bytes();
    let first = [mechanism.as_bytes(), b"\0", &length, scram.message()].concat();
    connection.outbox.send(b"p", &first).await?;
    let challenge = expect(connection, request::SASL_CONTINUE).await?;
    // Thousands of rounds of hashing.
    let answer = tokio::task::spawn_blocking(move || scram.update(&challenge).map(|()| scram));
    let mut scram = answer.await.map_err(Error::fatal)?.map_err(failed)?;
    connection.outbox.send(b"p", scram.message()).await?;
    scram.finish(&expect(connection, request::SASL_FINAL).await?).map_err(failed)
}

async fn next_request(connection: &mut Connection) -> Result<(u32, Vec<u8>)> {
    match connection.inbox.next().await? {
        (b'R', body) => {
            let mut reader = Reader::new(body);
            Ok((reader.u32()?, reader.rest().into()))
        }
        (b'E', body) => Err(server_error(body)),
        _ => Err(not_postgres()),
    }
}

async fn expect(connection: &mut Connection, expected: u32) -> Result<Vec<u8>> {
    match next_request(connection).await? {
        (kind, data) if kind == expected => Ok(data),
        _ => Err(malformed("a step of the login is out of order")),
    }
}

/// RFC 5929: by the hash that the certificate was signed with, or SHA-256 if that is weaker.
fn digest(certificate: &[u8]) -> Vec<u8> {
    const RSA: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01";
    const ECDSA: &[u8] = b"\x06\x08\x2a\x86\x48\xce\x3d\x04\x03";
    let names = |family: &[u8], member: u8| {
        let identifier = [family, &[member]].concat();
        certificate.windows(identifier.len()).any(|window| window == identifier)
    };
    if names(RSA, 12) || names(ECDSA, 3) {
        Sha384::digest(certificate).to_vec()
    } else if names(RSA, 13) || names(ECDSA, 4) {
        Sha512::digest(certificate).to_vec()
    } else {
        Sha256::digest(certificate).to_vec()
    }
}
