//! Statements over HTTP.
//!
//! Whatever the server refuses is a transient error, since a person can mend it there: a grant, a
//! full disk, too many parts. What concerns one table and will not pass by itself is a refusal too.

use std::{fmt, io::Write, sync::Arc, time::Duration};

use bytes::Bytes;
use cdc_core::{CredentialProvider, Error, Result, SinkContext, retry::Backoff};
use cdc_net::{Provider, within};
use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use reqwest::{Body, Response, header::CONTENT_ENCODING};
use serde::de::DeserializeOwned;
use tokio::{sync::OnceCell, time::Instant};

use super::{
    cluster::is_replicated,
    endpoint::Endpoint,
    sql::{identifier, literal},
};
use crate::http::{Address, unreachable};

pub(super) const TIMEOUT: Duration = Duration::from_secs(60);
/// For a statement that has come [too early](TOO_EARLY).
const LOCK_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(250));
const MAX_MESSAGE_CHARS: usize = 1000;

/// These follow the URL's own settings, and so overrule them.
const SETTINGS: [(&str, &str); 8] = [
    // An insert is acknowledged once it is a part.
    ("async_insert", "0"),
    ("mutations_sync", "2"),
    // A profile may turn it on, and it would hide tombstones.
    ("final", "0"),
    // An insert fails if the table is no longer as it was seen to be.
    ("input_format_skip_unknown_fields", "0"),
    ("input_format_with_types_use_header", "1"),
    // A snapshot comes in the order of the key, and not of the partitions.
    ("max_partitions_per_insert_block", "0"),
    ("insert_allow_materialized_columns", "1"),
    ("output_format_json_quote_64bit_integers", "0"),
];
/// The URL can overrule these. With them, what one replica has acknowledged survives its loss, and no
/// other that a balancer chooses answers as if it had not happened. They do nothing without replicas.
const CONSISTENCY: [(&str, &str); 4] = [
    ("insert_quorum", "auto"),
    ("insert_quorum_parallel", "0"),
    ("select_sequential_consistency", "1"),
    ("alter_sync", "2"),
];
const DEFAULT_QUERY_SIZE: usize = 256 << 10;

const UNKNOWN_TABLE: u32 = 60;
const SYNTAX_ERROR: u32 = 62;
const UNKNOWN_DATABASE: u32 = 81;
const AUTHENTICATION_FAILED: u32 = 516;

/// The errors of a statement that must wait for another, or for its replica to catch up.
const TOO_EARLY: [u32; 4] = [
    216, // QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING
    286, // UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE
    289, // REPLICA_IS_NOT_IN_QUORUM
    517, // CANNOT_ASSIGN_ALTER
];

/// The errors that come of a table's definition, its rows or its grants.
const REFUSALS: [u32; 24] = [
    6,   // CANNOT_PARSE_TEXT
    36,  // BAD_ARGUMENTS
    43,  // ILLEGAL_TYPE_OF_ARGUMENT
    44,  // ILLEGAL_COLUMN
    46,  // UNKNOWN_FUNCTION
    47,  // UNKNOWN_IDENTIFIER
    48,  // NOT_IMPLEMENTED
    50,  // UNKNOWN_TYPE
    56,  // UNKNOWN_STORAGE
    62,  // SYNTAX_ERROR
    69,  // ARGUMENT_OUT_OF_BOUND
    70,  // CANNOT_CONVERT_TYPE
    153, // ILLEGAL_DIVISION
    253, // REPLICA_ALREADY_EXISTS
    344, // SUPPORT_IS_DISABLED
    349, // CANNOT_INSERT_NULL_IN_ORDINARY_COLUMN
    359, // TABLE_SIZE_EXCEEDS_MAX_DROP_SIZE_LIMIT
    395, // FUNCTION_THROW_IF_VALUE_IS_NON_ZERO
    450, // BAD_TTL_EXPRESSION
    455, // SUSPICIOUS_TYPE_FOR_LOW_CARDINALITY
    469, // VIOLATED_CONSTRAINT
    497, // ACCESS_DENIED
    524, // ALTER_OF_COLUMN_IS_FORBIDDEN
    630, // HAVE_DEPENDENT_OBJECTS
];

