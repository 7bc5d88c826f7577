//! A table as its table map describes it.

use super::{
    ColumnType, Index, IndexKind, Kind, Part,
    definition::{Column, Definition},
};
use crate::{
    binlog::{LoggedColumn, Storage, TableLayout},
    values::Encodings,
};

const HASH: Storage = Storage::Integer { bytes: 8 };
const HASH_NAME: &str = "DB_ROW_HASH_";

pub(super) struct LoggedTable<'a> {
    pub(super) layout: &'a TableLayout,
    pub(super) is_mariadb: bool,
    pub(super) encodings: &'a Encodings,
}

impl LoggedTable<'_> {
    pub(super) fn is_full(&self) -> bool {
        self.layout.columns.iter().all(|column| column.name.is_some())
    }

    /// How many of the last columns may be MariaDB's hidden hashes.
    fn hashes(&self) -> usize {
        let is_hash = |column: &&LoggedColumn| {
            self.is_mariadb
                && column.storage == HASH
                && column.name.as_ref().is_none_or(|name| name.starts_with(HASH_NAME))
        };
        self.layout.columns.iter().rev().take_while(is_hash).count()
    }

    /// The definition with as many trailing placeholders as the map needs, if it then agrees.
    pub(super) fn fitted(&self, definition: &Definition) -> Option<Definition> {
        let width = self.layout.columns.len() - if self.is_full() { self.hashes() } else { 0 };
        let resized = definition.has_placeholders().then(|| definition.resized(width));
        resized.filter(|it| self.difference(it).is_none())
    }

    /// The first way in which it disagrees with a definition.
    pub(super) fn difference(&self, definition: &Definition) -> Option<String> {
        let (logged, stored) = (&self.layout.columns, &definition.columns);
        let hashes = match self.is_full() {
            true => self.hashes(),
            false => self.hashes().min(definition.possible_hashes(self.encodings)),
        };
        if !(stored.len()..=stored.len() + hashes).contains(&logged.len()) {
            return Some(format!(
                "it has {} columns in the log and {} in the stored schema",
                logged.len(),
                stored.len()
            ));
        }
        let mut described = stored.iter().zip(logged).filter(|(it, _)| !it.is_placeholder);
        let different = described.find_map(|(column, logged)| {
            let (Column { name, column_type, .. }, found) =
                (column, self.column_difference(column, logged)?);
            Some(format!("column {name} is stored as {column_type}, and has {found} in the log"))
        });
        different.or_else(|| {
            (!self.has_key_of(definition)).then(|| "it has another key in the log".into())
        })
    }

    /// The log has a unique key only where the server treats it as the primary one.
    fn has_key_of(&self, definition: &Definition) -> bool {
        match &*self.layout.key {
            [] => {
                !self.is_full() || definition.indexes.iter().all(|it| it.kind != IndexKind::Primary)
            }
            key => definition.key() == key,
        }
    }

    fn column_difference(&self, column: &Column, logged: &LoggedColumn) -> Option<String> {
        let stored = &column.column_type;
        let charset = logged.collation.and_then(|id| self.encodings.of_collation(id));
        Some(match logged {
            LoggedColumn { name: Some(name), .. } if *name != column.name => {
                format!("the name {name}")
            }
            _ if logged.storage != self.storage_of(stored) => {
                format!("another type, {:?}", logged.storage)
            }
            _ if logged.nullable != column.nullable => "another nullability".into(),
            _ if stored.kind.is_number() && logged.unsigned == Some(!stored.unsigned) => {
                "another signedness".into()
            }
            _ if stored.kind.is_string()
                && charset
                    .is_some_and(|it| it != stored.charset.as_deref().unwrap_or("binary")) =>
            {
                "another character set".into()
            }
            _ if self.labels(logged).is_some_and(|labels| labels != stored.labels) => {
                "other labels".into()
            }
            _ => return None,
        })
    }

    /// MariaDB stores a vector as a VARBINARY of its floats.
    fn storage_of(&self, stored: &ColumnType) -> Storage {
        match stored.kind {
            Kind::Vector if self.is_mariadb => {
                let bytes = u64::from(stored.length) * size_of::<f32>() as u64;
                Storage::VarChar { max_bytes: bytes.try_into().unwrap_or(u16::MAX) }
            }
            _ => stored.storage(self.encodings),
        }
    }

    fn labels(&self, logged: &LoggedColumn) -> Option<Vec<String>> {
        let charset = self.encodings.of_collation(logged.collation?)?;
        let label = |bytes: &Vec<u8>| match charset {
            "binary" => Some(bytes.iter().copied().map(char::from).collect()),
            _ => self.encodings.get(charset)?.decode(bytes, &mut String::new()).map(String::from),
        };
        logged.labels.as_ref()?.iter().map(label).collect()
    }

    /// All that full metadata says. Columns that agree with `last` keep its defaults.
    pub(super) fn definition(&self, last: Option<&Definition>) -> Option<Definition> {
        let column = |logged: &LoggedColumn| {
            let name = logged.name.clone()?;
            let mut earlier = last.into_iter().flat_map(|last| &last.columns);
            match earlier.find(|column| self.column_difference(column, logged).is_none()) {
                Some(same) => Some(same.clone()),
                None => Some(Column::new(name, self.column_type(logged)?, logged.nullable)),
            }
        };
        let visible = &self.layout.columns[..self.layout.columns.len() - self.hashes()];
        let columns: Vec<_> = visible.iter().map(column).collect::<Option<_>>()?;
        let part =
            |at: &usize| Some(Part { column: Some(columns.get(*at)?.name.clone()), prefix: None });
        let parts: Vec<_> = self.layout.key.iter().map(part).collect::<Option<_>>()?;
        let key =
            Index { name: Index::PRIMARY.into(), kind: IndexKind::Primary, parts, is_hash: false };
        let indexes = [key].into_iter().filter(|key| !key.parts.is_empty()).collect();
        self.is_full().then_some(Definition { columns, indexes, ..Definition::default() })
    }

    fn column_type(&self, logged: &LoggedColumn) -> Option<ColumnType> {
        let charset = logged.collation.and_then(|id| self.encodings.of_collation(id));
        let characters = |bytes: u16| u32::from(bytes) / self.encodings.longest(charset) as u32;
        let (kind, length) = match logged.storage {
            Storage::Integer { bytes } => (Kind::Integer(bytes), 0),
            Storage::Float => (Kind::Float, 0),
            Storage::Double => (Kind::Double, 0),
            Storage::Decimal { precision, .. } => (Kind::Decimal, precision.into()),
            Storage::Bit { bits } => (Kind::Bit, bits.into()),
            Storage::Year => (Kind::Year, 0),
            Storage::Date => (Kind::Date, 0),
            Storage::Time { digits } => (Kind::Time, digits.into()),
            Storage::DateTime { digits } => (Kind::DateTime, digits.into()),
            Storage::Timestamp { digits } => (Kind::Timestamp, digits.into()),
            Storage::Char { max_bytes } => (Kind::Char, characters(max_bytes)),
            Storage::VarChar { max_bytes } => (Kind::VarChar, characters(max_bytes)),
            Storage::CompressedVarChar { max_bytes } => {
                (Kind::VarChar, characters(max_bytes.checked_sub(1)?))
            }
            Storage::Blob { length_bytes } | Storage::CompressedBlob { length_bytes } => {
                (Kind::Blob(length_bytes), 0)
            }
            Storage::Enum { .. } => (Kind::Enum, 0),
            Storage::Set { .. } => (Kind::Set, 0),
            Storage::Json => (Kind::Json, 0),
            Storage::Geometry => (Kind::Geometry(logged.detail.try_into().ok()?), 0),
            Storage::Vector => (Kind::Vector, logged.detail),
        };
        let mut column_type = ColumnType {
            length,
            unsigned: kind.is_number() && logged.unsigned?,
            compressed: logged.storage.is_compressed(),
            ..ColumnType::of(kind)
        };
        if let Storage::Decimal { scale, .. } = logged.storage {
            column_type.scale = scale;
        }
        if kind.is_string() {
            column_type.charset = Some(charset?).filter(|it| *it != "binary").map(String::from);
        }
        if let Kind::Enum | Kind::Set = kind {
            column_type.labels = self.labels(logged)?;
        }
        Some(column_type)
    }
}
