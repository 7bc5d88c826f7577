//! Bytes that no healthy server sends give an error or a value, and never a panic.

use cdc_core::{BatchBuilder, Column, DataType, DateTime, Op, TableSchema, model::Place};
use fastrand::Rng;

use super::{Encodings, RowDecoder, Scratch, json, json_diff};
use crate::{
    schema::{ColumnType, Kind},
    wire::Reader,
};

/// Mostly small numbers, which get past length checks.
fn noise(random: &mut Rng) -> Vec<u8> {
    (0..random.usize(..48))
        .map(|_| if random.u8(..4) == 0 { random.u8(..) } else { random.u8(..16) })
        .collect()
}

#[test]
fn noise_in_any_column() {
    use Kind::*;
    let kinds = [
        (Integer(3), 0, 0),
        (Double, 0, 0),
        (Decimal, 65, 30),
        (Decimal, 1, 1),
        (Bit, 64, 0),
        (Date, 0, 0),
        (Time, 6, 0),
        (DateTime, 6, 0),
        (Timestamp, 2, 0),
        (Char, 4, 0),
        (VarChar, 300, 0),
        (Blob(1), 0, 0),
        (Enum, 0, 0),
        (Set, 0, 0),
        (Json, 0, 0),
        (Vector, 2, 0),
        (Uuid, 0, 0),
        (Inet6, 0, 0),
    ];
    let schema =
        TableSchema::new("d", "t", vec![Column::new("c", DataType::Text, "")], Vec::new()).unwrap();
    let (mut random, mut scratch, mut builder) =
        (Rng::with_seed(1), Scratch::new(None), BatchBuilder::new());
    builder.begin("1", self::DateTime::from_unix_micros(0), []).unwrap();
    let mut outcomes = [0, 0];
    let charsets = [None, Some("utf8mb4"), Some("utf16"), Some("utf32")];
    for ((kind, length, scale), charset) in
        kinds.into_iter().flat_map(|kind| charsets.map(|charset| (kind, charset)))
    {
        let (charset, labels) = (charset.map(String::from), vec!["a".into()]);
        let column = ColumnType { length, scale, charset, labels, ..ColumnType::of(kind) };
        let row_decoder = RowDecoder::new(schema.clone(), &[&column], &Encodings::default());
        for _ in 0..500 {
            let image = [vec![0], noise(&mut random)].concat();
            let read = builder.change(&schema, Op::Insert, Place::new(0), |row| {
                row_decoder.read_image(&[1], &mut Reader::new(&image), &mut scratch, row)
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

#[test]
fn random_changes_to_json_are_refused_or_give_valid_json() {
    // [1, {"a": 2}]
    let old = [2, 2, 0, 22, 0, 5, 1, 0, 0, 10, 0, 1, 0, 12, 0, 11, 0, 1, 0, 5, 2, 0, b'a'];
    let legs = [
        "[0]",
        "[1]",
        "[last]",
        "[last-9]",
        "[18446744073709551615]",
        ".a",
        ".\"b\\n\"",
        "[",
        ".\"",
    ];
    let (mut random, mut text, mut accepted) = (Rng::with_seed(1), Vec::new(), 0);
    for _ in 0..50_000 {
        let mut changes = Vec::new();
        for _ in 0..random.u8(1..3) {
            let path: String = (0..random.u8(..4)).flat_map(|_| random.choice(legs)).collect();
            let value = if random.bool() { old.to_vec() } else { noise(&mut random) };
            let operation = random.u8(..3);
            changes.extend([operation, path.len() as u8 + 1, b'$'].into_iter().chain(path.bytes()));
            if operation != 2 {
                changes.extend([value.len() as u8].into_iter().chain(value));
            }
        }
        if json_diff::write(Some(&old), &changes, &mut text).is_ok() {
            serde_json::from_slice::<serde::de::IgnoredAny>(&text).unwrap();
            accepted += 1;
        }
    }
    assert!((2000..40_000).contains(&accepted), "{accepted}");
}
