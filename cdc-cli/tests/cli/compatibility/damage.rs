//! Real checkpoints, damaged in every part, give errors or values, and no panic.

use std::{fs, path::Path};

use cdc_core::Checkpoint;
use cdc_mysql::MySqlSource;
use cdc_postgres::PostgresSource;
use fastrand::Rng;

use super::{samples, tables_in};

const PIECES: [&str; 14] = [
    "",
    "0",
    "-1",
    "255",
    "65536",
    "18446744073709551615",
    "1e999",
    "null",
    "true",
    "[]",
    "{}",
    "\"\"",
    "é",
    "\\u0000",
];

/// The state and the schemas in a file store's folder.
pub(super) fn stored(folder: &Path) -> (String, String) {
    let state = fs::read_to_string(folder.join("checkpoint.json")).unwrap();
    let parsed: serde_json::Value = state.parse().unwrap();
    let name = format!("schemas-{}.json", parsed["schemas_id"].as_str().unwrap());
    (state, fs::read_to_string(folder.join(name)).unwrap())
}

/// Most often it replaces a whole word or number, so that the JSON stays valid.
fn damaged(text: &str, random: &mut Rng) -> String {
    let is_word = |letter: char| letter.is_ascii_alphanumeric();
    let at = text.floor_char_boundary(random.usize(..text.len()));
    let (before, after) =
        (text[..at].trim_end_matches(is_word), text[at..].trim_start_matches(is_word));
    let words: Vec<_> = text.split(|letter| !is_word(letter)).collect();
    let piece = if random.bool() { random.choice(PIECES) } else { random.choice(words) };
    format!("{before}{}{after}", piece.unwrap())
}

#[test]
fn no_damage_to_a_checkpoint_causes_a_panic() {
    let rounds =
        2 * std::env::var("CDC_TEST_MUTATIONS").map_or(150, |count| count.parse().unwrap());
    let mut random = Rng::with_seed(12);
    let (mysql, postgres) = (
        MySqlSource::new("mysql://cdc@127.0.0.1").unwrap(),
        PostgresSource::new("postgres://cdc@127.0.0.1/d").unwrap(),
    );
    for sample in samples() {
        let [reading, of_mysql, of_postgres] = ["reading", "mirrors", "postgres_source"]
            .map(|name| stored(&sample.join(format!("folder/state/sample_{name}"))));
        let mut refused = [0; 3];
        for _ in 0..rounds {
            // The schemas have a digest, so their readers are given the damage directly.
            let outcomes = [
                Checkpoint::restore(&damaged(&reading.0, &mut random), reading.1.clone())
                    .map(|it| it.state()),
                tables_in(mysql.clone(), "", damaged(&of_mysql.1, &mut random)),
                tables_in(postgres.clone(), "", damaged(&of_postgres.1, &mut random)),
            ];
            refused
                .iter_mut()
                .zip(outcomes)
                .for_each(|(count, outcome)| *count += usize::from(outcome.is_err()));
        }
        assert!(
            refused.iter().all(|count| (rounds / 4..rounds).contains(count)),
            "{refused:?} of {rounds}"
        );
    }
}

#[test]
fn nor_does_an_integer_of_too_many_bytes() {
    let (_, schemas) = stored(&samples()[0].join("folder/state/sample_mirrors"));
    let (source, wide) = (MySqlSource::new("mysql://cdc@127.0.0.1").unwrap(), r#""integer":255"#);
    assert!(
        tables_in(source, "", schemas.replacen(r#""integer":4"#, wide, 1))
            .unwrap()
            .starts_with("id i255")
    );
}
