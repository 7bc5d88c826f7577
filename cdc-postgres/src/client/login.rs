//! From an address to a session that is ready for a query.

use cdc_core::{Error, Result, credentials::Login};
use cdc_net::{Provider, malformed, server_end_point};
use postgres_protocol::authentication::{
    md5_hash,
    sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256},
};

use super::{
    Connection, Link, RawSession, SessionKind, code,
    dial::{Transport, dial},
    error_code,
    messages::{self, not_postgres},
    options::{Address, ChannelBindingMode, Options, SslMode},
    server_error,
};
use crate::wire::{Reader, backend, frontend};

const PROTOCOL_3_0: u32 = 3 << 16;

mod request {
    pub(super) const NOTHING_MORE: u32 = 0;
    pub(super) const CLEAR_PASSWORD: u32 = 3;
    pub(super) const MD5_PASSWORD: u32 = 5;
    pub(super) const SASL: u32 = 10;
    pub(super) const SASL_CONTINUE: u32 = 11;
    pub(super) const SASL_FINAL: u32 = 12;
}

/// A connection on which the server has made its first request, and has had no credentials.
struct Greeted {
    connection: RawSession,
    /// The server's, if the connection is encrypted.
    certificate: Option<Vec<u8>>,
    request: (u32, Vec<u8>),
}

pub(super) async fn log_in(
    options: &Options,
    address: &Address,
    session_kind: SessionKind,
) -> Result<Connection> {
    let Some(provider) = &options.provider else {
        return log_in_as(options, address, session_kind).await;
    };
    let answer = provider
        .ask(Login { host: &address.host, port: address.port, user: &options.user })
        .await?;
    let user = answer.user.unwrap_or_else(|| options.user.clone());
    let current = Options { user, password: Some(answer.password), ..options.clone() };
    log_in_as(&current, address, session_kind).await.map_err(|error| match error_code(&error) {
        // RDS refuses a token, and Postgres a role that has been dropped, with the second.
        Some(code::WRONG_PASSWORD | code::NOT_AUTHORIZED) => {
            error.into_transient().with_hint(Provider::REFUSED)
        }
        _ => error,
    })
}

/// With `allow` and `prefer`, a connection that `pg_hba.conf` refuses is tried again the other way.
/// A login that fails later is not: a failed channel binding has the same SQLSTATE, and may mean
/// that someone is listening.
async fn log_in_as(
    options: &Options,
    address: &Address,
    session_kind: SessionKind,
) -> Result<Connection> {
    let attempt =
        async |encrypt| greet(dial(options, address, encrypt).await?, options, session_kind).await;
    let encrypt = matches!(options.ssl_mode, SslMode::Prefer | SslMode::Require);
    let may_switch = matches!(options.ssl_mode, SslMode::Allow | SslMode::Prefer);
    let greeted = match attempt(encrypt).await {
        Err(refusal) if may_switch && error_code(&refusal) == Some(code::NOT_AUTHORIZED) => {
            attempt(!encrypt).await.map_err(|second| match error_code(&second) {
                Some(code::NOT_AUTHORIZED) => refusal,
                _ => second,
            })
        }
        outcome => outcome,
    };
    finish(greeted?, options).await
}

async fn greet(
    transport: Transport,
    options: &Options,
    session_kind: SessionKind,
) -> Result<Greeted> {
    let (incoming, outgoing) = messages::split(transport.socket, options.read_timeout);
    let is_low_latency = transport.is_low_latency;
    let mut connection = RawSession { incoming, outgoing, is_low_latency, is_busy: false };
    let parameters = [
        ("user", &*options.user),
        ("database", &options.database),
        ("application_name", &options.application_name),
        ("options", &options.server_options),
        ("client_encoding", "UTF8"),
        (
            "replication",
            if session_kind == SessionKind::Replication { "database" } else { "false" },
        ),
    ];
    let parameters = parameters.map(|(name, value)| format!("{name}\0{value}\0")).concat();
    let body = [&PROTOCOL_3_0.to_be_bytes(), parameters.as_bytes(), b"\0"].concat();
    connection.outgoing.send(b"", &body).await?;
    let request = next_request(&mut connection).await?;
    Ok(Greeted { connection, certificate: transport.certificate, request })
}

