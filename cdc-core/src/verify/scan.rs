//! Turns a mirror's rows into the ledger's entries.

use std::sync::Arc;

use async_trait::async_trait;

use super::{
    entry::{Digests, EntryKind, LedgerEntry},
    ledger::LedgerWriter,
};
use crate::{
    error::{Error, Result},
    model::{Row, TableSchema, Value},
    sink::{MirrorTable, Scan, ScanOutput},
};

pub(super) struct LedgerScan {
    pub(super) copy: u32,
    pub(super) table: Arc<TableSchema>,
    pub(super) digests: Digests,
    pub(super) writer: LedgerWriter,
}

#[async_trait]
impl ScanOutput for LedgerScan {
    fn push(
        &mut self,
        id: &[u8],
        version: u64,
        name: &str,
        values: &mut dyn Iterator<Item = Option<&[u8]>>,
    ) -> Result<bool> {
        let Self { copy, table, digests, writer } = self;
        digests.clear();
        values.for_each(|value| digests.push(value));
        if digests.count() != table.columns().len() {
            return Err(Error::fatal("a scan must give a value for each column"));
        }
        let key = digests.key(*copy, Some(id).filter(|_| !table.key().is_empty()));
        let (cells, name) = (digests.cells(), name.as_bytes());
        writer.write(LedgerEntry {
            key,
            copy: *copy,
            kind: EntryKind::Stored,
            version,
            cells,
            name,
            handle: id,
        });
        Ok(writer.is_full())
    }

    async fn flush(&mut self) -> Result<()> {
        self.writer.flush().await
    }
}

/// Stands in for a copy that is not there.
pub(super) struct NoCopy;

#[async_trait]
impl MirrorTable for NoCopy {
    fn write_id(&self, key: Row<'_>, out: &mut Vec<u8>) -> Result<()> {
        key.values().try_for_each(|value| self.write_value(0, value, out))
    }

    fn write_value(&self, _: usize, value: Value<'_>, out: &mut Vec<u8>) -> Result<()> {
        out.extend(format!("{value:?}").bytes());
        Ok(())
    }

    async fn scan(&self, _: &mut Scan) -> Result<()> {
        Ok(())
    }

    async fn remove(&self, _: &[(Vec<u8>, u64)], _: u64) -> Result<()> {
        Ok(())
    }
}
