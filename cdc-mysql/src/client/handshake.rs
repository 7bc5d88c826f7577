//! From an open socket to a logged-in session.

use cdc_core::{Error, Result, credentials};
use cdc_net::{Provider, within};
use mysql_common::{
    auth::plugins::{AuthProc, ChallengeResponsePlugin, Context},
    collations::CollationId,
    constants::CapabilityFlags,
    packets::{AuthPlugin, AuthSwitchRequest, HandshakePacket, HandshakeResponse, SslRequest},
};
use tokio::net::TcpStream;

use super::{
    codec::{header, parse, serialize},
    options::{Options, SslMode},
    packets::Packets,
    public_key, server_error,
};
use crate::wire::{Reader, malformed};

const PROTOCOL_VERSION: u8 = 10;
const CAPABILITIES: CapabilityFlags = CapabilityFlags::CLIENT_LONG_PASSWORD
    .union(CapabilityFlags::CLIENT_PROTOCOL_41)
    .union(CapabilityFlags::CLIENT_TRANSACTIONS)
    .union(CapabilityFlags::CLIENT_SECURE_CONNECTION)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH);
const MAX_PACKET_BYTES: u32 = 1 << 30;
/// mysql_common chooses the collation by version. A proxy may report an older one than its
/// server's.
const VERSION_WITH_UTF8MB4: (u16, u16, u16) = (5, 5, 3);
const SCRAMBLE_LENGTH: usize = 20;

pub(super) fn parse_greeting(packet: &[u8]) -> Result<HandshakePacket<'_>> {
    /// Counted from the end of the server's version.
    const SCRAMBLE_LENGTH_AT: usize = 20;
    let mut reader = Reader::new(packet);
    match reader.u8()? {
        PROTOCOL_VERSION => {}
        header::ERROR => return Err(server_error(packet)),
        _ => {
            return Err(Error::fatal("this is not a MySQL server")
                .with_hint("check the port; 33060 is the X protocol's"));
        }
    }
    // mysql_common subtracts from this length as an `i8`, which would overflow.
    let _version = reader.until_nul();
    if reader.rest().get(SCRAMBLE_LENGTH_AT).is_some_and(|length| i8::try_from(*length).is_err()) {
        return Err(malformed("the server's greeting has a scramble of over 127 bytes"));
    }
    parse("the server's greeting", packet, ())
}

/// What an authentication plugin may know of the connection.
struct Credentials<'a> {
    password: &'a [u8],
    scramble: Vec<u8>,
    is_encrypted: bool,
}

impl Context for &Credentials<'_> {
    fn pass(&self) -> &[u8] {
        self.password
    }

    fn is_ipc_transport(&self) -> bool {
        false
    }

    fn is_tls_transport(&self) -> bool {
        self.is_encrypted
    }

    fn scramble(&self) -> &[u8] {
        &self.scramble
    }

    fn server_key_pem(&self) -> Option<&[u8]> {
        None
    }
}

impl Credentials<'_> {
    /// Returns the running plugin, and its first response.
    fn start(&self, plugin: &AuthPlugin<'_>) -> Result<(AuthProc, Option<Vec<u8>>)> {
        match plugin {
            AuthPlugin::CachingSha2Password
            | AuthPlugin::MysqlNativePassword
            | AuthPlugin::Sha256Password => {}
            AuthPlugin::MysqlClearPassword if self.is_encrypted => {}
            _ => {
                let name = String::from_utf8_lossy(plugin.as_bytes());
                let how = if self.is_encrypted { "" } else { " without TLS" };
                return Err(Error::fatal(format!(
                    "the account's login method, {name}, is not supported{how}"
                ))
                .with_hint("use an account that is IDENTIFIED WITH caching_sha2_password"));
            }
        }
        let mut plugin = AuthProc::init(plugin).map_err(Error::fatal)?;
        let response = self.respond(&mut plugin, &self.scramble)?;
        Ok((plugin, response))
    }

    fn respond(&self, plugin: &mut AuthProc, challenge: &[u8]) -> Result<Option<Vec<u8>>> {
        if challenge.len() > SCRAMBLE_LENGTH {
            public_key::validate(challenge, self.password)?;
        }
        let response = plugin
            .run(self, challenge)
            .map_err(|cause| Error::fatal(cause).context("logging in"))?;
        Ok(response.data().map(<[u8]>::to_vec))
    }
}

/// The exchange that follows the greeting. It does no I/O.
pub(super) struct Login<'a> {
    credentials: Credentials<'a>,
    plugin: AuthProc,
}

