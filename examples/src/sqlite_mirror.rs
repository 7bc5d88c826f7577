//! A mirror from outside the library: it keeps a copy of each table in SQLite, on the
//! [engine](cdc_sinks::mirror). `shop.orders` becomes the table `"shop.orders"`.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use cdc_core::{Error, MirrorTable, Result, Row, Scan, Value, async_trait};
use cdc_formats::Native;
use cdc_sinks::mirror::*;
use rusqlite::types::{Value as Sql, ValueRef};
use rusqlite::{Connection, ErrorCode, params_from_iter};

const SETUP: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS _cdc_records (name TEXT PRIMARY KEY COLLATE NOCASE, record TEXT)";

/// SQL, and its parameters.
type Statement = (String, Vec<Sql>);

/// Give it to a [`MirrorSink`].
#[derive(Clone, Debug)]
pub struct Sqlite(Arc<Mutex<Connection>>);

/// One mirror, and the writes that wait for it.
#[derive(Clone, Debug)]
pub struct Table {
    db: Sqlite,
    name: String,
    columns: Vec<String>,
    key: Vec<usize>,
    writes: Vec<Statement>,
    bytes: usize,
}

fn quote(name: impl ToString) -> String {
    format!("\"{}\"", name.to_string().replace('"', "\"\""))
}

/// The columns have no types, so SQLite converts nothing. What it has no class for is kept as text.
fn sql(value: Value<'_>) -> Result<Sql> {
    Ok(match value {
        Value::Null | Value::Absent => Sql::Null,
        Value::Bool(truth) => Sql::Integer(truth.into()),
        Value::Int(number) => Sql::Integer(number),
        Value::UInt(number) if number <= i64::MAX as u64 => Sql::Integer(number as i64),
        Value::Float32(number) if !number.is_nan() => Sql::Real(number.into()),
        Value::Float64(number) if !number.is_nan() => Sql::Real(number),
        Value::Text(text) | Value::Json(text) => Sql::Text(text.into()),
        Value::Bytes(bytes) => Sql::Blob(bytes.into()),
        other => {
            let mut json = Vec::new();
            Native::write_value(other, &mut json)?;
            Sql::Text(String::from_utf8_lossy(&json).trim_matches('"').into())
        }
    })
}

fn save(Prepared { location, record, .. }: &Prepared) -> Statement {
    let values = vec![location.to_string().into(), record.to_json().into()];
    ("REPLACE INTO _cdc_records VALUES (?, ?)".into(), values)
}

fn removal(table: &Location) -> [Statement; 2] {
    let forget = ("DELETE FROM _cdc_records WHERE name = ?".into(), vec![table.to_string().into()]);
    [(format!("DROP TABLE {}", quote(table)), vec![]), forget]
}

fn renaming(from: &Location, to: &Location) -> [Statement; 2] {
    let names = vec![to.to_string().into(), from.to_string().into()];
    let rename = format!("ALTER TABLE {} RENAME TO {}", quote(from), quote(to));
    [(rename, vec![]), ("UPDATE OR REPLACE _cdc_records SET name = ? WHERE name = ?".into(), names)]
}

impl Sqlite {
    /// Opens or creates the database.
    pub fn new(path: &Path) -> Result<Self> {
        let db = Connection::open(path).map_err(Error::fatal)?;
        db.execute_batch(SETUP).map_err(Error::fatal)?;
        Ok(Self(Arc::new(Mutex::new(db))))
    }

    /// Runs statements in one transaction, and returns the rows that they give.
    async fn run(&self, statements: impl Into<Vec<Statement>>) -> Result<Vec<Vec<Sql>>> {
        let (db, statements) = (self.0.clone(), statements.into());
        let work = move || -> rusqlite::Result<_> {
            let mut db = db.lock().unwrap_or_else(PoisonError::into_inner);
            let (transaction, mut all) = (db.transaction()?, Vec::new());
            // A statement is prepared once for a run of rows.
            for run in statements.chunk_by(|one, next| one.0 == next.0) {
                let mut prepared = transaction.prepare(&run[0].0)?;
                let width = prepared.column_count();
                for (_, values) in run {
                    let read = |row: &rusqlite::Row<'_>| (0..width).map(|it| row.get(it)).collect();
                    for row in prepared.query_map(params_from_iter(values), read)? {
                        all.push(row?);
                    }
                }
            }
            transaction.commit().map(|()| all)
        };
        let outcome = tokio::task::spawn_blocking(work).await.map_err(Error::fatal)?;
        outcome.map_err(|error| match error.sqlite_error_code() {
            // These come of one table's definition or rows, so the other tables can go on.
            Some(ErrorCode::Unknown | ErrorCode::ConstraintViolation | ErrorCode::TooBig) => {
                Error::transient(error).into_refusal()
            }
            _ => Error::transient(error),
        })
    }
}

