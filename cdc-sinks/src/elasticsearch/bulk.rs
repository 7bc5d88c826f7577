//! One bulk request, sent until every item of it has been taken.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    ops::Range,
    time::Duration,
};

use bytes::Bytes;
use cdc_core::{Error, Result, Value, Warnings, retry::Backoff};
use cdc_formats::Native;
use reqwest::StatusCode;
use serde::Deserialize;

use super::{
    ElasticsearchError,
    client::{CLOSED, Client},
    metadata::require_metadata,
};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(5));

// The HTTP statuses of items.
const OK: u16 = 200;
const CREATED: u16 = 201;
const BAD_REQUEST: u16 = 400;
const NOT_FOUND: u16 = 404;
const CONFLICT: u16 = 409;
const TOO_MANY_REQUESTS: u16 = 429;
const FIRST_SERVER_ERROR: u16 = 500;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Index,
    Delete,
    /// A scan's write, which keeps the document's version.
    Rewrite,
    /// A scan's delete.
    Sweep,
}

/// A document's index and id, and the version of a write to it.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub(super) index: &'a str,
    pub(super) id: &'a str,
    pub(super) version: u64,
    /// Only another writer's documents have one.
    pub(super) routing: Option<&'a str>,
}

#[derive(Clone)]
struct Item {
    lines: Range<usize>,
    /// Of its index and id.
    hash: u64,
    action: Action,
}

#[derive(Default)]
pub(super) struct Bulk {
    lines: Vec<u8>,
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct BulkResponse {
    items: Vec<ItemEnvelope>,
}

#[derive(Deserialize)]
struct ItemEnvelope {
    #[serde(alias = "delete")]
    index: ItemResult,
}

#[derive(Deserialize)]
struct ItemResult {
    status: u16,
    _seq_no: Option<u64>,
    error: Option<serde_json::Value>,
}

impl Bulk {
    pub(super) fn bytes(&self) -> usize {
        self.lines.len()
    }

