use cdc_mysql::MySqlSource;
use schemars::JsonSchema;
use serde::Deserialize;

use super::DatabaseConfig;
use crate::{
    error::{AtKey, KeyError, KeyResult},
    registry::Context,
    value::{Positive, Timestamp, parsed_value, texts},
};

/// The keys that only a MySQL source has.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct MySqlConfig {
    /// The replica id.
    pub server_id: Option<Positive>,
    /// Whether DDL is delivered.
    pub ddl: Option<bool>,
    /// Whether statements about users and privileges are delivered.
    pub account_statements: Option<bool>,
    /// A first run starts after this GTID set.
    pub start_after_gtids: Option<String>,
    /// A first run starts at this position.
    pub start_at_position: Option<BinlogPosition>,
    /// A first run starts at this time.
    pub start_at_time: Option<Timestamp>,
}

parsed_value! {
    /// A binlog file, and an offset in it.
    BinlogPosition((String, u64)),
    takes_unquoted: false,
    expected: "a file and an offset, as in \"binlog.000042:157\"",
    parse: |text| {
        let (file, offset) = text.rsplit_once(':')?;
        Some((file.trim().into(), offset.trim().parse().ok()?))
    }
}

impl DatabaseConfig<MySqlConfig> {
    pub(super) fn build(&self, cx: &Context<'_>, has_views: bool) -> KeyResult<MySqlSource> {
        let mut source = cx
            .log_in(
                MySqlSource::new(&cx.folder.url(&self.url)).at("url")?,
                MySqlSource::credentials,
            )
            .exclude_tables(texts(&self.exclude_tables))
            .replace_invalid_text(self.replace_invalid_text);
        if let Some(tables) = self.captured_tables(has_views)? {
            source = source.tables(tables);
        }
        if let Some(timeout) = &self.read_timeout {
            source = source.read_timeout(timeout.0);
        }
        if let Some(id) = &self.specific.server_id {
            source = source.server_id(id.0);
        }
        if let Some(is_delivered) = self.specific.ddl {
            source = source.ddl(is_delivered);
        }
        if let Some(are_delivered) = self.specific.account_statements {
            source = source.account_statements(are_delivered);
        }
        self.specific.set_start(source)
    }
}

impl MySqlConfig {
    fn set_start(&self, source: MySqlSource) -> KeyResult<MySqlSource> {
        let conflict = |key| {
            Err(KeyError::new(key, "another key says where to start").with_hint("keep one of them"))
        };
        match (&self.start_after_gtids, &self.start_at_position, &self.start_at_time) {
            (None, None, None) => Ok(source),
            (Some(gtids), None, None) => Ok(source.start_after_gtids(gtids)),
            (None, Some(BinlogPosition((file, offset))), None) => {
                Ok(source.start_at_position(file, *offset))
            }
            (None, None, Some(time)) => Ok(source.start_at_time(time.0)),
            (Some(_), Some(_), _) => conflict("start_at_position"),
            (.., Some(_)) => conflict("start_at_time"),
        }
    }
}