#[async_trait]
impl Destination for Sqlite {
    type Writer = Table;

    fn profile(&self) -> Profile {
        Profile::new("sqlite")
    }

    async fn find(&self, location: &Location) -> Result<Option<Found>> {
        let sql = "SELECT it.name, record, type FROM pragma_table_info(?1) it \
                   LEFT JOIN _cdc_records ON _cdc_records.name = ?1";
        let rows = self.run([(sql.into(), vec![location.to_string().into()])]).await?;
        let text = |value: &Sql| if let Sql::Text(text) = value { text.clone() } else { "".into() };
        let Some(first) = rows.first() else { return Ok(None) };
        let column = |row: &Vec<_>| ExistingColumn {
            name: text(&row[0]),
            type_name: text(&row[2]),
            is_fixed: false,
        };
        let (record, columns) = (Record::from_json(&text(&first[1]))?, rows.iter().map(column));
        let any =
            self.run([(format!("SELECT 1 FROM {} LIMIT 1", quote(location)), vec![])]).await?;
        Ok(Some(Found::new(record, columns.collect(), !any.is_empty())))
    }

    async fn create(&self, mirror: &Prepared, _replaces: Option<&Location>) -> Result<()> {
        let Table { name, mut columns, key, .. } = self.writer(mirror).await?;
        let key: Vec<_> = key.iter().map(|index| columns[*index].clone()).collect();
        columns.push("_cdc_version".into());
        columns.extend((!key.is_empty()).then(|| format!("PRIMARY KEY ({})", key.join(", "))));
        let create = format!("CREATE TABLE {name} ({})", columns.join(", "));
        self.run([(create, vec![]), save(mirror)]).await.map(drop)
    }

    async fn alter(&self, mirror: &Prepared, alterations: &[Alteration]) -> Result<()> {
        let (table, mut statements) = (quote(&mirror.location), vec![save(mirror)]);
        let alter = |clause: String| (format!("ALTER TABLE {table} {clause}"), vec![]);
        for alteration in alterations {
            match alteration {
                Alteration::Add { column, .. } => {
                    let (name, source) = (quote(&column.name), column.source_in(&mirror.table));
                    let default = source.and_then(|it| mirror.table.columns()[it].default_value());
                    let fill = format!("UPDATE {table} SET {name} = ?");
                    statements.push(alter(format!("ADD {name}")));
                    statements.extend(default.map(sql).transpose()?.map(|it| (fill, vec![it])));
                }
                Alteration::Drop(name) => statements.push(alter(format!("DROP {}", quote(name)))),
                Alteration::Rename(old, new) => {
                    statements.push(alter(format!("RENAME {} TO {}", quote(old), quote(new))))
                }
                // By default, a column of another type has its table rebuilt.
                Alteration::Retype(..) => {}
            }
        }
        self.run(statements).await.map(drop)
    }

    async fn rename(&self, from: &Location, to: &Location) -> Result<()> {
        self.run(renaming(from, to)).await.map(drop)
    }

    async fn swap(&self, live: &Location, shadow: &Location) -> Result<()> {
        self.run([removal(live), renaming(shadow, live)].concat()).await.map(drop)
    }

    async fn drop(&self, location: &Location) -> Result<()> {
        self.run(removal(location)).await.map(drop)
    }

    async fn sweep(&self, mirror: &Prepared, version: u64) -> Result<()> {
        let sql =
            format!("DELETE FROM {} WHERE ifnull(_cdc_version, 0) < ?", quote(&mirror.location));
        self.run([(sql, vec![(version as i64).into()])]).await.map(drop)
    }

    async fn writer(&self, Prepared { location, table, .. }: &Prepared) -> Result<Table> {
        let columns = table.columns().iter().map(|it| quote(it.name())).collect();
        let (db, name, key) = (self.clone(), quote(location), table.key().into());
        Ok(Table { db, name, columns, key, writes: Vec::new(), bytes: 0 })
    }

    async fn verifier(&self, mirror: &Prepared) -> Result<Box<dyn MirrorTable>> {
        Ok(Box::new(self.writer(mirror).await?))
    }
}

fn spell(value: &Sql) -> Vec<u8> {
    format!("{value:?}").into()
}

