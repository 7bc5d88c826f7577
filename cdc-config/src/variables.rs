//! `${NAME}` in a config's text.

use std::env::{self, VarError};

use cdc_core::{Error, Result};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

/// Replaces each `${NAME}` with that environment variable, and each `$${` with `${`.
///
/// In a URL's user or password, the value is percent-encoded, so that any password works.
pub(crate) fn expand(text: &str) -> Result<String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            rest = after;
            continue;
        }
        let is_name = |name: &str| {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        let name;
        (name, rest) =
            after.split_once('}').filter(|(name, _)| is_name(name)).ok_or_else(|| {
                Error::fatal("a variable is not of the form ${NAME}")
                    .with_hint("write $${ for a plain ${")
            })?;
        let value = env::var(name).map_err(|cause| match cause {
            VarError::NotPresent => {
                Error::fatal(format!("the environment variable {name} is not set"))
            }
            VarError::NotUnicode(_) => {
                Error::fatal(format!("the environment variable {name} is not UTF-8"))
            }
        })?;
        if expanded.contains("://") && rest.contains('@') {
            expanded.extend(utf8_percent_encode(&value, NON_ALPHANUMERIC));
        } else {
            expanded.push_str(&value);
        }
    }
    Ok(expanded + rest)
}
