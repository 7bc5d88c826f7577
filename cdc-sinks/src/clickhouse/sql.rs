//! Names and values as SQL, in which they stay text.

use std::fmt::Write;

use super::names::fitted;
use crate::mirror::Location;

/// Without them, a power cut loses inserts that the checkpoint has passed.
pub(super) const DURABLE: &str = "fsync_after_insert = 1, fsync_part_directory = 1";

pub(super) fn qualified(location: &Location) -> String {
    let Location { database, name } = &fitted(location);
    format!("{}.{}", identifier(database), identifier(name))
}

pub(super) fn identifier(name: &str) -> String {
    quoted(name.as_bytes(), '`')
}

pub(super) fn literal(text: impl AsRef<[u8]>) -> String {
    quoted(text.as_ref(), '\'')
}

fn quoted(bytes: &[u8], quote: char) -> String {
    let mut sql = String::from(quote);
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            match letter {
                '\0' => sql.push_str("\\0"),
                _ if letter == quote || letter == '\\' => sql.extend(['\\', letter]),
                _ => sql.push(letter),
            }
        }
        for byte in chunk.invalid() {
            write!(sql, "\\x{byte:02x}").expect("a String takes every write");
        }
    }
    sql.push(quote);
    sql
}

pub(super) fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// A subquery that gives these rows, which are in RowBinary and have these types.
pub(super) fn given(types: impl IntoIterator<Item = String>, rows: &[u8]) -> String {
    let structure = list((0..).zip(types).map(|(index, name)| format!("c{index} {name}")));
    format!(
        "(SELECT * FROM format(RowBinary, {}, unhex('{}')))",
        literal(structure),
        hex::encode(rows)
    )
}

/// The places in `sql` that are outside all quotes and brackets. An outermost bracket is among them.
pub(super) fn top_level(sql: &str) -> impl Iterator<Item = (usize, char)> {
    let (mut depth, mut quote, mut is_escaped) = (0, None, false);
    sql.char_indices().filter(move |(_, letter)| {
        match (quote, *letter) {
            _ if std::mem::take(&mut is_escaped) => {}
            (Some(_), '\\') => is_escaped = true,
            (Some(open), _) => quote = Some(open).filter(|open| open != letter),
            (None, '`' | '\'' | '"') => quote = Some(*letter),
            (None, '(' | '[') => {
                depth += 1;
                return depth == 1;
            }
            (None, ')' | ']') => {
                depth -= 1;
                return depth == 0;
            }
            (None, _) => return depth == 0,
        }
        false
    })
}

/// The text before and from the first of these words at the top level.
pub(super) fn split_before<'a>(sql: &'a str, words: &[&str]) -> (&'a str, &'a str) {
    let is_word = |at: &usize| words.iter().any(|word| sql[*at..].starts_with(word));
    sql.split_at(top_level(sql).map(|(at, _)| at).find(is_word).unwrap_or(sql.len()))
}

/// The items of `a, f(b, c)`, which may be in parentheses.
pub(super) fn expressions(sql: &str) -> Vec<String> {
    let sql = sql.trim();
    let inside = sql.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
    if let Some(inside) = inside.filter(|_| top_level(sql).count() == 2 && !sql.starts_with("((")) {
        return expressions(inside);
    }
    let commas = top_level(sql).filter(|(_, letter)| *letter == ',').map(|(at, _)| at);
    let mut start = 0;
    let item = |end: usize| sql[std::mem::replace(&mut start, end + 1)..end].trim().into();
    commas.chain([sql.len()]).map(item).collect()
}
