//! CREATE TABLE and ALTER TABLE.

use cdc_core::{Error, Result, Value};

use super::{
    HASH, Layout,
    design::{RECORD, old_rows_value},
    type_of,
};
use crate::{
    clickhouse::{
        cluster::{Replication, is_replicated},
        destination::ClickHouse,
        names::fitted,
        sql::{DURABLE, identifier, list, literal, qualified},
        values::{Fit, Type, side_text},
    },
    mirror::{Alteration, Destination, Location, MirrorColumn, Prepared},
};

impl ClickHouse {
    pub(in crate::clickhouse) async fn create_table(&self, mirror: &Prepared) -> Result<()> {
        let layout @ Layout { engine, order_by, partition_by, .. } = &Layout::of(&mirror.record)?;
        let (mut columns, is_shard) = (Vec::new(), mirror.origin.is_some());
        for column in mirror.record.columns() {
            // Another partition may still have rows from before a column was added.
            let value = column
                .source_in(&mirror.table)
                .filter(|_| self.is_shared() && !column.is_side && !is_shard);
            let value = value.and_then(|index| mirror.table.columns()[index].default_value());
            let data_type = type_of(column)?.without(&layout.lacks);
            let default = value.map(|value| as_sql(&data_type, value, true));
            let default = default.and_then(|(sql, fit)| sql.filter(|_| fit == Fit::Exact));
            columns.push(definition(column, default.filter(|sql| sql != "NULL")));
        }
        columns.extend(
            layout.own_columns().map(|(name, kind)| format!("{} {kind}", identifier(name))),
        );
        if layout.hashed_columns.is_some() {
            // So it is no part of `*`. Each insert gives its value.
            columns.push(format!("{HASH} UInt32 MATERIALIZED 0"));
            columns.push(format!("INDEX {HASH} {HASH} TYPE bloom_filter(0.001) GRANULARITY 1"));
        }
        self.refuse_longer_name(&mirror.location).await?;
        let Replication { on_cluster, has_replicas } = self.replication(&mirror.location).await?;
        let family = if has_replicas && !is_replicated(engine) { "Replicated" } else { "" };
        let (record, mut comment) = (literal(mirror.record.to_json()), String::new());
        match has_replicas || is_replicated(engine) {
            true => columns.push(format!("{RECORD} String ALIAS {record}")),
            false => comment = format!(" COMMENT {record}"),
        }
        let partition = partition_by.as_ref().map(|by| format!("PARTITION BY ({by})"));
        let flat = if layout.has_dotted_names { ", share_nested_offsets = 0" } else { "" };
        let sql = format!(
            "CREATE TABLE {}{}{on_cluster} ({}) ENGINE = {family}{engine} {} ORDER BY ({order_by}) \
             SETTINGS allow_nullable_key = 1, {DURABLE}{flat}{comment}",
            if self.is_shared() || is_shard { "IF NOT EXISTS " } else { "" },
            qualified(&mirror.location),
            list(columns),
            partition.unwrap_or_default(),
        );
        self.ddl().execute(&sql).await
    }

    /// 24.8 let the first release make a table whose name is too long to drop. It must not be left behind.
    async fn refuse_longer_name(&self, location: &Location) -> Result<()> {
        let Location { database, name } = location;
        let sql = format!(
            "SELECT 1 FROM system.tables WHERE database = {} AND name = {}",
            literal(database),
            literal(name)
        );
        if fitted(location) == *location || self.ddl().rows::<(u8,)>(&sql).await?.is_empty() {
            return Ok(());
        }
        let (old, new) =
            (format!("{}.{}", identifier(database), identifier(name)), qualified(location));
        Err(Error::fatal(format!("the name of {location} is too long for the server to drop it"))
            .with_hint(format!("RENAME TABLE {old} TO {new}"))
            .into_refusal())
    }

    pub(in crate::clickhouse) async fn alter_table(
        &self,
        mirror: &Prepared,
        alterations: &[Alteration],
    ) -> Result<()> {
        let mut clauses = Vec::new();
        for alteration in alterations {
            clauses.push(match alteration {
                Alteration::Add { column, after } => {
                    let place = after
                        .as_ref()
                        .map_or("FIRST".into(), |it| format!("AFTER {}", identifier(it)));
                    format!(
                        "ADD COLUMN {}{} {place}",
                        if mirror.origin.is_some() { "IF NOT EXISTS " } else { "" },
                        definition(column, self.default_of(mirror, column).await?)
                    )
                }
                Alteration::Drop(name) => format!("DROP COLUMN {}", identifier(name)),
                Alteration::Rename(old, new) => {
                    format!("RENAME COLUMN {} TO {}", identifier(old), identifier(new))
                }
                Alteration::Retype(_, column) => {
                    format!("MODIFY COLUMN {}", definition(column, None))
                }
            });
        }
        let (existing, record) =
            (self.existing(&mirror.location).await?, literal(mirror.record.to_json()));
        let has_replicas = is_replicated(&existing.engine)
            || self.replication(&mirror.location).await?.has_replicas;
        clauses.push(match existing.has_column(RECORD) {
            true => format!("MODIFY COLUMN {RECORD} String ALIAS {record}"),
            false if has_replicas => format!("ADD COLUMN {RECORD} String ALIAS {record}"),
            false => format!("MODIFY COMMENT {record}"),
        });
        self.ddl()
            .execute(&format!("ALTER TABLE {} {}", qualified(&mirror.location), list(clauses)))
            .await
    }

    /// Rows that lack a column show its DEFAULT as it is when they are read. So that is set to what
    /// existing rows hold, and never changed.
    async fn default_of(&self, mirror: &Prepared, column: &MirrorColumn) -> Result<Option<String>> {
        // Another shard's rows must not show it.
        let index = column.source_in(&mirror.table).filter(|_| mirror.origin.is_none());
        let Some(index) = index else { return Ok(None) };
        let Some(value) = old_rows_value(&mirror.table, index) else { return Ok(None) };
        if column.is_side {
            // If it comes later than its column, the values there are exact.
            return Ok(side_text(value).filter(|_| column.has_unfit_default).map(literal));
        }
        let data_type = type_of(column)?.without(&Layout::of(&mirror.record)?.lacks);
        let policy = self.policy();
        let (sql, fit) = as_sql(&data_type, value, policy.prefers_null());
        if fit != Fit::Exact && (policy.keeps() || self.is_empty(&mirror.location).await?) {
            return Ok(None);
        }
        policy.judge(
            fit,
            (&mirror.table, index),
            &data_type,
            value,
            format_args!("as its default"),
        )?;
        Ok(sql.filter(|_| value != Value::Null))
    }
}

fn definition(column: &MirrorColumn, default: Option<String>) -> String {
    let default = default.map(|sql| format!(" DEFAULT {sql}")).unwrap_or_default();
    format!("{} {}{default}", identifier(&column.name), column.type_name)
}

fn as_sql(data_type: &Type, value: Value<'_>, prefers_null: bool) -> (Option<String>, Fit) {
    let mut bytes = Vec::new();
    let fit = data_type.write(value, prefers_null, &mut bytes);
    (data_type.take_as_sql(&mut &bytes[..]), fit)
}
