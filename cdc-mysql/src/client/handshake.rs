//! From an open socket to a logged-in session.

use cdc_core::{Error, Result};
use cdc_net::within;
use mysql_common::{
    auth::plugins::{AuthProc, ChallengeResponsePlugin, Context},
    packets::AuthPlugin,
};
use tokio::net::TcpStream;

use super::{
    options::{Options, SslMode},
    packets::Packets,
    server_error,
};
use crate::wire::{Reader, malformed};

const LONG_PASSWORD: u32 = 1;
const PROTOCOL_41: u32 = 1 << 9;
const SSL: u32 = 1 << 11;
const TRANSACTIONS: u32 = 1 << 13;
const SECURE_CONNECTION: u32 = 1 << 15;
const PLUGIN_AUTH: u32 = 1 << 19;
const UTF8MB4_GENERAL_CI: u8 = 45;
const SCRAMBLE_LENGTH: usize = 20;

struct Greeting {
    capabilities: u32,
    scramble: Vec<u8>,
    plugin: Vec<u8>,
}

impl Greeting {
    fn parse(packet: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(packet);
        match reader.u8()? {
            10 => {}
            0xff => return Err(server_error(packet)),
            _ => {
                return Err(Error::fatal("this is not a MySQL server")
                    .with_hint("check the port; 33060 is the X protocol's"));
            }
        }
        let (_version, _connection_id) = (reader.until_nul(), reader.u32()?);
        let mut scramble = reader.take(8)?.to_vec();
        let (_filler, low, _charset_and_status) = (reader.u8()?, reader.u16()?, reader.take(3)?);
        let (high, scramble_length, _reserved) = (reader.u16()?, reader.u8()?, reader.take(10)?);
        scramble.extend(reader.take(usize::from(scramble_length).saturating_sub(8).max(13))?);
        scramble.truncate(SCRAMBLE_LENGTH);
        let capabilities = u32::from(high) << 16 | u32::from(low);
        Ok(Self { capabilities, scramble, plugin: reader.until_nul().to_vec() })
    }
}

struct Login<'a> {
    password: &'a [u8],
    scramble: Vec<u8>,
    encrypted: bool,
}

impl Context for &Login<'_> {
    fn pass(&self) -> &[u8] {
        self.password
    }

    fn is_ipc_transport(&self) -> bool {
        false
    }

    fn is_tls_transport(&self) -> bool {
        self.encrypted
    }

    fn scramble(&self) -> &[u8] {
        &self.scramble
    }

    fn server_key_pem(&self) -> Option<&[u8]> {
        None
    }
}

impl Login<'_> {
    fn plugin(&self, name: &[u8]) -> Result<AuthProc> {
        match name {
            b"caching_sha2_password" | b"mysql_native_password" | b"sha256_password" => {}
            b"mysql_clear_password" if self.encrypted => {}
            _ => {
                let (name, how) = (
                    String::from_utf8_lossy(name),
                    if self.encrypted { "" } else { " without TLS" },
                );
                return Err(Error::fatal(format!(
                    "the account's login method, {name}, is not supported{how}"
                ))
                .with_hint("use an account that is IDENTIFIED WITH caching_sha2_password"));
            }
        }
        AuthProc::init(&AuthPlugin::from_bytes(name)).map_err(Error::fatal)
    }

    fn answer(&self, plugin: &mut AuthProc, challenge: &[u8]) -> Result<Option<Vec<u8>>> {
        let response = plugin
            .run(self, challenge)
            .map_err(|cause| Error::fatal(cause).context("logging in"))?;
        Ok(response.data().map(<[u8]>::to_vec))
    }
}

pub(super) async fn connect(options: &Options) -> Result<Packets> {
    let timeout = options.read_timeout;
    let dial = async { TcpStream::connect(options.address()).await.map_err(Error::transient) };
    let socket = within(timeout, dial).await?;
    socket.set_nodelay(true).map_err(Error::transient)?;
    let mut packets = Packets::new(Box::new(socket), timeout);
    let greeting = Greeting::parse(packets.next().await?)?;

    let encrypted = options.ssl_mode > SslMode::Disabled && greeting.capabilities & SSL != 0;
    if !encrypted && options.ssl_mode >= SslMode::Required {
        return Err(Error::fatal(
            "the server does not offer TLS, which the URL's ssl-mode requires",
        ));
    }
    let capabilities = LONG_PASSWORD | PROTOCOL_41 | TRANSACTIONS | SECURE_CONNECTION | PLUGIN_AUTH;
    let mut response = (capabilities | if encrypted { SSL } else { 0 }).to_le_bytes().to_vec();
    response.extend((1u32 << 30).to_le_bytes());
    response.push(UTF8MB4_GENERAL_CI);
    response.extend([0; 23]);
    if encrypted {
        packets.send(&response).await?;
        packets = packets.encrypted(options).await?;
    }

    // Either of these has a short first answer. The server switches if the account needs another.
    let native = greeting.plugin == b"mysql_native_password";
    let name = if native { &greeting.plugin[..] } else { b"caching_sha2_password" };
    let mut login = Login { password: &options.password, scramble: greeting.scramble, encrypted };
    let mut plugin = login.plugin(name)?;
    let answer = login.answer(&mut plugin, &login.scramble)?.unwrap_or_default();
    response
        .extend([options.user.as_bytes(), &[0, answer.len() as u8], &answer, name, &[0]].concat());
    packets.send(&response).await?;

    loop {
        let answer = match packets.next().await? {
            [0x00, ..] => return Ok(packets),
            [0x01, challenge @ ..] => login.answer(&mut plugin, challenge)?,
            [0xfe, switch @ ..] => {
                let mut reader = Reader::new(switch);
                plugin = login.plugin(reader.until_nul())?;
                login.scramble = reader.take(SCRAMBLE_LENGTH).unwrap_or(&login.scramble).to_vec();
                login.answer(&mut plugin, &login.scramble)?
            }
            error @ [0xff, ..] => return Err(server_error(error)),
            _ => return Err(malformed("an unknown step of the login")),
        };
        if let Some(answer) = answer {
            packets.send(&answer).await?;
        }
    }
}
