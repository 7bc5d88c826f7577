//! A unit test of a handler, with no database.

use std::collections::BTreeSet;

use cdc_conformance::{batch, table};
use cdc_core::{Batch, Result, TypedChange::*};
use serde_json::json;

#[derive(serde::Deserialize)]
struct Sku {
    stock: i32,
}

fn track_sold_out(sold_out: &mut BTreeSet<u64>, batch: &Batch) -> Result<()> {
    for change in batch.changes() {
        match change.typed::<u64, Sku>()? {
            Read { key, row } | Insert { key, row } | Update { key, row, .. } if row.stock == 0 => {
                sold_out.insert(key)
            }
            Read { key, .. } | Insert { key, .. } | Update { key, .. } | Delete { key } => {
                sold_out.remove(&key)
            }
        };
    }
    Ok(())
}

#[test]
fn a_product_is_sold_out_until_it_is_deleted() -> Result<()> {
    let sku = table("shop.sku", &["id"], &[("id", "u64"), ("stock", "i32")])?;
    let events = json!([
        {"op": "insert", "after": {"id": 1, "stock": 0}},
        {"op": "update", "after": {"id": 2, "stock": 0}},
        {"op": "delete", "before": {"id": 1}},
    ]);
    let mut sold_out = BTreeSet::new();
    track_sold_out(&mut sold_out, &batch(&[sku], events)?)?;
    assert_eq!(sold_out, [2].into());
    Ok(())
}
