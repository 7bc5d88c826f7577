//! Finds the number of each column that the server has announced.
//!
//! Names cannot tell a rename from a drop and an add, and numbers can. The server sends columns
//! in the order of their numbers, so this picks the rising numbers that best fit both the table as
//! it was last seen and the catalog as it is today. There is a choice only when a column has been
//! dropped since. The order of transaction ids then decides, and the rows are read again.

use super::{Definition, Table, definition::Attribute};
use crate::pgoutput::SentColumn;

const CERTAIN: i32 = 100;
/// It outweighs a name, which a later column can have taken over.
const IN_ID_ORDER: i32 = 5;
const SAME_NAME: i32 = 4;
const LIKELY: i32 = 1;

struct Candidate<'a> {
    number: i16,
    names: [Option<&'a str>; 2],
    /// For being among the announced columns.
    gain: i32,
    /// For being left out when a later one is among them.
    loss: i32,
}

pub(super) fn numbers(
    sent: &[SentColumn],
    old: Option<&Table>,
    now: Option<&Definition>,
) -> Vec<i16> {
    let candidates = candidates(sent.len(), old, now);
    // `best[column][at]` is the score of the columns from `column` on, among the candidates from `at` on.
    let mut best = vec![vec![i32::MIN / 2; candidates.len() + 1]; sent.len()];
    best.push(vec![0; candidates.len() + 1]);
    let taken = |best: &[Vec<i32>], column: usize, at: usize| {
        let Candidate { names, gain, .. } = &candidates[at];
        let same_name = names.contains(&Some(&sent[column].name));
        best[column + 1][at + 1] + gain + SAME_NAME * i32::from(same_name)
    };
    for column in (0..sent.len()).rev() {
        for at in (0..candidates.len()).rev() {
            best[column][at] =
                taken(&best, column, at).max(best[column][at + 1] - candidates[at].loss);
        }
    }
    let mut rest = 0..candidates.len();
    let chosen = (0..sent.len())
        .filter_map(|column| rest.find(|at| taken(&best, column, *at) == best[column][*at]));
    chosen.map(|at| candidates[at].number).collect()
}

/// Whether so many announced columns can only be these. Every live column that was seen before is
/// among them, so there is no choice if they are just those, or all that there can have been.
pub(super) fn is_certain(sent: usize, old: &Table, now: &Definition) -> bool {
    let is_seen = |it: &&Attribute| old.field(it.number).is_some();
    let possible = now.attributes.iter().filter(|it| is_seen(it) || it.number > last_number(old));
    let dropped = possible.clone().filter(|it| it.name.is_none()).count();
    let live = possible.filter(|it| it.name.is_some() && it.is_sent);
    dropped == 0 || sent == live.clone().filter(is_seen).count() || sent == live.count() + dropped
}

/// A column up to this one that the table lacks was dropped earlier, or is not sent.
fn last_number(table: &Table) -> i16 {
    let in_baseline = table.baseline.as_ref().map(|it| it.fingerprint.last_column);
    table.fields.last().map(|field| field.number).max(in_baseline).unwrap_or(0)
}

/// Every number that the table has had, and spare ones for a table that the catalog no longer has.
fn candidates<'a>(
    spare: usize,
    old: Option<&'a Table>,
    now: Option<&'a Definition>,
) -> Vec<Candidate<'a>> {
    let last_seen = old.map_or(0, last_number);
    let last_today = now.and_then(|now| now.attributes.last()).map_or(0, |last| last.number);
    let count = usize::from(last_seen.max(last_today).unsigned_abs()) + spare;
    let candidate = |number| {
        let seen = old.and_then(|old| old.field(number)).map(|field| &*field.name);
        let attribute = now.and_then(|now| now.attribute(number));
        let current = attribute.and_then(|attribute| attribute.name.as_deref());
        let is_always_sent = now.is_some_and(|now| !now.has_column_list)
            && attribute.is_some_and(|attribute| attribute.is_sent);
        let (gain, loss) = match attribute {
            // It was there before and it is there now, so it is there in between.
            Some(_) if current.is_some() && is_always_sent => {
                (CERTAIN * i32::from(seen.is_some()), CERTAIN)
            }
            Some(_) if current.is_some() => (-LIKELY, 0),
            _ if seen.is_none() && number <= last_seen => (-CERTAIN, 0),
            Some(dropped) => (if dropped.is_later { IN_ID_ORDER } else { -IN_ID_ORDER }, 0),
            None if now.is_some() => (-CERTAIN, 0),
            None => (-LIKELY * i32::from(seen.is_some()), 0),
        };
        Candidate { number, names: [seen, current], gain, loss }
    };
    (1..=i16::MAX).take(count).map(candidate).collect()
}
