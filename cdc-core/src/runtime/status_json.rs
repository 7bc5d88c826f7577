//! A status as serde output, which `cdc status --json` prints.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::{status::Status, tables::TableStatus};
use crate::{
    error::Error,
    model::{DateTime, Text},
    source::SnapshotStatus,
};

/// To the second, in UTC.
fn time(at: SystemTime) -> String {
    let seconds = at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64;
    format!("{}Z", DateTime::from_unix_micros(seconds.saturating_mul(1_000_000)))
}

fn snapshot(it: &SnapshotStatus) -> Value {
    json!({"table": it.table(), "rows": it.rows(), "estimated_rows": it.estimated_rows()})
}

fn table_json(table: &TableStatus) -> Value {
    let pause = |(sink, cause): (&str, &Error)| json!({"sink": sink, "cause": cause.to_string()});
    json!({
        "table": table.name(),
        "state": table.state().to_string(),
        "changes": table.changes(),
        "pauses": table.pauses().map(pause).collect::<Value>(),
    })
}

/// It has the keys that `cdc status --json` prints.
impl Serialize for Status {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let error = self.last_error.as_ref();
        let all = json!({
            "state": Text(self.state),
            "owner": self.owner,
            "reported_at": self.reported_at.map(time),
            "position": self.checkpoint().map(|it| it.summary()),
            "lag_seconds": self.lag.map(|lag| lag.as_secs_f64()),
            "lag_bytes": self.lag_bytes,
            "retained_log_bytes": self.retained_log_bytes,
            "snapshots": self.snapshots.iter().map(snapshot).collect::<Value>(),
            "snapshots_waiting": self.snapshots_waiting,
            "tables": self.tables.iter().map(table_json).collect::<Value>(),
            "changes": self.changes,
            "retries": self.retries,
            "warnings": self.warnings,
            "last_error": error.map(|(at, it)| json!({"at": time(*at), "message": Text(it)})),
        });
        all.serialize(out)
    }
}