/// A statement and its data, compressed.
#[derive(Clone)]
pub(super) struct Compressed {
    sql_bytes: usize,
    is_insert: bool,
    body: Vec<u8>,
}

#[derive(Clone)]
pub(super) struct Client {
    endpoint: Arc<Endpoint>,
    http: Arc<OnceCell<reqwest::Client>>,
    pub(super) timeout: Duration,
    lock: Option<Arc<str>>,
    /// Unless it is set, an error cannot follow a status of 200.
    is_streaming: bool,
    /// Set once a sink is open. Nothing is sent after its pipeline has been taken over.
    pub(super) sink: Option<SinkContext>,
}

/// An exception from ClickHouse. Get it with [`Error::downcast_ref`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct ClickHouseError {
    /// The server's error code, such as 60 for `UNKNOWN_TABLE`.
    pub code: u32,
    /// The start of the server's message.
    pub message: String,
}

fn code_of(error: &Error) -> Option<u32> {
    error.downcast_ref::<ClickHouseError>().map(|error| error.code)
}

pub(super) fn is_missing_table(error: &Error) -> bool {
    matches!(code_of(error), Some(UNKNOWN_TABLE | UNKNOWN_DATABASE))
}

impl Client {
    pub(super) fn location(&self) -> String {
        self.endpoint.address.location()
    }

