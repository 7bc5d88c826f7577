use std::error::Error;

use mysql_async::{Conn, Opts, OptsBuilder, Row, prelude::Queryable};
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;
type Rows = Vec<Vec<Option<Vec<u8>>>>;

/// A SQL session, through a driver that shares no code with the source under test.
pub struct Session(Driver);

enum Driver {
    MySql(Conn),
    Postgres(Client),
}

impl Session {
    /// Opens one that must open.
    pub async fn to(url: &str) -> Self {
        Self::open(url).await.expect("cannot connect to the test server")
    }

    /// Opens one that may fail to.
    pub async fn open(url: &str) -> Outcome<Self> {
        if url.starts_with("postgres") {
            let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
            tokio::spawn(connection);
            return Ok(Self(Driver::Postgres(client)));
        }
        let options = OptsBuilder::from_opts(Opts::from_url(url)?)
            .prefer_socket(false)
            .max_allowed_packet(Some(1 << 30));
        Ok(Self(Driver::MySql(Conn::new(options).await?)))
    }

    /// Runs statements that may fail. On Postgres they are one transaction.
    pub async fn try_execute(&mut self, sql: impl AsRef<[u8]>) -> Outcome<()> {
        match &mut self.0 {
            Driver::MySql(conn) => Ok(conn.query_drop(sql.as_ref()).await?),
            Driver::Postgres(client) => {
                client.batch_execute(str::from_utf8(sql.as_ref())?).await.map_err(in_full)
            }
        }
    }

    /// Runs statements that must succeed.
    pub async fn execute(&mut self, sql: &str) {
        self.try_execute(sql).await.unwrap_or_else(|error| panic!("{error}\nin: {sql:.500}"));
    }

    /// Runs each statement as a transaction of its own.
    pub async fn each(&mut self, statements: &[&str]) {
        for statement in statements {
            self.execute(statement).await;
        }
    }

    /// A query's rows, exactly as the server sends them in text.
    pub async fn rows(&mut self, sql: &str) -> Rows {
        self.try_rows(sql).await.unwrap_or_else(|error| panic!("{error}\nin: {sql:.500}"))
    }

    /// The same, for a query that may fail.
    pub async fn try_rows(&mut self, sql: &str) -> Outcome<Rows> {
        Ok(match &mut self.0 {
            Driver::MySql(conn) => {
                let fields =
                    |row: Row| row.unwrap().into_iter().map(mysql_async::from_value).collect();
                conn.query(sql).await?.into_iter().map(fields).collect()
            }
            Driver::Postgres(client) => {
                let fields = |message| match message {
                    SimpleQueryMessage::Row(row) => {
                        Some((0..row.len()).map(|at| row.get(at).map(Vec::from)).collect())
                    }
                    _ => None,
                };
                client
                    .simple_query(sql)
                    .await
                    .map_err(in_full)?
                    .into_iter()
                    .filter_map(fields)
                    .collect()
            }
        })
    }

    /// The first column of each row.
    pub async fn texts(&mut self, sql: &str) -> Vec<String> {
        let first = |mut row: Vec<Option<Vec<u8>>>| {
            String::from_utf8(row.swap_remove(0).expect("NULL")).unwrap()
        };
        self.rows(sql).await.into_iter().map(first).collect()
    }

    /// The first column of the first row.
    pub async fn text(&mut self, sql: &str) -> String {
        self.texts(sql).await.swap_remove(0)
    }

    /// Waits until a query has a row.
    pub async fn until(&mut self, sql: &str) {
        crate::eventually(sql, async || !self.rows(sql).await.is_empty()).await;
    }
}

/// The driver's own text is only "db error".
fn in_full(error: tokio_postgres::Error) -> Box<dyn Error + Send + Sync> {
    error.as_db_error().map_or(error.to_string(), ToString::to_string).into()
}
