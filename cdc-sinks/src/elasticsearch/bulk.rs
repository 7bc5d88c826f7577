//! One bulk request, sent until every item of it has been taken.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    ops::Range,
    time::Duration,
};

use bytes::Bytes;
use cdc_core::{Error, Result, Value, Warnings};
use cdc_formats::Native;
use reqwest::StatusCode;
use serde::Deserialize;

use super::{
    client::{CLOSED, Client, reason},
    mark::require_mark,
};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Index,
    Delete,
    /// A scan's write, which keeps the document's version.
    Rewrite,
    /// A scan's delete.
    Sweep,
}

/// A document's place, and the version of a write to it.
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
struct Results {
    items: Vec<Wrapper>,
}

#[derive(Deserialize)]
struct Wrapper {
    #[serde(alias = "delete")]
    index: Outcome,
}

#[derive(Deserialize)]
struct Outcome {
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
        let (mut most, mut pause) = (items.len(), FIRST_PAUSE);
        while !items.is_empty() {
            let sent = &items[..most.min(items.len())];
            let answer = client.bulk(body(&lines, sent)).await?;
            let cause = match answer.status {
                StatusCode::PAYLOAD_TOO_LARGE if sent.len() == 1 => {
                    return Err(Error::fatal("it is larger than the server takes")
                        .context(Place::of(&lines, &sent[0]))
                        .with_hint(
                            "raise http.max_content_length, or drop a column by a transform",
                        ));
                }
                // Its limit on the requests under way can be less than this one alone.
                StatusCode::PAYLOAD_TOO_LARGE | StatusCode::TOO_MANY_REQUESTS if sent.len() > 1 => {
                    most = sent.len() / 2;
                    answer.parse::<Results>().err().map(|error| error.to_string())
                }
                StatusCode::TOO_MANY_REQUESTS => {
                    answer.parse::<Results>().err().map(|error| error.to_string())
                }
                _ => {
                    let results = answer.parse::<Results>()?.items;
                    let (again, cause) = judge(&lines, sent, &results, (warnings, is_repeat))
                        .map_err(|it| client.blame(it))?;
                    // A write to an index that has been deleted makes a new one, and is its first.
                    for (item, _) in
                        sent.iter().zip(&results).filter(|(_, it)| it.index._seq_no == Some(0))
                    {
                        require_mark(client, &Place::of(&lines, item)._index).await?;
                    }
                    items.splice(..sent.len(), again);
                    most = most.saturating_mul(2);
                    cause
                }
            };
            if let Some(cause) = cause.filter(|_| answer.status != StatusCode::PAYLOAD_TOO_LARGE) {
                warnings
                    .raise("elasticsearch_busy", format_args!("writes are sent again: {cause}"));
                tokio::time::sleep(pause).await;
                (pause, is_repeat) = ((2 * pause).min(LONGEST_PAUSE), true);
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
fn judge(
    lines: &[u8],
    items: &[Item],
    results: &[Wrapper],
    (warnings, is_repeat): (&Warnings, bool),
) -> Result<(Vec<Item>, Option<String>)> {
    if results.len() != items.len() {
        return Err(Error::transient(format!(
            "it answered {} of {} writes",
            results.len(),
            items.len()
        )));
    }
    let (mut again, mut held_up, mut cause) = (Vec::new(), HashSet::new(), None);
    for (item, Wrapper { index: Outcome { status, error, .. } }) in items.iter().zip(results) {
        let said = || error.as_ref().map_or(format!("status {status}"), reason);
        match (status, item.action) {
            (200 | 201, _) | (409, Action::Rewrite | Action::Sweep) => {}
            (404, Action::Delete | Action::Sweep) if error.is_none() => {}
            (409, _) if is_repeat => {}
            (409, _) => warnings.raise(
                "elasticsearch_newer_document",
                format_args!(
                    "{} has a newer version from another writer, and stays as it is",
                    Place::of(lines, item)
                ),
            ),
            (429 | 500.., _) => {
                held_up.insert(item.hash);
                cause.get_or_insert_with(said);
            }
            (400, _) if error.as_ref().is_none_or(|it| it["type"] != CLOSED) => {
                return Err(Error::fatal(said())
                    .context(Place::of(lines, item))
                    .with_hint("give the column a mapping that takes the value, and delete the index to have it made again"));
            }
            _ => return Err(Error::transient(said()).context(Place::of(lines, item))),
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
struct Place {
    _index: String,
    _id: String,
}

impl Place {
    fn of(lines: &[u8], item: &Item) -> Self {
        let mut values =
            serde_json::Deserializer::from_slice(&lines[item.lines.clone()]).into_iter();
        let action: Option<HashMap<String, Self>> = values.next().and_then(Result::ok);
        action.into_iter().flatten().next().unwrap_or_default().1
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "document {:?} of {}", self._id, self._index)
    }
}
