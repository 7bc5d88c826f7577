//! A mirror's rows as they are stored, for verification. Values are compared in RowBinary.

use cdc_core::{Error, MirrorTable, Result, Row, Scan, Value, async_trait};

use super::{RowEncoder, field::Field, keyed::tombstone_version};
use crate::clickhouse::{
    sql::{given, identifier, literal},
    values::{Fit, take_string},
};

/// Starts each row. An error that comes in the middle of the answer does not start so.
const MARKER: u8 = 0;

pub(crate) struct StoredRows {
    pub(crate) encoder: RowEncoder,
}

impl StoredRows {
    fn select(&self) -> String {
        let RowEncoder { schema, fields, layout, scope, .. } = &self.encoder;
        let shown = match schema.key() {
            [] => (0..fields.len()).collect(),
            key => key.to_vec(),
        };
        let parts = shown.into_iter().enumerate().map(|(turn, index)| {
            let label =
                format!("{}{}=", if turn > 0 { ", " } else { "" }, schema.columns()[index].name());
            let column = identifier(&fields[index].name);
            format!(", {}, left(ifNull(toString({column}), 'NULL'), 200)", literal(label))
        });
        let values = fields.iter().flat_map(Field::names).map(|name| format!(", {name}"));
        format!(
            "SELECT toUInt8({MARKER}), {}, concat(''{}){} FROM {} FINAL WHERE {}",
            identifier(&layout.version),
            parts.collect::<String>(),
            values.collect::<String>(),
            scope.table,
            scope.condition
        )
    }

    fn take_row<'a>(
        &self,
        rest: &mut &'a [u8],
        values: &mut Vec<&'a [u8]>,
    ) -> Option<(u8, u64, &'a [u8])> {
        let ([marker, version @ ..], after) = rest.split_first_chunk::<9>()?;
        *rest = after;
        let name = take_string(rest)?;
        values.clear();
        for field in &self.encoder.fields {
            values.push(field.take(rest)?);
        }
        Some((*marker, u64::from_le_bytes(*version), name))
    }

    /// The condition that a row is one of these.
    fn is_among(&self, rows: &[&(Vec<u8>, u64)]) -> String {
        let (encoder, key) = (&self.encoder, self.encoder.schema.key());
        let types = key.iter().map(|index| encoder.fields[*index].data_type.to_string());
        let pairs =
            rows.iter().flat_map(|(id, version)| id.iter().copied().chain(version.to_le_bytes()));
        format!(
            "{} AND ({}, {}) IN {}",
            encoder.has_key(rows.iter().map(|(id, _)| &id[..])),
            encoder.names(key.iter().copied()),
            identifier(&encoder.layout.version),
            given(types.chain(["UInt64".into()]), &pairs.collect::<Vec<_>>())
        )
    }

    fn is_key(&self, mut id: &[u8]) -> bool {
        let mut key = self.encoder.schema.key().iter();
        key.all(|index| self.encoder.fields[*index].data_type.take(&mut id).is_some())
            && id.is_empty()
    }
}

#[async_trait]
impl MirrorTable for StoredRows {
    fn write_id(&self, key: Row<'_>, out: &mut Vec<u8>) -> Result<()> {
        let mut parts = self.encoder.schema.key().iter().zip(key.values());
        parts.try_for_each(|(index, value)| self.write_value(*index, value, out))
    }

    fn write_value(&self, column: usize, value: Value<'_>, out: &mut Vec<u8>) -> Result<()> {
        // Without its side column, the mirror cannot have such a value.
        if self.encoder.write_value(column, value, out) != Fit::Exact
            && self.encoder.lacks_side(column)
        {
            out.push(0);
        }
        Ok(())
    }

    async fn scan(&self, out: &mut Scan) -> Result<()> {
        let (client, mut id) = (self.encoder.client.streaming(), Vec::new());
        let mut answer = client.stream(&self.select()).await?;
        while let Some(bytes) = answer.more().await? {
            let (mut rest, mut left, mut values) = (bytes, bytes.len(), Vec::new());
            while let Some((marker, version, name)) = self.take_row(&mut rest, &mut values) {
                if marker != MARKER {
                    return Err(Error::transient("an answer broke off"));
                }
                id.clear();
                self.encoder.schema.key().iter().for_each(|index| id.extend(values[*index]));
                out.push(
                    &id,
                    version,
                    &String::from_utf8_lossy(name),
                    values.iter().copied().map(Some),
                )
                .await?;
                left = rest.len();
            }
            answer.keep_last(left);
        }
        Ok(())
    }

    async fn remove(&self, rows: &[(Vec<u8>, u64)], next_version: u64) -> Result<()> {
        let (encoder @ RowEncoder { scope, layout, .. }, writer) =
            (&self.encoder, self.encoder.writer());
        let (target, (origin_column, origin)) = (&scope.table, &scope.copied);
        if !rows.iter().all(|(id, _)| self.is_key(id)) {
            return Err(Error::fatal(format!("the key of {target} has another type now")));
        }
        // A tombstone over a version that the pipeline has yet to reach would hide its writes too.
        let (past, future): (Vec<_>, Vec<_>) =
            rows.iter().partition(|(_, version)| *version < tombstone_version(next_version));
        if !future.is_empty() {
            let condition = self.is_among(&future);
            let sql = format!(
                "ALTER TABLE {target} DELETE WHERE {condition} SETTINGS allow_nondeterministic_mutations = 1"
            );
            writer.execute(&sql).await?;
        }
        if past.is_empty() {
            return Ok(());
        }
        let (version, is_deleted) = (identifier(&layout.version), identifier(&layout.is_deleted));
        let kept = (0..encoder.fields.len()).filter(|index| encoder.fields[*index].is_in_tombstone);
        let (names, condition) = (encoder.names(kept), self.is_among(&past));
        let sql = format!(
            "INSERT INTO {target} ({origin_column}{names}, {version}, {is_deleted}) \
             SELECT {origin}{names}, {version} + 1, 1 FROM {target} WHERE {condition} AND {is_deleted} = 0"
        );
        writer.execute(&sql).await
    }
}
