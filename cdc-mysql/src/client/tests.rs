//! What the server sends gives an error or a value, and never a panic in mysql_common.

use base64::{Engine, engine::general_purpose::STANDARD};
use mysql_common::packets::StmtPacket;

use super::{
    Options, ResultColumn, ServerError, codec,
    handshake::{Login, parse_greeting},
    server_error,
};

const GREETING: &[u8] = b"\x0a8.4.0\0\x08\0\0\x0001234567\0\xff\xff\xff\x02\0\xff\xdf\x15\
    \0\0\0\0\0\0\0\0\0\x0089abcdefghij\0caching_sha2_password\0";

/// Checks that `accepts` takes the packet, and refuses some of its prefixes and one-byte changes.
fn damage(packet: &[u8], values: &[u8], mut accepts: impl FnMut(&[u8]) -> bool) {
    assert!(accepts(packet));
    let mut refused = 0;
    for at in 0..packet.len() {
        refused += usize::from(!accepts(&packet[..at]));
        for value in values {
            let mut changed = packet.to_vec();
            changed[at] = *value;
            refused += usize::from(!accepts(&changed));
        }
    }
    assert!(refused > 0);
}

fn every_byte() -> Vec<u8> {
    (0..=u8::MAX).collect()
}

fn options(password: &str) -> Options {
    Options::parse(&format!("mysql://cdc:{password}@127.0.0.1")).unwrap()
}

fn login(options: &Options) -> Login<'_> {
    Login::start(&parse_greeting(GREETING).unwrap(), options, false).unwrap().0
}

#[test]
fn a_damaged_greeting_or_switch() {
    let options = options("secret");
    damage(GREETING, &every_byte(), |packet| {
        parse_greeting(packet).and_then(|it| Login::start(&it, &options, false)).is_ok()
    });
    let switch = b"\xfemysql_native_password\x000123456789abcdefghij\0";
    damage(switch, &every_byte(), |packet| login(&options).respond(packet).is_ok());
}

#[test]
fn a_damaged_result() {
    let column = b"\x03def\x01d\x01t\x01t\x02id\x02id\x0c\x3f\0\x0b\0\0\0\x03\x23\x50\0\0\0";
    damage(column, &every_byte(), |packet| ResultColumn::parse(packet).is_ok());
    damage(b"\0\x01\0\0\0\x02\0\0\0\0\0\0", &every_byte(), |packet| {
        codec::parse::<StmtPacket>("a statement", packet, ()).is_ok()
    });
    damage(b"\xff\x7a\x04#42S02no table", &every_byte(), |packet| {
        server_error(packet).downcast_ref::<ServerError>().is_some()
    });
}

/// A 512-bit key in PKCS #8.
fn public_key() -> Vec<u8> {
    let algorithm = b"\x30\x0d\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01\x05\0";
    let before_modulus = b"\x03\x4b\0\x30\x48\x02\x41\0";
    [&b"\x30\x5c"[..], algorithm, before_modulus, &[0xc3; 64], b"\x02\x03\x01\0\x01"].concat()
}

fn encrypts_with(options: &Options, key: &[u8]) -> bool {
    const FULL_AUTHENTICATION: &[u8] = b"\x01\x04";
    let key = STANDARD.encode(key);
    let packet = format!("\x01-----BEGIN PUBLIC KEY-----\n{key}\n-----END PUBLIC KEY-----\n");
    let mut login = login(options);
    login.respond(FULL_AUTHENTICATION).unwrap();
    login.respond(packet.as_bytes()).is_ok()
}

#[test]
fn a_damaged_public_key() {
    let options = options("secret");
    damage(&public_key(), &[0, 0x84], |key| encrypts_with(&options, key));
}

#[test]
fn a_password_must_fit_the_public_key() {
    for length in 20..25 {
        let options = options(&"p".repeat(length));
        assert_eq!(encrypts_with(&options, &public_key()), length <= 21, "{length}");
    }
}

#[test]
fn an_error_before_the_login_has_no_sql_state() {
    let error = parse_greeting(b"\xff\x10\x04Too many connections").unwrap_err();
    let cause = error.downcast_ref::<ServerError>().unwrap();
    assert_eq!(
        (cause.code(), cause.sql_state(), cause.message()),
        (1040, None, "Too many connections")
    );
    assert_eq!(error.kind(), cdc_core::ErrorKind::Transient);
}

#[test]
fn a_lost_log_keeps_the_servers_code() {
    let error = crate::binlog::Events::new().read(b"\xff\xd4\x04#HY000purged").err().unwrap();
    assert!(error.hint().is_some_and(|hint| hint.contains("when_needed")), "{error}");
    assert_eq!(error.downcast_ref().map(ServerError::code), Some(1236));
}
