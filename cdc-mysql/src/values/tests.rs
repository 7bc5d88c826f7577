//! Bytes that no healthy server sends give an error or a value, and never a panic.

use cdc_core::{BatchBuilder, Column, DataType, DateTime, Op, Place, TableSchema};
use fastrand::Rng;

use super::{Charsets, Plan, Scratch, json};
use crate::{binlog::Storage, wire::Reader};

/// Mostly small numbers, which get past length checks.
fn noise(random: &mut Rng) -> Vec<u8> {
    (0..random.usize(..48))
        .map(|_| if random.u8(..4) == 0 { random.u8(..) } else { random.u8(..16) })
        .collect()
}

#[test]
fn noise_in_any_column() {
    use Storage::*;
    let storages = [
        Integer { bytes: 3 },
        Double,
        Decimal { precision: 65, scale: 30 },
        Decimal { precision: 1, scale: 1 },
        Bit { bits: 64 },
        Date,
        Time { digits: 6 },
        DateTime { digits: 6 },
        Timestamp { digits: 2 },
        Char { max_bytes: 4 },
        VarChar { max_bytes: 300 },
        Blob { length_bytes: 1 },
        Enum { bytes: 1 },
        Set { bytes: 8 },
        Json,
        Vector,
    ];
    let schema =
        TableSchema::new("d", "t", vec![Column::new("c", DataType::Text, "")], Vec::new()).unwrap();
    let (mut random, mut scratch, mut builder) =
        (Rng::with_seed(1), Scratch::new(None), BatchBuilder::new());
    builder.begin("1", self::DateTime::from_unix_micros(0), []).unwrap();
    let mut outcomes = [0, 0];
    for (storage, charset) in storages
        .into_iter()
        .flat_map(|storage| ["", "utf8mb4", "utf16", "utf32"].map(|charset| (storage, charset)))
    {
        let plan = Plan::new(
            schema.clone(),
            vec![(storage, Charsets::default().get(charset), vec!["a".into()])],
        );
        for _ in 0..500 {
            let image = [vec![0], noise(&mut random)].concat();
            let read = builder.change(&schema, Op::Insert, Place::new(0), |row| {
                plan.read_image(&[1], &mut Reader::new(&image), &mut scratch, row)
            });
            outcomes[usize::from(read.is_ok())] += 1;
        }
    }
    assert!(outcomes.iter().all(|count| *count > 5000), "{outcomes:?}");
}

#[test]
fn noise_as_json_is_refused_or_is_valid_json() {
    let (mut random, mut text, mut accepted) = (Rng::with_seed(1), Vec::new(), 0);
    for _ in 0..100_000 {
        if json::write(&noise(&mut random), &mut text).is_ok() {
            serde_json::from_slice::<serde::de::IgnoredAny>(&text).unwrap();
            accepted += 1;
        }
    }
    assert!(accepted > 10_000);
}

#[test]
fn a_json_array_that_holds_itself_is_refused() {
    let two_elements_at_offset_zero = [2, 2, 0, 10, 0, 2, 0, 0, 2, 0, 0];
    assert!(json::write(&two_elements_at_offset_zero, &mut Vec::new()).is_err());
}
