//! Where the binlog ends.

use cdc_core::{
    Position, Result,
    source::{LogEnd, Watermarks},
};

use super::visibility::ReadWatermarks;
use crate::{
    client::Connection,
    cursor::{Cursor, FORMAT, FilePosition},
    server::{Settings, log_files},
};

pub(super) struct BinlogEnd {
    server: String,
    watermarks: ReadWatermarks,
    files: Vec<FilePosition>,
}

impl BinlogEnd {
    pub(super) async fn read(connection: &mut Connection, settings: &Settings) -> Result<Self> {
        let watermarks = ReadWatermarks::now(None, connection, settings).await?;
        Ok(Self {
            server: settings.identity().into(),
            watermarks,
            files: log_files(connection).await?,
        })
    }
}

impl LogEnd for BinlogEnd {
    fn is_reached(&self, position: &Position) -> Result<bool> {
        let cursor: Cursor = FORMAT.read(position.cursor())?;
        match cursor.server == self.server {
            true => self.watermarks.is_passed(position),
            // Its offsets mean nothing here.
            false => {
                Ok(cursor.gtids.is_some_and(|it| it.contains_all(&self.watermarks.high.executed)))
            }
        }
    }

    fn bytes_after(&self, position: &Position) -> Option<u64> {
        if self.is_reached(position).ok()? {
            return Some(0);
        }
        let Cursor { server, at, .. } = FORMAT.read(position.cursor()).ok()?;
        let first = self.files.iter().position(|it| server == self.server && it.file == at.file)?;
        Some(self.files[first..].iter().map(|it| it.offset).sum::<u64>().saturating_sub(at.offset))
    }
}
