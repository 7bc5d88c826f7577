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
