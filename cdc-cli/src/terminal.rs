use std::io::Write;

use cdc_core::{Error, Result};

/// Prints a line. Names and errors come from servers, and must not drive the terminal.
pub(crate) fn print(depth: usize, text: &str) -> Result<()> {
    let line = text.replace('\n', "; ").replace(char::is_control, "\u{fffd}");
    writeln!(std::io::stdout(), "{}{line}", "  ".repeat(depth)).map_err(Error::fatal)
}
