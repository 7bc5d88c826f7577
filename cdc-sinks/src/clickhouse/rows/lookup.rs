//! Reads the columns that an update leaves out, and finds the rows that a cascade changes.

use cdc_core::{Result, Value};

use super::RowEncoder;
use crate::{
    clickhouse::sql::{given, identifier},
    mirror::{FoundRow, Scalar, StoredRows},
};

pub(super) async fn look_up(
    encoder: &RowEncoder,
    ids: &[&[u8]],
    columns: &[usize],
    most_bytes: usize,
) -> Result<Option<StoredRows>> {
    let key = encoder.schema.key();
    let names = encoder.names(key.iter().chain(columns).copied());
    let has_key = encoder.has_key(ids.iter().copied());
    let sql = format!("SELECT {names} FROM {} FINAL WHERE {has_key}", encoder.scope.table);
    let mut answer = encoder.client.stream(&sql).await?;
    let (mut rows, mut bytes) = (StoredRows::new(), 0);
    while bytes <= most_bytes {
        let take_row = |rest: &mut &[u8]| {
            let cells = key.iter().chain(columns).map(|index| encoder.fields[*index].take(rest));
            let cells: Vec<_> = cells.collect::<Option<_>>()?;
            let (id, values) = cells.split_at(key.len());
            bytes += values.iter().map(|value| value.len()).sum::<usize>();
            rows.insert(id.concat(), values.iter().map(|value| value.to_vec()).collect());
            Some(())
        };
        if !answer.next_row(take_row).await? {
            return Ok(Some(rows));
        }
    }
    Ok(None)
}

pub(super) async fn find_rows(
    encoder: &RowEncoder,
    (by, values): (&[usize], &[Vec<Scalar>]),
    columns: &[usize],
    most_rows: usize,
) -> Result<Option<Vec<FoundRow>>> {
    let RowEncoder { schema, fields, scope, layout, .. } = encoder;
    let (target, own) = (&scope.table, &scope.condition);
    let mut wanted = Vec::new();
    for (index, value) in values.iter().flat_map(|values| by.iter().zip(values)) {
        let value = value.value(schema.columns()[*index].data_type()).unwrap_or(Value::Null);
        encoder.write_old(*index, value, &mut wanted);
    }
    let types = by.iter().map(|index| fields[*index].data_type.to_string());
    let has_values = format!("{own} AND ({}) IN `cdc wanted`", encoder.names(by.iter().copied()));
    let key = encoder.names(schema.key().iter().copied());
    // The inner query scans only those columns, and then FINAL merges only the parts with its keys.
    let sql = format!(
        "WITH `cdc wanted` AS {} SELECT {}, {} FROM {target} FINAL \
         WHERE ({key}) IN (SELECT {key} FROM {target} WHERE {has_values}) AND {has_values} LIMIT {}",
        given(types, &wanted),
        encoder.names(columns.iter().copied()),
        identifier(&layout.version),
        most_rows + 1
    );
    let (mut answer, mut rows) = (encoder.client.stream(&sql).await?, Vec::new());
    let mut take_row = |rest: &mut &[u8]| {
        let values = columns.iter().map(|index| fields[*index].data_type.take_scalar(rest));
        let values = values.collect::<Option<_>>()?;
        let version = u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?) / 2;
        rows.push(FoundRow { values, version });
        Some(())
    };
    while answer.next_row(&mut take_row).await? {}
    Ok(Some(rows).filter(|rows| rows.len() <= most_rows))
}
