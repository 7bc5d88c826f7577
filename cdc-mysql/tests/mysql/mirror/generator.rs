//! Random statements in many spellings. The server decides which of them are valid.

use cdc_testkit::{MySql, Server, Session, Version};
use fastrand::Rng;

use super::oracle::{Column, Table, Tables, quoted};

/// Those that start with `t` are captured.
const TABLES: &str = "t1|t2|t3|_s1|_s2";
const NAMES: &str = "a|b|c|d|e|F|é|x y|q`q|1z|comment|period|text|first";
const CHARSETS: &str = "latin1|utf8mb4|utf8|gbk|utf16";

/// Spellings of a type, its defaults, and whether it has a character set.
const TYPES: &[(&str, &str, bool)] = &[
    (
        "int|INTEGER(7)|tinyint|bool|tinyint(1) unsigned|smallint signed|middleint|bigint \
         unsigned|int8|int(4) zerofill|mediumint zerofill|serial",
        "0|7|'12'|+ 3|-1|TRUE|2.5|0x41|b'11'|'007'",
        false,
    ),
    (
        "decimal|dec(5)|numeric(8,2)|fixed(12,2) unsigned|decimal(9,4) zerofill",
        "0|1.005|'3.1'|-.5|1e2",
        false,
    ),
    (
        "float|float(30)|float(10)|real|double precision|float8 unsigned|double(9,3)|float(7,2)",
        "0|1.5|-2.25e1|'0.125'",
        false,
    ),
    ("bit|bit(9)|bit(64)", "0|1|b'1'|0b101|x'01'", false),
    ("year|year(4)", "0|'0'|69|'70'|2024|'0000'", false),
    ("date", "'2024-02-29'|'24-1-2'|20240102|'0000-00-00'|DATE '2001-02-03'", false),
    ("time|time(3)", "0|'-838:00:01'|'1 2:3:4.5'|123456", false),
    (
        "datetime|datetime(2)|datetime(6)",
        "0|'2024-01-02'|'2024-01-02 03:04:05.678'|CURRENT_TIMESTAMP|now(6)",
        false,
    ),
    (
        "timestamp|timestamp(3)|timestamp ON UPDATE CURRENT_TIMESTAMP",
        "0|'2024-01-02 03:04:05'|CURRENT_TIMESTAMP|LOCALTIME()",
        false,
    ),
    (
        "char|char(5)|character(70)|varchar(5)|char varying(70)|varchar(300)|varchar(9) binary",
        "''|'a '|'é'|'it''s'|'a' 'b'|_latin1 x'e9'|N'n'|12|'\\n'|'😀'|0x61",
        true,
    ),
    (
        "nchar(4)|national varchar(8)|nvarchar(6)|char(3) ascii|varchar(4) unicode|char(4) byte",
        "''|'a'",
        false,
    ),
    (
        "tinytext|text|text(70)|text(20000)|mediumtext|long|long varchar|longtext|varchar(70000)",
        "NULL",
        true,
    ),
    (
        "binary|binary(4)|varbinary(9)|varchar(6) CHARACTER SET binary",
        "''|'a'|'é'|x'ff00'|0x00",
        false,
    ),
    ("tinyblob|blob|blob(300)|blob(70000)|long varbinary|longblob", "NULL", false),
    (
        "enum('a','b')|enum('a','b','c')|enum('b \
         ','a','it''s')|enum('a','é','x,y','\\\\')|enum(x'61','b')|enum('a','😀')",
        "'a'|'A'|'b'",
        true,
    ),
    (
        "set('a','b')|set('a','b','c')|set('c','b','a','d','e','f','g','h','é')",
        "''|'a'|'b,a'",
        true,
    ),
    ("json|point|geometry|geometrycollection", "NULL", false),
    (
        "uuid|inet6|inet4|vector(2)|text compressed|varchar(300) compressed",
        "NULL|'::1'|'1.2.3.4'",
        false,
    ),
];

