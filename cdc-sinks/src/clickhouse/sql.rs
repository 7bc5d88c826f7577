//! Names and values as SQL, in which they stay text.

use std::fmt::{self, Write};

/// A database and a table.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Target {
    pub(super) database: String,
    pub(super) name: String,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", identifier(&self.database), identifier(&self.name))
    }
}

/// Without them, a power cut loses inserts that the checkpoint has passed.
pub(super) const DURABLE: &str = "fsync_after_insert = 1, fsync_part_directory = 1";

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

/// The items of `a, f(b, c)`, which may be in parentheses.
pub(super) fn expressions(sql: &str) -> Vec<String> {
    let sql = sql.trim();
    let (mut depth, mut quote, mut is_tuple) = (0, None, sql.starts_with('('));
    let mut items = vec![String::new()];
    for letter in sql.chars() {
        is_tuple &= depth > 0 || items == [""];
        match (quote, letter) {
            (Some(open), _) => quote = Some(open).filter(|open| *open != letter),
            (None, '`' | '\'' | '"') => quote = Some(letter),
            (None, '(' | '[') => depth += 1,
            (None, ')' | ']') => depth -= 1,
            (None, ',') if depth == 0 => {
                items.push(String::new());
                continue;
            }
            _ => {}
        }
        items.last_mut().expect("it starts with one").push(letter);
    }
    let inside = sql.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
    let sql = inside.filter(|_| is_tuple && !sql.starts_with("(("));
    sql.map_or_else(|| items.iter().map(|item| item.trim().into()).collect(), expressions)
}