    pub(super) fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint: endpoint.into(),
            http: Arc::default(),
            timeout: TIMEOUT,
            lock: None,
            is_streaming: false,
            sink: None,
        }
    }

    pub(super) fn set_provider(&mut self, provider: impl CredentialProvider) {
        Arc::make_mut(&mut self.endpoint).address.provider = Some(Provider::new(provider));
    }

    /// Its statements wait for any other with this name, from any process, even one that has been
    /// killed. The server runs only one query with a given id at a time.
    pub(super) fn locking(&self, name: impl fmt::Display) -> Self {
        Self { lock: Some(format!("cdc {name}").into()), ..self.clone() }
    }

    /// Its answers start at once, and can take any time.
    pub(super) fn streaming(&self) -> Self {
        Self { is_streaming: true, ..self.clone() }
    }

    /// Whether the account has these privileges on a table, which need not exist. A server before
    /// 24.12 cannot say, and the account is taken to have them.
    pub(super) async fn may(&self, grants: &str, table: &str) -> Result<bool> {
        match self.send(&format!("CHECK GRANT {grants} ON {table}"), Vec::new()).await {
            Err(error) if code_of(&error) == Some(SYNTAX_ERROR) => Ok(true),
            answer => Ok(answer?.rest().await?.trim_ascii() != b"0"),
        }
    }

    pub(super) async fn execute(&self, sql: &str) -> Result<()> {
        self.send(sql, Vec::new()).await?.rest().await.map(drop)
    }

    /// `sql` ends with the format of `data`.
    pub(super) async fn insert(&self, sql: &str, data: Vec<Vec<u8>>) -> Result<()> {
        self.send(sql, data).await?.rest().await.map(drop)
    }

    pub(super) async fn insert_compressed(&self, insert: Compressed) -> Result<()> {
        self.send_compressed(insert).await?.rest().await.map(drop)
    }

    pub(super) async fn rows<T: DeserializeOwned>(&self, sql: &str) -> Result<Vec<T>> {
        let answer = self.send(&format!("{sql} FORMAT JSONCompactEachRow"), Vec::new()).await?;
        let text = answer.rest().await?;
        let rows = serde_json::Deserializer::from_slice(&text).into_iter();
        rows.collect::<Result<_, _>>().map_err(|cause| {
            self.add_server_name(Error::transient(cause).context("this is not a ClickHouse answer"))
        })
    }

    /// Returns its engine. An account that is given its databases need not be allowed to create them.
    pub(super) async fn create_database(&self, name: &str, on_cluster: &str) -> Result<String> {
        let sql = format!("SELECT engine FROM system.databases WHERE name = {}", literal(name));
        let mut engine = self.rows::<(String,)>(&sql).await?.pop();
        // It may be on this replica alone.
        if engine.as_ref().is_none_or(|(it,)| !on_cluster.is_empty() && !is_replicated(it)) {
            self.execute(&format!(
                "CREATE DATABASE IF NOT EXISTS {}{on_cluster}",
                identifier(name)
            ))
            .await?;
            engine = self.rows(&sql).await?.pop();
        }
        Ok(engine.unwrap_or_default().0)
    }

    /// Its rows come in RowBinary.
    pub(super) async fn stream(&self, sql: &str) -> Result<ResponseReader<'_>> {
        self.send(&format!("{sql} FORMAT RowBinary"), Vec::new()).await
    }

    async fn send(&self, sql: &str, data: Vec<Vec<u8>>) -> Result<ResponseReader<'_>> {
        let sql = sql.to_string();
        let compressed = tokio::task::spawn_blocking(move || Compressed::new(&sql, data));
        self.send_compressed(compressed.await.map_err(Error::transient)??).await
    }

    async fn send_compressed(&self, statement: Compressed) -> Result<ResponseReader<'_>> {
        let Compressed { sql_bytes, is_insert, body } = statement;
        let body = Bytes::from(body);
        let started = Instant::now();
        let (mut failures, mut has_asked_again) = (0, false);
        loop {
            if let Some(cx) = &self.sink {
                cx.confirm_ownership().await?;
            }
            let request = self.request(sql_bytes, is_insert, body.clone().into()).await?;
            match self.answer(request).await {
                Err(error)
                    if code_of(&error).is_some_and(|code| TOO_EARLY.contains(&code))
                        && started.elapsed() < self.timeout =>
                {
                    failures += 1;
                    tokio::time::sleep(LOCK_BACKOFF.delay(failures)).await;
                }
                Err(error)
                    if code_of(&error) == Some(AUTHENTICATION_FAILED)
                        && self.endpoint.address.forget_account()
                        && !std::mem::replace(&mut has_asked_again, true) => {}
                outcome => return outcome,
            }
        }
    }

    async fn request(
        &self,
        sql_bytes: usize,
        is_insert: bool,
        body: Body,
    ) -> Result<reqwest::RequestBuilder> {
        let address @ Address { url, .. } = &self.endpoint.address;
        let (user, password) = address.account().await?;
        let mut url = url.clone();
        let size = (sql_bytes >= DEFAULT_QUERY_SIZE / 2).then(|| (2 * sql_bytes).to_string());
        let limit = is_insert.then(|| self.timeout.as_secs_f32().to_string());
        let is_unset =
            |(name, _): &(&str, &str)| address.url.query_pairs().all(|(own, _)| own != *name);
        url.query_pairs_mut()
            .extend_pairs(CONSISTENCY.into_iter().filter(is_unset))
            // An insert that equals an earlier one is still needed, as after a truncate. Newer servers
            // pay no heed to `insert_deduplicate`.
            .append_pair("insert_deduplication_token", &format!("{:x}", fastrand::u128(..)))
            .extend_pairs(SETTINGS)
            .append_pair("wait_end_of_query", if self.is_streaming { "0" } else { "1" })
            .extend_pairs(size.map(|size| ("max_query_size", size)))
            .extend_pairs(limit.map(|seconds| ("max_execution_time", seconds)))
            .extend_pairs(self.lock.as_deref().map(|lock| ("query_id", lock)));
        let request = self.http.get_or_try_init(|| address.client()).await?.post(url);
        Ok(request.basic_auth(user, Some(password)).header(CONTENT_ENCODING, "lz4").body(body))
    }

    async fn answer(&self, request: reqwest::RequestBuilder) -> Result<ResponseReader<'_>> {
        let response = self.wait_for(request.send()).await?;
        let (status, headers) = (response.status(), response.headers());
        let code = headers.get("X-ClickHouse-Exception-Code");
        let code = code.and_then(|code| code.to_str().ok()?.parse().ok());
        // A web page that says 200 to everything must not pass for a mirror.
        let has_worked = status.is_success() && headers.contains_key("X-ClickHouse-Query-Id");
        let mut answer = ResponseReader { client: self, response, bytes: Vec::new(), taken: 0 };
        if has_worked && code.is_none() {
            return Ok(answer);
        }
        while answer.bytes.len() < MAX_MESSAGE_CHARS && answer.read().await? {}
        let text = String::from_utf8_lossy(&answer.bytes);
        let text = format!("{:.MAX_MESSAGE_CHARS$}", text.trim());
        Err(self.add_server_name(match code {
            Some(code) if REFUSALS.contains(&code) => {
                Error::transient(ClickHouseError { code, message: text }).into_refusal()
            }
            Some(code) => Error::transient(ClickHouseError { code, message: text }),
            None => Error::transient(format!(
                "the answer is not from ClickHouse's HTTP port: {status}: {text}"
            )),
        }))
    }

    async fn wait_for<T>(&self, work: impl Future<Output = reqwest::Result<T>>) -> Result<T> {
        let outcome = within(self.timeout, async { work.await.map_err(unreachable) }).await;
        outcome.map_err(|error| self.add_server_name(error))
    }

    fn add_server_name(&self, error: Error) -> Error {
        error.context(format_args!("ClickHouse at {}", self.endpoint.address.url.authority()))
    }
}

