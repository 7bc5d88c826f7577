//! Reads what a table is like now.

use cdc_core::{Error, Result};

use super::{
    TableName,
    definition::{ColumnDefinition, Definition},
};
use crate::{
    client::{Connection, code, error_code, identifier, literal},
    statement::{Token, Tokens},
};

/// The tables on which the account has any privilege.
pub(crate) async fn visible_tables(connection: &mut Connection) -> Result<Vec<TableName>> {
    let sql = "SELECT table_schema, table_name FROM information_schema.tables WHERE table_type = \
               'BASE TABLE'";
    let rows = connection.query(sql).await?;
    rows.iter()
        .map(|row| Ok(TableName { database: row.text(0)?.into(), table: row.text(1)?.into() }))
        .collect()
}

/// Returns whether the table exists, once no statement is redefining it.
///
/// DDL reaches the log before it shows in `information_schema`, but holds its lock until then.
/// This also fails without SELECT on every column, which `information_schema` would just hide.
pub(crate) async fn wait_for_table(connection: &mut Connection, name: &TableName) -> Result<bool> {
    match connection.query(&format!("SELECT * FROM {} LIMIT 0", name.quoted())).await {
        Ok(_) => Ok(true),
        Err(error) => match error_code(&error) {
            Some(code::NO_SUCH_TABLE | code::NO_SUCH_DATABASE) => Ok(false),
            Some(code::TABLE_DENIED | code::COLUMN_DENIED | code::DATABASE_DENIED) => Err(error
                .with_hint(format!(
                    "GRANT SELECT ON {} to the account, or exclude the table",
                    name.quoted()
                ))),
            _ => Err(error.context(name)),
        },
    }
}

pub(super) async fn definition(
    connection: &mut Connection,
    name: &TableName,
) -> Result<Option<Definition>> {
    if !wait_for_table(connection, name).await? {
        return Ok(None);
    }
    let read = async {
        let columns = columns(connection, name).await?;
        Ok(Definition { key: key(connection, name, &columns).await?, columns, in_doubt: false })
    };
    match read.await {
        Err(error)
            if matches!(error_code(&error), Some(code::NO_SUCH_TABLE | code::NO_SUCH_DATABASE)) =>
        {
            Ok(None)
        }
        other => other.map(Some).map_err(|error: Error| error.context(name)),
    }
}

async fn columns(connection: &mut Connection, table: &TableName) -> Result<Vec<ColumnDefinition>> {
    let sql = format!(
        "SELECT column_name, column_type, is_nullable, character_set_name, character_octet_length \
         FROM information_schema.columns WHERE table_schema = {} AND table_name = {} ORDER BY \
         ordinal_position",
        literal(&table.database),
        literal(&table.table)
    );
    let mut columns = Vec::new();
    for row in connection.query(&sql).await? {
        let mut column = ColumnDefinition {
            name: row.text(0)?.into(),
            type_text: row.text(1)?.into(),
            nullable: row.text(2)? == "YES",
            charset: Some(row.text(3)?)
                .filter(|name| !["", "binary"].contains(name))
                .map(String::from),
            max_bytes: row.number(4)?,
            labels: Vec::new(),
        };
        if let "enum" | "set" = column.base_type() {
            column.labels = labels(connection, table, &column)
                .await
                .map_err(|error| error.context(&column.name))?;
        }
        columns.push(column);
    }
    Ok(columns)
}

async fn labels(
    connection: &mut Connection,
    table: &TableName,
    column: &ColumnDefinition,
) -> Result<Vec<String>> {
    let listed = Tokens::new(&column.type_text, true).filter_map(|token| match token {
        Token::Quoted(label) => Some(label),
        _ => None,
    });
    let listed: Vec<_> = listed.collect();
    let is_binary = column.charset.is_none();
    if !is_binary && !listed.iter().any(|label| label.contains('?')) {
        return Ok(listed);
    }

    // The dictionary shows a four-byte character as `?`. But a recursive query takes its column's
    // type from the table, if a NULL comes first, and then turns each number into its label.
    let member = if column.base_type() == "set" { "1 << n" } else { "n + 1" };
    let sql = format!(
        "WITH RECURSIVE members (n, label) AS (SELECT 0, NULL UNION ALL (SELECT 0, {} FROM {} \
         LIMIT 0) UNION ALL SELECT n + 1, {member} FROM members WHERE n < {}) SELECT label FROM \
         members WHERE n > 0 ORDER BY n",
        identifier(&column.name),
        table.quoted(),
        listed.len()
    );
    connection.query("SET cte_max_recursion_depth = 70000").await?;
    let rows = connection.query(&sql).await?;
    let exact = rows.iter().map(|row| match is_binary {
        true => Ok(row.bytes(0).unwrap_or_default().iter().copied().map(char::from).collect()),
        false => row.text(0).map(String::from),
    });
    let exact: Vec<String> = exact.collect::<Result<_>>()?;
    let agree = |(exact, listed): (&String, &String)| {
        (is_binary && !exact.is_ascii())
            || exact.replace(|character| character > '\u{ffff}', "?") == *listed
    };
    if exact.len() != listed.len() || !exact.iter().zip(&listed).all(agree) {
        return Err(Error::fatal("the server does not reveal this column's exact labels"));
    }
    Ok(exact)
}

/// The primary key, or else the first unique key on NOT NULL columns, which is the server's choice.
async fn key(
    connection: &mut Connection,
    table: &TableName,
    columns: &[ColumnDefinition],
) -> Result<Vec<usize>> {
    let parts = connection.query(&format!("SHOW INDEX FROM {}", table.quoted())).await?;
    let indexes = parts.chunk_by(|left, right| left.bytes(2) == right.bytes(2));
    let mut keys: Vec<_> = indexes.filter(|parts| parts[0].bytes(1) == Some(b"0")).collect();
    keys.sort_by_key(|parts| parts[0].bytes(2) != Some(b"PRIMARY"));
    let position = |name: Option<&[u8]>| {
        columns.iter().position(|column| !column.nullable && Some(column.name.as_bytes()) == name)
    };
    Ok(keys
        .iter()
        .find_map(|parts| parts.iter().map(|part| position(part.bytes(4))).collect())
        .unwrap_or_default())
}
