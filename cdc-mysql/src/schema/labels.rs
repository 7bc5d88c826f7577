//! The exact labels of an ENUM or a SET.
//!
//! The dictionary shows a four-byte character as `?`, and mangles the bytes of a binary column.
//! MySQL 8 cuts a label short at bytes that are not text. So the server is made to turn each
//! member's number into its label.

use cdc_core::{Error, ErrorKind, Result};

use super::{ColumnType, Kind, TableName};
use crate::{
    client::{Connection, QueryClient, Row, error_code, identifier},
    server::Settings,
    values::Encodings,
};

/// Corrects the labels that the dictionary has listed.
pub(super) async fn make_exact(
    client: &mut QueryClient,
    (settings, encodings): (&Settings, &mut Encodings),
    table: &TableName,
    column: &str,
    of: &mut ColumnType,
) -> Result<()> {
    let is_doubtful = |label: &String| {
        settings.is_mysql_8_or_later()
            || label.contains(['?', char::REPLACEMENT_CHARACTER])
            || (of.charset.is_none() && !label.is_ascii())
    };
    let doubtful: Vec<_> = (0..of.labels.len()).filter(|at| is_doubtful(&of.labels[*at])).collect();
    if doubtful.is_empty() {
        return Ok(());
    }
    let number = |at: &usize| if of.kind == Kind::Set { 1 << at.min(&63) } else { *at as u64 + 1 };
    let numbers: Vec<_> = doubtful.iter().map(number).collect();
    let (table, column) = (table.quoted(), identifier(column));
    let members = members(client.connection().await?, settings, &table, &column, &numbers).await?;
    for (index, bytes) in doubtful.into_iter().zip(members) {
        let listed = &mut of.labels[index];
        let (bytes, charset) = match (bytes, &of.charset) {
            (Some(bytes), None) => {
                *listed = bytes.into_iter().map(char::from).collect();
                continue;
            }
            (Some(bytes), Some(charset)) => (bytes, charset),
            (None, charset) => {
                let may_hide = charset.as_ref().is_none_or(|it| WIDE.contains(&&**it));
                let is_unsure = may_hide || listed.contains(char::REPLACEMENT_CHARACTER);
                of.unsure_labels.extend(is_unsure.then_some(index));
                continue;
            }
        };
        if bytes.is_ascii() && bytes == listed.as_bytes() {
            continue;
        }
        let mut replaced = String::new();
        match encodings.load(charset, client).await?.decode(&bytes, &mut replaced) {
            Some(exact) if exact.replace(|it| it > '\u{ffff}', "?") == *listed => {
                *listed = exact.into();
            }
            Some(_) => {
                let problem = format!("the server does not reveal the labels of {column}");
                return Err(Error::fatal(problem));
            }
            None => {
                *listed = replaced;
                of.unsure_labels.push(index);
            }
        }
    }
    Ok(())
}

/// The character sets that have characters which the dictionary lacks.
const WIDE: [&str; 5] = ["utf8mb4", "utf16", "utf16le", "utf32", "gb18030"];

/// The stored bytes of each member's label, where the server shows them.
async fn members(
    connection: &mut Connection,
    settings: &Settings,
    table: &str,
    column: &str,
    numbers: &[u64],
) -> Result<Vec<Option<Vec<u8>>>> {
    if settings.is_mysql_8_or_later() {
        // A recursive query takes its column's type from the table, if a NULL comes first.
        let sql = format!(
            "WITH RECURSIVE members (n, label) AS (SELECT 0, NULL UNION ALL (SELECT 0, {column} \
             FROM {table} LIMIT 0) UNION ALL SELECT place, code FROM members, \
             JSON_TABLE('{numbers:?}', '$[*]' COLUMNS (place FOR ORDINALITY, code bigint \
             unsigned PATH '$')) AS wanted WHERE n = 0) SELECT CAST(label AS BINARY) FROM members \
             WHERE n > 0 ORDER BY n"
        );
        let rows = connection.query(&sql).await?;
        return Ok((0..numbers.len()).map(|at| rows.get(at)?.bytes(0).map(Vec::from)).collect());
    }
    let mut labels = Vec::new();
    for number in numbers {
        let rows = match settings.is_mariadb() {
            true => declared_member(connection, table, column, *number).await?,
            false => stored_member(connection, table, column, *number).await?,
        };
        labels.push(rows.first().and_then(|row| row.bytes(0)).map(Vec::from));
    }
    Ok(labels)
}

async fn declared_member(
    connection: &mut Connection,
    table: &str,
    column: &str,
    number: u64,
) -> Result<Vec<Row>> {
    let block = format!(
        "BEGIN NOT ATOMIC DECLARE label TYPE OF {table}.{column} DEFAULT {number}; SET @label = \
         CAST(label AS BINARY); END"
    );
    connection.query(&block).await?;
    connection.query("SELECT @label").await
}

async fn stored_member(
    connection: &mut Connection,
    table: &str,
    column: &str,
    number: u64,
) -> Result<Vec<Row>> {
    // Only a row that holds it will show it, and the search for one must not burden the server.
    let sql = format!(
        "SELECT /*+ MAX_EXECUTION_TIME(2000) */ CAST({column} AS BINARY) FROM {table} WHERE \
         {column} + 0 = {number} LIMIT 1"
    );
    match connection.query(&sql).await {
        Err(error) if error.kind() == ErrorKind::Transient && error_code(&error).is_some() => {
            Ok(Vec::new())
        }
        rows => rows,
    }
}
