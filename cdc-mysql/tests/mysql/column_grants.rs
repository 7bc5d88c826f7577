//! An account that may read only some columns.

use cdc_core::{Finding, PipelineBuilder, Result};
use cdc_mysql::MySqlSource;
use cdc_testkit::{
    Capture, MySql, Server, Session, TableCopy, Version,
    capture::{assert_fatal, catch_up},
    soon,
};
use cdc_transforms::{Columns, Rows};

struct Granted {
    capture: Capture<MySqlSource>,
    session: Session,
    copy: TableCopy,
    account: String,
}

impl Granted {
    /// The account may read `id` and `name` of the table `users`.
    async fn new(version: Version, database: &str, columns: &str) -> Self {
        let (server, account) = (MySql::shared_of(version), format!("{database}@'127.0.0.1'"));
        let mut session = server.database(database).await;
        session
            .execute(&format!(
                "CREATE TABLE users ({columns}); INSERT INTO users (id, name) VALUES (1, 'Ann'), (2, 'Bo');
                 DROP USER IF EXISTS {account}; CREATE USER {account};
                 GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {account};
                 GRANT SELECT (id, name) ON users TO {account}"
            ))
            .await;
        let source = MySqlSource::new(&server.url().replace("root", database)).unwrap();
        let capture = Capture::with_snapshots("test", source.tables([format!("{database}.users")]));
        Self { capture, session, copy: TableCopy::default(), account }
    }

    fn with(&self, columns: Columns) -> PipelineBuilder {
        self.capture.builder().transform(columns)
    }

    async fn run(&mut self, columns: Columns) -> Result<()> {
        let (batches, outcome) = catch_up(self.with(columns)).await;
        self.copy.apply(&batches);
        outcome
    }

    /// Asserts that the copy has these columns, with the server's values, and no others.
    async fn assert_copies(&mut self, columns: Columns, expected: &str) {
        self.run(columns).await.unwrap();
        assert_eq!(self.copy.columns("users").join(", "), expected);
        self.copy.assert_equals(&mut self.session, "users").await;
    }
}

fn keep() -> Columns {
    Columns::keep(["id", "name"])
}

async fn denied_columns_of_every_type_are_skipped(version: Version) {
    let columns = "a tinyint, id int PRIMARY KEY, b float, c double, d decimal(20, 5), e bit(9), \
        f year, g date, h time(3), i datetime(6), j timestamp(2) NULL, k char(4), l char(99), \
        m varchar(300), n blob, o enum('x'), p set('x'), q json, r point, name varchar(9), \
        s text, t int, UNIQUE (name, t)";
    let mut granted = Granted::new(version, "granted_types", columns).await;
    let findings = soon(granted.with(keep()).check()).await.unwrap();
    assert!(!findings.iter().any(Finding::is_error), "{findings:?}");
    granted.assert_copies(keep(), "id, name").await;
    let writes = "INSERT INTO users VALUES (1, 3, 1, 1, 1, 1, 2000, '2000-1-1', '1:1', NOW(), \
        NOW(), 'k', 'l', 'm', 'n', 'x', 'x', '[1]', POINT(1, 1), 'Cy', 's', 1);
        UPDATE users SET name = CONCAT(name, '!'); DELETE FROM users WHERE id = 1";
    granted.session.execute(writes).await;
    granted.assert_copies(keep(), "id, name").await;
    assert_eq!(granted.copy.reads, 2);
}
crate::on_each_version!(denied_columns_of_every_type_are_skipped);

