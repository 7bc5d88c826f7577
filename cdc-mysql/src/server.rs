//! What a server says about itself and its log.

use std::collections::HashMap;

use cdc_core::{Error, Result};

use crate::{
    client::{Connection, code, error_code},
    cursor::FilePosition,
    gtid::GtidSet,
};

pub(crate) struct Settings(HashMap<String, String>);

impl Settings {
    pub(crate) async fn read(connection: &mut Connection) -> Result<Self> {
        let sql = "SHOW GLOBAL VARIABLES WHERE Variable_name LIKE 'binlog%' OR Variable_name IN \
                   ('log_bin', 'log_replica_updates', 'log_slave_updates', 'gtid_mode', \
                   'server_id', 'server_uuid', 'lower_case_table_names')";
        let rows = connection.query(sql).await?;
        let pairs = rows.iter().map(|row| Ok((row.text(0)?.into(), row.text(1)?.into())));
        pairs.collect::<Result<_>>().map(Self)
    }

    /// `None` if this server has no such setting.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(crate) fn identity(&self) -> &str {
        self.get("server_uuid").or(self.get("server_id")).unwrap_or_default()
    }

    pub(crate) fn has_gtids(&self) -> bool {
        self.get("gtid_mode") == Some("ON")
    }

    pub(crate) fn lowercases_names(&self) -> bool {
        self.get("lower_case_table_names") == Some("1")
    }
}

/// The end of the log.
pub(crate) struct Head {
    pub(crate) at: FilePosition,
    /// The databases of `binlog-do-db` and of `binlog-ignore-db`, with commas between them.
    pub(crate) only_databases: String,
    pub(crate) ignored_databases: String,
    executed: String,
}

impl Head {
    pub(crate) async fn read(connection: &mut Connection) -> Result<Self> {
        let rows = match connection.query("SHOW BINARY LOG STATUS").await {
            Err(error) if error_code(&error) == Some(code::SYNTAX) => {
                connection.query("SHOW MASTER STATUS").await
            }
            rows => rows,
        }?;
        let row = rows.first().ok_or_else(|| Error::fatal("the server writes no binlog"))?;
        Ok(Self {
            at: FilePosition {
                file: row.text(0)?.into(),
                offset: row.number(1)?.unwrap_or_default(),
            },
            only_databases: row.text(2)?.into(),
            ignored_databases: row.text(3)?.into(),
            executed: row.text(4)?.into(),
        })
    }

    pub(crate) fn executed(&self) -> Result<GtidSet> {
        self.executed.parse()
    }
}
