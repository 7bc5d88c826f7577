//! Reads stored documents, for a rewrite or for the columns that an update leaves out.
//!
//! The server's own partial update takes no version, so a document is read and then written whole.

use std::{collections::HashMap, sync::Arc};

use cdc_core::{Error, Result};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{ElasticsearchError, client::Client};

/// An index and an id.
pub(super) type DocumentKey = (Arc<str>, String);

/// Each document's source, or `None` if there is none. It is updated as changes are applied.
pub(super) type StoredDocuments = HashMap<DocumentKey, Option<Vec<u8>>>;

const FETCHED_BYTES: usize = 16 << 20;
const MAX_FETCHED: usize = 2048;

/// Call it once all earlier writes are done, with about `fetch_size` keys. It adjusts `fetch_size`
/// for the next call, and returns `None` if the documents are too large together.
pub(super) async fn fetch(
    client: &Client,
    mut keys: Vec<DocumentKey>,
    fetch_size: &mut usize,
) -> Result<Option<StoredDocuments>> {
    #[derive(Deserialize)]
    struct Documents<'a> {
        #[serde(borrow)]
        docs: Vec<Document<'a>>,
    }
    #[derive(Deserialize)]
    struct Document<'a> {
        found: Option<bool>,
        #[serde(borrow)]
        _source: Option<&'a RawValue>,
        #[serde(default)]
        error: Value,
    }
    keys.sort();
    keys.dedup();
    let wanted: Value =
        keys.iter().map(|(index, id)| json!({"_index": &**index, "_id": id})).collect();
    let mut client = client.clone();
    client.most_bytes = if *fetch_size > 1 { FETCHED_BYTES } else { usize::MAX };
    let answer = client.ask(Method::POST, &["_mget"], "", &json!({"docs": wanted})).await?;
    if answer.bytes() > client.most_bytes {
        *fetch_size = (keys.len().min(*fetch_size) / 4).max(1);
        return Ok(None);
    }
    let fitting = keys.len() * (FETCHED_BYTES / 2) / answer.bytes().max(1);
    *fetch_size = fitting.clamp(1, MAX_FETCHED.min(8 * *fetch_size));
    let mut documents = answer.parse::<Documents<'_>>()?.docs.into_iter();
    let each = keys.into_iter().map(|key| match documents.next() {
        Some(Document { found: Some(false), .. }) => Ok((key, None)),
        Some(Document { _source: Some(source), .. }) => Ok((key, Some(source.get().into()))),
        Some(Document { found: Some(true), .. }) => Err(no_source(&key.0)),
        other => {
            let error = other.map(|it| it.error).unwrap_or_default();
            let cause = ElasticsearchError::new(answer.status.as_u16(), &error);
            let context = format!("cannot read a document of {}", key.0);
            Err(client.add_server_name(Error::transient(cause).context(context)))
        }
    });
    each.collect::<Result<_>>().map(Some)
}

pub(super) fn no_source(index: &str) -> Error {
    Error::fatal(format!("the index {index} keeps no _source"))
        .with_hint("make it again with _source on")
}