impl Compressed {
    /// `sql` ends with the format of `data`.
    pub(super) fn new(sql: &str, data: Vec<Vec<u8>>) -> Result<Self> {
        let frame = FrameInfo::new().block_size(BlockSize::Max256KB).content_checksum(true);
        let room = Vec::with_capacity(data.iter().map(Vec::capacity).sum());
        let mut encoder = FrameEncoder::with_frame_info(frame, room);
        let mut parts = [format!("{sql}\n").into_bytes()].into_iter().chain(data);
        parts.try_for_each(|part| encoder.write_all(&part)).map_err(Error::fatal)?;
        let body = encoder.finish().map_err(Error::fatal)?;
        Ok(Self { sql_bytes: sql.len(), is_insert: sql.starts_with("INSERT"), body })
    }
}

pub(super) struct ResponseReader<'a> {
    client: &'a Client,
    response: Response,
    bytes: Vec<u8>,
    taken: usize,
}

impl ResponseReader<'_> {
    /// Returns false after the last. `take` takes a row from the front of the bytes, or does nothing
    /// and gives `None` if they end before the row does.
    pub(super) async fn next_row(
        &mut self,
        mut take: impl FnMut(&mut &[u8]) -> Option<()>,
    ) -> Result<bool> {
        loop {
            let mut rest = &self.bytes[self.taken..];
            if take(&mut rest).is_some() {
                self.taken = self.bytes.len() - rest.len();
                return Ok(true);
            }
            if self.more().await?.is_none() {
                return Ok(false);
            }
        }
    }

    /// What has not been taken, with more after it. Gives `None` at the end.
    pub(super) async fn more(&mut self) -> Result<Option<&[u8]>> {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        match self.read().await? {
            true => Ok(Some(&self.bytes)),
            false if self.bytes.is_empty() => Ok(None),
            false => Err(self.client.add_server_name(Error::transient("an answer broke off"))),
        }
    }

    /// Takes all but so many bytes.
    pub(super) fn keep_last(&mut self, count: usize) {
        self.taken = self.bytes.len() - count;
    }

    /// Returns false at the end.
    async fn read(&mut self) -> Result<bool> {
        let chunk = self.client.wait_for(self.response.chunk()).await?;
        Ok(chunk.map(|chunk| self.bytes.extend_from_slice(&chunk)).is_some())
    }

    async fn rest(mut self) -> Result<Vec<u8>> {
        while self.read().await? {}
        Ok(self.bytes)
    }
}
