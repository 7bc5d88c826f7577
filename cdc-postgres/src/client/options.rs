//! A libpq connection URL. No error repeats it, or any part that could be a misplaced password.
//!
//! It is not a standard URL: the host can be a list, a socket's folder, or missing.

use std::{fmt, path::PathBuf, time::Duration};

use cdc_core::{Error, Result};
use cdc_net::{Provider, Tls, Verify};
use percent_encoding::percent_decode_str;

const FORM: &str = "write postgres://user:password@host:5432/database, and percent-encode any / ? & or % in the password";
const PARAMETERS: &str = "the parameters are host, port, user, password, dbname, sslmode, \
                          sslrootcert, sslcert, sslkey, channel_binding, connect_timeout, \
                          application_name, options and target_session_attrs";

/// Whether to use TLS. What `verify-ca` and `verify-full` add is in [`Tls`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SslMode {
    Disable,
    /// Only if the server insists.
    Allow,
    Prefer,
    Require,
}

/// The URL's `channel_binding`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ChannelBindingMode {
    Disable,
    Prefer,
    Require,
}

/// Which of the URL's hosts to use, from `target_session_attrs`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    Primary,
    Standby,
    PreferStandby,
    /// The URL's only host, whether it is a primary or a standby.
    Any,
}

#[derive(Clone)]
pub(crate) struct Address {
    /// A name, an IP address, or the folder of a Unix socket.
    pub(super) host: String,
    pub(super) port: u16,
}

#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) addresses: Vec<Address>,
    pub(crate) target: Target,
    pub(super) user: String,
    pub(super) password: Option<String>,
    pub(crate) database: String,
    pub(crate) application_name: String,
    pub(super) server_options: String,
    pub(crate) provider: Option<Provider>,
    pub(super) ssl_mode: SslMode,
    pub(super) channel_binding: ChannelBindingMode,
    pub(super) tls: Tls,
    pub(super) connect_timeout: Option<Duration>,
    pub(crate) read_timeout: Duration,
}

fn invalid(problem: impl fmt::Display) -> Error {
    Error::fatal(format!("the Postgres URL {problem}")).with_hint(FORM)
}

fn decoded(text: &str) -> Result<String> {
    let text = percent_decode_str(text).decode_utf8().ok().filter(|text| !text.contains('\0'));
    text.map(String::from).ok_or_else(|| invalid("is not UTF-8 text once decoded"))
}

/// Every part of the URL under its parameter's name. A later one overrides an earlier.
struct Parameters(Vec<(String, String)>);