impl Table {
    /// Adds a statement. With a `row`, it is for the newest that has those values.
    fn push(&mut self, mut text: String, mut values: Vec<Sql>, row: Option<Row<'_>>) -> Result<()> {
        if let Some(row) = row {
            let same = row.iter().map(|(it, _)| format!(" AND {} IS ?", quote(it.name())));
            let rows = format!("FROM {} WHERE 1{}", self.name, same.collect::<String>());
            text += &format!(" WHERE _rowid_ = (SELECT _rowid_ {rows} ORDER BY _cdc_version DESC)");
            values.extend(row.values().map(sql).collect::<Result<Vec<_>>>()?);
        }
        let size = |it: &Sql| ValueRef::from(it).as_bytes().map_or(0, <[u8]>::len);
        self.bytes += text.len() + values.iter().map(|it| 32 + size(it)).sum::<usize>();
        self.writes.push((text, values));
        Ok(())
    }

    /// The names, the placeholders and the values of the columns that a row has.
    fn given(&self, row: &Upsert<'_>) -> Result<(String, String, Vec<Sql>)> {
        let mut names = vec!["_cdc_version"];
        names.extend(row.given().map(|(index, _)| &*self.columns[index]));
        let values =
            [Value::UInt(row.meta.version())].into_iter().chain(row.given().map(|it| it.1));
        let marks = vec!["?"; names.len()].join(", ");
        Ok((names.join(", "), marks, values.map(sql).collect::<Result<_>>()?))
    }
}

#[async_trait]
impl Writer for Table {
    fn upsert(&mut self, row: &Upsert<'_>) -> Result<bool> {
        let (names, marks, values) = self.given(row)?;
        self.push(format!("REPLACE INTO {} ({names}) VALUES ({marks})", self.name), values, None)
            .map(|()| true)
    }

    fn patch(&mut self, old_key: Row<'_>, row: &Upsert<'_>) -> Result<bool> {
        let (names, marks, values) = self.given(row)?;
        let update = format!("UPDATE OR REPLACE {} SET ({names}) = ({marks})", self.name);
        self.push(update, values, Some(old_key)).map(|()| true)
    }

    fn delete(&mut self, row: &Delete<'_>) -> Result<()> {
        let known = if self.key.is_empty() { row.before } else { None };
        self.push(format!("DELETE FROM {}", self.name), vec![], known.or(Some(row.key)))
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    async fn send(self) -> Result<()> {
        self.db.run(self.writes).await.map(drop)
    }
}

#[async_trait]
impl MirrorTable for Table {
    fn write_id(&self, key: Row<'_>, out: &mut Vec<u8>) -> Result<()> {
        key.values().try_for_each(|value| self.write_value(0, value, out))
    }

    fn write_value(&self, _column: usize, value: Value<'_>, out: &mut Vec<u8>) -> Result<()> {
        sql(value).map(|value| out.extend(spell(&value)))
    }

    async fn scan(&self, out: &mut Scan) -> Result<()> {
        let columns: String = self.columns.iter().map(|name| format!(", {name}")).collect();
        let page = format!("FROM {} WHERE _rowid_ > ? ORDER BY 1 LIMIT 500", self.name);
        let sql = format!("SELECT _rowid_, _cdc_version{columns} {page}");
        let mut last = Some(Sql::Integer(0));
        while let Some(after) = last.take() {
            for row in self.db.run([(sql.clone(), vec![after])]).await? {
                let values: Vec<_> = row[2..].iter().map(spell).collect();
                let id: Vec<_> = self.key.iter().flat_map(|it| values[*it].clone()).collect();
                let version = if let Sql::Integer(version) = row[1] { version as u64 } else { 0 };
                let values = values.iter().map(|value| Some(&value[..]));
                out.push(&id, version, &String::from_utf8_lossy(&id), values).await?;
                last = Some(row[0].clone());
            }
        }
        Ok(())
    }

    async fn remove(&self, rows: &[(Vec<u8>, u64)], _next_version: u64) -> Result<()> {
        let key: String = self.key.iter().map(|it| format!(", {}", self.columns[*it])).collect();
        let from = format!("FROM {} WHERE ifnull(_cdc_version, 0) = ?", self.name);
        let find = format!("SELECT _rowid_{key} {from}");
        let delete = format!("DELETE {from} AND _rowid_ = ?");
        for (id, version) in rows.iter().map(|(id, version)| (id, Sql::Integer(*version as i64))) {
            let found = self.db.run([(find.clone(), vec![version.clone()])]).await?;
            for row in found.iter().filter(|row| row[1..].iter().flat_map(spell).eq(id.clone())) {
                self.db.run([(delete.clone(), vec![version.clone(), row[0].clone()])]).await?;
            }
        }
        Ok(())
    }
}
