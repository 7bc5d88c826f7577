//! Random transactions. There are few names and few keys, so that they come back often.

use cdc_core::{Column, DataType, Date, Value};
use fastrand::Rng;

use super::{
    database::{Datum, Log, Origin, Row, Session, Table},
    steps::{columns, int},
};

const TABLES: [&str; 3] = ["a", "b", "c"];
const COLUMNS: [&str; 5] = ["n", "note", "x", "y", "z"];

pub(super) fn write(log: &mut Log, random: &mut Rng) {
    let name = TABLES[random.usize(..TABLES.len())];
    log.commit(|db| match random.u8(..30) {
        20.. => super::foreign_keys::write(db, random),
        _ if !db.tables.contains_key(name) => create(db, name, random),
        0 => db.drop(name),
        1 => {
            db.drop(name);
            create(db, name, random);
        }
        2 => {
            let other = TABLES[random.usize(..TABLES.len())];
            [(name, "spare"), (other, name), ("spare", other)]
                .into_iter()
                .for_each(|(old, new)| db.rename(old, new));
        }
        3..=7 => alter(db, name, random),
        8 => db.truncate(name),
        9 => remove(db, name, random),
        _ => (0..random.u8(1..12)).for_each(|_| change_row(db, name, random)),
    });
}

fn value(column: &Column, random: &mut Rng) -> Datum {
    match column.data_type() {
        _ if column.is_nullable() && random.u8(..5) == 0 => Datum::NULL,
        DataType::Text => Datum::One(Value::Text(["", "p", "q", "r", "s"][random.usize(..5)])),
        // The day 0 is not on the calendar.
        DataType::Date => Datum::One(Value::Date(Date::new(2024, 1, random.u8(..8)))),
        _ => int(random.i64(..).rem_euclid(12)),
    }
}

fn new_row(columns: &[Column], random: &mut Rng) -> Row {
    columns.iter().map(|column| value(column, random)).collect()
}

fn is_unique(rows: &[Row], key: &[usize]) -> bool {
    let is_same = |one: &Row, other: &Row| key.iter().all(|it| one[*it] == other[*it]);
    key.is_empty() || (0..rows.len()).all(|at| rows[..at].iter().all(|it| !is_same(it, &rows[at])))
}

fn create(db: &mut Session, name: &str, random: &mut Rng) {
    let key = [&[0][..], &[0], &[1, 0], &[]][random.usize(..4)];
    let rows = (0..random.u8(..2)).map(|_| new_row(&columns(), random)).collect();
    db.create(name, columns(), key, rows);
}

fn remove(db: &mut Session, name: &str, random: &mut Rng) {
    let columns = db.table(name).schema.columns();
    let column = random.usize(..columns.len());
    if matches!(columns[column].data_type(), DataType::Int(_)) {
        let range = (
            Some(random.i64(-3..9)).filter(|it| *it >= 0),
            Some(random.i64(3..15)).filter(|it| *it < 12),
        );
        db.remove(name, column, range, random.bool());
    }
}

fn change_row(db: &mut Session, name: &str, random: &mut Rng) {
    db.is_minimal = random.bool();
    let Table { schema, mut rows } = db.table(name).clone();
    let (index, column) =
        (random.usize(..rows.len().max(1)), random.usize(..schema.columns().len()));
    match random.u8(..6) {
        kind if kind < 2 || rows.is_empty() => {
            let row = new_row(schema.columns(), random);
            rows.push(row.clone());
            if is_unique(&rows, schema.key()) {
                db.insert(name, row);
            }
        }
        2 => db.delete(name, index),
        _ => {
            rows[index][column] = value(&schema.columns()[column], random);
            if is_unique(&rows, schema.key()) {
                db.update(name, index, column, rows[index][column]);
            }
        }
    }
}

fn alter(db: &mut Session, name: &str, random: &mut Rng) {
    let rows = db.table(name).rows.clone();
    db.alter(name, |all, key| {
        let (index, new_name) = (random.usize(..all.len()), COLUMNS[random.usize(..COLUMNS.len())]);
        let (old, namesake) =
            (all[index].0.clone(), all.iter().position(|it| it.0.name() == new_name));
        let is_int = matches!(old.data_type(), DataType::Int(_));
        match random.u8(..6) {
            0 | 1 if namesake.is_none() => {
                let kind =
                    [DataType::Int(32), DataType::Text, DataType::Date][random.usize(..3)].clone();
                let column = Column::new(new_name, kind, "").with_nullable(random.bool());
                let datum = value(&column, random);
                let Datum::One(default) = datum else { return };
                all.push((column.with_default(default), Origin::Constant(datum)));
            }
            // The columns of the key keep their places.
            2 if index > 1 && key.iter().all(|it| *it < index) => drop(all.remove(index)),
            3 => {
                namesake
                    .into_iter()
                    .for_each(|it| all[it].0 = all[it].0.clone().with_name(old.name()));
                all[index].0 = old.with_name(new_name);
            }
            4 if is_int => {
                let bits = [16, 32, 64][random.usize(..3)];
                all[index].0 = Column::new(old.name(), DataType::Int(bits), "")
                    .with_nullable(old.is_nullable());
            }
            _ if is_int && !old.is_nullable() && is_unique(&rows, &[index]) => *key = vec![index],
            _ => key.clear(),
        }
    });
}
