//! Seeded writes and DDL, on tables of each kind.

use fastrand::Rng;

use crate::{Dialect, Mirror};

/// `placed` is sorted and partitioned by columns that change.
pub const OVERRIDES: &str =
    "[[sinks.tables]]\nmatch = '$db.placed'\norder_by = 'n'\npartition_by = 'n % 2'\n";

const IMAGES: [&str; 2] = ["FULL", "MINIMAL"];

#[derive(Clone, Copy, Debug)]
pub enum Ddl {
    AddWithDefault,
    AddNullable,
    DropColumn,
    RenameColumn,
    SwapColumns,
    Widen,
    Retype,
    WidenKey,
    RenameTable,
    SwapTables,
    Truncate,
    Recreate,
    AlterKeyless,
    TruncateKeyless,
}

pub struct Mix {
    random: Rng,
    names: u32,
}

impl Mix {
    pub async fn create(mirror: &mut Mirror, seed: u64) -> Self {
        let mut mix = Self { random: Rng::with_seed(seed), names: 0 };
        for table in ["a", "b", "placed"] {
            create(mirror, table).await;
        }
        let whole_rows = mirror.either("DO 0", "ALTER TABLE bag REPLICA IDENTITY FULL");
        mirror.each(&["CREATE TABLE bag (id int, n int)", whole_rows]).await;
        mix.write(mirror, 60).await;
        mix
    }

    /// One of each.
    pub fn shuffled_ddl(&mut self) -> [Ddl; 14] {
        use Ddl::*;
        let mut all = [
            AddWithDefault,
            AddNullable,
            DropColumn,
            RenameColumn,
            SwapColumns,
            Widen,
            Retype,
            WidenKey,
            RenameTable,
            SwapTables,
            Truncate,
            Recreate,
            AlterKeyless,
            TruncateKeyless,
        ];
        self.random.shuffle(&mut all);
        all
    }

    pub async fn write(&mut self, mirror: &mut Mirror, transactions: usize) {
        for _ in 0..transactions {
            let table = self.random.choice(["a", "b", "placed"]).unwrap();
            let columns = spare_columns(mirror, table).await;
            let image = self.random.choice(IMAGES).unwrap();
            let mut sql =
                mirror.either(&format!("SET binlog_row_image = {image};"), "").to_string()
                    + "BEGIN;";
            for _ in 0..self.random.u8(1..5) {
                sql += &self.statement(mirror.dialect, table, &columns);
            }
            mirror.session.execute(&(sql + "COMMIT")).await;
        }
    }

    fn statement(&mut self, dialect: Dialect, table: &str, columns: &[String]) -> String {
        let random = &mut self.random;
        let (id, other, n) = (random.u8(..24), random.u8(..24), random.u8(..100));
        let column = random.choice(columns).unwrap();
        let (small, delete) = (id % 3, format!("DELETE FROM {table} WHERE id = {other};"));
        let one = match dialect {
            Dialect::MySql => format!("id = {small} LIMIT 1"),
            Dialect::Postgres => {
                format!("ctid = (SELECT ctid FROM bag WHERE id = {small} LIMIT 1)")
            }
        };
        match random.u8(..14) {
            0..4 => format!(
                "{delete} INSERT INTO {table} (id, n, big, {column}) VALUES ({other}, {n}, REPEAT('{n}é', 1500), {id});"
            ),
            4..6 => {
                format!("UPDATE {table} SET {column} = {n} WHERE id BETWEEN {id} AND {id} + 3;")
            }
            6..8 => format!("UPDATE {table} SET n = n + 1 WHERE id BETWEEN {id} AND {id} + 3;"),
            8 => format!("{delete} UPDATE {table} SET id = {other} WHERE id = {id};"),
            9 => delete,
            10 | 11 => format!("INSERT INTO bag (id, n) VALUES ({small}, 0), ({small}, 0);"),
            12 => format!("UPDATE bag SET n = 1 - n WHERE {one};"),
            _ => format!("DELETE FROM bag WHERE {one};"),
        }
    }

    pub async fn alter(&mut self, mirror: &mut Mirror, ddl: Ddl) {
        let table = self.random.choice(["a", "b"]).unwrap();
        let mut columns = spare_columns(mirror, table).await;
        self.random.shuffle(&mut columns);
        self.names += 1;
        let (new, x, y) = (format!("c{}", self.names), &columns[0], &columns[1]);
        let is_mysql = mirror.dialect == Dialect::MySql;
        let alter = |clause: String| format!("ALTER TABLE {table} {clause};");
        let retype = |column: &str, to: &str| match is_mysql {
            true => alter(format!("MODIFY {column} {to}")),
            false => alter(format!("ALTER {column} TYPE {to} USING {column}::{to}")),
        };
        let rename = |old: &str, new: &str| format!("RENAME COLUMN {old} TO {new}");
        let sql = match ddl {
            Ddl::AddWithDefault => alter(format!("ADD {new} decimal(6,2) NOT NULL DEFAULT 1.25")),
            Ddl::AddNullable => alter(format!("ADD {new} int")),
            Ddl::DropColumn if columns.len() > 2 => alter(format!("DROP {x}")),
            Ddl::DropColumn => alter(format!("DROP {x}, ADD {new} int")),
            Ddl::RenameColumn => alter(rename(x, &new)),
            Ddl::SwapColumns if is_mysql => alter(format!("{}, {}", rename(x, y), rename(y, x))),
            Ddl::SwapColumns => {
                [rename(x, &new), rename(y, x), rename(&new, y)].map(alter).concat()
            }
            Ddl::Widen => retype("n", "bigint"),
            Ddl::Retype => retype(x, "varchar(30)"),
            Ddl::WidenKey => retype("id", "bigint"),
            Ddl::RenameTable => alter(format!("RENAME TO old_{new}")),
            Ddl::SwapTables if is_mysql => "RENAME TABLE a TO c, b TO a, c TO b".into(),
            Ddl::SwapTables => {
                "ALTER TABLE a RENAME TO c; ALTER TABLE b RENAME TO a; ALTER TABLE c RENAME TO b"
                    .into()
            }
            Ddl::Truncate => format!("TRUNCATE {table}"),
            Ddl::Recreate => format!("DROP TABLE {table}"),
            Ddl::AlterKeyless => format!("ALTER TABLE bag ADD {new} int DEFAULT 5"),
            Ddl::TruncateKeyless => "TRUNCATE bag".into(),
        };
        mirror.each(&[&sql]).await;
        if let Ddl::RenameTable | Ddl::Recreate = ddl {
            create(mirror, table).await;
        }
    }
}

/// Postgres leaves `big` out of updates.
async fn create(mirror: &mut Mirror, table: &str) {
    let columns = "id int PRIMARY KEY, n int NOT NULL, big text, cx int, cy int, cz varchar(9)";
    let external = format!("ALTER TABLE {table} ALTER big SET STORAGE EXTERNAL");
    mirror
        .each(&[&format!("CREATE TABLE {table} ({columns}); {}", mirror.either("", &external))])
        .await;
}

/// Each takes a small number.
async fn spare_columns(mirror: &mut Mirror, table: &str) -> Vec<String> {
    let sql = format!(
        "SELECT column_name FROM information_schema.columns WHERE table_schema = '{}' \
         AND table_name = '{table}' AND column_name LIKE 'c%' ORDER BY ordinal_position",
        mirror.name
    );
    mirror.session.texts(&sql).await
}
