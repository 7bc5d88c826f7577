//! ClickHouse, as the mirror engine uses it.

use std::{
    collections::{BTreeSet, HashMap},
    slice,
    sync::Arc,
    time::{Duration, Instant},
};

use cdc_core::{
    AdminContext, DateTime, Finding, MirrorTable, Opened, Result, SinkContext, TablePattern,
    TableSchema, Warnings, async_trait, model::RemovedRows,
};
use tokio::sync::{Mutex, OnceCell};

use super::{
    client::Client,
    cluster::Replication,
    features::{self, Feature, Features},
    options::{Options, Overrides},
    rows::{Buffer, RowEncoder, StoredRows, UnfitPolicy, Versions},
    sql::{identifier, literal, qualified},
    tables::{self, ExistingTable, Layout, RecentTables},
    values::Zone,
};
use crate::{
    mirror::{
        Alteration, Design, Destination, Found, Keyless, Location, Method, MirrorColumn, Prepared,
        Profile, Record,
    },
    shared::not_open,
};

const GRANTS: &str = "SELECT, INSERT, CREATE TABLE, ALTER TABLE, DROP TABLE";
/// ClickHouse likes about one insert a second for each table.
const FLUSH_INTERVAL: Duration = Duration::from_millis(750);
/// Each insert makes a part, which costs the server about as much for one row as for a thousand.
const TABLES_PER_FLUSH: usize = 32;

#[derive(Clone)]
pub(super) struct ClickHouse {
    pub(super) client: Client,
    pub(super) options: Arc<Options>,
    /// What the server lacks, once it has been asked.
    pub(super) missing: Arc<OnceCell<Features>>,
    /// Those that this run has seen to be there.
    pub(super) databases: Arc<Mutex<HashMap<String, Replication>>>,
    pub(super) recent: Arc<Mutex<RecentTables>>,
    /// There is none on a first run.
    pub(super) reopened_at: Option<Instant>,
}

impl ClickHouse {
    /// Its statements wait for the DDL of a process that has been killed.
    pub(super) fn ddl(&self) -> Client {
        match &self.client.sink {
            Some(cx) => self.client.locking(format_args!("{} schema", cx.pipeline())),
            None => self.client.clone(),
        }
    }

    /// Other processes write other partitions of the same stream.
    pub(super) fn is_shared(&self) -> bool {
        self.client.sink.as_ref().is_some_and(|cx| !cx.can_snapshot())
    }

    pub(super) fn warnings(&self) -> Warnings {
        self.client.sink.as_ref().map(|cx| cx.warnings().clone()).unwrap_or_default()
    }

    pub(super) fn policy(&self) -> UnfitPolicy {
        UnfitPolicy::new(self.options.unfit_values, self.warnings())
    }

    async fn identify(&self) -> Result<()> {
        self.missing.get_or_try_init(|| features::missing(&self.client)).await.map(drop)
    }

    pub(super) fn missing(&self) -> Result<&Features> {
        self.missing.get().ok_or_else(not_open)
    }

    pub(super) async fn existing(&self, location: &Location) -> Result<ExistingTable> {
        let gone = || cdc_core::Error::transient(format!("{location} was dropped"));
        ExistingTable::at(&self.ddl(), location).await?.ok_or_else(gone)
    }

    /// Builds of the zone database disagree, mostly about the years before 1970.
    async fn compare_zones(&self) -> Result<()> {
        let zone = &self.options.zone;
        if *zone == Zone::UTC {
            return Ok(());
        }
        let sql = format!(
            "SELECT toInt64(number) * 2629800 - 2208988800 AS at, \
             timeZoneOffset(toDateTime64(at, 0, {})) FROM numbers(12 * 138)",
            literal(zone.to_string())
        );
        let mut offsets = self.client.rows::<(i64, i32)>(&sql).await?;
        offsets.retain(|(at, offset)| zone.offset_at(*at) != Some(*offset));
        let year = |(at, _): &(i64, i32)| {
            DateTime::from_unix_micros(at.saturating_mul(1_000_000)).date().year()
        };
        if let Some((first, last)) = offsets.first().map(year).zip(offsets.last().map(year)) {
            self.warnings().announce(
                "clickhouse_zone_differs",
                format_args!(
                    "the server's rules for {zone} differ from ours between {first} and {last}, so \
                     a wall-clock time from then shows other digits; UTC has no such risk"
                ),
            );
        }
        Ok(())
    }
}

