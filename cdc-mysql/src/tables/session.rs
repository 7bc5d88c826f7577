use std::sync::Arc;

use cdc_core::{
    Error, ErrorKind, Result, async_trait,
    source::{Chunk, LogEnd, ReadOutcome, Scope, TableSession},
};

use super::{
    Tables,
    chunk_reader::{ChunkReader, first_bound},
    log_end::BinlogEnd,
    select::{self, Select},
    visibility::ReadWatermarks,
};
use crate::{
    client::{Connection, code, error_code},
    schema::{Kind, TableName, with_grant},
    server::Settings,
    values::Scratch,
};

pub(super) struct SnapshotSession {
    tables: Arc<Tables>,
    open: Option<ChunkReader>,
    /// A connection to any host, for asking where the log ends.
    log_end_connection: Option<(Connection, Settings)>,
}

impl SnapshotSession {
    pub(super) fn new(tables: Arc<Tables>) -> Self {
        Self { tables, open: None, log_end_connection: None }
    }

    async fn open(&mut self) -> Result<&mut ChunkReader> {
        match &mut self.open {
            Some(open) => Ok(open),
            none => Ok(none.insert(ChunkReader::new(self.tables.options()?).await?)),
        }
    }
}

#[async_trait]
impl TableSession for SnapshotSession {
    async fn read(&mut self, chunk: &mut Chunk) -> Result<ReadOutcome> {
        let catalog = self.tables.catalog(chunk.position())?;
        let replacements = self.tables.replacements();
        let (open, table) = (self.open().await?, chunk.table().clone());
        let select = Select::new(&catalog, &table)?.omitting(|_| false);
        let mut outcome = open.read(chunk, &select, Scratch::new(replacements.clone())).await;
        // A column that is known from the log's DDL may not be granted.
        if outcome.as_ref().is_err_and(|it| error_code(it) == Some(code::COLUMN_DENIED)) {
            open.side_client.discard_connection();
            let select = select.omitting(|column| !chunk.needs_column(column));
            outcome = open.read(chunk, &select, Scratch::new(replacements)).await;
        }
        let Err(error) = outcome else { return outcome };
        open.client.discard_connection();
        open.side_client.discard_connection();
        match error_code(&error) {
            Some(code::LOCK_TIMEOUT | code::DEADLOCK | code::TABLE_CHANGED | code::REPREPARE) => {
                return Ok(ReadOutcome::Later(error.to_string()));
            }
            _ if error.kind() != ErrorKind::Fatal => return Err(error),
            _ => chunk.set_watermarks(
                ReadWatermarks::now(None, open.side_client.connection().await?, &open.settings)
                    .await?,
            ),
        }
        Err(with_grant(error, &TableName::of(chunk.table())))
    }

    async fn split(&mut self, chunk: &Chunk) -> Result<Option<String>> {
        let Scope::Range { after: Some(after), limit, .. } = chunk.scope() else { return Ok(None) };
        let catalog = self.tables.catalog(chunk.position())?;
        let select = Select::new(&catalog, chunk.table())?;
        // Halving a range of integers costs no scan.
        let is_integer = matches!(chunk.table().key(), [only] if matches!(select.types[*only].kind, Kind::Integer(_)));
        let sql = select.key_at(
            chunk.scope(),
            (!is_integer).then(|| limit * cdc_core::source::CHUNKS_PER_SPLIT),
        )?;
        let client = &mut self.open().await?.client;
        let found = first_bound(client, &select, &sql)
            .await
            .inspect_err(|_| client.discard_connection())?;
        let Some(last) = found.as_ref().filter(|_| is_integer) else { return Ok(found) };
        let number = |bound| select.literals(bound)?[0].parse().map_err(Error::fatal);
        let middle = cdc_core::source::integer_split(number(after)?, number(last)?, *limit);
        middle.map(|middle| select::store([Ok(middle.to_string())].into_iter())).transpose()
    }

    async fn estimate(&mut self, chunk: &Chunk) -> Result<Option<u64>> {
        let open = self.open().await?;
        // The figure in `information_schema` can be a day old.
        let table = TableName::of(chunk.table()).quoted();
        let sql = format!("EXPLAIN FORMAT=TRADITIONAL SELECT 1 FROM {table}");
        let rows = match open.client.connection().await?.query(&sql).await {
            Err(error) if error_code(&error) == Some(code::LOCK_TIMEOUT) => Vec::new(),
            rows => rows?,
        };
        rows.first()
            .map_or(Ok(None), |row| row.number(if open.settings.is_mariadb() { 8 } else { 9 }))
    }

    async fn log_end(&mut self) -> Result<Option<Box<dyn LogEnd>>> {
        let connect = |options| async move {
            let mut connection = Connection::open(&options).await?;
            Settings::read(&mut connection).await.map(|settings| (connection, settings))
        };
        let (connection, settings) = match &mut self.log_end_connection {
            Some(log_end_connection) => log_end_connection,
            none => none.insert(self.tables.at_any_host(connect).await?),
        };
        Ok(Some(Box::new(BinlogEnd::read(connection, settings).await?)))
    }

    async fn close(self: Box<Self>) {
        if let Some((connection, _)) = self.log_end_connection {
            connection.close().await;
        }
        if let Some(ChunkReader { mut client, mut side_client, .. }) = self.open {
            client.close().await;
            side_client.close().await;
        }
    }
}
