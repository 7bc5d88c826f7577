//! Bulk requests, sent until every item has been taken.
//!
//! Several go side by side, each in a *lane*. A lane sends one at a time, and an id takes one lane.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use cdc_core::{Error, Result, Value, Warnings, retry::Backoff};
use cdc_formats::Native;
use futures::future::try_join_all;
use reqwest::StatusCode;
use serde::Deserialize;

use super::{
    ElasticsearchError, client::CLOSED, destination::Elasticsearch, metadata::require_metadata,
    unfit,
};

pub(super) const BULK_BYTES: usize = 2 << 20;
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(5));

// The HTTP statuses of items.
const OK: u16 = 200;
const CREATED: u16 = 201;
const BAD_REQUEST: u16 = 400;
const FORBIDDEN: u16 = 403;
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
    /// Where its lines have its id.
    id: Range<usize>,
    version: u64,
    /// Of its id.
    hash: u64,
    action: Action,
}

/// An item, with the number and the lines of its bulk.
#[derive(Clone, Copy)]
struct Entry<'a> {
    bulk: usize,
    lines: &'a [u8],
    item: &'a Item,
    has_json: bool,
}

/// What the server has not taken.
#[derive(Default)]
struct Refusals<'a> {
    /// The first refusal of each bulk that has had one.
    first: HashMap<usize, Error>,
    /// The documents that it may take with their JSON [as text](unfit).
    unparsed: Vec<(Entry<'a>, Error)>,
}

/// Writes to one index.
#[derive(Clone, Default)]
pub(super) struct Bulk {
    lines: Vec<u8>,
    items: Vec<Item>,
    /// Those that hold JSON and are not indexed.
    opaque_fields: Arc<[String]>,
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
    pub(super) fn with_opaque_fields(names: Vec<String>) -> Self {
        Self { opaque_fields: names.into(), ..Self::default() }
    }

    pub(super) fn bytes(&self) -> usize {
        self.lines.len()
    }

    /// `write` appends the document, unless the action deletes it.
    #[inline]
    pub(super) fn push(
        &mut self,
        action: Action,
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
        let id_start = lines.len();
        Native::write_value(Value::Text(id), lines)?;
        let id_range = id_start..lines.len();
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
        let mut hasher = DefaultHasher::new();
        id.hash(&mut hasher);
        let (lines, hash) = (start..lines.len(), hasher.finish());
        self.items.push(Item { lines, id: id_range, version, hash, action });
        Ok(())
    }

    /// Leaves out a row's write if a later one has a higher version, and so replaces it whole. So
    /// a retry cannot bring back a row whose later delete the server has taken and forgotten.
    fn lasting_items(&self) -> impl Iterator<Item = &Item> {
        let mut later_versions = HashMap::new();
        let is_lasting = |item: &&Item| {
            if matches!(item.action, Action::Rewrite | Action::Sweep) {
                return true;
            }
            let highest = later_versions.entry(&self.lines[item.id.clone()]).or_insert(0);
            *highest = item.version.max(*highest);
            *highest == item.version
        };
        self.items.iter().rev().filter(is_lasting).collect::<Vec<_>>().into_iter().rev()
    }
}

impl Elasticsearch {
    /// With an outcome for each. One that is refused does not hold up the others.
    pub(super) async fn deliver(&self, bulks: Vec<Bulk>) -> Vec<Result<()>> {
        let outcome = async {
            let Refusals { mut first, unparsed } = self.send_bulks(&bulks).await?;
            for (entry, refusal) in unparsed {
                if !first.contains_key(&entry.bulk)
                    && !self.send_as_text(entry, &bulks[entry.bulk].opaque_fields).await?
                {
                    first.insert(entry.bulk, refusal);
                }
            }
            Result::<_>::Ok(first)
        };
        let outcome = outcome.await;
        let outcome_of = |bulk| match &outcome {
            Ok(refusals) => refusals.get(&bulk).cloned().map_or(Ok(()), Err),
            Err(error) => Err(error.clone()),
        };
        (0..bulks.len()).map(outcome_of).collect()
    }