const ATTRIBUTES: &str = "COMMENT 'a, b) NOT NULL'|/* NOT NULL */|/*!50000 NOT NULL */|/*!99999 \
                          NOT NULL */|/*M!100000 NOT NULL */|UNIQUE|UNIQUE KEY|PRIMARY \
                          KEY|KEY|AUTO_INCREMENT UNIQUE|INVISIBLE|CHECK (1 > 0)|COLUMN_FORMAT \
                          DYNAMIC|STORAGE DISK|-- NOT NULL\n|DEFAULT (1 + 2)";
const OPTIONS: &str = "ENGINE = InnoDB|ENGINE MyISAM|COMMENT 'CHARSET \
                       ucs2'|ROW_FORMAT=DYNAMIC|AUTO_INCREMENT = 5|DEFAULT CHARSET = \
                       latin1|CHARACTER SET gbk|COLLATE utf8_bin|DEFAULT COLLATE = \
                       utf8mb4_bin|STATS_PERSISTENT 0";
const SESSIONS: &str = "sql_mode = ''|sql_mode = 'STRICT_ALL_TABLES'|sql_mode = \
     'STRICT_TRANS_TABLES,ANSI_QUOTES,REAL_AS_FLOAT'|sql_mode = \
     'NO_BACKSLASH_ESCAPES'|explicit_defaults_for_timestamp = 0|explicit_defaults_for_timestamp = \
     1|time_zone = '+05:30'|time_zone = SYSTEM|NAMES latin1|NAMES utf8mb4|NAMES \
     utf8mb4|binlog_transaction_compression = ON|binlog_transaction_compression = \
     OFF|sql_generate_invisible_primary_key = ON|sql_generate_invisible_primary_key = OFF";

pub(super) struct Generator {
    session: Session,
    version: Version,
    database: String,
    random: Rng,
    is_latin1: bool,
}

impl Generator {
    pub(super) async fn new(server: &MySql, version: Version, database: &str, random: Rng) -> Self {
        let mut session = Session::to(&server.url_of(database)).await;
        // MySQL 9.6 can crash while it builds an index on several threads.
        if version == Version::V9 {
            session.execute("SET innodb_ddl_threads = 1, innodb_parallel_read_threads = 1").await;
        }
        Self { session, version, database: database.into(), random, is_latin1: false }
    }

    /// Runs statements until one succeeds, and returns that with the settings that preceded it.
    pub(super) async fn run_one(&mut self, tables: &Tables) -> String {
        let mut settings = String::new();
        loop {
            let is_setting = self.random.u8(..25) == 0;
            let sql = if is_setting {
                format!("SET {}", self.pick(SESSIONS))
            } else {
                self.statement(tables)
            };
            let bytes = match self.is_latin1 {
                true => sql.chars().map(|character| u8::try_from(character).ok()).collect(),
                false => Some(sql.clone().into_bytes()),
            };
            let Some(bytes) =
                bytes.filter(|_| !self.needs_the_server(&sql) && !self.upsets_the_server(&sql))
            else {
                continue;
            };
            match self.session.try_execute(bytes).await {
                Ok(()) if is_setting => {
                    self.is_latin1 =
                        sql.strip_prefix("SET NAMES ").map_or(self.is_latin1, |it| it == "latin1");
                    settings += &format!("{sql}; ");
                }
                Ok(()) => return settings + &sql,
                Err(error) => {
                    assert!(error.to_string().contains("Server error"), "{error} in {sql}")
                }
            }
        }
    }

    /// Whether its result cannot be known from the log.
    fn needs_the_server(&self, sql: &str) -> bool {
        let has = |words: &[&str]| words.iter().any(|word| sql.contains(word));
        (self.version == Version::V5_7 && has(&["'😀')"]))
            || (has(&["IF NOT EXISTS"]) && has(&["KEY", "UNIQUE", "serial"]))
            || (has(&["CONVERT"]) && has(&["MODIFY", "CHANGE"]) && has(&["text", "long", "blob"]))
    }

