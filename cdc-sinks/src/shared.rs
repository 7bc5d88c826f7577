//! What several sinks need alike.

/// For a call that comes before `open`, or after an error.
pub(crate) fn not_open() -> cdc_core::Error {
    cdc_core::Error::fatal("the sink is not open")
}

/// Puts each name in place of its placeholder. A name may itself look like one, so none is searched
/// once it has been put in.
#[cfg(any(feature = "clickhouse", feature = "elasticsearch", feature = "rabbitmq"))]
pub(crate) fn fill(template: &str, names: &[(&str, &str)]) -> String {
    let Some(((placeholder, name), others)) = names.split_first() else { return template.into() };
    template.split(placeholder).map(|piece| fill(piece, others)).collect::<Vec<_>>().join(name)
}

/// Refuses a template that is empty, or has a brace outside these placeholders.
#[cfg(any(feature = "clickhouse", feature = "elasticsearch", feature = "rabbitmq"))]
pub(crate) fn template(text: &str, placeholders: &[&str]) -> cdc_core::Result<String> {
    let sample = placeholders.iter().fold(text.to_string(), |text, it| text.replace(it, "x"));
    if sample.is_empty() || sample.contains(['{', '}']) {
        return Err(cdc_core::Error::fatal(format!("{text:.300?} cannot be a name"))
            .with_hint(format!("the placeholders are {}", placeholders.join(", "))));
    }
    Ok(text.into())
}
