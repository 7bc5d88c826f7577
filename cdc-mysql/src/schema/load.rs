//! Reads what tables and databases are like now.

use std::collections::{BTreeMap, HashMap};

use cdc_core::{Error, ErrorKind, Result};

use super::{
    ColumnType, Index, IndexKind, Part, Partitions, TableName, alter,
    catalog::Entry,
    definition::{Column, ColumnDefault, Definition},
    evaluate::LiteralContext,
    labels,
};
use crate::{
    client::{Connection, QueryClient, Row, code, error_code, identifier, literal},
    server::Settings,
    sql::{Literal, Parser, canonical_charset},
    values::Encodings,
};

/// A query of `information_schema` takes longer to plan than to run for one table.
const TABLES_PER_QUERY: usize = 100;

/// The tables on which the account has any privilege.
pub(crate) async fn visible_tables(
    connection: &mut Connection,
    settings: &Settings,
) -> Result<Vec<TableName>> {
    let sql = "SELECT table_schema, table_name FROM information_schema.tables WHERE table_type \
               NOT IN ('VIEW', 'SYSTEM VIEW', 'TEMPORARY')";
    let name = |row: &Row| {
        Ok(TableName {
            database: settings.folded(row.text(0)?),
            table: settings.folded(row.text(1)?),
        })
    };
    connection.query(sql).await?.iter().map(name).collect()
}

/// Every database, with its default character set.
pub(super) async fn databases(
    connection: &mut Connection,
    settings: &Settings,
) -> Result<BTreeMap<String, Option<String>>> {
    let sql = "SELECT schema_name, default_character_set_name FROM information_schema.schemata";
    let entry =
        |row: &Row| Ok((settings.folded(row.text(0)?), Some(canonical_charset(row.text(1)?))));
    connection.query(sql).await?.iter().map(entry).collect()
}

/// A row for each column in the database that the account can see.
pub(super) async fn list_columns(client: &mut QueryClient, database: &str) -> Result<Vec<Row>> {
    let sql = format!(
        "SELECT column_name, column_type, is_nullable, character_set_name, NULL, '', column_key, \
         table_name FROM information_schema.columns WHERE table_schema = {} \
         ORDER BY ordinal_position",
        literal(database)
    );
    client.connection().await?.query(&sql).await
}

/// What the account can read of a table.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    NoSuchTable,
    SomeColumns,
    AllColumns,
}

/// Returns once no statement is redefining the table.
///
/// DDL reaches the log before it is visible in `information_schema`, but holds its lock until then.
/// This also shows whether the account lacks some columns, which `information_schema` just hides.
pub(crate) async fn wait_for_table(
    connection: &mut Connection,
    name: &TableName,
) -> Result<Access> {
    let select = |what| format!("SELECT {what} FROM {} LIMIT 0", name.quoted());
    let access = match connection.query(&select("*")).await {
        Err(error) if is_select_denied(&error) => {
            connection.query(&select("1")).await.map(|_| Access::SomeColumns)
        }
        answer => answer.map(|_| Access::AllColumns),
    };
    access.or_else(|error| match error_code(&error) {
        Some(code::NO_SUCH_TABLE | code::NO_SUCH_DATABASE) => Ok(Access::NoSuchTable),
        _ => Err(with_grant(error, name).context(name)),
    })
}

pub(super) fn is_select_denied(error: &Error) -> bool {
    matches!(
        error_code(error),
        Some(code::TABLE_DENIED | code::COLUMN_DENIED | code::DATABASE_DENIED)
    )
}

pub(crate) fn with_grant(error: Error, name: &TableName) -> Error {
    match is_select_denied(&error) {
        true => error.with_hint(format!(
            "GRANT SELECT ON {} to the account, or exclude the table",
            name.quoted()
        )),
        false => error,
    }
}

pub(super) struct Loader<'a> {
    pub(super) client: &'a mut QueryClient,
    pub(super) settings: &'a Settings,
    pub(super) encodings: &'a mut Encodings,
}

