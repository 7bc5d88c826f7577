//! Elasticsearch, as the mirror engine uses it.

use std::{sync::Arc, time::Duration};

use cdc_core::{
    AdminContext, Column, DataType, Error, Finding, MirrorTable, Opened, Result, SinkContext,
    TablePattern, TableSchema, Warnings, async_trait, model::RemovedRows,
};
use serde_json::json;

use super::{
    ElasticsearchTable,
    buffer::Buffer,
    bulk::BULK_BYTES,
    client::Client,
    document::{DocumentEncoder, FieldType},
    edits,
    metadata::ExistingIndex,
    names::field_names,
    options::Overrides,
    scan::{self, Scan},
    search,
    verify::Documents,
};
use crate::mirror::{
    Alteration, Design, Destination, Found, Keyless, Location, Method, MirrorColumn, Prepared,
    Profile, Record,
};

#[derive(Clone)]
pub(super) struct Elasticsearch {
    pub(super) client: Client,
    pub(super) tables: Arc<Vec<ElasticsearchTable>>,
    pub(super) concurrency: usize,
    pub(super) flush_interval: Duration,
}

impl Elasticsearch {
    pub(super) fn warnings(&self) -> Warnings {
        self.client.sink.as_ref().map(|cx| cx.warnings().clone()).unwrap_or_default()
    }

    /// Whether its rows come as messages, whose schema may be older or newer than the index's.
    pub(super) fn is_shared(&self) -> bool {
        self.client.sink.as_ref().is_some_and(|cx| !cx.can_snapshot())
    }

    pub(super) fn reads_whole_tables(&self) -> bool {
        self.client.sink.as_ref().is_some_and(|cx| cx.can_snapshot() && cx.takes_snapshots())
    }

    pub(super) fn encoder(&self, mirror: &Prepared) -> Result<DocumentEncoder> {
        DocumentEncoder::new(mirror, &Overrides::of(&mirror.table, &self.tables), &self.warnings())
    }

    pub(super) async fn existing(&self, index: &str) -> Result<ExistingIndex> {
        let gone = || Error::transient(format!("the index {index} has been deleted"));
        ExistingIndex::at(&self.client, index).await?.ok_or_else(gone)
    }

    /// For an index that is there.
    pub(super) async fn ready_encoder(
        &self,
        mirror: &Prepared,
    ) -> Result<(DocumentEncoder, ExistingIndex)> {
        let mut encoder = self.encoder(mirror)?;
        let existing = self.existing(&mirror.location.name).await?;
        for field in &mut encoder.fields {
            let column = &mirror.table.columns()[field.column];
            field.may_be_hidden = existing.may_hide(&field.name);
            field.is_searchable =
                super::mapping::finds_integers(&existing.mappings, &field.name, column);
        }
        encoder.joins_sets = existing.metadata.joins_sets;
        Ok((encoder, existing))
    }
}

#[async_trait]
impl Destination for Elasticsearch {
    type Writer = Buffer;

    fn profile(&self) -> Profile {
        Profile {
            holds_documents: true,
            keyless: Keyless::Reread,
            buffer_bytes: self.concurrency * BULK_BYTES,
            name_setting: "`index` under [[sinks.tables]]",
            place_setting: "`index` under [[sinks.tables]]",
            ..Profile::new("elasticsearch")
        }
    }

    fn address(&self) -> Option<String> {
        let mut parts = vec![self.client.address.location()];
        parts.extend(self.tables.iter().filter_map(ElasticsearchTable::naming));
        Some(parts.join(", "))
    }

