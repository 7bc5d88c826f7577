//! Input that a real server does not send, and locales that a test machine may not have.

use cdc_core::{Batch, Value};

use super::*;
use crate::{
    schema::{Field, Table},
    values::Kind,
};

fn message(tag: u8, fields: &[&[u8]]) -> Vec<u8> {
    [&b"w"[..], &[0; 24], &[tag], &fields.concat()].concat()
}

fn insert(text: &str) -> Vec<u8> {
    message(
        b'I',
        &[&[0, 0, 0, 1], b"N\0\x01t", &(text.len() as u32).to_be_bytes(), text.as_bytes()],
    )
}

/// In a transaction, with table 1 announced and planned.
fn decoder(kind: &Kind) -> Decoder {
    let (system, slot, lsn) = Default::default();
    let cursor = Cursor { system, timeline: 1, slot, lsn, last_commit: None, split_at: None };
    let mut decoder = Decoder::new(cursor, String::new());
    for body in [message(b'B', &[&[0; 20]]), message(b'R', &[&[0, 0, 0, 1], b"s\0t\0d\0\0"])] {
        decoder.message(&body).unwrap();
    }
    let (name, type_name, namespace, key, storage) = Default::default();
    let field = Field {
        number: 1,
        name,
        type_id: (0, 0),
        type_name,
        kind: kind.clone(),
        nullable: true,
        default: None,
    };
    let table = Table { namespace, name: "t".into(), fields: vec![field], key, storage };
    decoder.relations.plan(1, Some(&table)).unwrap();
    decoder
}

fn decoded(kind: &Kind, text: &str) -> Result<Batch> {
    let mut decoder = decoder(kind);
    decoder.message(&insert(text)).map(|_| decoder.builder.finish())
}

#[test]
fn money_keeps_its_digits_and_its_sign_in_any_locale() {
    let cases =
        [(0, "￥1,234", "1234"), (2, "-1.234,50 €", "-1234.50"), (3, "(BD 0.005)", "-0.005")];
    for (scale, text, expected) in cases {
        let batch = decoded(&Kind::Money(scale), text).unwrap();
        let value = batch.changes().next().unwrap().after().unwrap().values().next();
        assert_eq!(value, Some(Value::Decimal(expected)));
    }
}

#[test]
fn damaged_input_is_an_error_and_never_a_panic() {
    let array = Kind::Array { element: Box::new(Kind::Timestamp(6)), delimiter: ',' };
    let samples = [
        (array, r#"[0:1][1:1]={{"0044-03-15 12:00:00.5+00 BC"},{NULL}}"#),
        (Kind::Money(2), "-$1,234.50"),
        (Kind::Point, "(1.5,2)"),
        (Kind::Bytes, "\\x00ff"),
        (Kind::Time(6), "24:00:00.123456"),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for (kind, text) in samples {
        assert_eq!(decoded(&kind, text).unwrap().change_count(), 1);
        let whole = insert(text);
        for length in 0..whole.len() {
            assert!(decoder(&kind).message(&whole[..length]).is_err());
        }
        let mut refused = 0;
        for _ in 0..3000 {
            let mut damaged = whole.clone();
            for _ in 0..random.u8(1..4) {
                let other = *random.choice(b"\0\xff9{}\"\\.:- IUDTRBCOKNnu").unwrap();
                damaged[random.usize(25..whole.len())] = other;
            }
            refused += usize::from(decoder(&kind).message(&damaged).is_err());
        }
        assert!(refused > 1500, "{refused}");
    }
    assert!(
        decoded(
            &Kind::Array { element: Box::new(Kind::Text), delimiter: ',' },
            &"{".repeat(1 << 20)
        )
        .is_err()
    );
}