    /// MySQL 5.7 can lose the labels of a table in UTF-16, and later ones corrupt MyISAM rows that
    /// have BIT columns.
    fn upsets_the_server(&self, sql: &str) -> bool {
        match self.version {
            Version::V5_7 => {
                sql.contains("utf16") && (sql.contains("CONVERT") || sql.contains("DATABASE"))
            }
            Version::MariaDb => false,
            _ => sql.contains("MyISAM"),
        }
    }

    fn pick(&mut self, choices: &'static str) -> &'static str {
        self.random.choice(choices.split('|').collect::<Vec<_>>()).unwrap()
    }

    fn sometimes(&mut self, one_in: u8, choices: &'static str) -> &'static str {
        if self.random.u8(..one_in) == 0 { self.pick(choices) } else { "" }
    }

    fn several(&mut self, most: usize, mut item: impl FnMut(&mut Self) -> String) -> String {
        (0..self.random.usize(1..=most)).map(|_| item(self)).collect::<Vec<_>>().join(", ")
    }

    fn spelled(&mut self, name: &str) -> String {
        match self.random.u8(..12) {
            0 => format!("\"{name}\""),
            1 => quoted(&name.to_ascii_uppercase()),
            2..7 if name.chars().all(char::is_alphanumeric) => name.into(),
            _ => quoted(name),
        }
    }

    fn new_name(&mut self) -> String {
        let name = self.pick(NAMES);
        self.spelled(name)
    }

    fn any_column<'a>(&mut self, table: &'a Table) -> &'a Column {
        self.random.choice(&table.columns).unwrap()
    }

    fn old_name(&mut self, table: &Table) -> String {
        let column = self.any_column(table);
        self.spelled(&column.name)
    }

    fn table_name(&mut self) -> String {
        let name = self.pick(TABLES);
        if self.random.u8(..4) == 0 { format!("{} . `{name}`", self.database) } else { name.into() }
    }

    /// Mostly of the same family as `like`, so that values survive.
    fn definition(&mut self, like: Option<&Column>) -> String {
        let related =
            like.and_then(|it| TYPES.iter().find(|(names, ..)| names.contains(&*it.kind)));
        let (names, defaults, has_charset) =
            *related.filter(|_| self.random.u8(..5) > 0).or(self.random.choice(TYPES)).unwrap();
        let mut sql = self.pick(names).to_string();
        if has_charset && self.random.u8(..4) == 0 {
            sql += &match self.pick(CHARSETS) {
                charset if self.random.bool() => format!(" CHARACTER SET {charset}"),
                charset => format!(" COLLATE {charset}_bin"),
            };
        }
        if self.random.u8(..30) == 0 {
            return format!(
                "int {} AS (7) {}",
                self.sometimes(2, "GENERATED ALWAYS"),
                self.sometimes(2, "VIRTUAL|STORED")
            );
        }
        sql += self.sometimes(2, " NOT NULL| NOT NULL| NULL");
        if self.random.bool() {
            sql += &format!(" DEFAULT {}", self.pick(defaults));
        }
        let attribute = self.sometimes(4, ATTRIBUTES);
        // With such a default, MariaDB makes a later ALTER, reports failure and logs nothing.
        let is_safe = !(names.contains("point") && attribute.starts_with("DEFAULT"));
        if is_safe { format!("{sql} {attribute}") } else { sql }
    }

    fn placement(&mut self, table: &Table) -> String {
        match self.random.u8(..6) {
            // Whether a generated key stays first depends on more than is tracked.
            0 if !table.columns[0].name.eq_ignore_ascii_case("my_row_id") => "FIRST".into(),
            1 => format!("AFTER {}", self.old_name(table)),
            2 => format!("AFTER {}", self.new_name()),
            _ => String::new(),
        }
    }

