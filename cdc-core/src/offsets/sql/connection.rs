use async_trait::async_trait;

use crate::error::Result;

/// A connection, which is opened when it is needed, and again after an error.
#[async_trait]
pub trait SqlConnection: Send + 'static {
    /// Runs one statement. NULL is the empty text. There is no answer if a table is missing.
    async fn query(&mut self, sql: &str) -> Result<Option<Vec<Vec<String>>>>;
}

/// What differs from one server's SQL to another's.
#[derive(Debug)]
pub struct SqlSyntax {
    /// Where the tables are, quoted.
    pub namespace: String,
    /// Makes the namespace, if it is missing.
    pub create_namespace: String,
    /// Finds a row if the namespace is there, since making it needs more privileges.
    pub find_namespace: String,
    /// The type of a name in a key, whose comparison is exact.
    pub name_type: &'static str,
    /// That of a long text.
    pub text_type: &'static str,
    /// That of an instant.
    pub time_type: &'static str,
    /// What follows a table's columns.
    pub table_options: &'static str,
    /// What follows an insert, to make it skip a row that is there.
    pub unless_present: &'static str,
    /// The server's clock, so many microseconds from now.
    pub in_micros: fn(u128) -> String,
}