async fn ddl_on_denied_columns_is_followed(version: Version) {
    let columns = "id int PRIMARY KEY, name varchar(9), secret text, other int";
    let mut granted = Granted::new(version, "granted_ddl", columns).await;
    granted.assert_copies(keep(), "id, name").await;
    let backlogs: [&[&str]; 4] = [
        &["ADD a int", "ADD b int AFTER secret", "DROP other", "CHANGE secret hidden varchar(9)"],
        &["ADD c varchar(9) DEFAULT 'c' AFTER id", "MODIFY name varchar(20)", "ADD d int FIRST"],
        &["MODIFY hidden varchar(20) DEFAULT 'hidden' AFTER id"],
        &["DROP hidden"],
    ];
    let mut ids = 10..;
    for backlog in backlogs {
        for (clause, id) in backlog.iter().zip(&mut ids) {
            let insert = format!("INSERT INTO users (id, name) VALUES ({id}, 'n{id}')");
            granted.session.each(&[&format!("ALTER TABLE users {clause}"), &insert]).await;
        }
        granted.assert_copies(keep(), "id, name").await;
        granted.capture.request_snapshot().await;
        granted.assert_copies(keep(), "id, name").await;
    }
}
crate::on_each_version!(ddl_on_denied_columns_is_followed);

#[tokio::test]
async fn a_drop_must_name_each_denied_column() {
    let columns = "id int PRIMARY KEY, secret text, name varchar(9), token text";
    let mut granted = Granted::new(Version::V8_4, "granted_drop", columns).await;
    let both = || Columns::drop(["secret", "token"]);
    granted.assert_copies(both(), "id, name").await;
    granted.session.execute("INSERT INTO users VALUES (3, 's', 'Cy', 't')").await;
    granted.assert_copies(both(), "id, name").await;

    granted.session.execute("ALTER TABLE users ADD age int; UPDATE users SET age = id").await;
    let refusal = granted.run(both()).await.unwrap_err();
    assert_fatal(refusal, "the account may not read some columns of granted_drop.users");
    granted.session.execute(&format!("GRANT SELECT (age) ON users TO {}", granted.account)).await;
    granted.assert_copies(both(), "id, name, age").await;
}

#[tokio::test]
async fn a_column_that_is_granted_later_is_added_and_filled() {
    let columns = "id int PRIMARY KEY, email text, name varchar(9), secret text";
    let mut granted = Granted::new(Version::V8_4, "granted_later", columns).await;
    granted.session.execute("UPDATE users SET email = CONCAT(name, '@'), secret = id").await;
    granted.assert_copies(keep(), "id, name").await;
    let more = || Columns::keep(["id", "name", "email"]);
    assert_fatal(granted.run(more()).await.unwrap_err(), "or the account may not read it");

    let account = granted.account.clone();
    granted.session.execute(&format!("GRANT SELECT (email) ON users TO {account}")).await;
    granted.assert_copies(more(), "id, email, name").await;
    granted.session.execute(&format!("GRANT SELECT ON users TO {account}")).await;
    granted.copy.apply(&granted.capture.batches().await);
    assert_eq!(granted.copy.columns("users"), ["id", "email", "name", "secret"]);
    granted.copy.assert_equals(&mut granted.session, "users").await;
}

#[tokio::test]
async fn a_pipeline_that_needs_a_denied_column_is_refused() {
    let columns = "id int PRIMARY KEY, name varchar(9), secret text";
    let granted = Granted::new(Version::V8_4, "granted_less", columns).await;
    let filter = Rows::matching("row.secret == 'x'").unwrap();
    let cases = [
        (granted.capture.builder(), "GRANT SELECT ON granted_less.users"),
        (granted.with(Columns::camel_case()), "GRANT SELECT ON granted_less.users"),
        (granted.capture.builder().transform(filter).transform(keep()), "reads secret"),
    ];
    for (builder, expected) in cases {
        let (batches, outcome) = catch_up(builder).await;
        assert_fatal(outcome.unwrap_err(), expected);
        assert!(batches.is_empty());
    }

    let columns = "id int, name varchar(9), k serial PRIMARY KEY";
    let mut granted = Granted::new(Version::V8_4, "granted_no_key", columns).await;
    assert_fatal(granted.run(keep()).await.unwrap_err(), "GRANT SELECT (`k`)");
}
