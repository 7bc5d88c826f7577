mod decimal;
mod source_block;
mod temporal;
mod values;

use std::time::{SystemTime, UNIX_EPOCH};

use cdc_core::{Batch, Change, Event, Meta, Op, Result, Row, SinkContext, Value, Warnings};

use self::source_block::SourceBlock;
use crate::{
    Encoder,
    json::{Json, fragment, unknown},
    per_table::{PerTable, field_names},
};

/// The value of Debezium's messages, as it writes them with schemas off and its default modes.
///
/// A change of key is a delete and then a create. There are no tombstones, which have no value,
/// and no messages for schema changes. The pipeline's name is the `source.name`.
///
/// Debezium's types have no room for a date that is not on the calendar, for an interval's months
/// or for an array's lower bound. These are lost as they are there, and each has a warning that
/// counts it.
#[derive(Default)]
pub struct Debezium {
    fields: PerTable<Vec<Vec<u8>>>,
    source: SourceBlock,
    warnings: Warnings,
}

/// Debezium's connectors differ in their `source` block, and in a few types.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Connector {
    #[default]
    MySql,
    Postgres,
}

impl Debezium {
    /// An encoder of this format.
    pub fn new() -> Self {
        Self::default()
    }

    fn change(&mut self, change: Change<'_>, now: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let (meta, before, after) = (change.meta(), change.before(), change.after());
        let op = match change.op() {
            Op::Read => b'r',
            Op::Insert => b'c',
            Op::Delete => b'd',
            Op::Update if change.old_key().is_none() => b'u',
            Op::Update => {
                self.message(b'd', meta, [before, None], now, out)?;
                return self.message(b'c', meta, [None, after], now, out);
            }
            other => return unknown(other),
        };
        self.message(op, meta, [before, after], now, out)
    }

    fn message(
        &mut self,
        op: u8,
        meta: Meta<'_>,
        images: [Option<Row<'_>>; 2],
        now: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let connector = self.source.prepare(meta, op == b'r')?;
        let (table, warnings) = (meta.table(), &self.warnings);
        let names = self.fields.get(meta.schema(), field_names);
        let image = |row: &Option<Row<'_>>, is_old, out: &mut Vec<u8>| {
            let Some(row) = row else {
                out.raw("null");
                return Ok(());
            };
            out.raw("{");
            for ((column, value), name) in row.iter().zip(names) {
                let field = values::Field { connector, table, column, warnings };
                match value {
                    Value::Absent => field.stand_in(name, is_old, out)?,
                    _ => field.write(column.data_type(), value, out.raw(name))?.push(b','),
                }
            }
            out.close(b'}');
            Ok(())
        };
        image(&images[0], true, out.raw("{\"before\":"))?;
        image(&images[1], false, out.raw(",\"after\":"))?;
        self.source.write(meta.place(), out);
        out.raw(",\"transaction\":null,\"op\":\"").raw([op]).raw(now);
        Ok(())
    }
}

impl Encoder for Debezium {
    fn open(&mut self, cx: &SinkContext) {
        self.source = SourceBlock::named(cx.pipeline());
        self.warnings = cx.warnings().clone();
    }

    fn encode(&mut self, batch: &Batch, out: &mut Vec<u8>) -> Result<()> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let now = fragment(|json| {
            json.raw("\",\"ts_ms\":")
                .integer(now.as_millis())
                .raw(",\"ts_us\":")
                .integer(now.as_micros());
            json.raw(",\"ts_ns\":").integer(now.as_nanos()).raw("}\n")
        });
        for event in batch.events() {
            match event {
                Event::Change(change) => self.change(change, &now, out)?,
                Event::Truncate(meta) => self.message(b't', meta, [None, None], &now, out)?,
                Event::Commit(_) | Event::Restart => self.source.forget_transaction(),
                Event::Schema(..)
                | Event::Statement(..)
                | Event::SnapshotStart(_)
                | Event::SnapshotEnd(..) => {}
                other => return unknown(other),
            }
        }
        Ok(())
    }
}
