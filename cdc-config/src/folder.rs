//! Resolves a config's relative paths, including those inside URLs and properties.

use std::path::{Path, PathBuf};

use cdc_core::{Error, Result};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};

/// The settings that name a TLS file, in lower case and with no `-` or `_`.
const TLS_FILES: [&str; 7] =
    ["sslca", "sslrootcert", "sslcert", "sslkey", "cacertfile", "certfile", "keyfile"];

/// The folder at which relative paths start.
#[derive(Clone, Debug)]
pub(crate) struct Folder(PathBuf);

impl Folder {
    /// It is made canonical, since a sink is recognised by its path however the folder was spelt.
    pub(crate) fn new(folder: &Path) -> Result<Self> {
        let folder = Path::new(".").join(folder);
        let absolute = folder.canonicalize().or_else(|_| std::path::absolute(&folder));
        absolute.map(Self).map_err(|cause| Error::fatal(cause).context(folder.display()))
    }

    pub(crate) fn as_path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.join(path).components().collect()
    }

    pub(crate) fn property(&self, name: &str, value: &str) -> String {
        match is_relative_file(name, value) {
            true => self.path(value).display().to_string(),
            false => value.into(),
        }
    }

    /// Resolves the files that its parameters name, and leaves the rest as it is written.
    pub(crate) fn url(&self, url: &str) -> String {
        let Some((address, query)) = url.trim().split_once('?') else { return url.into() };
        let decode = |text| percent_decode_str(text).decode_utf8_lossy();
        let parameters = query.split('&').map(|parameter| match parameter.split_once('=') {
            Some((name, value)) if is_relative_file(&decode(name), &decode(value)) => {
                format!("{name}={}%2F{value}", encode(&self.0))
            }
            _ => parameter.into(),
        });
        format!("{address}?{}", parameters.collect::<Vec<_>>().join("&"))
    }
}

pub(crate) fn encode(path: &Path) -> String {
    percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC).to_string()
}

fn is_relative_file(name: &str, value: &str) -> bool {
    let name = name.trim().to_ascii_lowercase().replace(['-', '_'], "");
    // These two values stand for the system's authorities.
    if matches!(
        (&*name, value),
        ("sslrootcert", "system") | ("ssl.ca.location" | "https.ca.location", "probe")
    ) {
        return false;
    }
    let is_kafka_file = name == "sasl.kerberos.keytab"
        || (name.starts_with("ssl.") || name.starts_with("https.")) && name.ends_with(".location");
    (is_kafka_file || TLS_FILES.contains(&&*name)) && !value.is_empty() && !value.starts_with('/')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_relative_files_are_resolved() {
        let folder = Folder("/a b".into());
        for name in ["ssl-ca", "SSL_KEY", "sslrootcert", "certfile", "ssl.key.location"] {
            let url = |file: &str| format!("x://u:p@h/d?user=me&{name}={file}");
            assert_eq!(folder.url(&url("tls/f.pem")), url("%2Fa%20b%2Ftls/f.pem"));
            assert_eq!(folder.url(&url("%2Ff.pem")), url("%2Ff.pem"));
            assert_eq!(folder.property(name, "f.pem"), "/a b/f.pem");
        }
        for url in ["x://h?sslrootcert=system", "x://h?ssl.ca.location=probe", "x://h?sslkey="] {
            assert_eq!(folder.url(url), url);
        }
    }
}
