//! The SQL for a chunk. A key or a bound is stored as a list of SQL literals.

use cdc_core::{Error, Result, TableSchema, Value, source::Scope};

use crate::{
    client::{ResultColumn, fields, identifier},
    cursor::FORMAT,
    schema::{Catalog, ColumnType, Kind, TableName},
    wire::{Reader, malformed, utf8},
};

pub(super) struct Select<'a> {
    pub(super) schema: &'a TableSchema,
    pub(super) types: Vec<&'a ColumnType>,
    /// The columns that are selected as NULL.
    omitted: Vec<usize>,
}

pub(super) fn store(literals: impl Iterator<Item = Result<String>>) -> Result<String> {
    FORMAT.write(&literals.collect::<Result<Vec<_>>>()?)
}

pub(super) fn literal(value: Value<'_>) -> Result<String> {
    Ok(match value {
        Value::Int(number) => number.to_string(),
        Value::UInt(number) => number.to_string(),
        Value::Float32(number) => format!("{:e}", f64::from(number)),
        Value::Float64(number) => format!("{number:e}"),
        Value::Decimal(digits) if digits.bytes().all(|it| b"-.0123456789".contains(&it)) => {
            digits.into()
        }
        Value::Text(text) => format!("_utf8mb4 x'{}'", hex::encode(text)),
        Value::Bytes(bytes) => format!("_binary x'{}'", hex::encode(bytes)),
        Value::Date(date) => format!("'{date}'"),
        Value::Time(time) => format!("'{time}'"),
        Value::DateTime(at) | Value::Timestamp(at) => format!("'{} {}'", at.date(), at.time()),
        other => return Err(Error::fatal(format!("a key cannot hold {other:?}"))),
    })
}

impl<'a> Select<'a> {
    pub(super) fn new(catalog: &'a Catalog, schema: &'a TableSchema) -> Result<Self> {
        let unknown = || {
            Error::fatal("its definition is unknown, since its DDL could not be followed")
                .with_hint("change one of its rows, or exclude the table and then include it again")
        };
        Ok(Self {
            schema,
            types: catalog.column_types(&TableName::of(schema)).ok_or_else(unknown)?,
            omitted: Vec::new(),
        })
    }

    pub(super) fn omitting(self, is_omitted: impl Fn(usize) -> bool) -> Self {
        let is_omitted =
            |at: &usize| self.schema.columns()[*at].is_placeholder() || is_omitted(*at);
        Self { omitted: (0..self.types.len()).filter(is_omitted).collect(), ..self }
    }

    pub(super) fn table(&self) -> String {
        TableName::of(self.schema).quoted()
    }

    fn column(&self, index: usize) -> String {
        identifier(self.schema.columns()[index].name())
    }

    /// An ENUM and a SET are ordered by their numbers, which also tell labels that look alike apart.
    fn value(&self, index: usize) -> String {
        match self.types[index].kind {
            _ if self.omitted.contains(&index) => "NULL".into(),
            Kind::Enum | Kind::Set => format!("CAST({} AS UNSIGNED)", self.column(index)),
            _ => self.sortable(index),
        }
    }

    fn sortable(&self, index: usize) -> String {
        match self.types[index].kind {
            Kind::Geometry(_) => format!("CAST({} AS BINARY)", self.column(index)),
            _ => self.column(index),
        }
    }

    fn key_list(&self, each: impl Fn(usize) -> String, separator: &str) -> String {
        self.schema.key().iter().copied().map(each).collect::<Vec<_>>().join(separator)
    }

    /// By name, since `*` leaves out invisible columns.
    fn values(&self) -> String {
        (0..self.types.len()).map(|index| self.value(index)).collect::<Vec<_>>().join(", ")
    }

    pub(super) fn rows(&self, scope: &Scope) -> Result<String> {
        Ok(format!("SELECT {} {}", self.values(), self.from(scope, "")?))
    }

    /// It waits for the writer of each row in the scope, and keeps no lock since no row matches.
    /// With fewer columns it could go by a secondary index, and miss the writers of the others.
    pub(super) fn waiting(&self, scope: &Scope) -> Result<String> {
        let (values, table, filter) = (self.values(), self.table(), self.filter(scope)?);
        let indexes = if self.schema.key().is_empty() { "USE INDEX ()" } else { "" };
        Ok(format!(
            "SELECT {values} FROM {table} {indexes} WHERE ({filter}) AND RAND() < 0 LOCK IN SHARE MODE"
        ))
    }

