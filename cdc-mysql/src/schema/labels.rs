//! The exact labels of an ENUM or a SET.
//!
//! The dictionary shows a four-byte character as `?`, and mangles the bytes of a binary column. So
//! the server is made to turn each member's number into its label.

use cdc_core::{Error, ErrorKind, Result};

use super::{ColumnType, Kind, TableName};
use crate::{
    client::{Connection, Row, identifier},
    server::Settings,
};

/// Corrects the labels that the dictionary has listed.
pub(super) async fn make_exact(
    connection: &mut Connection,
    settings: &Settings,
    table: &TableName,
    column: &str,
    of: &mut ColumnType,
) -> Result<()> {
    let is_binary = of.charset.is_none();
    let may_hide = of.charset.as_ref().is_none_or(|charset| {
        ["utf8mb4", "utf16", "utf16le", "utf32", "gb18030"].contains(&&**charset)
    });
    let is_doubtful = |label: &String| label.contains('?') || (is_binary && !label.is_ascii());
    let (table, column) = (table.quoted(), identifier(column));
    for (index, listed) in
        of.labels.iter_mut().enumerate().filter(|(_, it)| may_hide && is_doubtful(it))
    {
        let number = if of.kind == Kind::Set { 1 << index.min(63) } else { index as u64 + 1 };
        let exact = match member(connection, settings, &table, &column, number).await?.first() {
            Some(row) if is_binary => {
                row.bytes(0).unwrap_or_default().iter().copied().map(char::from).collect()
            }
            Some(row) => row.text(0)?.to_string(),
            None => {
                of.unsure_labels.push(index);
                continue;
            }
        };
        if !is_binary && exact.replace(|character| character > '\u{ffff}', "?") != *listed {
            return Err(Error::fatal(format!("the server does not reveal the labels of {column}")));
        }
        *listed = exact;
    }
    Ok(())
}

async fn member(
    connection: &mut Connection,
    settings: &Settings,
    table: &str,
    column: &str,
    number: u64,
) -> Result<Vec<Row>> {
    if settings.is_mariadb() {
        let block = format!(
            "BEGIN NOT ATOMIC DECLARE label TYPE OF {table}.{column} DEFAULT {number}; SET @label \
             = label; END"
        );
        connection.query(&block).await?;
        return connection.query("SELECT @label").await;
    }
    if settings.is_mysql_8_or_later() {
        // A recursive query takes its column's type from the table, if a NULL comes first.
        let sql = format!(
            "WITH RECURSIVE members (n, label) AS (SELECT 0, NULL UNION ALL (SELECT 0, {column} \
             FROM {table} LIMIT 0) UNION ALL SELECT 1, {number} FROM members WHERE n = 0) SELECT \
             label FROM members WHERE n = 1"
        );
        return connection.query(&sql).await;
    }
    // Only a row that holds it will show it, and the search for one must not burden the server.
    let sql = format!(
        "SELECT /*+ MAX_EXECUTION_TIME(2000) */ {column} FROM {table} WHERE {column} + 0 = \
         {number} LIMIT 1"
    );
    match connection.query(&sql).await {
        Err(error)
            if error.kind() == ErrorKind::Transient
                && crate::client::error_code(&error).is_some() =>
        {
            Ok(Vec::new())
        }
        rows => rows,
    }
}
