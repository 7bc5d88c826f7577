use serde_json::Value;

pub(super) const MAX_MESSAGE_CHARS: usize = 1000;

/// A request or a document that Elasticsearch or OpenSearch refused. Get it with
/// [`Error::downcast_ref`](cdc_core::Error::downcast_ref).
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason} ({kind})")]
#[non_exhaustive]
pub struct ElasticsearchError {
    /// The HTTP status of the request, or of the item in a bulk request.
    pub status: u16,
    /// The error's `type`, such as `mapper_parsing_exception`, or `error` if it has none.
    pub kind: String,
    /// The start of the server's reason, followed by those of its causes.
    pub reason: String,
}

impl ElasticsearchError {
    /// `error` is that member of the server's response.
    pub(super) fn new(status: u16, error: &Value) -> Self {
        let chain = std::iter::successors(Some(error), |it| it.get("caused_by"));
        let reasons: Vec<_> =
            chain.filter_map(|it| it["reason"].as_str().or(it.as_str())).collect();
        let reason = match reasons.is_empty() {
            true => format!("status {status}"),
            false => format!("{:.MAX_MESSAGE_CHARS$}", reasons.join(": ")),
        };
        Self { status, kind: error["type"].as_str().unwrap_or("error").into(), reason }
    }
}