#[async_trait]
impl Destination for ClickHouse {
    type Writer = Buffer;

    fn profile(&self) -> Profile {
        Profile {
            keyless: Keyless::DeleteOnce,
            buffer_bytes: 32 << 20,
            tables_per_flush: self.options.flush_interval.map_or(TABLES_PER_FLUSH, |_| usize::MAX),
            place_setting: "`database` under [[sinks.tables]]",
            ..Profile::new("clickhouse")
        }
    }

    fn address(&self) -> Option<String> {
        Some(format!("{}/{}", self.client.location(), self.options.naming()))
    }

    fn patterns(&self) -> Vec<TablePattern> {
        self.options.patterns()
    }

    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        self.client.sink = Some(cx.clone());
        (self.missing, self.databases, self.recent) = Default::default();
        self.reopened_at = (cx.repeats_versions() || !cx.downtimes().is_empty()).then(Instant::now);
        self.identify().await?;
        self.check_cluster().await?;
        self.compare_zones().await?;
        let by_time =
            Opened::default().flush_after(self.options.flush_interval.unwrap_or(FLUSH_INTERVAL));
        Ok(by_time.flush_after_rows(usize::MAX).flush_after_bytes(usize::MAX))
    }

    async fn check(&self, cx: &AdminContext) -> Result<Vec<Finding>> {
        self.identify().await?;
        self.check_cluster().await?;
        let of_views = self.options.view_suffix.as_ref().map_or("", |_| ", CREATE VIEW, DROP VIEW");
        let (grants, mut lacking) = (format!("{GRANTS}{of_views}"), BTreeSet::new());
        for location in cx.tables().iter().map(|table| self.options.locate(table)) {
            if !lacking.contains(&location.database)
                && !self.client.may(&grants, &qualified(&location)).await?
            {
                lacking.insert(location.database);
            }
        }
        Ok(lacking.iter().map(|database| lacks(&grants, database)).collect())
    }

    fn locate(&self, table: &TableSchema) -> Result<Location> {
        Ok(self.options.locate(table))
    }

    fn origin_column(&self, table: &TableSchema) -> Option<String> {
        self.options.overrides(table).origin_column
    }

    fn design(&self, table: &Arc<TableSchema>) -> Result<Design> {
        tables::design(table, &self.options, self.missing()?, None)
    }

    /// A table keeps its types when its server is upgraded, and a row keeps the form that it was given.
    fn redesign(&self, table: &Arc<TableSchema>, record: &Record) -> Result<Design> {
        tables::design(table, &self.options, self.missing()?, Some(&Layout::of(record)?))
    }

    fn convert(
        &self,
        table: &TableSchema,
        old: &MirrorColumn,
        wanted: &MirrorColumn,
    ) -> Result<Option<String>> {
        tables::convert(table, &self.options, old, wanted)
    }

    fn keeps_layout(&self, old: &serde_json::Value, wanted: &serde_json::Value) -> bool {
        let mut members = wanted.as_object().into_iter().flatten();
        members.all(|(name, value)| name == "lacks" || old[name] == *value)
    }

    /// The first release gave such a server dates that it cannot show.
    async fn method(&self, mirror: &Prepared, _: &[Alteration]) -> Result<Method> {
        if !self.missing()?.contains(&Feature::AllYears) {
            return Ok(Method::InPlace);
        }
        let existing = self.existing(&mirror.location).await?;
        Ok(match existing.has_far_dates(&self.client, &mirror.location).await? {
            true => Method::InPlaceThenRead,
            false => Method::InPlace,
        })
    }

    fn make_room(&self, column: &mut MirrorColumn) -> Result<String> {
        column.type_name = tables::type_of(column)?.or_null(true).to_string();
        Ok("Nullable(String)".into())
    }

    async fn find(&self, location: &Location) -> Result<Option<Found>> {
        self.identify().await?;
        let is_only_writer = self.client.sink.is_some() && !self.is_shared();
        if is_only_writer && !self.recent.lock().await.may_exist(&self.ddl(), location).await? {
            return Ok(None);
        }
        let table = ExistingTable::at(&self.ddl(), location).await?;
        table.map(|table| table.into_found().map_err(|error| error.context(location))).transpose()
    }

    async fn records(&self, locations: &[Location]) -> Result<Vec<Option<Record>>> {
        if self.client.sink.is_some() {
            self.update_views(locations).await?;
        }
        tables::records(&self.ddl(), locations).await
    }

    async fn admit(&self, mirror: &Prepared) -> Result<()> {
        self.existing(&mirror.location)
            .await?
            .check_engine(&Layout::of(&mirror.record)?, &mirror.location)
    }

    async fn create(&self, mirror: &Prepared, replaces: Option<&Location>) -> Result<()> {
        self.create_table(mirror).await?;
        // Only the server can tell which columns an expression has.
        let Overrides { order_by, partition_by, origin_column, .. } =
            self.options.overrides(&mirror.table);
        let is_plain = order_by.is_none()
            && partition_by.or(origin_column).is_none()
            && replaces.is_none()
            && !self.is_shared();
        self.recent.lock().await.add(&mirror.location, is_plain);
        match replaces {
            Some(old) => self.copy_additions(old, mirror).await,
            None => self.update_views(slice::from_ref(&mirror.location)).await,
        }
    }

    async fn alter(&self, mirror: &Prepared, alterations: &[Alteration]) -> Result<()> {
        self.recent.lock().await.forget_created();
        self.alter_table(mirror, alterations).await?;
        self.update_views(slice::from_ref(&mirror.location)).await
    }

    async fn rename(&self, from: &Location, to: &Location) -> Result<()> {
        let on_cluster = self.replication(to).await?.on_cluster;
        let sql = format!("RENAME TABLE {} TO {}{on_cluster}", qualified(from), qualified(to));
        self.ddl().execute(&sql).await?;
        self.recent.lock().await.add(to, false);
        self.update_views(&[from.clone(), to.clone()]).await
    }

    async fn swap(&self, live: &Location, shadow: &Location) -> Result<()> {
        let on_cluster = self.replication(live).await?.on_cluster;
        let sql =
            format!("EXCHANGE TABLES {} AND {}{on_cluster}", qualified(live), qualified(shadow));
        self.ddl().execute(&sql).await?;
        self.update_views(slice::from_ref(live)).await
    }

    async fn drop(&self, location: &Location) -> Result<()> {
        let (table, on_cluster) =
            (qualified(location), self.replication(location).await?.on_cluster);
        // That limit guards against a slip of the hand, and would leave a large table in the way for good.
        let sql = format!("DROP TABLE {table}{on_cluster} SETTINGS max_table_size_to_drop = 0");
        self.ddl().execute(&sql).await?;
        self.update_views(slice::from_ref(location)).await
    }

    async fn sweep(&self, mirror: &Prepared, version: u64) -> Result<()> {
        self.outwait_earlier_inserts(&mirror.location).await?;
        Versions::of(mirror, &self.client)?.delete_before(version).await
    }

    async fn remove(&self, mirror: &Prepared, rows: &RemovedRows, version: u64) -> Result<bool> {
        let encoder = RowEncoder::new(mirror, &self.existing(&mirror.location).await?, self)?;
        let Some(condition) = encoder.condition_of(rows) else { return Ok(false) };
        self.outwait_earlier_inserts(&mirror.location).await?;
        Versions::of(mirror, &self.client)?.delete_where(&condition, version).await.map(|()| true)
    }

    async fn clear_later_versions(&self, mirror: &Prepared, version: u64) -> Result<()> {
        Versions::of(mirror, &self.client)?.delete_from(version).await
    }

    async fn later_version(&self, mirror: &Prepared, version: u64) -> Result<Option<u64>> {
        Versions::of(mirror, &self.client)?.highest_from(version).await
    }

    async fn writer(&self, mirror: &Prepared) -> Result<Buffer> {
        self.options.warn_of_unknown_columns(&mirror.table, &self.warnings());
        self.require_replicas(&mirror.location).await?;
        let is_new = self.recent.lock().await.take_created(&mirror.location);
        let existing = match is_new {
            true => ExistingTable::created_for(&mirror.record)?,
            false => self.existing(&mirror.location).await?,
        };
        Ok(Buffer::new(RowEncoder::new(mirror, &existing, self)?))
    }

    async fn verifier(&self, mirror: &Prepared) -> Result<Box<dyn MirrorTable>> {
        self.identify().await?;
        let existing = self.existing(&mirror.location).await?;
        Ok(Box::new(StoredRows { encoder: RowEncoder::new(mirror, &existing, self)? }))
    }
}

pub(super) fn lacks(grants: &str, database: &str) -> Finding {
    Finding::error(
        format!("the account lacks privileges in the database {database}"),
        format!("GRANT CREATE DATABASE, {grants} ON {}.* TO the account", identifier(database)),
    )
}
