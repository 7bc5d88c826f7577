//! The argument that names a config file.

use std::path::Path;

use cdc_config::Config;
use cdc_core::{Error, Result};

pub(crate) fn load(path: &Path) -> Result<Config> {
    load_with_text(path).map(|(config, _)| config)
}

/// For a command that uses only a part of the config, and should still refuse a wrong one.
pub(crate) fn load_checked(path: &Path) -> Result<Config> {
    let config = load(path)?;
    config.pipeline().map(|_| config)
}

/// Also moves to the file's folder, where a relative path in an environment variable such as
/// `HADOOP_CONF_DIR` then starts too.
pub(crate) fn load_with_text(path: &Path) -> Result<(Config, String)> {
    if path.to_string_lossy().contains("://") {
        return Err(Error::fatal("this command takes a config file, and not a URL")
            .with_hint("`cdc tail URL` needs no config"));
    }
    let text = Config::read_text(path)?;
    let config = Config::parse_file(&text, path)?;
    std::env::set_current_dir(config.folder())
        .map_err(|cause| Error::fatal(cause).context(path.display()))?;
    Ok((config, text))
}
