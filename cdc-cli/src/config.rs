//! The argument that names a config file.

use std::{path::Path, sync::OnceLock};

use cdc_config::{Config, Registry};
use cdc_core::{Error, Result};

pub(crate) static REGISTRY: OnceLock<Registry> = OnceLock::new();

pub(crate) fn registry() -> Registry {
    REGISTRY.get().cloned().unwrap_or_default()
}

pub(crate) fn load(path: &Path) -> Result<Config> {
    let (config, _) = read(path)?;
    enter_folder(&config).map(|()| config)
}

/// For a command that uses only a part of the config, and should still refuse a wrong one.
pub(crate) fn load_checked(path: &Path) -> Result<Config> {
    let config = load(path)?;
    config.pipeline().map(|_| config)
}

/// With its text.
pub(crate) fn read(path: &Path) -> Result<(Config, String)> {
    if path.to_string_lossy().contains("://") {
        return Err(Error::fatal("this command takes a config file, and not a URL")
            .with_hint("`cdc tail URL` needs no config"));
    }
    let text = Config::read_text(path)?;
    Ok((parse(&text, path)?, text))
}

pub(crate) fn parse(text: &str, path: &Path) -> Result<Config> {
    Ok(Config::parse_file(text, path)?.with_registry(registry()))
}

/// So that a relative path in an environment variable such as `HADOOP_CONF_DIR` starts there too.
pub(crate) fn enter_folder(config: &Config) -> Result<()> {
    let folder = config.folder();
    std::env::set_current_dir(folder).map_err(|cause| Error::fatal(cause).context(folder.display()))
}