    /// `write` appends the document, unless the action deletes it.
    #[inline]
    pub(super) fn push(
        &mut self,
        (action, hash): (Action, u64),
        Target { index, id, version, routing }: Target<'_>,
        write: impl FnOnce(&mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let (start, lines) = (self.lines.len(), &mut self.lines);
        let is_delete = matches!(action, Action::Delete | Action::Sweep);
        lines.extend(if is_delete {
            &br#"{"delete":{"_index":"#[..]
        } else {
            br#"{"index":{"_index":"#
        });
        Native::write_value(Value::Text(index), lines)?;
        lines.extend(br#","_id":"#);
        Native::write_value(Value::Text(id), lines)?;
        if let Some(routing) = routing {
            lines.extend(br#","routing":"#);
            Native::write_value(Value::Text(routing), lines)?;
        }
        lines.extend(br#","version":"#);
        Native::write_value(Value::UInt(version), lines)?;
        lines.extend(br#","version_type":"external"#);
        lines.extend(if action == Action::Rewrite { &b"_gte\"}}\n"[..] } else { b"\"}}\n" });
        if !is_delete {
            write(lines)?;
            lines.push(b'\n');
        }
        self.items.push(Item { lines: start..lines.len(), hash, action });
        Ok(())
    }

    pub(super) async fn deliver(
        self,
        client: &Client,
        warnings: &Warnings,
        mut is_repeat: bool,
    ) -> Result<()> {
        let Self { lines, mut items } = self;
        let lines = Bytes::from(lines);
        let mut max_items = items.len();
        let mut failures = 0;
        while !items.is_empty() {
            let sent = &items[..max_items.min(items.len())];
            let answer = client.bulk(body(&lines, sent)).await?;
            let cause = match answer.status {
                StatusCode::PAYLOAD_TOO_LARGE if sent.len() == 1 => {
                    return Err(Error::fatal("it is larger than the server takes")
                        .context(DocumentName::of(&lines, &sent[0]))
                        .with_hint(
                            "raise http.max_content_length, or drop a column by a transform",
                        ));
                }
                // Its limit on the requests under way can be less than this one alone.
                StatusCode::PAYLOAD_TOO_LARGE | StatusCode::TOO_MANY_REQUESTS if sent.len() > 1 => {
                    max_items = sent.len() / 2;
                    answer.parse::<BulkResponse>().err().map(|error| error.to_string())
                }
                StatusCode::TOO_MANY_REQUESTS => {
                    answer.parse::<BulkResponse>().err().map(|error| error.to_string())
                }
                _ => {
                    let results = answer.parse::<BulkResponse>()?.items;
                    let (again, cause) =
                        items_to_retry(&lines, sent, &results, warnings, is_repeat)
                            .map_err(|it| client.add_server_name(it))?;
                    // A write to an index that has been deleted makes a new one, and is its first.
                    for (item, _) in
                        sent.iter().zip(&results).filter(|(_, it)| it.index._seq_no == Some(0))
                    {
                        require_metadata(client, &DocumentName::of(&lines, item)._index).await?;
                    }
                    items.splice(..sent.len(), again);
                    max_items = max_items.saturating_mul(2);
                    cause
                }
            };
            if let Some(cause) = cause.filter(|_| answer.status != StatusCode::PAYLOAD_TOO_LARGE) {
                warnings
                    .raise("elasticsearch_busy", format_args!("writes are sent again: {cause}"));
                failures += 1;
                is_repeat = true;
                tokio::time::sleep(BACKOFF.delay(failures)).await;
            }
        }
        Ok(())
    }
}

fn body(lines: &Bytes, items: &[Item]) -> Bytes {
    match items.iter().map(|item| item.lines.len()).sum::<usize>() == lines.len() {
        true => lines.clone(),
        false => items.iter().flat_map(|item| &lines[item.lines.clone()]).copied().collect(),
    }
}

/// Returns the items to send again, and why.
fn items_to_retry(
    lines: &[u8],
    items: &[Item],
    results: &[ItemEnvelope],
    warnings: &Warnings,
    is_repeat: bool,
) -> Result<(Vec<Item>, Option<String>)> {
    if results.len() != items.len() {
        return Err(Error::transient(format!(
            "it answered {} of {} writes",
            results.len(),
            items.len()
        )));
    }
    let (mut again, mut held_up, mut cause) = (Vec::new(), HashSet::new(), None);
    for (item, ItemEnvelope { index: ItemResult { status, error, .. } }) in
        items.iter().zip(results)
    {
        let refusal = || ElasticsearchError::new(*status, &error.clone().unwrap_or_default());
        match (*status, item.action) {
            (OK | CREATED, _) | (CONFLICT, Action::Rewrite | Action::Sweep) => {}
            (NOT_FOUND, Action::Delete | Action::Sweep) if error.is_none() => {}
            (CONFLICT, _) if is_repeat => {}
            (CONFLICT, _) => warnings.raise(
                "elasticsearch_newer_document",
                format_args!(
                    "{} has a newer version from another writer, and stays as it is",
                    DocumentName::of(lines, item)
                ),
            ),
            (TOO_MANY_REQUESTS | FIRST_SERVER_ERROR.., _) => {
                held_up.insert(item.hash);
                cause.get_or_insert_with(|| refusal().to_string());
            }
            (BAD_REQUEST, _) if error.as_ref().is_none_or(|it| it["type"] != CLOSED) => {
                return Err(Error::fatal(refusal())
                    .context(DocumentName::of(lines, item))
                    .with_hint("give the column a mapping that takes the value, and delete the index to have it made again"));
            }
            _ => return Err(Error::transient(refusal()).context(DocumentName::of(lines, item))),
        }
        // The later writes of its id follow it again, in case the server forgets a delete meanwhile.
        if held_up.contains(&item.hash) {
            again.push(item.clone());
        }
    }
    Ok((again, cause))
}

/// From an item's first line.
#[derive(Deserialize, Default)]
struct DocumentName {
    _index: String,
    _id: String,
}

impl DocumentName {
    fn of(lines: &[u8], item: &Item) -> Self {
        let mut values =
            serde_json::Deserializer::from_slice(&lines[item.lines.clone()]).into_iter();
        let action: Option<HashMap<String, Self>> = values.next().and_then(Result::ok);
        action.into_iter().flatten().next().unwrap_or_default().1
    }
}

impl fmt::Display for DocumentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "document {:?} of {}", self._id, self._index)
    }
}
