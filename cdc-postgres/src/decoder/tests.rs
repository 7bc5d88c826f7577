//! Input that a real server does not send, and locales that a test machine may not have.

use cdc_core::{Batch, Value};

use super::*;
use crate::{
    schema::{Field, Table},
    values::ColumnKind,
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
fn decoder(kind: &ColumnKind) -> Decoder {
    let cursor = Cursor::at(String::new(), 1, String::new(), Lsn::default());
    let mut decoder = Decoder::new(cursor, String::new(), InvalidText::default());
    for body in [message(b'B', &[&[0; 20]]), message(b'R', &[&[0, 0, 0, 1], b"s\0t\0d\0\0"])] {
        decoder.message(&body).unwrap();
    }
    let field = Field {
        number: 1,
        name: String::new(),
        type_id: (0, 0),
        type_name: String::new(),
        kind: kind.clone(),
        nullable: true,
        default: None,
    };
    let table = Table { name: "t".into(), fields: vec![field], ..Table::default() };
    decoder.relations.set_table(1, Some(&table)).unwrap();
    decoder
}

fn decoded(kind: &ColumnKind, text: &str) -> Result<Batch> {
    let mut decoder = decoder(kind);
    decoder.message(&insert(text)).map(|_| decoder.builder.finish())
}

#[test]
fn money_keeps_its_digits_and_its_sign_in_any_locale() {
    let cases =
        [(0, "￥1,234", "1234"), (2, "-1.234,50 €", "-1234.50"), (3, "(BD 0.005)", "-0.005")];
    for (scale, text, expected) in cases {
        let batch = decoded(&ColumnKind::Money(scale), text).unwrap();
        let value = batch.changes().next().unwrap().after().unwrap().values().next();
        assert_eq!(value, Some(Value::Decimal(expected)));
    }
}

#[test]
fn damaged_input_is_an_error_and_never_a_panic() {
    let array = ColumnKind::Array { element: Box::new(ColumnKind::Timestamp(6)), delimiter: ',' };
    let samples = [
        (array, r#"[0:1][1:1]={{"0044-03-15 12:00:00.5+00 BC"},{NULL}}"#),
        (ColumnKind::Money(2), "-$1,234.50"),
        (ColumnKind::Point, "(1.5,2)"),
        (ColumnKind::Bytes, "\\x00ff"),
        (ColumnKind::Time(6), "24:00:00.123456"),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let rounds = rounds();
    for (kind, text) in samples {
        assert_eq!(decoded(&kind, text).unwrap().change_count(), 1);
        let whole = insert(text);
        for length in 0..whole.len() {
            assert!(decoder(&kind).message(&whole[..length]).is_err());
        }
        let mut refused = 0;
        for _ in 0..rounds {
            let mut damaged = whole.clone();
            for _ in 0..random.u8(1..4) {
                let other = *random.choice(b"\0\xff9{}\"\\.:- IUDTRBCOKNnu").unwrap();
                damaged[random.usize(25..whole.len())] = other;
            }
            refused += usize::from(decoder(&kind).message(&damaged).is_err());
        }
        assert!(refused > rounds / 2, "{refused}");
    }
    assert!(
        decoded(
            &ColumnKind::Array { element: Box::new(ColumnKind::Text), delimiter: ',' },
            &"{".repeat(1 << 20)
        )
        .is_err()
    );
}

fn rounds() -> usize {
    20 * std::env::var("CDC_TEST_MUTATIONS").map_or(150, |count| count.parse::<usize>().unwrap())
}

#[test]
fn so_does_every_other_kind_of_message() {
    let (table, row): (&[u8], &[u8]) = (&[0, 0, 0, 1], b"\0\x01t\0\0\0\x017");
    let whole = [
        message(b'O', &[&[0; 8], b"origin\0"]),
        message(b'Y', &[table, b"s\0kind\0"]),
        message(b'U', &[table, b"K", row, b"N\0\x01u"]),
        message(b'U', &[table, b"O", row, b"N\0\x01n"]),
        message(b'D', &[table, b"O", row]),
        message(b'T', &[table, &[0], table]),
        [&b"k"[..], &[0; 17]].concat(),
        message(b'R', &[table, b"s\0t\0f\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff"]),
        message(b'C', &[&[0; 25]]),
        message(b'B', &[&[0; 20]]),
    ];
    let replay = |messages: &[Vec<u8>]| {
        let mut decoder = decoder(&ColumnKind::Int(32));
        messages
            .iter()
            .try_for_each(|body| decoder.message(body).map(drop))
            .map(|()| decoder.builder.finish())
    };
    assert_eq!(replay(&whole).unwrap().change_count(), 3);
    let mut random = fastrand::Rng::with_seed(2);
    let rounds = rounds();
    let mut refused = 0;
    for _ in 0..rounds {
        let mut messages = whole.clone();
        for _ in 0..random.u8(1..4) {
            let [victim, other] = [(); 2].map(|()| random.usize(..whole.len()));
            let body = &mut messages[victim];
            let at = random.usize(..=body.len());
            match random.u8(..5) {
                0 => messages.swap(victim, other),
                1 => body.truncate(at),
                2 => body.iter_mut().skip(at).take(8).for_each(|byte| *byte = 0xff),
                3 => body
                    .iter_mut()
                    .skip(at)
                    .take(8)
                    .zip(i64::MAX.to_be_bytes())
                    .for_each(|(byte, new)| *byte = new),
                _ => body.iter_mut().skip(at).take(1).for_each(|byte| *byte = random.u8(..)),
            }
        }
        refused += usize::from(replay(&messages).is_err());
    }
    assert!((rounds / 4..rounds).contains(&refused), "{refused} of {rounds}");
}
