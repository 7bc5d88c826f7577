//! Makes, alters and finds the tables.

use std::{collections::HashSet, sync::Arc, time::Duration};

use cdc_core::{
    AdminContext, Checkpoint, Error, Finding, MirrorTable, OffsetStore, Opened, Result,
    SinkContext, TableSchema, Value, async_trait,
};
use cdc_postgres::{
    PostgresOffsetStore,
    sql::{Session, identifier, literal},
};
use tokio::sync::Mutex;

use super::{
    ddl,
    definition::{Definition, qualified, refusal, stored_name},
    link::{Link, code, execute, exists},
    read::Verifier,
    records::{RECORDS, ensure_schema, forget, record_of, save, set_up},
    rows::Rows,
    shape::Shape,
    sweep,
    types::{Scalar, Type, type_name},
};
use crate::mirror::*;

#[derive(Clone)]
pub(super) struct Store {
    pub(super) link: Arc<Link>,
    pub(super) flush_interval: Duration,
    /// The oids of the [tracked](sweep) tables.
    pub(super) tracked: Arc<Mutex<HashSet<u32>>>,
}

impl Store {
    pub(super) fn new(database: PostgresOffsetStore) -> Self {
        let flush_interval = Duration::from_millis(100);
        Self { link: Link::new(database, None), flush_interval, tracked: Arc::default() }
    }

    /// Runs the SQL that is made from a table's definition. It may start or end the table's tracking.
    async fn change(
        &self,
        location: &Location,
        sql: impl FnOnce(&Definition) -> Result<(String, Option<bool>)> + Send,
    ) -> Result<()> {
        let work = |session| async move {
            let definition = Definition::load(&session, location).await?;
            let (sql, is_tracked) = sql(&definition)?;
            execute(&session, &sql).await.map(|()| (definition.oid, is_tracked))
        };
        if let (oid, Some(is_tracked)) = self.link.write(work).await? {
            self.set_tracked(oid, is_tracked).await;
        }
        Ok(())
    }

    async fn set_tracked(&self, oid: u32, is_tracked: bool) {
        let mut tracked = self.tracked.lock().await;
        _ = if is_tracked { tracked.insert(oid) } else { tracked.remove(&oid) };
    }

    async fn shape(&self, mirror: &Prepared) -> Result<Shape> {
        self.link.read(|session| async move { Shape::load(&session, mirror).await }).await
    }

    /// Any loop of pipelines has a table that was there first, and that one of them captures.
    async fn refuse_loop(&self, location: &Location) -> Result<()> {
        let source = self.link.cx.as_ref().and_then(|cx| cx.source_id());
        let [schema, name] =
            [&location.database, &location.name].map(|it| literal(&stored_name(it)));
        let sql = format!(
            "SELECT FROM pg_publication_tables WHERE (schemaname, tablename) = ({schema}, {name})"
        );
        let work = |session: Session| async move {
            if let Some(source) = source
                && session.is_in_source(source).await?
            {
                let problem = format!("{location} is in the source's own database");
                return Err(refusal(problem, "give the sink a database of another name"));
            }
            if exists(&session, &sql).await? {
                let problem = format!(
                    "{location} is in a publication, so its rows could come back in a loop"
                );
                return Err(refusal(
                    problem,
                    "if they cannot, publish it only once this pipeline has filled it",
                ));
            }
            Ok(())
        };
        self.link.read(work).await
    }
}

#[async_trait]
impl Destination for Store {
    type Writer = Rows;

