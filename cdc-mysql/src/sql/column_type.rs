//! A type in any of its spellings.

use super::{Literal, Parser, Unreadable, mode, parser::Parsed};
use crate::schema::{GEOMETRY_TYPES, Kind};

/// A type as written. Its size can depend on a character set that the table supplies.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DeclaredType {
    pub(crate) kind: Kind,
    pub(crate) length: Option<u32>,
    pub(crate) scale: Option<u8>,
    pub(crate) labels: Vec<Literal>,
    pub(crate) unsigned: bool,
    pub(crate) zerofill: bool,
    pub(crate) compressed: bool,
    /// It may be `binary`.
    pub(crate) charset: Option<String>,
}

const BINARY: Option<&str> = Some("binary");
const NATIONAL: Option<&str> = Some("utf8mb3");

/// Longer spellings come before those that they start with.
const SPELLINGS: &[(&str, Kind, Option<&str>)] = &[
    ("TINYINT|INT1", Kind::Integer(1), None),
    ("SMALLINT|INT2", Kind::Integer(2), None),
    ("MEDIUMINT|MIDDLEINT|INT3", Kind::Integer(3), None),
    ("INT|INTEGER|INT4", Kind::Integer(4), None),
    ("BIGINT|INT8", Kind::Integer(8), None),
    ("FLOAT|FLOAT4", Kind::Float, None),
    ("DOUBLE|FLOAT8 PRECISION", Kind::Double, None),
    ("DOUBLE|FLOAT8|REAL", Kind::Double, None),
    ("DECIMAL|DEC|NUMERIC|FIXED", Kind::Decimal, None),
    ("BIT", Kind::Bit, None),
    ("YEAR|SQL_TSI_YEAR", Kind::Year, None),
    ("DATE", Kind::Date, None),
    ("TIME", Kind::Time, None),
    ("DATETIME", Kind::DateTime, None),
    ("TIMESTAMP", Kind::Timestamp, None),
    ("NATIONAL CHAR|CHARACTER VARYING", Kind::VarChar, NATIONAL),
    ("NATIONAL|NCHAR VARCHAR|VARCHARACTER|VARYING", Kind::VarChar, NATIONAL),
    ("NVARCHAR", Kind::VarChar, NATIONAL),
    ("NATIONAL CHAR|CHARACTER", Kind::Char, NATIONAL),
    ("NCHAR", Kind::Char, NATIONAL),
    ("CHAR|CHARACTER VARYING", Kind::VarChar, None),
    ("VARCHAR|VARCHARACTER", Kind::VarChar, None),
    ("CHAR|CHARACTER", Kind::Char, None),
    ("BINARY", Kind::Char, BINARY),
    ("VARBINARY", Kind::VarChar, BINARY),
    ("TINYBLOB", Kind::Blob(1), BINARY),
    ("BLOB", Kind::Blob(2), BINARY),
    ("MEDIUMBLOB", Kind::Blob(3), BINARY),
    ("LONGBLOB", Kind::Blob(4), BINARY),
    ("LONG VARBINARY", Kind::Blob(3), BINARY),
    ("LONG CHAR|CHARACTER VARYING", Kind::Blob(3), None),
    ("LONG VARCHAR|VARCHARACTER", Kind::Blob(3), None),
    ("TINYTEXT", Kind::Blob(1), None),
    ("TEXT", Kind::Blob(2), None),
    ("MEDIUMTEXT|LONG", Kind::Blob(3), None),
    ("LONGTEXT", Kind::Blob(4), None),
    ("ENUM", Kind::Enum, None),
    ("SET", Kind::Set, None),
    ("JSON", Kind::Json, None),
    ("GEOMCOLLECTION", Kind::Geometry(7), None),
    ("VECTOR", Kind::Vector, None),
    ("UUID", Kind::Uuid, None),
    ("INET4", Kind::Inet4, None),
    ("INET6", Kind::Inet6, None),
];

/// The name that every server knows it by.
pub(crate) fn canonical_charset(name: &str) -> String {
    match name.to_ascii_lowercase() {
        name if name == "utf8" => "utf8mb3".into(),
        name => name,
    }
}