impl<'a> Login<'a> {
    /// Returns it with the packet that answers the greeting.
    pub(super) fn start(
        greeting: &HandshakePacket<'_>,
        options: &'a Options,
        is_encrypted: bool,
    ) -> Result<(Self, Vec<u8>)> {
        // Both have a short first response. The server switches if the account needs another.
        let method = match greeting.auth_plugin() {
            Some(AuthPlugin::MysqlNativePassword) => AuthPlugin::MysqlNativePassword,
            _ => AuthPlugin::CachingSha2Password,
        };
        let mut scramble = greeting.nonce();
        scramble.truncate(SCRAMBLE_LENGTH);
        let credentials = Credentials { password: &options.password, scramble, is_encrypted };
        let (plugin, proof) = credentials.start(&method)?;
        let (database, attributes) = (None::<&[u8]>, None);
        let response = HandshakeResponse::new(
            proof,
            VERSION_WITH_UTF8MB4,
            Some(options.user.as_bytes()),
            database,
            Some(method),
            capabilities(is_encrypted),
            attributes,
            MAX_PACKET_BYTES,
        );
        Ok((Self { credentials, plugin }, serialize(&response)))
    }

    /// Takes any packet but the final OK, and returns what to send back.
    pub(super) fn respond(&mut self, packet: &[u8]) -> Result<Option<Vec<u8>>> {
        match packet {
            [header::AUTH_MORE_DATA, challenge @ ..] => {
                self.credentials.respond(&mut self.plugin, challenge)
            }
            [header::AUTH_SWITCH] => self.switch_to(&AuthPlugin::MysqlOldPassword),
            [header::AUTH_SWITCH, ..] => {
                let switch: AuthSwitchRequest<'_> = parse("a change of login method", packet, ())?;
                if let Some(scramble) = switch.plugin_data().get(..SCRAMBLE_LENGTH) {
                    self.credentials.scramble = scramble.to_vec();
                }
                self.switch_to(&switch.auth_plugin())
            }
            [header::ERROR, ..] => Err(server_error(packet)),
            _ => Err(malformed("an unknown step of the login")),
        }
    }

    fn switch_to(&mut self, method: &AuthPlugin<'_>) -> Result<Option<Vec<u8>>> {
        let (plugin, response) = self.credentials.start(method)?;
        self.plugin = plugin;
        Ok(response)
    }
}

fn capabilities(is_encrypted: bool) -> CapabilityFlags {
    if is_encrypted { CAPABILITIES | CapabilityFlags::CLIENT_SSL } else { CAPABILITIES }
}

pub(super) async fn connect(options: &Options) -> Result<Packets> {
    let Some(provider) = &options.provider else { return log_in(options).await };
    let (host, port) = options.address();
    let answer = provider.ask(credentials::Login { host, port, user: &options.user }).await?;
    let user = answer.user.unwrap_or_else(|| options.user.clone());
    let current = Options { user, password: answer.password.into(), ..options.clone() };
    log_in(&current).await.map_err(|error| match super::error_code(&error) {
        Some(super::code::LOGIN_DENIED) => error.into_transient().with_hint(Provider::REFUSED),
        _ => error,
    })
}

async fn log_in(options: &Options) -> Result<Packets> {
    let timeout = options.read_timeout;
    let dial = async { TcpStream::connect(options.address()).await.map_err(Error::transient) };
    let socket = within(timeout, dial).await?;
    socket.set_nodelay(true).map_err(Error::transient)?;
    let mut packets = Packets::new(Box::new(socket), timeout);
    let greeting = parse_greeting(packets.next().await?)?.into_owned();

    let is_encrypted = options.ssl_mode > SslMode::Disabled
        && greeting.capabilities().contains(CapabilityFlags::CLIENT_SSL);
    if is_encrypted {
        let collation = CollationId::UTF8MB4_GENERAL_CI as u8;
        let request = SslRequest::new(capabilities(true), MAX_PACKET_BYTES, collation);
        packets.send(&serialize(&request)).await?;
        packets = packets.encrypted(options).await?;
    } else if options.ssl_mode >= SslMode::Required {
        return Err(Error::fatal(
            "the server does not offer TLS, which the URL's ssl-mode requires",
        ));
    }

    let (mut login, response) = Login::start(&greeting, options, is_encrypted)?;
    packets.send(&response).await?;
    loop {
        let response = match packets.next().await? {
            [header::OK, ..] => return Ok(packets),
            packet => login.respond(packet)?,
        };
        if let Some(response) = response {
            packets.send(&response).await?;
        }
    }
}