/// A column as `information_schema` lists it. Its labels may be inexact.
pub(super) struct ListedColumn {
    pub(super) column: Column,
    pub(super) is_in_key: bool,
}

/// What `information_schema` has on a table.
struct Listing {
    table: Row,
    columns: Vec<Row>,
}

/// Keeps a fatal error for the caller to judge, and passes any other up.
fn if_fatal<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(error) if error.kind() != ErrorKind::Fatal => Err(error),
        outcome => Ok(outcome),
    }
}

fn unsupported(problem: String) -> Error {
    Error::fatal(problem).with_hint("exclude the table")
}

/// For a table of which the account may not read every column.
fn complete(definition: &mut Definition, name: &TableName) -> Result<()> {
    if let Some(column) = definition.denied_key_column() {
        let grant = format!("GRANT SELECT ({}) ON {}", identifier(column), name.quoted());
        return Err(Error::fatal(format!("the account may not read its key column {column}"))
            .with_hint(grant + " to the account"));
    }
    if !definition.has_placeholders() {
        definition.pad(definition.columns.len() + 1);
    }
    definition.mark_denied_index_parts();
    Ok(())
}

impl Loader<'_> {
    /// `None` if there is no such table.
    pub(super) async fn entry(&mut self, name: &TableName) -> Result<Option<Entry>> {
        let access = wait_for_table(self.client.connection().await?, name).await?;
        self.complete_entry(name, access, None).await
    }

    /// As [`entry`](Self::entry) for each, with fewer queries. A fatal error is only its table's.
    pub(super) async fn entries(
        &mut self,
        names: &[TableName],
    ) -> Result<Vec<Result<Option<Entry>>>> {
        let mut entries = Vec::new();
        let by_database = names.chunk_by(|left, right| left.database == right.database);
        for names in by_database.flat_map(|names| names.chunks(TABLES_PER_QUERY)) {
            let mut accesses = Vec::new();
            for name in names {
                accesses
                    .push(if_fatal(wait_for_table(self.client.connection().await?, name).await)?);
            }
            let mut listings = if_fatal(self.list(names).await)?.unwrap_or_default();
            for (name, access) in names.iter().zip(accesses) {
                entries.push(match access {
                    Ok(access) => if_fatal(
                        self.complete_entry(name, access, listings.remove(&name.table)).await,
                    )?,
                    Err(error) => Err(error),
                });
            }
        }
        Ok(entries)
    }

    async fn complete_entry(
        &mut self,
        name: &TableName,
        access: Access,
        listing: Option<Listing>,
    ) -> Result<Option<Entry>> {
        if access == Access::NoSuchTable {
            return Ok(None);
        }
        match self.read(name, access, listing).await {
            Err(error)
                if matches!(
                    error_code(&error),
                    Some(code::NO_SUCH_TABLE | code::NO_SUCH_DATABASE)
                ) =>
            {
                Ok(None)
            }
            other => other.map_err(|error| error.context(name)),
        }
    }

    /// Takes the table's stored definition. The account may be refused these with a grant on columns.
    pub(super) async fn partitions(
        &mut self,
        name: &TableName,
        stored: &Definition,
    ) -> Result<Partitions> {
        let sql = format!("SHOW CREATE TABLE {}", name.quoted());
        let rows = match self.client.connection().await?.query(&sql).await {
            Err(error) if error.kind() == ErrorKind::Fatal => return Ok(Partitions::Other),
            rows => rows?,
        };
        let text =
            String::from_utf8_lossy(rows.first().and_then(|it| it.bytes(1)).unwrap_or_default());
        let partitions = self.parser(&text).partitioning().unwrap_or_default();
        let mut now = Definition { partitions, ..stored.clone() };
        now.evaluate_partitions(self.client, LiteralContext::OWN.time_zone).await?;
        Ok(now.partitions)
    }

    /// By table, the columns in the rows of [`list_columns`], less those of an unsupported type.
    pub(super) fn columns_by_table(
        &self,
        rows: &[Row],
    ) -> Result<BTreeMap<String, Vec<ListedColumn>>> {
        let (mut tables, mut parsed) = (BTreeMap::<_, Vec<_>>::new(), HashMap::new());
        for row in rows {
            // Most columns differ from an earlier one only in their names.
            let like = parsed.entry([1, 2, 3].map(|it| row.bytes(it)));
            let Some(like) = like.or_insert_with(|| self.column(row).ok()) else { continue };
            let column = Column { name: row.text(0)?.into(), ..like.clone() };
            let listed = ListedColumn { column, is_in_key: row.text(6)? == "PRI" };
            tables.entry(self.settings.folded(row.text(7)?)).or_default().push(listed);
        }
        Ok(tables)
    }

    /// By name, those of some tables of one database that exist.
    async fn list(&mut self, names: &[TableName]) -> Result<BTreeMap<String, Listing>> {
        let tables: Vec<_> = names.iter().map(|name| literal(&name.table)).collect();
        let condition = match &tables[..] {
            // Older servers then open no other table.
            [only] => format!("= {only}"),
            _ => format!("IN ({})", tables.join(", ")),
        };
        let condition =
            format!("table_schema = {} AND table_name {condition}", literal(&names[0].database));
        let (connection, mut listings) = (self.client.connection().await?, BTreeMap::new());
        let sql = format!(
            "SELECT table_type, table_collation, create_options, table_name \
             FROM information_schema.tables WHERE {condition}"
        );
        for table in connection.query(&sql).await? {
            let name = self.settings.folded(table.text(3)?);
            listings.insert(name, Listing { table, columns: Vec::new() });
        }
        let sql = format!(
            "SELECT column_name, column_type, is_nullable, character_set_name, column_default, \
             extra, ordinal_position, privileges, table_name FROM information_schema.columns \
             WHERE {condition} ORDER BY ordinal_position"
        );
        for column in connection.query(&sql).await? {
            let listing = listings.get_mut(&self.settings.folded(column.text(8)?));
            listing.into_iter().zip([column]).for_each(|(it, column)| it.columns.push(column));
        }
        Ok(listings)
    }

    async fn read(
        &mut self,
        name: &TableName,
        access: Access,
        listing: Option<Listing>,
    ) -> Result<Option<Entry>> {
        let listing = match listing {
            None => self.list(std::slice::from_ref(name)).await?.into_values().next(),
            listed => listed,
        };
        let Some(Listing { table, columns }) = listing else { return Ok(None) };
        match table.text(0)? {
            "BASE TABLE" => {}
            "VIEW" => return Ok(None),
            "SEQUENCE" => return Ok(Some(Entry::Sequence)),
            other => {
                return Err(unsupported(format!("a table of the kind {other} cannot be captured")));
            }
        }
        let mut definition = Definition {
            columns: Vec::new(),
            indexes: self.indexes(name).await?,
            charset: table.text(1)?.split('_').next().map(canonical_charset),
            // The reader may be behind some of their DDL, which no table map would show.
            partitions: match table.text(2)?.contains("partitioned") {
                true => Partitions::Unknown,
                false => Partitions::None,
            },
        };
        for row in columns {
            if access == Access::SomeColumns {
                if !row.text(7)?.contains("select") {
                    continue;
                }
                definition.pad(row.number::<u16>(6)?.unwrap_or(0).saturating_sub(1).into());
            }
            let mut column = self.column(&row)?;
            let (server, of) = ((self.settings, &mut *self.encodings), &mut column.column_type);
            labels::make_exact(self.client, server, name, &column.name, of).await?;
            definition.columns.push(column);
        }
        if access == Access::SomeColumns {
            complete(&mut definition, name)?;
        }
        LiteralContext::OWN.evaluate(&mut definition, self.client, self.encodings).await?;
        Ok(Some(Entry::Known(definition)))
    }

    fn parser<'a>(&self, sql: &'a str) -> Parser<'a> {
        Parser::new(sql, "", self.settings.dialect(0))
    }

    fn column(&self, row: &Row) -> Result<Column> {
        let (name, type_text) =
            (row.text(0)?, String::from_utf8_lossy(row.bytes(1).unwrap_or_default()));
        let declared = self.parser(&type_text).column_type();
        let declared = declared.map_err(|_| {
            unsupported(format!("column {name} has the unsupported type {type_text}"))
        })?;
        let charset = Some(canonical_charset(row.text(3)?)).filter(|charset| !charset.is_empty());
        let mut column_type = ColumnType::new(&declared, charset.as_deref(), self.encodings);
        let label = |label| match label {
            Literal::Text { text, .. } => text,
            _ => "?".into(),
        };
        column_type.labels = declared.labels.into_iter().map(label).collect();
        let fill = self.fill(row.bytes(4), &row.text(5)?.to_ascii_uppercase(), &column_type);
        Ok(Column { fill, ..Column::new(name.into(), column_type, row.text(2)? == "YES") })
    }

    /// MariaDB lists a default as SQL. MySQL lists the value, and SQL for some kinds.
    fn fill(&self, default: Option<&[u8]>, extra: &str, of: &ColumnType) -> ColumnDefault {
        use super::Kind::*;
        let is_binary = of.kind.is_string() && of.charset.is_none();
        match default.map(str::from_utf8) {
            _ if extra.contains("AUTO_INCREMENT") => ColumnDefault::AutoIncrement,
            _ if extra.contains("VIRTUAL") || extra.contains("STORED") => ColumnDefault::Generated,
            None => ColumnDefault::Implicit,
            Some(Err(_)) => ColumnDefault::Expression,
            _ if extra.contains("DEFAULT_GENERATED") => ColumnDefault::Expression,
            // The dictionary may have put it in place of something else.
            Some(Ok(text)) if text.contains('?') => ColumnDefault::Expression,
            Some(Ok(sql)) if self.settings.is_mariadb() || of.kind == Bit => {
                let mut parser = self.parser(sql);
                Some(parser.default_clause())
                    .filter(|_| parser.is_at_end())
                    .map_or(ColumnDefault::Expression, |it| alter::fill(Some(&it)))
            }
            Some(Ok(text)) if matches!(of.kind, DateTime | Timestamp) && text.starts_with('C') => {
                ColumnDefault::Expression
            }
            // It is listed in the zone of whichever session last altered the table.
            Some(Ok(text))
                if of.kind == Timestamp
                    && self.settings.is_mysql_8_or_later()
                    && !text.starts_with("0000") =>
            {
                ColumnDefault::Expression
            }
            // These are cut off at their first zero byte.
            Some(Ok(_)) if is_binary && matches!(of.kind, Char | VarChar) => {
                ColumnDefault::Expression
            }
            Some(Ok(text)) => {
                ColumnDefault::Written(Literal::Text { text: text.into(), introducer: None })
            }
        }
    }

    async fn indexes(&mut self, table: &TableName) -> Result<Vec<Index>> {
        let rows = self
            .client
            .connection()
            .await?
            .query(&format!("SHOW INDEX FROM {}", table.quoted()))
            .await?;
        let part = |row: &Row| {
            Ok(Part {
                column: row.bytes(4).map(|_| row.text(4)).transpose()?.map(String::from),
                prefix: row.number(7)?,
            })
        };
        let index = |rows: &[Row]| {
            let name = rows[0].text(2)?;
            let kind = match rows[0].text(1)? {
                _ if name == Index::PRIMARY => IndexKind::Primary,
                "0" => IndexKind::Unique,
                _ => IndexKind::Plain,
            };
            let is_hash = self.settings.is_mariadb()
                && kind == IndexKind::Unique
                && rows[0].text(10)? == "HASH";
            Ok(Index {
                name: name.into(),
                kind,
                parts: rows.iter().map(part).collect::<Result<_>>()?,
                is_hash,
            })
        };
        rows.chunk_by(|left, right| left.bytes(2) == right.bytes(2)).map(index).collect()
    }
}
