//! Goes through the ids and versions of an index, and perhaps its documents.

use cdc_core::{Error, Result};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::client::{Client, Response};
use crate::mirror::Origin;

const IDS_PER_PAGE: usize = 5000;
const DOCUMENTS_PER_PAGE: usize = 2000;
/// A first page that is larger has the scan start again, with fewer documents to a page.
const PAGE_BYTES: usize = 16 << 20;
const KEPT_FOR: &str = "10m";

#[derive(Deserialize)]
pub(super) struct Hit {
    #[serde(rename = "_id")]
    pub(super) id: String,
    #[serde(rename = "_version")]
    pub(super) version: u64,
    #[serde(rename = "_routing")]
    pub(super) routing: Option<String>,
    #[serde(rename = "_source")]
    pub(super) source: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct Shards {
    total: u32,
    successful: u32,
    failed: u32,
}

pub(super) struct Scan<'a> {
    client: &'a Client,
    pub(super) index: &'a str,
    cursor: Option<String>,
    /// Whether to give documents, or which of their fields.
    source: Value,
    query: Value,
}

/// Makes all that has been written show to a search.
pub(super) async fn refresh(client: &Client, index: &str) -> Result<()> {
    #[derive(Deserialize)]
    struct Refreshed {
        _shards: Shards,
    }
    let answer = client
        .ask(Method::POST, &[index, "_refresh"], "ignore_unavailable=true", &Value::Null)
        .await?;
    match answer.parse::<Refreshed>()?._shards.failed {
        0 => Ok(()),
        _ => Err(client.add_server_name(Error::transient(format!(
            "some shards of {index} were not refreshed"
        )))),
    }
}

impl<'a> Scan<'a> {
    pub(super) fn new(client: &'a Client, index: &'a str) -> Self {
        Self { client, index, cursor: None, source: false.into(), query: json!({"match_all": {}}) }
    }

    pub(super) fn with_documents(self) -> Self {
        Self { source: true.into(), ..self }
    }

    pub(super) fn with_fields(self, fields: Vec<&str>) -> Self {
        Self { source: fields.into(), ..self }
    }

    pub(super) fn matching(self, query: Value) -> Self {
        Self { query: json!({"bool": {"filter": [self.query, query]}}), ..self }
    }

    pub(super) fn within(self, origin: &Option<Origin>) -> Self {
        origin.iter().fold(self, |scan, it| scan.matching(json!({"term": {&it.column: it.name}})))
    }

    pub(super) async fn finds_nothing(mut self) -> Result<bool> {
        let is_empty = self.next().await?.is_none();
        self.close().await;
        Ok(is_empty)
    }

    async fn first_page(&self) -> Result<Response> {
        refresh(self.client, self.index).await?;
        let (mut client, query) = (self.client.clone(), format!("scroll={KEPT_FOR}"));
        let mut size = if self.source == true { DOCUMENTS_PER_PAGE } else { IDS_PER_PAGE };
        loop {
            client.most_bytes = if size > 1 { PAGE_BYTES } else { usize::MAX };
            let body = json!({"size": size, "sort": ["_doc"], "version": true, "_source": self.source, "query": self.query});
            let answer = client.ask(Method::POST, &[self.index, "_search"], &query, &body).await?;
            if answer.bytes() <= client.most_bytes {
                return Ok(answer);
            }
            size = size.div_ceil(8);
        }
    }

    /// Returns `None` after the last page.
    pub(super) async fn next(&mut self) -> Result<Option<Vec<Hit>>> {
        #[derive(Deserialize)]
        struct Page {
            _scroll_id: Option<String>,
            _shards: Shards,
            timed_out: bool,
            hits: Hits,
        }
        #[derive(Deserialize)]
        struct Hits {
            hits: Vec<Hit>,
        }
        let Self { client, index, .. } = *self;
        let answer = match &self.cursor {
            Some(cursor) => {
                let body = json!({"scroll": KEPT_FOR, "scroll_id": cursor});
                client.ask(Method::POST, &["_search", "scroll"], "", &body).await?
            }
            None => self.first_page().await?,
        };
        let Page { _scroll_id, _shards, timed_out, hits } = answer.parse()?;
        if timed_out || _shards.successful < _shards.total {
            return Err(client
                .add_server_name(Error::transient(format!("only part of {index} can be read"))));
        }
        self.cursor = _scroll_id;
        if !hits.hits.is_empty() {
            return Ok(Some(hits.hits));
        }
        self.close().await;
        Ok(None)
    }

    pub(super) async fn close(&mut self) {
        if let Some(cursor) = self.cursor.take() {
            // It would only expire a little later.
            let _ = self
                .client
                .ask(Method::DELETE, &["_search", "scroll"], "", &json!({"scroll_id": cursor}))
                .await;
        }
    }
}
