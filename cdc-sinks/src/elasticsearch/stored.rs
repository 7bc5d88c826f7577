//! Reads stored documents, for a rewrite or for the columns that an update leaves out.
//!
//! The server's own partial update takes no version, so a document is read and then written whole.

use std::{collections::HashMap, sync::Arc};

use cdc_core::{Error, Result};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::client::{Client, reason};

/// An index and an id.
pub(super) type Place = (Arc<str>, String);

/// What each place holds, as the changes go by.
pub(super) type Stored = HashMap<Place, Option<Vec<u8>>>;

const FETCHED_BYTES: usize = 16 << 20;
const MOST_FETCHED: usize = 2048;

/// Every earlier write has been taken. There are about `stride` places, and it sets how many to ask
/// for next. If they are too large together, it returns `None`.
pub(super) async fn fetch(
    client: &Client,
    mut places: Vec<Place>,
    stride: &mut usize,
) -> Result<Option<Stored>> {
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
    places.sort();
    places.dedup();
    let wanted: Value =
        places.iter().map(|(index, id)| json!({"_index": &**index, "_id": id})).collect();
    let mut client = client.clone();
    client.most_bytes = if *stride > 1 { FETCHED_BYTES } else { usize::MAX };
    let answer = client.ask(Method::POST, &["_mget"], "", &json!({"docs": wanted})).await?;
    if answer.bytes() > client.most_bytes {
        *stride = (places.len().min(*stride) / 4).max(1);
        return Ok(None);
    }
    let fitting = places.len() * (FETCHED_BYTES / 2) / answer.bytes().max(1);
    *stride = fitting.clamp(1, MOST_FETCHED.min(8 * *stride));
    let mut documents = answer.parse::<Documents<'_>>()?.docs.into_iter();
    let each = places.into_iter().map(|place| match documents.next() {
        Some(Document { found: Some(false), .. }) => Ok((place, None)),
        Some(Document { _source: Some(source), .. }) => Ok((place, Some(source.get().into()))),
        Some(Document { found: Some(true), .. }) => Err(no_source(&place.0)),
        other => {
            let cause = reason(&other.map(|it| it.error).unwrap_or_default());
            Err(client
                .blame(Error::transient(format!("cannot read a document of {}: {cause}", place.0))))
        }
    });
    each.collect::<Result<_>>().map(Some)
}

pub(super) fn no_source(index: &str) -> Error {
    Error::fatal(format!("the index {index} keeps no _source"))
        .with_hint("make it again with _source on")
}
