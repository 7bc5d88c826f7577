//! The envelope's `source`. All but the position is the same for a table's rows in a transaction.

use std::sync::Arc;

use cdc_core::{Meta, Result, TableSchema, Transaction, Value, model::Place};

use super::Connector;
use crate::{json::Json, native};

/// The release whose output this matches. Consumers read it to tell one layout from another.
const VERSION: &str = "3.6.3.Final";

#[derive(Default)]
pub(super) struct SourceBlock {
    pub(super) name: String,
    connector: Connector,
    /// What the fragments were written for.
    table: Option<Arc<TableSchema>>,
    transaction: String,
    is_snapshot: bool,
    /// Before, between and after the two numbers that give the position.
    fragments: [Vec<u8>; 3],
    /// All of it at this offset, which the rows of a chunk share.
    whole: (u64, Vec<u8>),
}

impl SourceBlock {
    pub(super) fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    pub(super) fn forget_transaction(&mut self) {
        self.transaction.clear();
    }

    #[inline]
    pub(super) fn prepare(&mut self, meta: Meta<'_>, is_snapshot: bool) -> Result<Connector> {
        let same_table = self.table.as_ref().is_some_and(|table| Arc::ptr_eq(table, meta.schema()));
        if !same_table
            || self.transaction != meta.transaction().id()
            || self.is_snapshot != is_snapshot
        {
            meta.transaction().id().clone_into(&mut self.transaction);
            (self.table, self.is_snapshot) = (Some(meta.schema().clone()), is_snapshot);
            self.rewrite(meta.transaction(), meta.schema()).inspect_err(|_| self.table = None)?;
            if is_snapshot {
                let (offset, mut whole) = (meta.place().offset(), Vec::new());
                self.assemble(Place::default().in_record(offset, 0), &mut whole);
                self.whole = (offset, whole);
            }
        }
        Ok(self.connector)
    }

    #[inline]
    pub(super) fn write(&self, place: Place, out: &mut Vec<u8>) {
        if self.is_snapshot && place.offset() == self.whole.0 && place.row() == 0 {
            out.raw(&self.whole.1);
        } else {
            self.assemble(place, out);
        }
    }

    #[inline]
    fn assemble(&self, place: Place, out: &mut Vec<u8>) {
        let [start, middle, end] = &self.fragments;
        let second = match self.connector {
            Connector::MySql => place.row().into(),
            Connector::Postgres => place.offset(),
        };
        out.raw(start).integer(place.offset()).raw(middle).integer(second).raw(end);
    }

    fn rewrite(&mut self, transaction: Transaction<'_>, schema: &TableSchema) -> Result<()> {
        let detail = |name| detail(transaction, name);
        // Changes that were read from messages lack some that the schema requires.
        let required = |name, otherwise| {
            Some(detail(name)).filter(|it| *it != Value::Null).unwrap_or(otherwise)
        };
        let micros = transaction.committed_at().unix_micros().unwrap_or_default();
        let times = |out: &mut Vec<u8>| {
            out.raw(",\"ts_us\":")
                .integer(micros)
                .raw(",\"ts_ns\":")
                .integer(i128::from(micros) * 1000);
        };
        let (namespace, table) = (Value::Text(schema.namespace()), Value::Text(schema.name()));
        self.fragments.iter_mut().for_each(Vec::clear);
        let [start, middle, end] = &mut self.fragments;

        start.raw(",\"source\":{\"version\":").string(VERSION);
        let common = [
            ("connector", required("connector", Value::Text(Connector::MySql.name()))),
            ("name", Value::Text(&self.name)),
            ("ts_ms", Value::Int(micros.div_euclid(1000))),
            ("snapshot", Value::Text(if self.is_snapshot { "true" } else { "false" })),
        ];
        fields(&common, start)?;
        if detail("connector") == Value::Text(Connector::Postgres.name()) {
            self.connector = Connector::Postgres;
            // The sequence is a list in JSON inside a string.
            fields(&[("db", detail("database"))], start)?.raw(",\"sequence\":\"[");
            match detail("previous_commit_lsn") {
                Value::UInt(lsn) => start.raw("\\\"").integer(lsn).raw("\\\",\\\""),
                _ => start.raw("null,\\\""),
            };
            times(middle.raw("\\\"]\""));
            fields(&[("schema", namespace), ("table", table), ("txId", detail("xid"))], middle)?
                .raw(",\"lsn\":");
            let origin = ["origin", "origin_lsn"].map(|name| (name, detail(name)));
            fields(&origin, end.raw(",\"xmin\":null"))?.raw("}");
        } else {
            self.connector = Connector::MySql;
            times(fields(&[("db", namespace), ("sequence", Value::Null)], start)?);
            let log = [
                ("server_id", required("server_id", Value::Int(0))),
                ("gtid", detail("gtid")),
                ("file", required("file", Value::Text(""))),
            ];
            fields(&log, fields(&[("table", table)], start)?)?.raw(",\"pos\":");
            middle.raw(",\"row\":");
            fields(&[("thread", detail("thread")), ("query", Value::Null)], end)?.raw("}");
        }
        Ok(())
    }
}

pub(super) fn detail<'a>(transaction: Transaction<'a>, name: &str) -> Value<'a> {
    transaction
        .details()
        .find(|(detail, _)| *detail == name)
        .map_or(Value::Null, |(_, value)| value)
}

fn fields<'a>(fields: &[(&str, Value<'_>)], out: &'a mut Vec<u8>) -> Result<&'a mut Vec<u8>> {
    fields.iter().try_fold(out, |out, (name, value)| {
        native::value(*value, out.raw(",\"").raw(name).raw("\":"))
    })
}
