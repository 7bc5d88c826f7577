use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

/// Each table's rows as JSON text, sorted.
pub type Tables = BTreeMap<String, Vec<String>>;

/// What lines of the native format add up to.
pub struct Folded {
    /// The tables after every line is applied in order. Keyless ones skip repeated ids.
    pub tables: Tables,
    /// The number of distinct changes.
    pub changes: usize,
    /// The number of lines that repeat an earlier change.
    pub repeats: usize,
}

impl Folded {
    /// Also asserts that every line is whole, that versions grow, that an id always stands for the
    /// same change, and that each new change starts from the row that the one before it left.
    pub fn from_lines(lines: &str) -> Self {
        assert!(lines.is_empty() || lines.ends_with('\n'), "the last line is torn");
        let (mut every, mut once) = (Mirror::default(), Mirror::default());
        let (mut seen, mut last_version, mut repeats) = (HashMap::new(), 0, 0);
        for line in lines.lines() {
            let mut message: Value =
                serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
            let version: u64 = message["version"].take().as_str().unwrap().parse().unwrap();
            assert!(
                version > last_version && version < 1 << 63,
                "the version does not grow: {line}"
            );
            last_version = version;

            let earlier = seen.insert(message["id"].to_string(), message.to_string());
            if let Some(earlier) = &earlier {
                assert_eq!(*earlier, message.to_string(), "one id has two changes");
                repeats += 1;
            } else {
                assert_eq!(
                    once.apply(&message),
                    message["before"],
                    "a change is missing before: {line}"
                );
            }
            if earlier.is_none() || !message["key"].is_null() {
                every.apply(&message);
            }
        }
        assert!(every.tables() == once.tables(), "deduplicating by id gives other tables");
        Self { tables: every.tables(), changes: seen.len(), repeats }
    }
}

/// The tables after lines that include snapshots.
///
/// Also asserts that, between two restarts, each row that is read and each old row of a change is
/// the row that was last delivered for its key.
pub fn fold_with_snapshots(lines: &str) -> Tables {
    let (mut mirror, mut known, mut last_version) = (Mirror::default(), HashMap::new(), 0);
    let mut versions = HashMap::new();
    for line in lines.lines() {
        let message: Value = serde_json::from_str(line).unwrap();
        let number = |field: &str| message[field].as_str().unwrap().parse::<u64>().unwrap();
        // A run starts in a range of its own.
        if number("version") - std::mem::replace(&mut last_version, number("version")) > 1 << 24 {
            known.clear();
        }
        let table = message["table"].as_str().unwrap();
        let (before, after) = (&message["before"], &message["after"]);
        let place = |row| (table.to_string(), key_of(&message, row));
        let rows = mirror.0.entry(table.into()).or_default();
        match message["op"].as_str().unwrap() {
            "snapshot_start" => continue,
            "truncate" => rows.clear(),
            "snapshot_end" => {
                rows.retain(|key, _| versions[&(table.to_string(), key.clone())] >= number("since"))
            }
            op => {
                let expected = if op == "read" { after } else { before };
                let last =
                    known.insert(place(expected), Value::Null).filter(|_| expected.is_object());
                assert!(
                    last.as_ref().is_none_or(|last| last == expected),
                    "{last:?} came before {line}"
                );
                known.insert(place(after), after.clone());
                versions.insert(place(after), last_version);
                mirror.apply(&message);
            }
        }
    }
    mirror.tables()
}

/// With no key, it is the message's id.
fn key_of(message: &Value, row: &Value) -> String {
    match message["key"].as_object() {
        Some(key) => key.keys().map(|column| row[column].to_string() + ",").collect(),
        None => message["id"].to_string(),
    }
}

#[derive(Default)]
struct Mirror(BTreeMap<String, HashMap<String, Value>>);

impl Mirror {
    /// Returns the row that the change replaced. A keyless table must only be appended to.
    fn apply(&mut self, message: &Value) -> Value {
        let rows = self.0.entry(message["table"].as_str().unwrap().into()).or_default();
        let key_of = |row| key_of(message, row);
        let (before, after) = (&message["before"], &message["after"]);
        let replaced = before.as_object().and_then(|_| rows.remove(&key_of(before)));
        if after.is_object() {
            rows.insert(key_of(after), after.clone());
        }
        replaced.unwrap_or_default()
    }

    fn tables(&self) -> Tables {
        let sorted = |rows: &HashMap<String, Value>| {
            let mut rows: Vec<_> = rows.values().map(Value::to_string).collect();
            rows.sort();
            rows
        };
        self.0.iter().map(|(table, rows)| (table.clone(), sorted(rows))).collect()
    }
}

/// The lines of JSON in a file, or in all the files under a folder.
pub fn json_lines(path: &std::path::Path) -> Vec<Value> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| json_lines(&entry.unwrap().path())).collect(),
        Err(_) => std::fs::read_to_string(path)
            .unwrap_or_default()
            .lines()
            .map(|it| it.parse().unwrap())
            .collect(),
    }
}