    /// Tries each of these fields alone, and then all. Returns whether the server has taken it.
    async fn send_as_text(
        &self,
        Entry { lines, item, .. }: Entry<'_>,
        fields: &[String],
    ) -> Result<bool> {
        let (action, document) =
            lines.split_at(lines.iter().position(|it| *it == b'\n').map_or(0, |it| it + 1));
        for fields in fields.chunks(1).chain(Some(fields).filter(|all| all.len() > 1)) {
            let mut bulk = Bulk { lines: action.into(), ..Bulk::default() };
            unfit::write_wrapped(document, fields, &mut bulk.lines)?;
            bulk.lines.push(b'\n');
            bulk.items.push(Item { lines: 0..bulk.lines.len(), id: 0..0, ..item.clone() });
            if self.send_bulks(&[bulk]).await?.first.is_empty() {
                let (name, fields) = (DocumentName::of(lines), fields.join(" and "));
                self.warnings().raise(
                    "elasticsearch_unfit_json",
                    format_args!(
                        "the server refuses {fields} of {name} as JSON, so it is kept as text"
                    ),
                );
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn send_bulks<'a>(&self, bulks: &'a [Bulk]) -> Result<Refusals<'a>> {
        let mut lanes = vec![Vec::new(); self.concurrency];
        for (bulk, writes) in bulks.iter().enumerate() {
            let has_json = !writes.opaque_fields.is_empty();
            for item in writes.lasting_items() {
                let entry =
                    Entry { bulk, lines: &writes.lines[item.lines.clone()], item, has_json };
                lanes[(item.hash % self.concurrency as u64) as usize].push(entry);
            }
        }
        let mut all = Refusals::default();
        for lane in try_join_all(lanes.into_iter().map(|lane| self.run_lane(lane))).await? {
            all.first.extend(lane.first);
            all.unparsed.extend(lane.unparsed);
        }
        Ok(all)
    }

    async fn run_lane<'a>(&self, mut entries: Vec<Entry<'a>>) -> Result<Refusals<'a>> {
        let (client, warnings) = (&self.client, self.warnings());
        let mut is_repeat = client.sink.as_ref().is_some_and(|cx| cx.repeats_versions());
        let (mut refusals, mut max_items, mut failures) = (Refusals::default(), entries.len(), 0);
        // The indexes to which a write with no answer may have been the first.
        let mut doubted = HashSet::new();
        while !entries.is_empty() {
            let mut body = Vec::new();
            let has_room = |entry: &&Entry<'_>| {
                // The lanes' shares differ a little, which should not cost each a second request.
                let has_room = body.len() < BULK_BYTES + BULK_BYTES / 2;
                body.extend_from_slice(if has_room { entry.lines } else { &[] });
                has_room
            };
            let sent = &entries[..entries.iter().take(max_items).take_while(has_room).count()];
            let answer = match client.bulk(body.into()).await {
                Err(error) if is_cut_off(&error) && sent.len() > 1 => {
                    doubted.extend(sent.iter().map(|it| DocumentName::of(it.lines)._index));
                    (max_items, is_repeat) = (sent.len() / 2, true);
                    continue;
                }
                Err(error) if is_cut_off(&error) => {
                    let hint = "if this goes on, the document may be over http.max_content_length";
                    return Err(error.context(DocumentName::of(sent[0].lines)).with_hint(hint));
                }
                answer => answer?,
            };
            let cause = match answer.status {
                StatusCode::PAYLOAD_TOO_LARGE if sent.len() == 1 => {
                    let error = Error::fatal("it is larger than the server takes")
                        .context(DocumentName::of(sent[0].lines))
                        .with_hint(
                            "raise http.max_content_length, or drop a column by a transform",
                        );
                    refusals.first.insert(sent[0].bulk, error.into_refusal());
                    None
                }
                // Its limit on the requests under way can be less than this one alone.
                StatusCode::PAYLOAD_TOO_LARGE | StatusCode::TOO_MANY_REQUESTS => {
                    max_items = (sent.len() / 2).max(1);
                    answer.parse::<BulkResponse>().err().map(|error| error.to_string())
                }
                _ => {
                    // It is about every index in the request, so it is no refusal of one.
                    let results = answer.parse_whole::<BulkResponse>()?.items;
                    let (again, cause) =
                        items_to_retry(sent, &results, &warnings, is_repeat, &mut refusals)
                            .map_err(|it| client.add_server_name(it))?;
                    // A write to an index that has been deleted makes a new one, and is its first.
                    for (entry, _) in
                        sent.iter().zip(&results).filter(|(_, it)| it.index._seq_no == Some(0))
                    {
                        require_metadata(client, &DocumentName::of(entry.lines)._index).await?;
                    }
                    entries.splice(..sent.len(), again);
                    max_items = max_items.saturating_mul(2);
                    cause
                }
            };
            if !refusals.first.is_empty() {
                entries.retain(|entry| !refusals.first.contains_key(&entry.bulk));
            }
            if let Some(cause) = cause.filter(|_| answer.status != StatusCode::PAYLOAD_TOO_LARGE) {
                warnings
                    .raise("elasticsearch_busy", format_args!("writes are sent again: {cause}"));
                failures += 1;
                is_repeat = true;
                tokio::time::sleep(BACKOFF.delay(failures)).await;
            }
        }
        for index in doubted {
            require_metadata(client, &index).await?;
        }
        Ok(refusals)
    }
}