    /// The key so many rows into a range, or else its last.
    pub(super) fn key_at(&self, scope: &Scope, offset: Option<usize>) -> Result<String> {
        let Scope::Range { after, through, .. } = scope.clone() else {
            return Err(Error::fatal("only a range can be split"));
        };
        let direction = if offset.is_some() { "" } else { " DESC" };
        let from = self.from(&Scope::Range { after, through, limit: 1 }, direction)?;
        let key = self.key_list(|index| self.value(index), ", ");
        Ok(format!("SELECT {key} {from} OFFSET {}", offset.unwrap_or(0)))
    }

    fn from(&self, scope: &Scope, direction: &str) -> Result<String> {
        let from = format!("FROM {} WHERE {}", self.table(), self.filter(scope)?);
        let Scope::Range { limit, .. } = scope else { return Ok(from) };
        let order = self.key_list(|index| self.sortable(index) + direction, ", ");
        Ok(format!("{from} ORDER BY {order} LIMIT {limit}"))
    }

    fn filter(&self, scope: &Scope) -> Result<String> {
        match scope {
            Scope::Whole => Ok("TRUE".into()),
            Scope::Keys(keys) => {
                let equal = |key: &String| {
                    let pairs = self.schema.key().iter().zip(self.literals(key)?);
                    let each = pairs.map(|(at, value)| match self.types[*at].kind {
                        // An index finds only one of the members that show as empty.
                        Kind::Enum | Kind::Set if value.ends_with("''") => {
                            format!("CONCAT({}) = ''", self.column(*at))
                        }
                        _ => format!("{} = {value}", self.sortable(*at)),
                    });
                    Ok(each.collect::<Vec<_>>().join(" AND "))
                };
                Ok(keys.iter().map(equal).collect::<Result<Vec<_>>>()?.join(" OR "))
            }
            Scope::Range { after, through, .. } => Ok(format!(
                "({}) AND ({})",
                self.beyond(after, ">", ">")?,
                self.beyond(through, "<", "<=")?
            )),
            other => Err(Error::fatal(format!("cannot read {other:?}"))),
        }
    }

    pub(super) fn literals(&self, key: &str) -> Result<Vec<String>> {
        let literals = Some(FORMAT.read::<Vec<String>>(key)?);
        let whole = literals.filter(|literals| literals.len() == self.schema.key().len());
        whole.ok_or_else(|| Error::fatal("a stored key does not fit the table"))
    }

    /// Spelled out, since the server uses no index for a comparison of rows.
    fn beyond(&self, bound: &Option<String>, strict: &str, last: &str) -> Result<String> {
        let Some(bound) = bound else { return Ok("TRUE".into()) };
        let (mut equal, mut terms, key) = (String::new(), Vec::new(), self.schema.key());
        for (index, value) in key.iter().zip(self.literals(bound)?) {
            let operator = if terms.len() + 1 == key.len() { last } else { strict };
            terms.push(format!("{equal}{}", self.compare(*index, operator, &value)));
            equal += &format!("{} AND ", self.compare(*index, "=", &value));
        }
        Ok(terms.join(" OR "))
    }

    fn compare(&self, index: usize, operator: &str, value: &str) -> String {
        let of = self.types[index];
        // An index on an ENUM serves only equality, and not with its invalid member.
        let members = match (of.kind, operator, value.parse::<usize>()) {
            (Kind::Enum, ">", Ok(number)) => number.saturating_add(1)..=of.labels.len(),
            (Kind::Enum, "=", Ok(number @ 1..)) => number..=number,
            _ => return format!("{} {operator} {value}", self.value(index)),
        };
        let members: Vec<_> = members.map(|number| number.to_string()).collect();
        match members.is_empty() {
            true => "FALSE".into(),
            false => format!("{} IN ({})", self.column(index), members.join(", ")),
        }
    }

    /// From a selected row, in which the key's columns are at these `places`.
    pub(super) fn bound(
        &self,
        result_columns: &[ResultColumn],
        row: &[u8],
        places: &[usize],
    ) -> Result<String> {
        let fields = fields(result_columns, row)?.collect::<Result<Vec<_>>>()?;
        store(self.schema.key().iter().zip(places).map(|(index, place)| {
            let field = *fields.get(*place).ok_or_else(|| malformed("a row lacks its key"))?;
            let (of, Value::Bytes(bytes)) = (self.types[*index], field) else {
                return literal(field);
            };
            match (of.kind, &of.charset) {
                // Not every text survives a trip through Unicode.
                (_, Some(charset)) => Ok(format!("_{charset} x'{}'", hex::encode(bytes))),
                (Kind::Decimal, _) => literal(Value::Decimal(utf8(bytes)?)),
                (Kind::Bit, _) => literal(Value::UInt(Reader::new(bytes).big(bytes.len())?)),
                (Kind::Uuid | Kind::Inet4 | Kind::Inet6, _) => literal(Value::Text(utf8(bytes)?)),
                _ => literal(field),
            }
        }))
    }
}