    fn index(&mut self, mut column: impl FnMut(&mut Self) -> String) -> String {
        let kind = self.pick(
            "PRIMARY KEY|CONSTRAINT k PRIMARY KEY|UNIQUE|UNIQUE|UNIQUE KEY u|CONSTRAINT v \
             UNIQUE|UNIQUE INDEX USING BTREE|KEY|INDEX i",
        );
        let parts = self.several(2, |it| column(it) + it.sometimes(5, "(2)| DESC"));
        format!("{kind} ({parts}) {}", self.sometimes(8, "USING HASH|COMMENT 'x'"))
    }

    fn clause(&mut self, table: &Table) -> String {
        let (word, old) = (self.sometimes(2, "COLUMN"), self.any_column(table));
        let (name, if_exists) = (self.spelled(&old.name), self.sometimes(10, "IF EXISTS"));
        let index = self.random.choice(&table.indexes).map_or("u".into(), |name| quoted(name));
        match self.random.u8(..32) {
            0..6 => {
                let condition = self.sometimes(10, "IF NOT EXISTS");
                format!(
                    "ADD {word} {condition} {} {} {}",
                    self.new_name(),
                    self.definition(None),
                    self.placement(table)
                )
            }
            6 => format!(
                "ADD ({})",
                self.several(2, |it| format!("{} {}", it.new_name(), it.definition(None)))
            ),
            7..11 => format!("DROP {word} {if_exists} {name}"),
            11 => format!("DROP {word} IF EXISTS {}", self.new_name()),
            12..15 => format!(
                "MODIFY {word} {if_exists} {name} {} {}",
                self.definition(Some(old)),
                self.placement(table)
            ),
            15 | 16 => format!(
                "CHANGE {word} {name} {} {} {}",
                self.new_name(),
                self.definition(Some(old)),
                self.placement(table)
            ),
            17 | 18 => format!("RENAME COLUMN {name} TO {}", self.new_name()),
            19 => {
                let other = self.old_name(table);
                // In place, MySQL 8 can corrupt an index on either.
                format!(
                    "RENAME COLUMN {name} TO {other}, RENAME COLUMN {other} TO {name}, ALGORITHM \
                     = COPY"
                )
            }
            20 | 21 => {
                let defaults = TYPES
                    .iter()
                    .find(|(names, ..)| names.contains(&*old.kind))
                    .map_or("0", |it| it.1);
                format!("ALTER {word} {name} SET DEFAULT {}", self.pick(defaults))
            }
            22 => format!(
                "ALTER {word} {name} {}",
                self.pick("DROP DEFAULT|DROP DEFAULT|SET INVISIBLE")
            ),
            23..26 => format!("ADD {}", self.index(|it| it.old_name(table))),
            26 => format!("DROP {} {index}", self.pick("INDEX|KEY|CONSTRAINT")),
            27 => self
                .pick(
                    "DROP PRIMARY KEY|FORCE|ALGORITHM = COPY|DISABLE KEYS|ADD CHECK (2 > \
                     1)|CHARACTER SET DEFAULT",
                )
                .into(),
            28 => format!("RENAME INDEX {index} TO {}", self.pick("u|v|i|a")),
            // What that makes of labels that are not ASCII is for the server to say.
            29 if table.columns.iter().all(|it| !["enum", "set"].contains(&&*it.kind)) => {
                format!("CONVERT TO CHARACTER SET {}", self.pick(CHARSETS))
            }
            30 => format!("RENAME {} {}", self.sometimes(2, "TO|AS"), self.table_name()),
            _ => format!("{} {}", self.pick(OPTIONS), self.sometimes(3, OPTIONS)),
        }
    }

    fn create(&mut self, tables: &Tables) -> String {
        let start = self
            .pick("CREATE TABLE|CREATE TABLE|create table if not exists|CREATE OR REPLACE TABLE");
        let (name, model) = (self.table_name(), self.table_name());
        // Whether an uncaptured table existed before is not tracked.
        let start =
            if name.contains('_') && start.contains("exists") { "CREATE TABLE" } else { start };
        match self.random.u8(..6) {
            0 => format!("{start} {name} LIKE {model}"),
            1 => format!("{start} {name} (LIKE {model})"),
            // The log would hide such a label too.
            2 if !tables.is_empty() && !tables.values().any(Table::hides_a_label) => {
                format!("{start} {name} AS SELECT *, 1 AS {} FROM {model}", self.new_name())
            }
            _ => {
                let columns =
                    self.several(5, |it| format!("{} {}", it.new_name(), it.definition(None)));
                let index = if self.random.bool() {
                    format!(", {}", self.index(Self::new_name))
                } else {
                    String::new()
                };
                format!("{start} {name} ({columns}{index}) {}", self.sometimes(2, OPTIONS))
            }
        }
    }

