//! Seeded DDL and writes, read late, against what the server's table then holds.

use std::collections::BTreeMap;

use cdc_core::{Event, SchemaChange, SchemaStep, Value};
use cdc_testkit::Postgres;
use fastrand::Rng;

use crate::capture::capture_of;

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// Each column's value by id. It knows of columns only through the steps.
#[derive(Default)]
struct Mirror(BTreeMap<String, BTreeMap<i64, Option<i64>>>);

fn number(value: Value<'_>) -> Option<i64> {
    match value {
        Value::Int(number) => Some(number),
        Value::Null => None,
        other => panic!("{other:?}"),
    }
}

impl Mirror {
    fn alter(&mut self, change: &SchemaChange) {
        for step in change.steps() {
            let replaced = match step {
                SchemaStep::AddColumn(name) => {
                    let column =
                        change.after().unwrap().columns().iter().find(|it| it.name() == name);
                    let fill = column.unwrap().default_value().and_then(number);
                    let filled = self.0["id"].keys().map(|id| (*id, fill)).collect();
                    self.0.insert(name.clone(), filled)
                }
                SchemaStep::RenameColumn(from, to) => {
                    let values = self.0.remove(from).unwrap();
                    self.0.insert(to.clone(), values)
                }
                SchemaStep::DropColumn(name) => self.0.remove(name).map(|_| None).unwrap(),
                _ => None,
            };
            assert!(replaced.is_none(), "{step:?} takes a name that is in use");
        }
    }

    fn apply(&mut self, event: Event<'_>) {
        match event {
            Event::Schema(_, change) => self.alter(change),
            Event::Change(change) => {
                let id = change.key().get("id").and_then(number).unwrap();
                assert_eq!(change.after().unwrap().iter().len(), self.0.len());
                for (column, value) in change.after().unwrap().iter() {
                    self.0.get_mut(column.name()).unwrap().insert(id, number(value));
                }
            }
            _ => {}
        }
    }
}

fn statement(columns: &mut Vec<&'static str>, id: u32, random: &mut Rng) -> String {
    let free = random.choice(NAMES).filter(|name| !columns.contains(name));
    let at = (!columns.is_empty()).then(|| random.usize(..columns.len()));
    match (random.u8(..8), free, at) {
        (0 | 1, Some(name), _) => {
            columns.push(name);
            format!(
                "ALTER TABLE t ADD {name} int DEFAULT {}",
                if random.bool() { "NULL".into() } else { format!("-{id}") }
            )
        }
        (2 | 3, Some(name), Some(at)) => {
            format!("ALTER TABLE t RENAME {} TO {name}", std::mem::replace(&mut columns[at], name))
        }
        (4, _, Some(at)) => format!("ALTER TABLE t DROP {}", columns.remove(at)),
        (5, _, Some(at)) => format!("ALTER TABLE t ALTER {} SET DEFAULT {id}", columns[at]),
        _ => {
            let values: String = columns.iter().map(|_| format!(", {}", random.u16(..))).collect();
            format!("INSERT INTO t VALUES ({id}{values})")
        }
    }
}

#[tokio::test]
async fn a_mirror_that_applies_the_steps_equals_the_table() {
    let (capture, mut session) =
        capture_of(Postgres::shared(), "mirrored", "CREATE TABLE t (id int PRIMARY KEY)").await;
    let (mut mirror, mut columns, mut random) = (Mirror::default(), Vec::new(), Rng::with_seed(1));
    mirror.0.insert("id".into(), BTreeMap::new());
    for round in 0..20 {
        let statements: Vec<_> = (0..random.u32(1..50))
            .map(|at| statement(&mut columns, 50 * round + at, &mut random))
            .collect();
        session.each(&statements.iter().map(String::as_str).collect::<Vec<_>>()).await;
        capture
            .batches()
            .await
            .iter()
            .flat_map(|batch| batch.events())
            .for_each(|event| mirror.apply(event));

        assert_eq!(mirror.0.len(), columns.len() + 1);
        for column in &columns {
            let selected =
                session.texts(&format!("SELECT concat({column}) FROM t ORDER BY id")).await;
            let mirrored =
                mirror.0[*column].values().map(|it| it.map_or(String::new(), |it| it.to_string()));
            assert_eq!(mirrored.collect::<Vec<_>>(), selected, "{column} after {statements:#?}");
        }
    }
}
