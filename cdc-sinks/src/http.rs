//! The URL of an HTTP server, and a client for it. No error repeats the URL, which may hold a
//! password.

use std::{error::Error as _, io, path::PathBuf, time::Duration};

use cdc_core::{Error, Result, credentials::Login};
use cdc_net::{Provider, Tls, Verify};
use percent_encoding::percent_decode_str;
use reqwest::{Url, redirect::Policy};

/// Less than any server keeps a connection open.
const IDLE_CONNECTION: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Address {
    /// With no account, and without the parameters that are about the account or TLS.
    pub(crate) url: Url,
    pub(crate) user: String,
    password: String,
    pub(crate) provider: Option<Provider>,
    tls: Tls,
}

pub(crate) fn decoded(part: &str) -> Result<String> {
    let text = percent_decode_str(part).decode_utf8();
    Ok(text.map_err(|cause| Error::fatal(cause).context("the URL"))?.into())
}

/// The outermost message alone says only that a request failed.
pub(crate) fn unreachable(error: reqwest::Error) -> Error {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    let cause = causes.last().unwrap_or(&error);
    let kind = cause.downcast_ref().map_or(io::ErrorKind::Other, io::Error::kind);
    let cause = cause.to_string();
    match cause.contains("corrupt message") || cause.contains("invalid HTTP") {
        true => Error::transient(cause)
            .with_hint("check the port, and whether it takes http:// or https://"),
        false => Error::transient(io::Error::new(kind, cause)),
    }
}

impl Address {
    /// `server` is as in `a ClickHouse`.
    pub(crate) fn parse(text: &str, server: &str, usual_port: u16) -> Result<Self> {
        let escape = "percent-encode any /, ?, # or % in the password";
        let text = text.trim();
        let scheme = text.split_once("://").unwrap_or_default().0.to_ascii_lowercase();
        if scheme != "http" && scheme != "https" {
            return Err(Error::fatal(format!("{server} URL starts with http:// or https://"))
                .with_hint(format!("give the HTTP port, as in http://127.0.0.1:{usual_port}")));
        }
        let given = Url::parse(text)
            .map_err(|cause| Error::fatal(cause).context("the URL").with_hint(escape))?;
        let has_stray_account =
            given.path().contains('@') || given.query_pairs().any(|(name, _)| name.contains('@'));
        if has_stray_account || given.fragment().is_some() {
            return Err(Error::fatal("the URL has an @ or a # after its host").with_hint(escape));
        }
        let mut user = decoded(given.username())?;
        let mut password = decoded(given.password().unwrap_or_default())?;
        let mut url = Url::parse(&given.origin().ascii_serialization()).map_err(Error::fatal)?;
        url.set_path(given.path());
        let [mut authorities, mut certificate, mut key] = [const { None::<PathBuf> }; 3];
        for (name, value) in given.query_pairs() {
            match &*name.replace(['-', '_'], "") {
                "user" | "username" => user = value.into(),
                "password" => password = value.into(),
                "sslca" | "sslrootcert" => authorities = Some((*value).into()),
                "sslcert" => certificate = Some((*value).into()),
                "sslkey" => key = Some((*value).into()),
                "ssl" | "sslmode" | "secure" => {
                    return Err(Error::fatal(format!("the URL cannot have {name}"))
                        .with_hint("https:// turns TLS on, and always checks the certificate"));
                }
                _ => drop(url.query_pairs_mut().append_pair(&name, &value)),
            }
        }
        if certificate.is_some() != key.is_some() {
            return Err(Error::fatal("the URL needs both ssl-cert and ssl-key, or neither"));
        }
        let identity = certificate.zip(key);
        let verify = match &*scheme {
            "https" => Verify::Host,
            _ if authorities.is_none() && identity.is_none() => Verify::Nothing,
            _ => return Err(Error::fatal("the URL has TLS files, so it must start with https://")),
        };
        Ok(Self { url, user, password, provider: None, tls: Tls { verify, authorities, identity } })
    }

    /// The user and the password for a request.
    pub(crate) async fn account(&self) -> Result<(String, String)> {
        let Some(provider) = &self.provider else {
            return Ok((self.user.clone(), self.password.clone()));
        };
        let (host, port) = (self.url.host_str(), self.url.port_or_known_default());
        let login = Login {
            host: host.unwrap_or_default(),
            port: port.unwrap_or_default(),
            user: &self.user,
        };
        let answer = provider.recent(login).await?;
        Ok((answer.user.unwrap_or_else(|| self.user.clone()), answer.password))
    }

    /// Call it when the server has refused the account. Returns whether the next may be another.
    pub(crate) fn forget_account(&self) -> bool {
        self.provider.as_ref().map(Provider::forget).is_some()
    }

    /// The host, port and path, with no account and no parameters.
    pub(crate) fn location(&self) -> String {
        format!("{}{}", self.url.authority(), self.url.path().trim_end_matches('/'))
    }

    pub(crate) async fn client(&self) -> Result<reqwest::Client> {
        // `HTTP_PROXY` is left out, since that proxy would see the rows and the password.
        let builder = reqwest::Client::builder();
        let builder = if self.url.scheme() == "https" { builder } else { builder.no_proxy() };
        builder
            .tls_backend_preconfigured(self.tls.config().await?)
            .redirect(Policy::none())
            .pool_idle_timeout(IDLE_CONNECTION)
            .build()
            .map_err(Error::fatal)
    }
}
