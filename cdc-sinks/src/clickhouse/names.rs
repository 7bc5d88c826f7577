//! Names that fit the server, which keeps each database and table in a file named after it.

use crate::mirror::Location;

/// A dropped table's file is `database.table.uuid.sql`, in at most 255 bytes.
const MOST_BYTES: usize = 213;
/// What a shortened database leaves to its tables is at least half.
const SHORT_DATABASE_BYTES: usize = 90;
/// That of a shortened name's checksum.
const LEAST_TABLE_BYTES: usize = 9;

/// The server writes `%XX` for every byte but ASCII letters, digits and `_`.
fn file_bytes(letter: char) -> usize {
    if letter.is_ascii_alphanumeric() || letter == '_' { 1 } else { 3 * letter.len_utf8() }
}

fn length(name: &str) -> usize {
    name.chars().map(file_bytes).sum()
}

/// Its start, and a checksum of all of it.
fn shortened(name: &str, most_bytes: usize) -> String {
    let end = format!("_{:08x}", crc32fast::hash(name.as_bytes()));
    let mut bytes = end.len();
    let start = name.chars().take_while(|letter| {
        bytes += file_bytes(*letter);
        bytes <= most_bytes
    });
    start.chain(end.chars()).collect()
}

/// The names that a place has on the server. One that fits stays as it is.
pub(super) fn fitted(location: &Location) -> Location {
    let Location { mut database, mut name } = location.clone();
    let fits = |database: &str, name: &str| length(database) + length(name) <= MOST_BYTES;
    if !fits(&database, &name) && length(&database) + LEAST_TABLE_BYTES > MOST_BYTES {
        database = shortened(&database, SHORT_DATABASE_BYTES);
    }
    if !fits(&database, &name) {
        name = shortened(&name, MOST_BYTES - length(&database));
    }
    Location { database, name }
}
