//! Where the files go, from a URL. No error repeats the URL, which may hold a key.

use std::{path::PathBuf, sync::Arc, time::Duration};

use cdc_core::{Error, Result};
use percent_encoding::percent_decode_str;

use super::{Folder, Storage, local::Local};
use crate::file_mode::FileMode;

#[derive(Clone)]
pub(in crate::files) struct Location {
    kind: Kind,
    mode: FileMode,
    pub(in crate::files) timeout: Duration,
}

#[derive(Clone)]
enum Kind {
    Local(PathBuf),
    #[cfg(feature = "s3")]
    S3(Box<super::s3::Settings>),
    #[cfg(feature = "hdfs")]
    Hdfs(super::hdfs::Settings),
}

fn decoded(part: &str) -> Result<String> {
    let text = percent_decode_str(part).decode_utf8();
    Ok(text.map_err(|cause| Error::fatal(cause).context("the URL"))?.into())
}

fn local(path: &str) -> Result<Kind> {
    if path.is_empty() || path.starts_with('~') {
        return Err(Error::fatal("expected the path of a folder, with no ~"));
    }
    Ok(Kind::Local(path.into()))
}

impl Location {
    pub(in crate::files) fn parse(url: &str) -> Result<Self> {
        let url = url.trim();
        let is_scheme = |text: &str| text.len() > 1 && text.chars().all(char::is_alphanumeric);
        let (scheme, rest) = url.split_once(':').filter(|it| is_scheme(it.0)).unwrap_or_default();
        let kind = match (&*scheme.to_ascii_lowercase(), rest.strip_prefix("//")) {
            ("", _) => local(url)?,
            ("file", None) => local(&decoded(rest)?)?,
            ("file", Some(rest)) => {
                let path = rest.strip_prefix("localhost").filter(|it| it.starts_with('/'));
                local(&decoded(path.unwrap_or(rest))?)?
            }
            #[cfg(any(feature = "s3", feature = "hdfs"))]
            (scheme @ ("s3" | "s3a" | "hdfs"), Some(rest)) => return Self::remote(scheme, rest),
            _ => return Err(unknown_scheme()),
        };
        Ok(Self::of(kind))
    }

    fn of(kind: Kind) -> Self {
        Self { kind, mode: FileMode::default(), timeout: Duration::from_secs(120) }
    }

    #[cfg(any(feature = "s3", feature = "hdfs"))]
    fn remote(scheme: &str, rest: &str) -> Result<Self> {
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = address.split_once('/').unwrap_or((address, ""));
        if path.contains('@') {
            return Err(Error::fatal("the URL has an @ after its host")
                .with_hint("give keys as properties, and write %40 for an @ in the path"));
        }
        let path = decoded(path)?;
        let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
        if parts.iter().any(|part| matches!(*part, "." | "..") || part.contains(char::is_control)) {
            return Err(Error::fatal("the URL's path cannot have . or .. or a control character"));
        }
        let mut location = Self::of(match scheme {
            #[cfg(feature = "s3")]
            "s3" | "s3a" => Kind::S3(super::s3::Settings::new(authority, parts.join("/"))?.into()),
            #[cfg(feature = "hdfs")]
            "hdfs" => Kind::Hdfs(super::hdfs::Settings::new(authority, &parts)?),
            _ => return Err(unknown_scheme()),
        });
        for parameter in query.split('&').filter(|it| !it.is_empty()) {
            let unnamed = || Error::fatal("each parameter of the URL is NAME=VALUE");
            let (name, value) = parameter.split_once('=').ok_or_else(unnamed)?;
            location.set(&decoded(name)?, &decoded(value)?)?;
        }
        Ok(location)
    }

    #[cfg(feature = "s3")]
    pub(in crate::files) fn set_provider(&mut self, provider: cdc_net::Provider) -> Result<()> {
        let Kind::S3(settings) = &mut self.kind else {
            return Err(Error::fatal("only S3 takes a password"));
        };
        settings.provider = Some(provider);
        Ok(())
    }

    pub(in crate::files) fn set(&mut self, name: &str, value: &str) -> Result<()> {
        match (&mut self.kind, value) {
            (Kind::Local(_), _) => {
                Err(Error::fatal(format!("a local folder has no property {name:.100}")))
            }
            #[cfg(feature = "s3")]
            (Kind::S3(settings), _) => settings.set(name, value),
            #[cfg(feature = "hdfs")]
            (Kind::Hdfs(settings), _) => settings.set(name, value),
        }
    }

    pub(in crate::files) fn set_mode(&mut self, mode: FileMode) -> Result<()> {
        #[cfg(feature = "s3")]
        if matches!(self.kind, Kind::S3(_)) {
            return Err(Error::fatal("objects in S3 have no file mode")
                .with_hint("remove file_mode, and control access with the bucket's policy"));
        }
        self.mode = mode;
        Ok(())
    }

    /// Names the folder with no account or key. A relative path stays relative, so that it is the
    /// same when a project is moved.
    pub(in crate::files) fn destination(&self) -> String {
        match &self.kind {
            Kind::Local(path) => path.components().as_path().display().to_string(),
            #[cfg(feature = "s3")]
            Kind::S3(settings) => settings.destination(),
            #[cfg(feature = "hdfs")]
            Kind::Hdfs(settings) => settings.location(),
        }
    }

    pub(in crate::files) fn local_path(&self) -> Option<&std::path::Path> {
        match &self.kind {
            Kind::Local(path) => Some(path),
            #[cfg(any(feature = "s3", feature = "hdfs"))]
            _ => None,
        }
    }

    /// As Hadoop names it.
    pub(in crate::files) fn url(&self) -> Result<String> {
        let mut location = match &self.kind {
            Kind::Local(path) => {
                format!("file://{}", std::path::absolute(path).map_err(Error::fatal)?.display())
            }
            #[cfg(feature = "s3")]
            Kind::S3(settings) => settings.location(),
            #[cfg(feature = "hdfs")]
            Kind::Hdfs(settings) => settings.location(),
        };
        location.truncate(location.strip_suffix('/').unwrap_or(&location).len());
        Ok(location)
    }

    pub(in crate::files) async fn connect(&self) -> Result<Folder> {
        let storage: Arc<dyn Storage> = match &self.kind {
            Kind::Local(path) => {
                let root = std::path::absolute(path).map_err(Error::fatal)?;
                Arc::new(Local { root, mode: self.mode })
            }
            #[cfg(feature = "s3")]
            Kind::S3(settings) => Arc::new(settings.connect().await?),
            #[cfg(feature = "hdfs")]
            Kind::Hdfs(settings) => Arc::new(settings.connect(self.mode)?),
        };
        Ok(Folder { storage, name: self.url()?.into(), timeout: self.timeout })
    }
}

fn unknown_scheme() -> Error {
    let error =
        Error::fatal("expected a path, or a URL that starts with file://, s3:// or hdfs://");
    match cfg!(all(feature = "s3", feature = "hdfs")) {
        true => error.with_hint("a server like S3 is s3://bucket/folder?endpoint=http://host:9000"),
        false => error.with_hint("the last two need the cargo features s3 and hdfs"),
    }
}
