//! A connection URL. No error repeats it, or any part that could be a misplaced password.

use std::{path::PathBuf, time::Duration};

use cdc_core::{Error, Result};
use cdc_net::{Provider, Tls, Verify};
use percent_encoding::percent_decode_str;
use url::{Host, Url};

const FORM: &str =
    "write mysql://user:password@host:3306, and percent-encode any / ? # or % in the password";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SslMode {
    Disabled,
    Preferred,
    Required,
    VerifyCa,
    VerifyIdentity,
}

#[derive(Clone)]
pub(crate) struct Options {
    /// Each host and port. A connection goes to the first.
    pub(crate) addresses: Vec<(String, u16)>,
    pub(super) user: String,
    pub(super) password: Vec<u8>,
    pub(crate) provider: Option<Provider>,
    pub(super) ssl_mode: SslMode,
    pub(super) tls: Tls,
    pub(crate) database: Option<String>,
    pub(crate) read_timeout: Duration,
    /// The server that every connection must reach. An address can lead to another at any time.
    pub(crate) pinned_server: Option<String>,
}

fn invalid(problem: impl std::fmt::Display) -> Error {
    Error::fatal(format!("the MySQL URL {problem}")).with_hint(FORM)
}

fn decoded(text: &str) -> Result<String> {
    percent_decode_str(text)
        .decode_utf8()
        .map(String::from)
        .map_err(|_| invalid("is not UTF-8 once decoded"))
}

impl Options {
    /// The read timeout, as the value of a setting.
    pub(crate) fn timeout_seconds(&self) -> u64 {
        self.read_timeout.as_secs().clamp(1, super::A_YEAR_IN_SECONDS)
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        if text.trim().to_ascii_lowercase().starts_with("jdbc:") {
            return Err(Error::fatal("this is a JDBC URL").with_hint(
                "drop \"jdbc:\" and the driver's parameters, and put the account in front of the \
                 host: mysql://user:password@host:3306",
            ));
        }
        let urls = one_for_each_host(text.trim()).map(|text| {
            Url::parse(&text).map_err(|cause| invalid(format_args!("is not valid: {cause}")))
        });
        let urls = urls.collect::<Result<Vec<_>>>()?;
        let url = &urls[0];
        if !["mysql", "mariadb"].contains(&url.scheme()) {
            return Err(invalid("does not start with mysql://"));
        }
        let after_host = &url[url::Position::BeforePath..];
        if url.fragment().is_some() || after_host.contains('@') {
            return Err(invalid("has an @ or a # after the host"));
        }
        let address = |url: &Url| match (url.host(), url.port().unwrap_or(3306)) {
            (Some(Host::Ipv6(address)), port) => Ok((address.to_string(), port)),
            (Some(host), port) => Ok((host.to_string(), port)),
            (None, _) => Err(invalid("has no host")),
        };
        let addresses = urls.iter().map(address).collect::<Result<_>>()?;
        if url.username().is_empty() {
            return Err(invalid("has no user"));
        }

        let (mut mode, mut ssl_ca, mut certificate, mut key) = (None, None, None, None);
        for (name, value) in url.query_pairs() {
            match &*name.to_ascii_lowercase().replace(['-', '_'], "") {
                "sslmode" => mode = Some(parse_mode(&value)?),
                "sslca" => ssl_ca = Some(PathBuf::from(&*value)),
                "sslcert" => certificate = Some(PathBuf::from(&*value)),
                "sslkey" => key = Some(PathBuf::from(&*value)),
                _ => {
                    return Err(invalid(format_args!("has the unknown parameter {name:?}"))
                        .with_hint("the parameters are ssl-mode, ssl-ca, ssl-cert and ssl-key"));
                }
            }
        }
        if certificate.is_some() != key.is_some() {
            return Err(
                invalid("has only one of ssl-cert and ssl-key").with_hint("give both, or neither")
            );
        }
        let ssl_mode =
            mode.unwrap_or(if ssl_ca.is_some() { SslMode::VerifyCa } else { SslMode::Preferred });
        if ssl_ca.is_some() && ssl_mode < SslMode::VerifyCa {
            return Err(invalid("has an ssl-ca that its ssl-mode would ignore")
                .with_hint("use ssl-mode=verify_ca or ssl-mode=verify_identity"));
        }
        let verify = match ssl_mode {
            SslMode::VerifyIdentity => Verify::Host,
            SslMode::VerifyCa => Verify::Signer,
            _ => Verify::Nothing,
        };
        Ok(Self {
            addresses,
            user: decoded(url.username())?,
            password: percent_decode_str(url.password().unwrap_or_default()).collect(),
            provider: None,
            ssl_mode,
            tls: Tls { verify, authorities: ssl_ca, identity: certificate.zip(key) },
            database: Some(decoded(url.path().trim_matches('/'))?).filter(|name| !name.is_empty()),
            read_timeout: Duration::from_secs(30),
            pinned_server: None,
        })
    }

    /// The same options with only this host.
    pub(crate) fn at(&self, host: usize) -> Self {
        Self { addresses: vec![self.addresses[host].clone()], ..self.clone() }
    }

    pub(super) fn address(&self) -> (&str, u16) {
        (&self.addresses[0].0, self.addresses[0].1)
    }

    pub(crate) fn name(&self) -> String {
        let (host, port) = self.address();
        format!("MySQL at {host}:{port}")
    }
}

/// Splits a URL with several hosts into one URL for each. There is always at least one.
fn one_for_each_host(url: &str) -> impl Iterator<Item = String> {
    let start = url.find("://").map_or(0, |at| at + 3);
    let end = url[start..].find(['/', '?', '#']).map_or(url.len(), |at| start + at);
    let start = url[start..end].rfind('@').map_or(start, |at| start + at + 1);
    url[start..end].split(',').map(move |host| [&url[..start], host.trim(), &url[end..]].concat())
}

fn parse_mode(text: &str) -> Result<SslMode> {
    Ok(match &*text.to_ascii_lowercase().replace('-', "_") {
        "disabled" => SslMode::Disabled,
        "preferred" => SslMode::Preferred,
        "required" => SslMode::Required,
        "verify_ca" => SslMode::VerifyCa,
        "verify_identity" => SslMode::VerifyIdentity,
        _ => {
            return Err(invalid(format_args!("has the unknown ssl-mode {text:?}"))
                .with_hint("use disabled, preferred, required, verify_ca or verify_identity"));
        }
    })
}
