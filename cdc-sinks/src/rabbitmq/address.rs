//! The URL of a broker. No error repeats it, since it may hold a password.

use std::path::PathBuf;

use cdc_core::{Error, Result, credentials::Login};
use cdc_net::{Provider, Tls, Verify};
use lapin::uri::{AMQPAuthority, AMQPUri, AMQPUserInfo};
use percent_encoding::percent_decode_str;
use url::Url;

use super::errors::short_string;

const PLAIN_PORT: u16 = 5672;
const TLS_PORT: u16 = 5671;
const DEFAULT_HEARTBEAT_SECONDS: u16 = 30;
const ESCAPE: &str = "percent-encode any /, ?, # or % in the password";

pub(super) struct Address {
    pub(super) host: String,
    pub(super) port: u16,
    user: String,
    password: String,
    pub(super) provider: Option<Provider>,
    pub(super) virtual_host: String,
    pub(super) heartbeat_seconds: u16,
    pub(super) tls: Option<Tls>,
}

impl Address {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let is_secure =
            match &*text.trim().split_once("://").unwrap_or_default().0.to_ascii_lowercase() {
                "amqp" => false,
                "amqps" => true,
                _ => {
                    return Err(Error::fatal("a RabbitMQ URL starts with amqp:// or amqps://")
                        .with_hint(
                            "give the AMQP port, as in amqp://user:password@127.0.0.1:5672",
                        ));
                }
            };
        let url = Url::parse(text.trim())
            .map_err(|it| Error::fatal(it).context("the URL").with_hint(ESCAPE))?;
        if url[url::Position::BeforePath..].contains(['@', '#']) {
            return Err(Error::fatal("the URL has an @ or a # after its host").with_hint(ESCAPE));
        }
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if host.is_empty() || host.contains(',') {
            return Err(Error::fatal("the URL must have one host"));
        }
        let decoded = |part: &str, default: &str| -> Result<String> {
            let text =
                percent_decode_str(if part.is_empty() { default } else { part }).decode_utf8();
            Ok(text.map_err(|cause| Error::fatal(cause).context("the URL"))?.into())
        };
        let [mut authorities, mut certificate, mut key] = [const { None::<PathBuf> }; 3];
        let mut heartbeat_seconds = DEFAULT_HEARTBEAT_SECONDS;
        for (name, value) in url.query_pairs() {
            match &*name.replace(['-', '_'], "") {
                "sslca" | "cacertfile" => authorities = Some((*value).into()),
                "sslcert" | "certfile" => certificate = Some((*value).into()),
                "sslkey" | "keyfile" => key = Some((*value).into()),
                "heartbeat" => {
                    let seconds = value.parse().ok().filter(|seconds| *seconds > 0);
                    heartbeat_seconds = seconds
                        .ok_or_else(|| Error::fatal("heartbeat is from 1 to 65535 seconds"))?;
                }
                _ => {
                    return Err(Error::fatal(format!("the URL cannot have {name}"))
                        .with_hint("its parameters are heartbeat, ssl-ca, ssl-cert and ssl-key"));
                }
            }
        }
        let tls = match [authorities, certificate, key] {
            [None, None, None] if !is_secure => None,
            _ if !is_secure => {
                return Err(Error::fatal("the URL has TLS files, so it must start with amqps://"));
            }
            [_, Some(_), None] | [_, None, Some(_)] => {
                return Err(Error::fatal("the URL needs both ssl-cert and ssl-key, or neither"));
            }
            [authorities, certificate, key] => {
                Some(Tls { verify: Verify::Host, authorities, identity: certificate.zip(key) })
            }
        };
        let virtual_host = decoded(url.path().strip_prefix('/').unwrap_or_default(), "/")?;
        short_string(&virtual_host)?;
        Ok(Self {
            host: host.into(),
            port: url.port().unwrap_or(if is_secure { TLS_PORT } else { PLAIN_PORT }),
            user: decoded(url.username(), "guest")?,
            password: decoded(
                url.password().unwrap_or_default(),
                if url.username().is_empty() { "guest" } else { "" },
            )?,
            provider: None,
            virtual_host,
            heartbeat_seconds,
            tls,
        })
    }

    /// What lapin needs to log in on a socket that is already open.
    pub(super) async fn uri(&self) -> Result<AMQPUri> {
        let mut userinfo =
            AMQPUserInfo { username: self.user.clone(), password: self.password.clone() };
        if let Some(provider) = &self.provider {
            let answer =
                provider.ask(Login { host: &self.host, port: self.port, user: &self.user }).await?;
            userinfo = AMQPUserInfo {
                username: answer.user.unwrap_or(userinfo.username),
                password: answer.password,
            };
        }
        let mut uri = AMQPUri {
            authority: AMQPAuthority { userinfo, host: self.host.clone(), port: self.port },
            vhost: self.virtual_host.clone(),
            ..AMQPUri::default()
        };
        uri.query.heartbeat = Some(self.heartbeat_seconds);
        Ok(uri)
    }

    pub(super) fn name(&self) -> String {
        format!("RabbitMQ at {}:{}", self.host, self.port)
    }
}