    fn patterns(&self) -> Vec<TablePattern> {
        self.tables.iter().map(|it| it.pattern().clone()).collect()
    }

    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        self.client.sink = Some(cx.clone());
        Ok(Opened::default().flush_after(self.flush_interval))
    }

    /// A run that has caught up leaves its rows ready to be found.
    async fn close(&self, used: &[Location]) -> Result<()> {
        for location in
            used.iter().filter(|_| self.client.sink.iter().any(|cx| cx.until_caught_up()))
        {
            scan::refresh(&self.client, &location.name).await?;
        }
        Ok(())
    }

    async fn check(&self, cx: &AdminContext) -> Result<Vec<Finding>> {
        // The server's front page needs a privilege that the sink does not.
        if cx.tables().is_empty() {
            self.client.log_in().await?;
        }
        Ok(Vec::new())
    }

    fn locate(&self, table: &TableSchema) -> Result<Location> {
        Ok(Location {
            database: String::new(),
            name: Overrides::of(table, &self.tables).index(table)?,
        })
    }

    fn spare_location(&self, table: &TableSchema) -> Option<Location> {
        let name = Overrides::of(table, &self.tables).spare_index(table)?;
        Some(Location { database: String::new(), name })
    }

    fn origin_column(&self, table: &TableSchema) -> Option<String> {
        Overrides::of(table, &self.tables).origin_column
    }

    fn design(&self, table: &Arc<TableSchema>) -> Result<Design> {
        let overrides = Overrides::of(table, &self.tables);
        let column =
            |(it, name)| MirrorColumn::new(it, name, FieldType::of(it, &overrides).to_json());
        Ok(Design::new(table.columns().iter().zip(field_names(table)).map(column)))
    }

    /// Whether the documents are still right is a matter of all alterations together.
    fn convert(
        &self,
        _: &TableSchema,
        _: &MirrorColumn,
        wanted: &MirrorColumn,
    ) -> Result<Option<String>> {
        Ok(Some(wanted.type_name.clone()))
    }

    async fn method(&self, mirror: &Prepared, alterations: &[Alteration]) -> Result<Method> {
        let (encoder, existing) = self.ready_encoder(mirror).await?;
        let is_unannounced = self.is_unannounced(mirror);
        let method =
            edits::method(&encoder, &existing, alterations, is_unannounced, self.is_shared())?;
        let is_set = |it: &Column| matches!(it.data_type(), DataType::Set(_));
        let splits_sets = encoder.joins_sets
            && self.reads_whole_tables()
            && mirror.table.columns().iter().any(is_set);
        Ok(if splits_sets && method == Method::InPlace { Method::InPlaceThenRead } else { method })
    }

    async fn find(&self, location: &Location) -> Result<Option<Found>> {
        ExistingIndex::find(&self.client, &location.name).await
    }

    async fn records(&self, locations: &[Location]) -> Result<Vec<Option<Record>>> {
        let mut records = Vec::new();
        for Location { name, .. } in locations {
            records.push(match ExistingIndex::at(&self.client, name).await {
                Err(error) if error.is_refusal() => None,
                existing => existing?.and_then(|existing| existing.record),
            });
        }
        Ok(records)
    }

    async fn is_empty(&self, location: &Location) -> Result<bool> {
        Scan::new(&self.client, &location.name).finds_nothing().await
    }

    /// It keeps its own mappings.
    async fn admit(&self, _: &Prepared) -> Result<()> {
        Ok(())
    }

    async fn create(&self, mirror: &Prepared, replaces: Option<&Location>) -> Result<()> {
        self.create_index(mirror, replaces).await
    }

    async fn alter(&self, mirror: &Prepared, alterations: &[Alteration]) -> Result<()> {
        self.alter_index(mirror, alterations).await
    }

    async fn rename(&self, from: &Location, _: &Location) -> Result<()> {
        Err(Error::fatal(format!("the index {from} cannot be renamed")))
    }

    async fn swap(&self, live: &Location, shadow: &Location) -> Result<()> {
        self.swap_indexes(&live.name, &shadow.name).await
    }

    async fn drop(&self, location: &Location) -> Result<()> {
        self.drop_index(&location.name).await
    }

    async fn sweep(&self, mirror: &Prepared, version: u64) -> Result<()> {
        let all = Scan::new(&self.client, &mirror.location.name).within(&mirror.origin);
        self.delete_documents(all, |own| (own < version).then_some(version)).await
    }

    async fn remove(&self, mirror: &Prepared, rows: &RemovedRows, version: u64) -> Result<bool> {
        let index = &mirror.location.name;
        let mappings = self.existing(index).await?.mappings;
        let Some(query) = search::query_of(rows, &mirror.table, &mappings) else {
            return Ok(false);
        };
        let scan = |query| Scan::new(&self.client, index).within(&mirror.origin).matching(query);
        // No range finds a value that was not indexed, such as a zero date.
        if !scan(json!({"term": {"_ignored": rows.column}})).finds_nothing().await? {
            return Ok(false);
        }
        self.delete_documents(scan(query), |own| (own < version).then_some(version)).await?;
        Ok(true)
    }

    async fn writer(&self, mirror: &Prepared) -> Result<Buffer> {
        let (encoder, existing) = self.ready_encoder(mirror).await?;
        let (table, overrides) = (&mirror.table, Overrides::of(&mirror.table, &self.tables));
        for name in overrides.mappings.keys().filter(|it| encoder.field_of(it).is_none()) {
            self.warnings().announce(
                "elasticsearch_mapping_unmatched",
                format_args!("{} has no column {name} to map", table.full_name()),
            );
        }
        if self.is_shared() {
            existing.check_defaults(&encoder)?;
        }
        Ok(Buffer::new(self.clone(), encoder))
    }

    async fn verifier(&self, mirror: &Prepared) -> Result<Box<dyn MirrorTable>> {
        let (encoder, _) = self.ready_encoder(mirror).await?;
        Ok(Box::new(Documents { store: self.clone(), encoder }))
    }
}
