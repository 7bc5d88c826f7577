//! The Debezium format, against recordings of Debezium.

mod mysql;
mod postgres;

use serde_json::{Value, json};

/// Replaces what differs from run to run with its JSON type.
fn steady(mut message: Value, positions: &[&str]) -> Value {
    let times = ["ts_ms", "ts_us", "ts_ns"];
    let pointers = times
        .iter()
        .map(|name| format!("/{name}"))
        .chain(times.iter().chain(positions).map(|name| format!("/source/{name}")));
    for pointer in pointers {
        let field = message.pointer_mut(&pointer).expect(&pointer);
        *field = json!([field.is_u64(), field.is_string()]);
    }
    message
}