impl DeclaredType {
    pub(super) fn of(kind: Kind, charset: Option<&str>) -> Self {
        Self {
            kind,
            length: None,
            scale: None,
            labels: Vec::new(),
            unsigned: false,
            zerofill: false,
            compressed: false,
            charset: charset.map(String::from),
        }
    }
}

impl Parser<'_> {
    pub(crate) fn column_type(&mut self) -> Parsed<DeclaredType> {
        let dialect = self.dialect();
        if dialect.has(mode::MAXDB) || (dialect.is_mariadb && dialect.has(mode::ORACLE)) {
            return Err(Unreadable("its sql_mode gives types other meanings".into()));
        }
        let mut declared = self.type_name()?;
        if self.accept("(") {
            if let Kind::Enum | Kind::Set = declared.kind {
                declared.labels =
                    self.list(|it| it.literal().map_or_else(|| it.unreadable(), Ok))?;
            } else {
                let sizes = self.list(Self::size)?;
                declared.length = Some(sizes[0]);
                declared.scale = sizes.get(1).map(|scale| (*scale).try_into().unwrap_or(u8::MAX));
            }
        }
        while self.type_attribute(&mut declared) {}
        Ok(declared)
    }

    fn type_name(&mut self) -> Parsed<DeclaredType> {
        if self.accept("BOOL|BOOLEAN") {
            return Ok(DeclaredType {
                length: Some(1),
                ..DeclaredType::of(Kind::Integer(1), None)
            });
        }
        if self.dialect().has(mode::REAL_AS_FLOAT) && self.accept("REAL") {
            return Ok(DeclaredType::of(Kind::Float, None));
        }
        if self.dialect().is_mariadb && self.accept("JSON") {
            return Ok(DeclaredType::of(Kind::Blob(4), Some("utf8mb4")));
        }
        let shapes =
            (0..).zip(GEOMETRY_TYPES).map(|(index, name)| (name, Kind::Geometry(index), None));
        match SPELLINGS.iter().copied().chain(shapes).find(|(phrase, ..)| self.accept(phrase)) {
            Some((_, kind, charset)) => Ok(DeclaredType::of(kind, charset)),
            None => self.unreadable(),
        }
    }

    fn size(&mut self) -> Parsed<u32> {
        let size = self.attempt(|it| it.tokens.number()?.split('.').next()?.parse().ok());
        size.map_or_else(|| self.unreadable(), Ok)
    }

    /// Returns whether there was one. Some may also stand among the column's attributes.
    pub(super) fn type_attribute(&mut self, declared: &mut DeclaredType) -> bool {
        let shorthands = [("ASCII", "latin1"), ("UNICODE", "ucs2"), ("BYTE", "binary")];
        if self.accept("UNSIGNED") {
            declared.unsigned = true;
        } else if self.accept("ZEROFILL") {
            (declared.unsigned, declared.zerofill) = (true, true);
        } else if self.accept("COMPRESSED") {
            declared.compressed = true;
            self.accept("= ZLIB");
        } else if let Some((_, charset)) = shorthands.iter().find(|(word, _)| self.accept(word)) {
            declared.charset = Some(charset.to_string());
        } else if !self.charset_option(&mut declared.charset) {
            return self.accept("SIGNED|BINARY");
        }
        true
    }

    /// Takes `CHARACTER SET x` or `COLLATE x`, and returns whether there was one. It writes
    /// `default` for the character set of that name.
    pub(super) fn charset_option(&mut self, charset: &mut Option<String>) -> bool {
        let is_collation = self.accept("COLLATE");
        if !(is_collation || self.accept("CHARSET") || self.accept("CHAR|CHARACTER SET")) {
            return false;
        }
        self.accept("=");
        let name = self.name().unwrap_or_default();
        // A collation starts with its character set, apart from MariaDB's that go with several.
        match canonical_charset(name.split('_').next().unwrap_or_default()) {
            name if is_collation && (name == "default" || name.starts_with("uca")) => {}
            name => *charset = Some(name),
        }
        true
    }
}
