//! Finds the documents that a cascade changes, and those of a partition that has left the source.

use std::collections::HashSet;

use cdc_core::{DataType, DateTime, Error, Result, TableSchema, model::RemovedRows};
use serde_json::{Value, json};

use super::{
    client::Client,
    document::{DocumentEncoder, members},
    mapping,
    names::field_names,
    scan::Scan,
    stored::no_source,
};
use crate::mirror::{FoundRow, Scalar};

/// The server takes 65,536.
const MOST_TERMS: usize = 10_000;

/// The key is searched by too, for a row that an update gives in part.
pub(super) fn can_find(encoder: &DocumentEncoder, column: usize, searches_by_it: bool) -> bool {
    let source = &encoder.schema.columns()[column];
    let needs_search = searches_by_it || encoder.schema.key().contains(&column);
    // In `_source`, these characters make a pattern or a path.
    *source.data_type() != DataType::Bytes
        && encoder.field_of(source.name()).is_some_and(|it| {
            !it.name.contains(['*', '.'])
                && !it.may_be_hidden
                && (it.is_searchable || !needs_search)
        })
}

/// With several columns, it also finds the other combinations of their values.
pub(super) async fn find_rows(
    client: &Client,
    encoder: &DocumentEncoder,
    (by, values): (&[usize], &[Vec<Scalar>]),
    columns: &[usize],
    most_rows: usize,
) -> Result<Option<Vec<FoundRow>>> {
    let names = field_names(&encoder.schema);
    let name = |column: &usize| &*names[*column];
    let (mut rows, mut seen) = (Vec::new(), HashSet::new());
    for values in values.chunks(MOST_TERMS) {
        let terms = |(turn, column)| {
            let terms = values.iter().filter_map(|values| match &values[turn] {
                Scalar::Int(number) => Some(number.to_string()),
                _ => None,
            });
            json!({"terms": {name(column): terms.collect::<Value>()}})
        };
        let query =
            json!({"bool": {"filter": by.iter().enumerate().map(terms).collect::<Value>()}});
        let mut scan = Scan::new(client, &encoder.index)
            .within(&encoder.origin)
            .matching(query)
            .with_fields(columns.iter().map(name).collect());
        while let Some(hits) = scan.next().await? {
            for hit in hits.into_iter().filter(|hit| seen.insert(hit.id.clone())) {
                let source = hit.source.ok_or_else(|| no_source(&encoder.index))?;
                let members = members(source.get().as_bytes())?;
                let values = columns
                    .iter()
                    .map(|it| scalar(members.get(name(it)).map_or("null", |it| it.get())));
                rows.push(FoundRow {
                    values: values.collect::<Result<_>>()?,
                    version: hit.version,
                });
            }
            if rows.len() > most_rows {
                scan.close().await;
                return Ok(None);
            }
        }
    }
    Ok(Some(rows))
}

/// There is none unless the field has its default mapping, and that can tell the limits apart.
pub(super) fn query_of(rows: &RemovedRows, table: &TableSchema, mappings: &Value) -> Option<Value> {
    const MICROS_PER_DAY: i64 = 86_400_000_000;
    let mut fields = table.columns().iter().zip(field_names(table));
    let (column, name) = fields.find(|(column, _)| column.name() == rows.column)?;
    // The caller asks by the source's name whether a value was not indexed.
    let name = Some(&name).filter(|name| **name == rows.column)?;
    mapping::find(mappings, name).filter(|it| **it == mapping::of(column))?;
    let instant = |micros: i64| {
        let at = DateTime::from_unix_micros(micros);
        (micros % 1000 == 0 && (0..=9999).contains(&at.date().year())).then(|| at.to_string())
    };
    let limit = |count: i64| match column.data_type() {
        DataType::Int(_) | DataType::UInt(_) => Some(count.to_string()),
        DataType::Date => instant(count.checked_mul(MICROS_PER_DAY)?),
        DataType::DateTime(_) | DataType::Timestamp(_) => instant(count),
        _ => None,
    };
    let exists = json!({"exists": {"field": name}});
    let mut terms = vec![match rows.nulls {
        true => json!({"bool": {"must_not": exists}}),
        false => json!({"match_none": {}}),
    }];
    for (from, to) in &rows.ranges {
        let mut range = serde_json::Map::new();
        for (operator, count) in [("gte", from), ("lt", to)] {
            let Some(count) = count else { continue };
            range.insert(operator.into(), limit(*count)?.into());
        }
        terms.push(if range.is_empty() { exists.clone() } else { json!({"range": {name: range}}) });
    }
    Some(json!({"bool": {"should": terms}}))
}

fn scalar(json: &str) -> Result<Scalar> {
    if let Ok(number) = json.parse() {
        return Ok(Scalar::Int(number));
    }
    let text: Option<String> = serde_json::from_str(json)
        .map_err(|cause| Error::fatal(cause).context("a stored document").into_refusal())?;
    Ok(text.map_or(Scalar::Null, |text| Scalar::Bytes(text.into_bytes().into())))
}
