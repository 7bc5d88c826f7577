//! How each type of column is indexed.

use cdc_core::{Column, DataType};
use serde_json::{Value, json};

/// The source type of a view's nest.
const NESTED: &str = "nested";

/// Types that DDL often turns into each other have one mapping, since a field's cannot change.
pub(super) fn of(column: &Column) -> Value {
    use DataType::*;
    let mut data_type = column.data_type();
    while let Array(element) = data_type {
        data_type = element;
    }
    // A value that cannot be searched for, such as NaN or a zero date, still stays in the document.
    let lenient = |kind| json!({"type": kind, "ignore_malformed": true});
    match data_type {
        Bool => json!({"type": "boolean"}),
        UInt(64..) | Bits(64..) => json!({"type": "unsigned_long"}),
        Int(_) | UInt(_) | Bits(_) | Year => json!({"type": "long"}),
        Float32 | Float64 | Decimal(_) => lenient("double"),
        Date | DateTime(_) | Timestamp(_) => lenient("date"),
        Bytes | Geometry | Point => json!({"type": "binary"}),
        Json if column.source_type() == NESTED => json!({"type": "nested"}),
        // One document's shape would fix the mapping, and have the next refused.
        Json => json!({"type": "object", "enabled": false}),
        Text => {
            json!({"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 256}}})
        }
        _ => json!({"type": "keyword", "ignore_above": 8191}),
    }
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