impl Parameters {
    fn split(url: &str) -> Result<Self> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
        match &*scheme.to_ascii_lowercase() {
            "postgres" | "postgresql" => {}
            jdbc if jdbc.starts_with("jdbc:") => {
                return Err(Error::fatal("this is a JDBC URL").with_hint(
                    "drop \"jdbc:\" and the driver's parameters: \
                     postgres://user:password@host:5432/database",
                ));
            }
            _ => return Err(invalid("does not start with postgres://")),
        }
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
        let pairs = query.split('&').filter(|pair| !pair.is_empty());
        let pairs: Vec<_> = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, ""))).collect();
        let may_have_at =
            |name: &str| matches!(name, "user" | "password") || name.starts_with("ssl");
        if database.contains('@')
            || pairs.iter().any(|(name, value)| {
                name.contains('@') || value.contains('@') && !may_have_at(name)
            })
        {
            return Err(invalid("has an @ after the host"));
        }
        let after_account = rest.rsplit('@').next().unwrap_or_default();
        if pairs
            .iter()
            .map(|(_, value)| *value)
            .chain([after_account])
            .any(|part| part.contains("password="))
        {
            return Err(invalid("has a misplaced password")
                .with_hint("put ? before the first parameter, and & before the others"));
        }
        let (account, servers) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = account.split_once(':').unwrap_or((account, ""));
        let (hosts, ports): (Vec<_>, Vec<_>) = servers
            .split(',')
            .map(|server| match server.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
                Some((ipv6, port)) => (ipv6, port.trim_start_matches(':')),
                None => server.split_once(':').unwrap_or((server, "")),
            })
            .unzip();
        let hosts = hosts.join(",");
        let ports = ports.join(",");
        let parts = [
            ("user", user),
            ("password", password),
            ("host", &hosts),
            ("port", &ports),
            ("dbname", database.trim_end_matches('/')),
        ];
        let decode = |(name, value): (&str, &str)| Ok((decoded(name)?, decoded(value)?));
        parts.into_iter().chain(pairs).map(decode).collect::<Result<_>>().map(Self)
    }

    fn take(&mut self, name: &str) -> Option<String> {
        let last = self.0.extract_if(.., |(given, _)| given == name).last();
        last.map(|(_, value)| value).filter(|value| !value.is_empty())
    }

    fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(given) = self.take(name) else { return Ok(None) };
        let spelled = given.to_ascii_lowercase().replace('_', "-");
        let found = choices.iter().find(|(choice, _)| *choice == spelled);
        found.map(|(_, meaning)| Some(*meaning)).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(choice, _)| *choice).collect();
            invalid(format_args!("has an unknown {name}"))
                .with_hint(format!("use one of {}", names.join(", ")))
        })
    }

    fn addresses(&mut self) -> Result<Vec<Address>> {
        let hosts = self.take("host").unwrap_or_default();
        let ports = self.take("port");
        let ports: Vec<_> = ports.as_deref().unwrap_or_default().split(',').collect();
        if ports.len() > 1 && ports.len() != hosts.split(',').count() {
            return Err(invalid("does not have as many ports as hosts"));
        }
        let address = |(host, port): (&str, &&str)| {
            let port = if port.is_empty() { Ok(5432) } else { port.parse() };
            let port = port.map_err(|_| invalid("has a port that is not a number up to 65535"))?;
            if host.is_empty() {
                return Err(invalid("has no host"));
            }
            Ok(Address { host: host.into(), port })
        };
        hosts.split(',').zip(ports.iter().cycle()).map(address).collect()
    }

    fn tls(&mut self) -> Result<(SslMode, Tls)> {
        let modes = [
            ("disable", (SslMode::Disable, Verify::Nothing)),
            ("allow", (SslMode::Allow, Verify::Nothing)),
            ("prefer", (SslMode::Prefer, Verify::Nothing)),
            ("require", (SslMode::Require, Verify::Nothing)),
            ("verify-ca", (SslMode::Require, Verify::Signer)),
            ("verify-full", (SslMode::Require, Verify::Host)),
        ];
        let mode = self.choice("sslmode", &modes)?;
        let root = self.take("sslrootcert");
        let (ssl_mode, verify, authorities) = match (mode, root.as_deref()) {
            (None | Some((_, Verify::Host)), Some("system")) => {
                (SslMode::Require, Verify::Host, None)
            }
            // Anyone can get a public authority to sign something.
            (Some(_), Some("system")) | (Some((_, Verify::Signer)), None) => {
                return Err(invalid("would trust any host that a public authority has signed")
                    .with_hint("use sslmode=verify-full, or name a file in sslrootcert"));
            }
            (mode, path) => {
                let (ssl_mode, verify) = mode.unwrap_or((SslMode::Prefer, Verify::Nothing));
                let least = if path.is_some() { Verify::Signer } else { Verify::Nothing };
                (ssl_mode, verify.max(least), path.map(PathBuf::from))
            }
        };
        let identity = match (self.take("sslcert"), self.take("sslkey")) {
            (Some(certificate), Some(key)) => Some((certificate.into(), key.into())),
            (None, None) => None,
            _ => {
                return Err(invalid("has only one of sslcert and sslkey")
                    .with_hint("give both, or neither"));
            }
        };
        Ok((ssl_mode, Tls { verify, authorities, identity }))
    }
}

impl Options {
    pub(crate) fn parse(url: &str) -> Result<Self> {
        let mut given = Parameters::split(url)?;
        let addresses = given.addresses()?;
        let user = given.take("user").ok_or_else(|| invalid("has no user"))?;
        let (ssl_mode, tls) = given.tls()?;
        let binding_modes = [
            ("disable", ChannelBindingMode::Disable),
            ("prefer", ChannelBindingMode::Prefer),
            ("require", ChannelBindingMode::Require),
        ];
        let any = if addresses.len() == 1 { Target::Any } else { Target::Primary };
        let targets = [
            ("any", any),
            ("read-write", Target::Primary),
            ("primary", Target::Primary),
            ("read-only", Target::Standby),
            ("standby", Target::Standby),
            ("prefer-standby", Target::PreferStandby),
        ];
        let target = given.choice("target_session_attrs", &targets)?.unwrap_or(any);
        let seconds = given.take("connect_timeout").map(|seconds| seconds.parse::<u32>());
        let seconds = seconds
            .transpose()
            .map_err(|_| invalid("has a connect_timeout that is not a number of seconds"))?;
        let options = Self {
            addresses,
            target,
            password: given.take("password"),
            provider: None,
            database: given.take("dbname").unwrap_or_else(|| user.clone()),
            user,
            application_name: given.take("application_name").unwrap_or_else(|| "cdc".into()),
            server_options: given.take("options").unwrap_or_default(),
            ssl_mode,
            channel_binding: given
                .choice("channel_binding", &binding_modes)?
                .unwrap_or(ChannelBindingMode::Prefer),
            tls,
            connect_timeout: seconds
                .filter(|seconds| *seconds > 0)
                .map(|seconds| Duration::from_secs(seconds.into())),
            read_timeout: Duration::from_secs(30),
        };
        match given.0.first() {
            // It could be the end of a password.
            Some(_) if url.contains("password=") => {
                Err(invalid("has an unknown parameter").with_hint(PARAMETERS))
            }
            Some((name, _)) => {
                Err(invalid(format_args!("has the unknown parameter {name:?}"))
                    .with_hint(PARAMETERS))
            }
            None => Ok(options),
        }
    }

    /// The hosts and the database, for messages.
    pub(crate) fn place(&self) -> String {
        let addresses = self.addresses.iter().map(|at| format!("{}:{}", at.host, at.port));
        format!("{}/{}", addresses.collect::<Vec<_>>().join(","), self.database)
    }
}
