//! How each type of column is indexed.

use std::collections::BTreeMap;

use cdc_core::{Column, DataType};
use serde_json::{Value, json};

/// A view's nest has this for its source type, and then its members' names and types as JSON.
const NESTED: &str = "nested ";

pub(super) fn of(column: &Column) -> Value {
    let members =
        column.source_type().strip_prefix(NESTED).filter(|_| *column.data_type() == DataType::Json);
    let Some(members) =
        members.and_then(|it| serde_json::from_str::<BTreeMap<String, String>>(it).ok())
    else {
        return of_type(column.data_type());
    };
    let member = |(name, kind): (String, String)| Some((name, of_type(&kind.parse().ok()?)));
    json!({"type": "nested", "properties": members.into_iter().filter_map(member).collect::<Value>()})
}

/// Types that DDL often turns into each other have one mapping, since a field's cannot change.
fn of_type(data_type: &DataType) -> Value {
    use DataType::*;
    // A value that cannot be searched for, such as NaN or a zero date, still stays in the document.
    let lenient = |kind| json!({"type": kind, "ignore_malformed": true});
    match element(data_type) {
        Bool => json!({"type": "boolean"}),
        UInt(64..) | Bits(64..) => json!({"type": "unsigned_long"}),
        Int(_) | UInt(_) | Bits(_) | Year => json!({"type": "long"}),
        Float32 | Float64 | Decimal(_) => lenient("double"),
        Date | DateTime(_) | Timestamp(_) => lenient("date"),
        Bytes | Geometry | Point => json!({"type": "binary"}),
        // One document's shape would fix the mapping, and have the next refused.
        Json => json!({"type": "object", "enabled": false}),
        Text => {
            json!({"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 256}}})
        }
        _ => json!({"type": "keyword", "ignore_above": 8191}),
    }
}

pub(super) fn of_origin() -> Value {
    json!({"type": "keyword"})
}

pub(super) fn element(data_type: &DataType) -> &DataType {
    if let DataType::Array(inner) = data_type { element(inner) } else { data_type }
}

pub(super) fn kind(mapping: &Value) -> &str {
    mapping["type"].as_str().unwrap_or("object")
}

/// The server takes a name with dots for a field inside objects.
pub(super) fn find<'a>(mappings: &'a Value, name: &str) -> Option<&'a Value> {
    let nested =
        || name.split('.').try_fold(mappings, |within, part| within["properties"].get(part));
    mappings["properties"].get(name).or_else(nested)
}

/// Whether the field is there, and cannot be made into what is wanted.
pub(super) fn conflicts(mappings: &Value, name: &str, wanted: &Value) -> bool {
    let is_off = |mapping: &Value| mapping["enabled"] == false;
    find(mappings, name).is_some_and(|actual| {
        let mut members = wanted["properties"].as_object().into_iter().flatten();
        kind(actual) != kind(wanted)
            || is_off(actual) != is_off(wanted)
            || members.any(|(name, it)| conflicts(actual, name, it))
    })
}

/// Whether a query by terms finds exactly the documents with those values.
pub(super) fn finds_integers(mappings: &Value, name: &str, column: &Column) -> bool {
    matches!(column.data_type(), DataType::Int(_) | DataType::UInt(_))
        && find(mappings, name).is_some_and(|it| *it == of(column))
}
