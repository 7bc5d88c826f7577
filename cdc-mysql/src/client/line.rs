use std::time::{Duration, Instant};

use cdc_core::Result;

use super::{Connection, Options};

/// Shorter than any `wait_timeout` that a server can have.
const LONGEST_IDLE: Duration = Duration::from_millis(900);

/// A connection for queries, which is opened when one is needed.
pub(crate) struct Line {
    pub(crate) options: Options,
    /// How long an answer may take.
    pub(crate) patience: Duration,
    /// With the time of its last use.
    open: Option<(Connection, Instant)>,
    /// Statements for each new connection.
    settings: &'static [&'static str],
}

impl Line {
    pub(crate) fn new(options: Options) -> Self {
        Self { patience: options.read_timeout, options, open: None, settings: &[] }
    }

    pub(crate) fn with_settings(self, settings: &'static [&'static str]) -> Self {
        Self { settings, ..self }
    }

    /// For a connection that may be in the middle of an answer.
    pub(crate) fn abandon(&mut self) {
        self.open = None;
    }

    pub(crate) async fn open(&mut self) -> Result<&mut Connection> {
        if self.open.as_ref().is_some_and(|(_, used)| used.elapsed() > LONGEST_IDLE) {
            self.close().await;
        }
        let mut connection = match self.open.take() {
            Some((connection, _)) => connection,
            None => {
                let mut connection = Connection::open(&self.options).await?;
                for statement in self.settings {
                    connection.query(statement).await?;
                }
                connection
            }
        };
        connection.0.timeout = self.patience;
        Ok(&mut self.open.insert((connection, Instant::now())).0)
    }

    pub(crate) async fn close(&mut self) {
        if let Some((connection, _)) = self.open.take() {
            connection.close().await;
        }
    }
}