/// Elasticsearch 9 can hang up on a request that is too large, before its 413 has been read.
fn is_cut_off(error: &Error) -> bool {
    use std::io::{self, ErrorKind::*};
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|it| matches!(it.kind(), BrokenPipe | ConnectionReset))
}

/// Returns the items to send again, and why.
fn items_to_retry<'a>(
    entries: &[Entry<'a>],
    results: &[ItemEnvelope],
    warnings: &Warnings,
    is_repeat: bool,
    refusals: &mut Refusals<'a>,
) -> Result<(Vec<Entry<'a>>, Option<String>)> {
    if results.len() != entries.len() {
        let (answered, asked) = (results.len(), entries.len());
        return Err(Error::transient(format!("it answered {answered} of {asked} writes")));
    }
    let (mut again, mut cause) = (Vec::new(), None);
    for (entry, ItemEnvelope { index: ItemResult { status, error, .. } }) in
        entries.iter().zip(results)
    {
        let answer = || ElasticsearchError::new(*status, &error.clone().unwrap_or_default());
        let name = || DocumentName::of(entry.lines);
        match (*status, entry.item.action) {
            (OK | CREATED, _) | (CONFLICT, Action::Rewrite | Action::Sweep) => {}
            (NOT_FOUND, Action::Delete | Action::Sweep) if error.is_none() => {}
            (CONFLICT, _) if is_repeat => {}
            (CONFLICT, _) => warnings.raise(
                "elasticsearch_newer_document",
                format_args!(
                    "{} has a newer version from another writer, and stays as it is",
                    name()
                ),
            ),
            (TOO_MANY_REQUESTS | FIRST_SERVER_ERROR.., _) => {
                again.push(*entry);
                cause.get_or_insert_with(|| answer().to_string());
            }
            (BAD_REQUEST | FORBIDDEN, _) => {
                let is_unparsed = *status == BAD_REQUEST && answer().kind != CLOSED;
                let error = match is_unparsed {
                    true => Error::fatal(answer())
                        .with_hint("give the column a mapping that takes the value"),
                    false => Error::transient(answer()),
                };
                let refusal = error.context(name()).into_refusal();
                match is_unparsed && entry.has_json && entry.item.action == Action::Index {
                    true => refusals.unparsed.push((*entry, refusal)),
                    false => _ = refusals.first.entry(entry.bulk).or_insert(refusal),
                }
            }
            _ => return Err(Error::transient(answer()).context(name())),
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
    fn of(lines: &[u8]) -> Self {
        let mut values = serde_json::Deserializer::from_slice(lines).into_iter();
        let action: Option<HashMap<String, Self>> = values.next().and_then(Result::ok);
        action.into_iter().flatten().next().unwrap_or_default().1
    }
}

impl fmt::Display for DocumentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "document {:?} of {}", self._id, self._index)
    }
}

#[cfg(test)]
mod tests {
    use super::{Action::*, *};

    #[test]
    fn only_a_write_that_a_later_one_replaces_is_left_out() {
        let mut bulk = Bulk::default();
        let writes = [
            (Index, "updated", 1, false),
            (Index, "deleted", 2, false),
            (Index, "updated", 3, true),
            (Delete, "deleted", 4, true),
            (Index, "out of order", 6, true),
            (Index, "out of order", 5, true),
            (Sweep, "swept", 7, true),
            (Index, "swept", 8, true),
        ];
        for (action, id, version, _) in writes {
            let target = Target { index: "i", id, version, routing: None };
            bulk.push(action, target, |_| Ok(())).unwrap();
        }
        let lasting = writes.iter().filter(|it| it.3).map(|it| it.2);
        assert!(bulk.lasting_items().map(|it| it.version).eq(lasting));
    }
}
