//! One pipeline's rows.

use std::sync::Arc;

use tokio::sync::Mutex;

use super::connection::{SqlConnection, SqlSyntax};
use crate::{
    check::Finding,
    checkpoint::Checkpoint,
    error::{Error, ErrorKind, Result},
};

const FORMAT: u32 = 1;
/// In bytes. A key of MySQL 5.7 may have 767.
const LONGEST_NAME: usize = 255;
/// Even with every character doubled, it is under the smallest usual `max_allowed_packet`.
const PART_BYTES: usize = 400 << 10;

const CHECKPOINTS: &str = "cdc_checkpoints";
const SCHEMAS: &str = "cdc_checkpoint_schemas";
const REQUESTS: &str = "cdc_checkpoint_requests";

/// Both servers' sessions are set to take a backslash as it is.
pub(super) fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub(super) struct Ownership {
    pub(super) owner: String,
    pub(super) is_running: bool,
    /// How many owners there have been.
    pub(super) turn: u64,
}

#[derive(Clone)]
pub(super) struct StoreTables {
    pub(super) syntax: Arc<SqlSyntax>,
    /// As a literal.
    pipeline: String,
    idle: Arc<Mutex<Option<Box<dyn SqlConnection>>>>,
    connect: Arc<dyn Fn() -> Box<dyn SqlConnection> + Send + Sync>,
}

fn number(text: &str) -> Result<u64> {
    text.parse().map_err(|_| {
        Error::fatal("malformed data from the server: a number was expected in the offset store")
    })
}

fn check(format: &str) -> Result<()> {
    if number(format)? == u64::from(FORMAT) {
        return Ok(());
    }
    let problem = format!("the offset store has format {format}, and this release reads {FORMAT}");
    Err(Error::fatal(problem).with_hint("run the release that wrote it, or a later one"))
}

impl StoreTables {
    pub(super) fn new(
        syntax: Arc<SqlSyntax>,
        pipeline: &str,
        idle: Arc<Mutex<Option<Box<dyn SqlConnection>>>>,
        connect: Arc<dyn Fn() -> Box<dyn SqlConnection> + Send + Sync>,
    ) -> Result<Self> {
        if pipeline.len() > LONGEST_NAME {
            return Err(Error::fatal("this offset store takes a name of up to 255 bytes"));
        }
        Ok(Self { syntax, pipeline: literal(pipeline), idle, connect })
    }

    /// The same, on a connection of its own.
    pub(super) fn apart(&self) -> Self {
        Self { idle: Arc::default(), ..self.clone() }
    }

    async fn query(&self, sql: &str) -> Result<Option<Vec<Vec<String>>>> {
        // A call that is cancelled takes its connection with it, and with that any unread answer.
        let mut idle = self.idle.lock().await;
        let mut database = idle.take().unwrap_or_else(|| (self.connect)());
        let answer = database.query(sql).await;
        *idle = Some(database);
        answer.map_err(|error| error.context("the offset store"))
    }

    pub(super) async fn execute(&self, sql: &str) -> Result<()> {
        let gone = || Error::transient("the offset store's tables are missing");
        self.query(sql).await?.map(drop).ok_or_else(gone)
    }

    /// There are none before the tables are made.
    async fn select<const N: usize>(&self, sql: &str) -> Result<Vec<[String; N]>> {
        let row = |row: Vec<_>| {
            row.try_into().map_err(|_| {
                Error::fatal("malformed data from the server: a row has other columns")
            })
        };
        self.query(sql).await?.into_iter().flatten().map(row).collect()
    }

    fn name(&self, table: &str) -> String {
        format!("{}.{table}", self.syntax.namespace)
    }

    fn rows(&self, table: &str) -> String {
        format!("{} WHERE pipeline = {}", self.name(table), self.pipeline)
    }

    async fn create_tables(&self) -> Result<()> {
        let SqlSyntax { name_type: name, text_type: text, time_type: time, .. } = *self.syntax;
        let definitions = [
            (SCHEMAS, format!("revision BIGINT, part INT, content {text}"), ", revision, part"),
            (REQUESTS, format!("id {name}, request {text}"), ", id"),
            (
                CHECKPOINTS,
                format!(
                    "position {text}, saved_at {time}, owner {name}, owned_until {time}, \
                     turn BIGINT, format INT, revision BIGINT, state {text}, report {text}"
                ),
                "",
            ),
        ];
        if self.query(&self.syntax.find_namespace).await?.is_none_or(|rows| rows.is_empty()) {
            self.execute(&self.syntax.create_namespace).await?;
        }
        for (table, columns, key) in definitions {
            let (table, options) = (self.name(table), self.syntax.table_options);
            let columns = format!("pipeline {name}, {columns}, PRIMARY KEY (pipeline{key})");
            self.execute(&format!("CREATE TABLE IF NOT EXISTS {table} ({columns}) {options}"))
                .await?;
        }
        Ok(())
    }

    /// Makes the tables only if they are missing, so an account that cannot may still use them.
    async fn insert(&self, table: &str, columns: &str, values: &str) -> Result<()> {
        let sql = format!(
            "INSERT INTO {} (pipeline, {columns}) VALUES ({}, {values}) {}",
            self.name(table),
            self.pipeline,
            self.syntax.unless_present
        );
        if self.query(&sql).await?.is_some() {
            return Ok(());
        }
        let hint = "let the account create the tables, or run once with one that can";
        self.create_tables().await.map_err(|error| error.with_hint(hint))?;
        self.execute(&sql).await
    }

