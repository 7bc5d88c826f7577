//! One history, in named steps, after each of which the copies must be right.

use cdc_core::{Column, DataType, Value};

use super::{
    database::{Datum, Log, Origin, Row},
    foreign_keys,
    values::every_type,
};

type Step = (&'static str, fn(&mut Log));

pub(super) const STEPS: [Step; 15] = [
    ("a new table", |log| {
        log.commit(|db| db.create("t", columns(), &[0], Vec::new()));
        log.commit(|db| (1..=4).for_each(|id| db.insert("t", row(id, id * 10))));
    }),
    ("key moves", |log| {
        log.commit(|db| {
            // Two rows swap their keys, and a third leaves its own.
            for (index, id) in [(0, 9), (1, 1), (0, 2), (2, 7)] {
                db.update("t", index, 0, int(id));
            }
        })
    }),
    ("absent columns", |log| {
        log.commit(|db| {
            db.is_minimal = true;
            db.insert("t", row(5, 50));
            for (index, value) in [(0, int(11)), (4, int(51)), (0, int(12)), (1, int(21))] {
                db.update("t", index, 1, value);
            }
            db.delete("t", 3);
        })
    }),
    ("a table with no key", |log| {
        log.commit(|db| db.create("bag", columns(), &[], Vec::new()));
        log.commit(|db| (0..4).for_each(|_| db.insert("bag", row(1, 1))));
        log.commit(|db| {
            db.delete("bag", 0);
            db.update("bag", 0, 2, Datum::NULL);
        });
    }),
    ("every type", |log| {
        let column = |(index, (kind, _)): (usize, (DataType, _))| {
            Column::new(format!("c{index}"), kind, "").with_nullable(true)
        };
        let columns =
            columns().into_iter().take(1).chain(every_type().into_iter().enumerate().map(column));
        log.commit(|db| db.create("types", columns.collect(), &[0], Vec::new()));
        log.commit(|db| typed_rows(0).into_iter().for_each(|row| db.insert("types", row)));
    }),
    ("an added column", |log| {
        let added = Column::new("added", DataType::Int(32), "int").with_default(Value::Int(7));
        log.commit(|db| db.alter("t", |all, _| all.push((added, Origin::Constant(int(7))))));
    }),
    ("renamed columns", |log| {
        log.commit(|db| db.alter("t", |all, _| all[2].0 = all[2].0.clone().with_name("remark")));
        log.commit(|db| {
            db.alter("t", |all, _| {
                all[1].0 = all[1].0.clone().with_name("added");
                all[3].0 = all[3].0.clone().with_name("n");
            })
        });
    }),
    ("a dropped column", |log| {
        log.commit(|db| db.alter("t", |all, _| drop(all.pop())));
        let again = Column::new("n", DataType::Int(32), "int").with_nullable(true);
        log.commit(|db| db.alter("t", |all, _| all.push((again, Origin::Constant(Datum::NULL)))));
    }),
    ("a wider type", |log| {
        let wider = Column::new("added", DataType::Int(64), "bigint").with_nullable(false);
        log.commit(|db| db.alter("t", |all, _| all[1].0 = wider));
        log.commit(|db| db.update("t", 0, 1, int(1 << 40)));
    }),
    ("a new key", |log| {
        log.commit(|db| db.alter("t", |_, key| *key = vec![1]));
        log.commit(|db| {
            db.update("t", 0, 0, int(1));
            db.update("t", 2, 0, int(1));
        });
    }),
    ("swapped tables", |log| {
        log.commit(|db| {
            [("t", "spare"), ("bag", "t"), ("spare", "bag")]
                .into_iter()
                .for_each(|(old, new)| db.rename(old, new))
        })
    }),
    ("a truncate", |log| {
        log.commit(|db| {
            db.truncate("t");
            db.insert("t", row(1, 1));
        })
    }),
    ("cascades", |log| {
        let random = &mut fastrand::Rng::with_seed(1);
        foreign_keys::create(log);
        (0..2).for_each(|_| log.commit(|db| (0..12).for_each(|_| foreign_keys::write(db, random))));
    }),
    ("a lost partition", |log| {
        for (name, key) in [("parted", &[0][..]), ("loose", &[])] {
            log.commit(|db| db.create(name, columns(), key, Vec::new()));
            log.commit(|db| (1..=5).for_each(|id| db.insert(name, row(id, 0))));
            log.commit(|db| db.remove(name, 0, (Some(2), Some(4)), false));
            log.commit(|db| db.insert(name, row(3, 1)));
        }
    }),
    ("a table that is made again", |log| {
        log.commit(|db| db.drop("t"));
        log.commit(|db| db.create("t", columns(), &[0], Vec::new()));
        log.commit(|db| db.insert("t", row(8, 80)));
    }),
];

pub(super) fn int(number: i64) -> Datum {
    Datum::One(Value::Int(number))
}

pub(super) fn columns() -> Vec<Column> {
    let int = |name| Column::new(name, DataType::Int(32), "int").with_nullable(false);
    vec![int("id"), int("n"), Column::new("note", DataType::Text, "text").with_nullable(true)]
}

fn row(id: i64, n: i64) -> Row {
    let note = ["one", "two", "three"][id as usize % 3];
    vec![int(id), int(n), Datum::One(Value::Text(note))]
}

/// Each row has one value, or NULL, and otherwise only NULL. With a `shift`, it has a neighbour's.
fn typed_rows(shift: usize) -> Vec<Row> {
    let (types, mut rows) = (every_type(), Vec::new());
    for (column, (_, values)) in types.iter().enumerate() {
        for turn in 0..=values.len() {
            let mut row = vec![Datum::NULL; 1 + types.len()];
            row[0] = int(rows.len() as i64);
            row[1 + column] =
                values.get((turn + shift) % (values.len() + 1)).copied().unwrap_or(Datum::NULL);
            rows.push(row);
        }
    }
    rows
}

/// Changes every row of the table of types, with nothing in the log. Returns how many that is.
pub(super) fn shift_values_unlogged(log: &mut Log) -> u64 {
    let rows = typed_rows(1);
    let table = log.entries.last_mut().and_then(|entry| entry.tables.get_mut("types"));
    table.into_iter().for_each(|table| table.rows.clone_from(&rows));
    rows.len() as u64
}
