//! The URL of a server. No error repeats it, since it may hold a password.

use std::path::PathBuf;

use cdc_core::{Error, Result};
use cdc_wire::{Tls, Verify};
use percent_encoding::percent_decode_str;
use reqwest::Url;

#[derive(Clone)]
pub(super) struct Endpoint {
    /// With ClickHouse's settings as its only parameters, and no account.
    pub(super) url: Url,
    pub(super) user: String,
    pub(super) password: String,
    pub(super) database: Option<String>,
    pub(super) tls: Tls,
}

impl Endpoint {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let escape = "percent-encode any /, ?, # or % in the password";
        let text = text.trim();
        let scheme = text.split_once("://").unwrap_or_default().0.to_ascii_lowercase();
        if scheme != "http" && scheme != "https" {
            return Err(Error::fatal("a ClickHouse URL starts with http:// or https://")
                .with_hint("give the HTTP port, as in http://127.0.0.1:8123"));
        }
        let given = Url::parse(text)
            .map_err(|cause| Error::fatal(cause).context("the URL").with_hint(escape))?;
        let has_stray_account =
            given.path().contains('@') || given.query_pairs().any(|(name, _)| name.contains('@'));
        if has_stray_account || given.fragment().is_some() {
            return Err(Error::fatal("the URL has an @ or a # after its host").with_hint(escape));
        }
        let decoded = |part: &str| -> Result<String> {
            let text = percent_decode_str(part).decode_utf8();
            Ok(text.map_err(|cause| Error::fatal(cause).context("the URL"))?.into())
        };
        let path = given.path().trim_matches('/');
        if path.contains('/') {
            return Err(Error::fatal("the URL's path can only be the name of a database"));
        }
        let mut database = decoded(path)?;
        let mut user = decoded(given.username())?;
        let mut password = decoded(given.password().unwrap_or_default())?;
        let mut url = Url::parse(&given.origin().ascii_serialization()).map_err(Error::fatal)?;
        let [mut authorities, mut certificate, mut key] = [const { None::<PathBuf> }; 3];
        for (name, value) in given.query_pairs() {
            match &*name.replace(['-', '_'], "") {
                "user" | "username" => user = value.into(),
                "password" => password = value.into(),
                "database" => database = value.into(),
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
        Ok(Self {
            url,
            user: if user.is_empty() { "default".into() } else { user },
            password,
            database: Some(database).filter(|name| !name.is_empty()),
            tls: Tls { verify, authorities, identity },
        })
    }
}