    fn profile(&self) -> Profile {
        let name_setting = "name, with a transform";
        let usual =
            Profile { name_setting, place_setting: name_setting, ..Profile::new("postgres") };
        Profile { lacks_versions: true, always_commits: true, ..usual }
    }

    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        if !cx.can_snapshot() {
            return Err(Error::fatal(
                "this sink needs changes in the order of their commits, which Kafka does not keep",
            )
            .with_hint("give it a database as its source"));
        }
        self.link.close().await;
        self.link = Link::new(self.link.database.clone(), Some(cx.clone()));
        self.link.evict().await?;
        let tracked = self.link.read(set_up).await.map_err(|error| match code(&error) {
            // Another pipeline is making the same tables.
            "23505" | "42P06" | "42P07" => Error::transient(error.to_string()),
            "42501" => Error::fatal(error.to_string())
                .with_hint("let the sink's account create the schema cdc, or tables in it"),
            _ => error,
        })?;
        self.tracked = Arc::new(tracked.into());
        Ok(Opened::default().flush_after(self.flush_interval))
    }

    async fn close(&self, _used: &[Location]) -> Result<()> {
        self.link.close().await;
        Ok(())
    }

    fn offset_store(&self) -> Option<Arc<dyn OffsetStore>> {
        Some(Arc::new(self.link.database.clone()))
    }

    async fn commit(&self, at: &Checkpoint) -> Result<()> {
        self.link.commit(at).await
    }

    fn address(&self) -> Option<String> {
        Some(self.link.database.address())
    }

    async fn check(&self, cx: &AdminContext) -> Result<Vec<Finding>> {
        let session = self.link.connect().await?;
        let mut schemas: Vec<_> =
            cx.tables().iter().map(|it| stored_name(it.namespace())).collect();
        schemas.push("cdc".into());
        schemas.sort_unstable();
        schemas.dedup();
        let mut findings = Vec::new();
        for schema in schemas {
            let sql = format!(
                "SELECT WHERE coalesce((SELECT has_schema_privilege(oid, 'USAGE') FROM pg_namespace \
                 WHERE nspname = {}), has_database_privilege(current_database(), 'CREATE'))",
                literal(&schema)
            );
            if !exists(&session, &sql).await? {
                let fix = format!(
                    "CREATE SCHEMA {} with the sink's account as its owner",
                    identifier(&schema)
                );
                findings.push(Finding::error(
                    format!("it can neither use nor make the schema {schema}"),
                    fix,
                ));
            }
        }
        Ok(findings)
    }

    fn design(&self, table: &Arc<TableSchema>) -> Result<Design> {
        let mut columns = Vec::new();
        for (index, source) in table.columns().iter().enumerate() {
            let unknown =
                || refusal(format!("it has no type for {}", source.name()), "upgrade cdc-sinks");
            let name = type_name(source, table.key().contains(&index)).ok_or_else(unknown)?;
            let default = source.default_value().filter(|it| *it != Value::Null);
            let has_unfit_default = default
                .is_some_and(|it| Type::parse(&name).write(it, &mut String::new()).is_none());
            columns.push(MirrorColumn {
                has_unfit_default,
                ..MirrorColumn::new(source, source.name(), name)
            });
        }
        Ok(Design::new(columns))
    }

    fn convert(
        &self,
        table: &TableSchema,
        old: &MirrorColumn,
        new: &MirrorColumn,
    ) -> Result<Option<String>> {
        let is_key = new.source_in(table).is_some_and(|it| table.key().contains(&it));
        let widens = Type::parse(&old.type_name).widens_to(Type::parse(&new.type_name), is_key);
        Ok((old.type_name == new.type_name || widens).then(|| new.type_name.clone()))
    }

    fn make_room(&self, _column: &mut MirrorColumn) -> Result<String> {
        Ok("text".into())
    }

    async fn find(&self, location: &Location) -> Result<Option<Found>> {
        let name = qualified(location);
        let work = |session| async move {
            let Some(definition) = Definition::of(&session, &name).await? else { return Ok(None) };
            let (record, is_users) = record_of(&session, definition.oid).await?.unzip();
            let known = record.iter().flat_map(Record::columns);
            let full_names: std::collections::HashMap<_, _> =
                known.map(|it| (stored_name(&it.name), &it.name)).collect();
            let columns = definition.columns.into_iter().map(|it| ExistingColumn {
                name: full_names.get(&it.name).map_or(it.name, |name| name.to_string()),
                type_name: it.type_name,
                is_fixed: false,
            });
            let columns = columns.collect();
            let has_rows = exists(&session, &format!("SELECT FROM {name}")).await?;
            Ok(Some(Found {
                is_permanent: is_users.unwrap_or(true),
                ..Found::new(record, columns, has_rows)
            }))
        };
        self.link.read(work).await
    }

    async fn admit(&self, mirror: &Prepared) -> Result<()> {
        self.refuse_loop(&mirror.location).await?;
        let work = |session| async move {
            Definition::load(&session, &mirror.location).await?.check(mirror)
        };
        self.link.read(work).await
    }

    async fn create(&self, mirror: &Prepared, _replaces: Option<&Location>) -> Result<()> {
        let work = |session| async move {
            ensure_schema(&session, &mirror.location.database).await?;
            execute(&session, &format!("{}; {}", ddl::create(mirror), save(mirror, false))).await
        };
        self.link.write(work).await
    }

    async fn alter(&self, mirror: &Prepared, alterations: &[Alteration]) -> Result<()> {
        self.change(&mirror.location, |table| {
            let mut statements = ddl::alter(table, mirror, alterations)?;
            statements.push(save(mirror, true));
            // Its rows no longer have the digests that were noted.
            let is_lost = mirror.table.key().is_empty() && !alterations.is_empty();
            statements.extend(is_lost.then(|| sweep::untrack(table.oid, None)));
            Ok((statements.join("; "), is_lost.then_some(false)))
        })
        .await
    }

    async fn rename(&self, from: &Location, to: &Location) -> Result<()> {
        let work = |session| async move {
            ensure_schema(&session, &to.database).await?;
            execute(&session, &ddl::rename(from, to)).await
        };
        self.link.write(work).await
    }

    async fn swap(&self, live: &Location, shadow: &Location) -> Result<()> {
        let work = |session| async move {
            let (old, new) = (
                Definition::load(&session, live).await?,
                Definition::load(&session, shadow).await?,
            );
            let record = record_of(&session, old.oid).await?.map(|it| it.0);
            let mirrored = record.as_ref().map_or(&[][..], Record::columns);
            old.check_triggers(live)?;
            let sql = format!(
                "{}; {}; {}; UPDATE {RECORDS} SET mirror = {}, is_users = false WHERE mirror = {}::regclass",
                ddl::refill((live, &old), (shadow, &new), mirrored)?.join("; "),
                forget(old.oid),
                sweep::untrack(new.oid, None),
                old.oid,
                new.oid
            );
            execute(&session, &sql).await.map(|()| old.oid)
        };
        self.set_tracked(self.link.write(work).await?, false).await;
        Ok(())
    }

    async fn drop(&self, location: &Location) -> Result<()> {
        let is_users = self.find(location).await?.is_some_and(|it| it.is_permanent);
        let verb = if is_users { "DELETE FROM" } else { "DROP TABLE" };
        self.change(location, |it| {
            if is_users {
                it.check_triggers(location)?;
            }
            Ok((format!("{verb} {}; {}", qualified(location), forget(it.oid)), Some(false)))
        })
        .await
    }

    async fn clear_later_versions(&self, mirror: &Prepared, _version: u64) -> Result<()> {
        self.refuse_loop(&mirror.location).await?;
        // Every row that it has is another writer's, and a snapshot may have begun.
        self.change(&mirror.location, |Definition { oid, .. }| {
            let reset = format!("UPDATE {RECORDS} SET oldest = 0 WHERE mirror = {oid}::regclass");
            let sql =
                [save(mirror, true), sweep::untrack(*oid, None), reset, sweep::track(*oid, 0)];
            Ok((sql.join("; "), Some(true)))
        })
        .await
    }

    async fn truncate(&self, Prepared { location, .. }: &Prepared, version: u64) -> Result<()> {
        // After a TRUNCATE, a reader with an older snapshot would see no rows.
        let sql = |it: &Definition| {
            format!(
                "DELETE FROM {}; {}",
                qualified(location),
                sweep::untrack(it.oid, Some(version))
            )
        };
        self.change(location, |it| it.check_triggers(location).map(|()| (sql(it), Some(false))))
            .await
    }

    async fn expect_sweep(&self, Prepared { location, .. }: &Prepared, version: u64) -> Result<()> {
        let work = |session| async move {
            let oid = Definition::load(&session, location).await?.oid;
            Ok((oid, sweep::prepare(&session, (oid, &qualified(location)), version).await?))
        };
        let (oid, is_tracked) = self.link.write(work).await?;
        self.set_tracked(oid, is_tracked).await;
        Ok(())
    }

    async fn sweep(&self, mirror: &Prepared, version: u64) -> Result<()> {
        let shape = &self.shape(mirror).await?;
        if self
            .link
            .write(|session| async move { sweep::sweep(&session, shape, version).await })
            .await?
        {
            self.set_tracked(shape.oid, false).await;
        } else if let Some(cx) = &self.link.cx {
            cx.snapshot(&mirror.table).await?;
        }
        Ok(())
    }

    async fn writer(&self, mirror: &Prepared) -> Result<Rows> {
        if mirror.table.key().is_empty()
            && self.link.cx.as_ref().is_some_and(|it| it.repeats_versions())
        {
            let problem = format!(
                "{} has no key, so it cannot tell a spool's repeats from new rows",
                mirror.location
            );
            return Err(refusal(problem, "give the table a key, or take the sink's spool away"));
        }
        Ok(Rows::new(self.clone(), self.shape(mirror).await?))
    }

    async fn verifier(&self, mirror: &Prepared) -> Result<Box<dyn MirrorTable>> {
        let shape = self.shape(mirror).await?;
        let respelt = shape.fields.iter().zip(mirror.table.columns()).map(|(field, source)| {
            field.data_type.scalar == Scalar::Jsonb && field.own.type_name != source.source_type()
        });
        Ok(Box::new(Verifier { link: self.link.clone(), respelt: respelt.collect(), shape }))
    }
}
