//! The messages at the start and end of a transaction, and each change's number in it.

use std::collections::HashMap;

use cdc_core::{Meta, Result, Transaction, Value};

use super::{Modes, source_block::detail, write::wrapped};
use crate::{Messages, json::Json};

const KEY_SCHEMA: &str = concat!(
    r#"{"type":"struct","fields":[{"type":"string","optional":false,"field":"id"}],"#,
    r#""optional":false,"name":"io.debezium.connector.common.TransactionMetadataKey","version":1}"#
);
const VALUE_SCHEMA: &str = concat!(
    r#"{"type":"struct","fields":[{"type":"string","optional":false,"field":"status"},"#,
    r#"{"type":"string","optional":false,"field":"id"},"#,
    r#"{"type":"int64","optional":true,"field":"event_count"},"#,
    r#"{"type":"array","items":{"type":"struct","fields":["#,
    r#"{"type":"string","optional":false,"field":"data_collection"},"#,
    r#"{"type":"int64","optional":false,"field":"event_count"}],"#,
    r#""optional":true,"name":"event.collection","version":1},"#,
    r#""optional":true,"field":"data_collections"},"#,
    r#"{"type":"int64","optional":false,"field":"ts_ms"}],"#,
    r#""optional":false,"name":"io.debezium.connector.common.TransactionMetadataValue","version":1}"#
);

#[derive(Default)]
pub(super) struct Transactions {
    total: u64,
    by_table: HashMap<String, u64>,
}

impl Transactions {
    pub(super) fn count(
        &mut self,
        meta: Meta<'_>,
        name: &str,
        modes: &Modes,
        out: &mut Messages,
    ) -> Result<()> {
        if self.total == 0 {
            self.boundary(meta.transaction(), meta.place().offset(), name, modes, out)?;
        }
        self.total += 1;
        match self.by_table.get_mut(meta.table()) {
            Some(count) => *count += 1,
            None => _ = self.by_table.insert(meta.table().into(), 1),
        }
        Ok(())
    }

    /// For the change that was just counted.
    pub(super) fn write_block(&self, meta: Meta<'_>, out: &mut Vec<u8>) {
        out.raw("{\"id\":").string(&id(meta.transaction(), meta.place().offset()));
        out.raw(",\"total_order\":").integer(self.total);
        out.raw(",\"data_collection_order\":").integer(self.by_table[meta.table()]).raw("}");
    }

    pub(super) fn end(
        &mut self,
        transaction: Transaction<'_>,
        name: &str,
        modes: &Modes,
        out: &mut Messages,
    ) -> Result<()> {
        if self.total == 0 {
            return Ok(());
        }
        let lsn = if let Value::UInt(lsn) = detail(transaction, "commit_lsn") { lsn } else { 0 };
        std::mem::take(self).boundary(transaction, lsn, name, modes, out)
    }

    /// It is the start if nothing has been counted.
    fn boundary(
        &self,
        transaction: Transaction<'_>,
        lsn: u64,
        name: &str,
        modes: &Modes,
        out: &mut Messages,
    ) -> Result<()> {
        let id = id(transaction, lsn);
        let schema = |schema: &'static str| modes.has_schemas.then_some(schema.as_bytes());
        let value = |out: &mut Vec<u8>| {
            let status = if self.total == 0 { "BEGIN" } else { "END" };
            out.raw("{\"status\":").string(status).raw(",\"id\":").string(&id);
            if self.total == 0 {
                out.raw(",\"event_count\":null,\"data_collections\":null");
            } else {
                out.raw(",\"event_count\":").integer(self.total).raw(",\"data_collections\":[");
                for (table, count) in &self.by_table {
                    out.raw("{\"data_collection\":").string(table);
                    out.raw(",\"event_count\":").integer(*count).raw("},");
                }
                out.close(b']');
            }
            let micros = transaction.committed_at().unix_micros().unwrap_or_default();
            out.raw(",\"ts_ms\":").integer(micros.div_euclid(1000)).raw("}");
            Ok(())
        };
        let key = |out: &mut Vec<u8>| {
            out.raw("{\"id\":").string(&id).raw("}");
            Ok(())
        };
        out.push(|out| wrapped(schema(VALUE_SCHEMA), out, value))?
            .key(|out| wrapped(schema(KEY_SCHEMA), out, key))?
            .topic(&format!("{name}.transaction"));
        Ok(())
    }
}

/// On Postgres it has the place of the message itself.
fn id(transaction: Transaction<'_>, lsn: u64) -> String {
    match ["xid", "gtid", "file", "offset"].map(|name| detail(transaction, name)) {
        [Value::UInt(xid), ..] => format!("{xid}:{lsn}"),
        [_, Value::Text(gtid), ..] => gtid.into(),
        [.., Value::Text(file), Value::UInt(offset)] => format!("file={file},pos={offset}"),
        _ => transaction.id().into(),
    }
}
