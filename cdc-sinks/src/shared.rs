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

/// For a column of the mirror's own.
#[cfg(any(feature = "clickhouse", feature = "elasticsearch"))]
pub(crate) fn column_name(name: &str) -> cdc_core::Result<String> {
    match !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || it == '_') {
        true => Ok(name.into()),
        false => Err(cdc_core::Error::fatal(format!("{name:.300?} cannot name a column"))
            .with_hint("use letters, digits and _, as in _origin")),
    }
}

/// Versions that are offsets compare only within one topic. Takes the origin that a mirror has
/// stored, and returns the one to store.
#[cfg(any(feature = "files", feature = "mirror"))]
pub(crate) fn version_origin(
    stored: Option<&str>,
    meta: cdc_core::Meta<'_>,
) -> cdc_core::Result<Option<String>> {
    let own = meta.transaction().details().find_map(|detail| match detail {
        ("version_origin", cdc_core::Value::Text(origin)) => Some(origin),
        _ => None,
    });
    match (stored, own) {
        (Some(stored), Some(own)) if stored != own => Err(cdc_core::Error::fatal(format!(
            "its mirror has versions from the offsets of {stored}, which do not compare with those \
             of {own}"
        ))
        .with_hint(
            "drop the mirror, or for files use a new folder, and have the topic's writer take a snapshot",
        )),
        _ => Ok(stored.or(own).map(String::from)),
    }
}