    fn value(&mut self, column: &Column) -> &'static str {
        self.pick(match &*column.kind {
            _ if column.is_generated => "DEFAULT",
            "json" => "'[1, {\"a\": null}]'|'2'",
            "point" | "geometry" => "POINT(1, 2)",
            "geometrycollection" | "geomcollection" => "GEOMETRYCOLLECTION(POINT(1, 2))",
            "vector" => "STRING_TO_VECTOR('[1,2]')",
            "uuid" => {
                "'123e4567-e89b-12d3-a456-426655440000'|'00000000-0000-4000-8000-000000000100'"
            }
            "inet4" | "inet6" => "'1.2.3.4'|'1:0:2::'",
            "date" | "time" | "datetime" | "timestamp" => {
                "'2020-03-04 05:06:07.891'|'1999-12-31'|NULL|DEFAULT"
            }
            kind if kind.contains("char") || kind.contains("text") => {
                "'a'|'é  '|'12'|REPEAT('xé', 200)|NULL|DEFAULT"
            }
            _ => "1|2|3|-4|77.125|300|NULL|DEFAULT",
        })
    }

    fn statement(&mut self, tables: &Tables) -> String {
        let chosen = self.random.choice(tables.iter().collect::<Vec<_>>());
        let Some((name, table)) =
            chosen.filter(|_| self.random.usize(..3 * tables.len().pow(2) + 1) > 2)
        else {
            return self.create(tables);
        };
        match self.random.u8(..100) {
            0..50 => format!("ALTER TABLE {name} {}", self.several(3, |it| it.clause(table))),
            50..70 => format!("ALTER TABLE {name} {}", self.clause(table)),
            70..84 if table.rows.len() < 4 => {
                let names: Vec<_> = table.columns.iter().map(|it| quoted(&it.name)).collect();
                let values: Vec<_> = table.columns.iter().map(|it| self.value(it)).collect();
                format!(
                    "INSERT IGNORE INTO {name} ({}) VALUES ({})",
                    names.join(","),
                    values.join(",")
                )
            }
            70..88 => {
                let column = self.any_column(table);
                format!(
                    "UPDATE IGNORE {name} SET {} = {} LIMIT 2",
                    quoted(&column.name),
                    self.value(column)
                )
            }
            88 => format!(
                "{} {name}",
                self.pick("TRUNCATE|TRUNCATE TABLE|DELETE FROM|OPTIMIZE TABLE")
            ),
            89 => format!("DELETE FROM {name} LIMIT 1"),
            90 => format!("DROP TABLE IF EXISTS {name}{}", self.sometimes(3, ", missing| CASCADE")),
            91 => format!(
                "CREATE {} INDEX {} ON {name} ({})",
                self.sometimes(2, "UNIQUE"),
                self.pick("u|v|i"),
                self.old_name(table)
            ),
            92 => format!("DROP INDEX {} ON {name}", self.pick("u|v|i|`PRIMARY`")),
            93 => format!(
                "ALTER DATABASE {} CHARACTER SET {}",
                if self.random.bool() { self.database.clone() } else { String::new() },
                self.pick(CHARSETS)
            ),
            94 => format!("RENAME TABLE {name} TO {}", self.table_name()),
            95 | 96 => {
                let other = self.table_name();
                format!("RENAME TABLE {name} TO spare, {other} TO {name}, spare TO {other}")
            }
            _ => self.create(tables),
        }
    }
}
