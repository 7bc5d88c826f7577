//! `cdc check`.

use std::{io::Write, path::Path};

use cdc_core::{Error, Finding, Pipeline, Result};

use crate::{config, source_url::UrlSource};

pub(crate) async fn check(config_or_url: &Path) -> Result<()> {
    let pipeline = match config_or_url.to_str().filter(|text| text.contains("://")) {
        Some(url) => UrlSource::parse(url)?.add_to(Pipeline::builder("check")),
        None => config::load(config_or_url)?.pipeline()?,
    };
    report(&pipeline.check().await?, std::io::stdout())?;
    writeln!(std::io::stdout(), "ok: it is ready for capture").map_err(Error::fatal)
}

/// Prints the findings, and fails if any prevents capture.
pub(crate) fn report(findings: &[Finding], mut out: impl Write) -> Result<()> {
    findings.iter().try_for_each(|finding| writeln!(out, "{finding}")).map_err(Error::fatal)?;
    match findings.iter().filter(|finding| finding.is_error()).count() {
        0 => Ok(()),
        1 => Err(Error::fatal("1 problem prevents capture")),
        count => Err(Error::fatal(format!("{count} problems prevent capture"))),
    }
}