    pub(super) async fn create_row(&self) -> Result<()> {
        let values = format!("'', {}, 0, {FORMAT}, 0, ''", (self.syntax.in_micros)(0));
        self.insert(CHECKPOINTS, "owner, owned_until, turn, format, revision, state", &values).await
    }

    pub(super) async fn ownership(&self) -> Result<Option<Ownership>> {
        let sql = format!(
            "SELECT format, owner, turn, CASE WHEN owned_until > {} THEN 1 ELSE 0 END FROM {}",
            (self.syntax.in_micros)(0),
            self.rows(CHECKPOINTS)
        );
        let Some([format, owner, turn, is_running]) = self.select(&sql).await?.pop() else {
            return Ok(None);
        };
        check(&format)?;
        Ok(Some(Ownership { owner, is_running: is_running == "1", turn: number(&turn)? }))
    }

    pub(super) async fn update(&self, settings: &str, condition: &str) -> Result<()> {
        let (table, pipeline) = (self.name(CHECKPOINTS), &self.pipeline);
        self.execute(&format!(
            "UPDATE {table} SET {settings} WHERE pipeline = {pipeline} AND {condition}"
        ))
        .await
    }

    /// Returns whether that is the owner. Ownership never comes back, so if it holds afterwards, it
    /// held for the write.
    pub(super) async fn update_as(&self, owner: &str, settings: &str) -> Result<bool> {
        self.update(settings, &format!("owner = {}", literal(owner))).await?;
        Ok(self.ownership().await?.is_some_and(|it| it.owner == owner))
    }

    /// With the revision of its schemas.
    pub(super) async fn load(&self) -> Result<Option<(Checkpoint, u64)>> {
        let row = format!("SELECT format, state, revision FROM {}", self.rows(CHECKPOINTS));
        let mut unmatched = None;
        loop {
            let saved = self.select(&row).await?.pop().filter(|[_, state, _]| !state.is_empty());
            let Some([format, state, revision]) = saved else { return Ok(None) };
            let revision = check(&format).and_then(|()| number(&revision))?;
            let parts = self.rows(SCHEMAS);
            let sql =
                format!("SELECT content FROM {parts} AND revision = {revision} ORDER BY part");
            let schemas = self.select::<1>(&sql).await?.into_iter().flatten().collect();
            match Checkpoint::restore(&state, schemas) {
                // The owner may have saved between the two queries.
                Err(_) if unmatched.replace(revision) != Some(revision) => {}
                checkpoint => return checkpoint.map(|checkpoint| Some((checkpoint, revision))),
            }
        }
    }

    pub(super) async fn put_schemas(&self, revision: u64, mut schemas: &str) -> Result<()> {
        for part in 0.. {
            let content;
            (content, schemas) = schemas.split_at(schemas.floor_char_boundary(PART_BYTES));
            let values = format!("{revision}, {part}, {}", literal(content));
            self.insert(SCHEMAS, "revision, part, content", &values).await?;
            if schemas.is_empty() {
                break;
            }
        }
        Ok(())
    }

    pub(super) async fn delete_schemas_before(&self, revision: u64) -> Result<()> {
        self.execute(&format!("DELETE FROM {} AND revision < {revision}", self.rows(SCHEMAS))).await
    }

    pub(super) async fn save_report(&self, report: &str) -> Result<()> {
        self.update(&format!("report = {}", literal(report)), "TRUE").await
    }

    pub(super) async fn report(&self) -> Result<Option<String>> {
        let sql = format!("SELECT report FROM {}", self.rows(CHECKPOINTS));
        Ok(self.select(&sql).await?.pop().map(|[report]| report))
    }

    /// A plan of each kind of write needs its privilege, and writes nothing.
    pub(super) async fn check(&self) -> Result<Vec<Finding>> {
        let [checkpoints, schemas, requests] =
            [CHECKPOINTS, SCHEMAS, REQUESTS].map(|it| self.name(it));
        self.query("SELECT 1").await?;
        let statements = [
            format!("UPDATE {checkpoints} SET state = ''"),
            format!("INSERT INTO {checkpoints} (pipeline) VALUES ('')"),
            format!("INSERT INTO {schemas} (pipeline, revision, part) VALUES ('', 0, 0)"),
            format!("INSERT INTO {requests} (pipeline, id) VALUES ('', '')"),
            format!("DELETE FROM {schemas}"),
            format!("DELETE FROM {requests}"),
        ];
        for statement in statements {
            match self.query(&format!("EXPLAIN {statement}")).await {
                Err(error) if error.kind() == ErrorKind::Fatal => {
                    let fix = format!(
                        "GRANT SELECT, INSERT, UPDATE, DELETE on the tables in {}",
                        self.syntax.namespace
                    );
                    return Ok(vec![Finding::from_error(&error.with_hint(fix))]);
                }
                outcome => drop(outcome?),
            }
        }
        Ok(Vec::new())
    }

    pub(super) async fn add_request(&self, request: &str) -> Result<()> {
        self.insert(REQUESTS, "id, request", &format!("{}, {}", id_of(request), literal(request)))
            .await
    }

    pub(super) async fn requests(&self) -> Result<Vec<String>> {
        let sql = format!("SELECT request FROM {}", self.rows(REQUESTS));
        Ok(self.select::<1>(&sql).await?.into_iter().flatten().collect())
    }

    pub(super) async fn remove_request(&self, request: &str) -> Result<()> {
        let sql = format!("DELETE FROM {} AND id = {}", self.rows(REQUESTS), id_of(request));
        self.query(&sql).await.map(drop)
    }
}

/// As a literal.
fn id_of(request: &str) -> String {
    use sha2::{Digest, Sha256};
    literal(&hex::encode(&Sha256::digest(request)[..16]))
}