async fn finish(greeted: Greeted, options: &Options) -> Result<Connection> {
    let Greeted { mut connection, certificate, request } = greeted;
    let certificate =
        certificate.filter(|_| options.channel_binding != ChannelBindingMode::Disable);
    let outcome = authenticate(&mut connection, options, certificate.as_deref(), request).await;
    outcome.map_err(|error| match error_code(&error) {
        Some(code::WRONG_PASSWORD) => error.with_hint("check the URL's user and password"),
        _ => error,
    })?;
    let (mut version, mut is_standby) = (0, false);
    loop {
        match connection.incoming.next().await? {
            (backend::READY_FOR_QUERY, _) => {
                return Ok(Connection {
                    link: Link::Raw(connection),
                    version,
                    is_standby,
                    prepared: Vec::new(),
                });
            }
            (backend::ERROR_RESPONSE, body) => return Err(server_error(body)),
            (backend::PARAMETER_STATUS, body) => {
                let mut reader = Reader::new(body);
                match (&*reader.text()?, &*reader.text()?) {
                    ("in_hot_standby", value) => is_standby = value == "on",
                    ("server_version", value) => {
                        let major = value.split(|letter: char| !letter.is_ascii_digit()).next();
                        version = major.unwrap_or_default().parse().unwrap_or(0);
                    }
                    _ => {}
                }
            }
            _key_or_notice => {}
        }
    }
}

async fn authenticate(
    connection: &mut RawSession,
    options: &Options,
    certificate: Option<&[u8]>,
    (kind, data): (u32, Vec<u8>),
) -> Result<()> {
    let password = || {
        options.password.as_deref().map(str::as_bytes).ok_or_else(|| {
            Error::fatal("the server asks for a password, and the URL has none")
                .with_hint("write postgres://user:password@host:5432/database")
        })
    };
    let is_offered = kind == request::SASL
        && data.split(|byte| *byte == 0).any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
    let hash = certificate.and_then(server_end_point);
    if options.channel_binding == ChannelBindingMode::Require {
        if certificate.is_none() || !is_offered {
            return Err(Error::fatal("the server does not offer channel binding")
                .with_hint("it needs TLS and a SCRAM password; or drop channel_binding=require"));
        }
        if hash.is_none() {
            return Err(Error::fatal(
                "the signature of the server's certificate has no hash for channel binding",
            )
            .with_hint("have it signed with RSA or ECDSA; or drop channel_binding=require"));
        }
    }
    match kind {
        request::NOTHING_MORE => return Ok(()),
        request::CLEAR_PASSWORD => {
            connection.outgoing.send(frontend::PASSWORD, &[password()?, b"\0"].concat()).await?
        }
        request::MD5_PASSWORD => {
            let hash = md5_hash(options.user.as_bytes(), password()?, Reader::new(&data).array()?);
            connection.outgoing.send(frontend::PASSWORD, format!("{hash}\0").as_bytes()).await?;
        }
        request::SASL => {
            let (mechanism, binding) = match hash {
                Some(hash) if is_offered => {
                    (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash))
                }
                Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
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

async fn scram(connection: &mut RawSession, mechanism: &str, mut scram: ScramSha256) -> Result<()> {
    let failed = |cause| Error::fatal(cause).context("SCRAM");
    let length = (scram.message().len() as u32).to_be_bytes();
    let first = [mechanism.as_bytes(), b"\0", &length, scram.message()].concat();
    connection.outgoing.send(frontend::PASSWORD, &first).await?;
    let challenge = expect(connection, request::SASL_CONTINUE).await?;
    // Thousands of rounds of hashing.
    let answer = tokio::task::spawn_blocking(move || scram.update(&challenge).map(|()| scram));
    let mut scram = answer.await.map_err(Error::fatal)?.map_err(failed)?;
    connection.outgoing.send(frontend::PASSWORD, scram.message()).await?;
    scram.finish(&expect(connection, request::SASL_FINAL).await?).map_err(failed)
}

async fn next_request(connection: &mut RawSession) -> Result<(u32, Vec<u8>)> {
    match connection.incoming.next().await? {
        (backend::AUTHENTICATION, body) => {
            let mut reader = Reader::new(body);
            Ok((reader.u32()?, reader.rest().into()))
        }
        (backend::ERROR_RESPONSE, body) => Err(server_error(body)),
        _ => Err(not_postgres()),
    }
}

async fn expect(connection: &mut RawSession, expected: u32) -> Result<Vec<u8>> {
    match next_request(connection).await? {
        (kind, data) if kind == expected => Ok(data),
        _ => Err(malformed("a step of the login is out of order")),
    }
}
