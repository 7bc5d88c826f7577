use serde::{Deserialize, Serialize};

use super::{Change, Op};
use crate::error::Result;

/// A [`Change`] in your own types for its table's key and its row.
///
/// A copy of a table must also handle [truncates](crate::Event::Truncate), and on MySQL
/// [cascades](crate::Event::Cascade).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "lowercase")]
pub enum TypedChange<Key, Row> {
    /// A snapshot found the row. It replaces any with that key.
    Read {
        /// Its key.
        key: Key,
        /// The row.
        row: Row,
    },
    /// The row is new.
    Insert {
        /// Its key.
        key: Key,
        /// The row.
        row: Row,
    },
    /// The row has changed.
    Update {
        /// The key that it has now.
        key: Key,
        /// The one that it had, if that was another.
        old_key: Option<Key>,
        /// The row as it is now.
        row: Row,
    },
    /// The row has gone.
    Delete {
        /// The key that it had.
        key: Key,
    },
}

impl<'a> Change<'a> {
    /// Converts its key and its new row by [`Row::deserialize`](crate::Row::deserialize). It needs
    /// nothing of the old row but the key, so it works with any replica identity.
    ///
    /// With no key, `Key` is taken from the whole row.
    #[inline]
    pub fn typed<Key: Deserialize<'a>, Row: Deserialize<'a>>(
        &self,
    ) -> Result<TypedChange<Key, Row>> {
        let (key, old_key) = match self.meta().schema().key().is_empty() {
            false => (self.key(), self.old_key()),
            true => (self.after().or(self.before()).unwrap_or(self.key()), self.before()),
        };
        let key = key.deserialize()?;
        let Some(row) = self.after_as()? else { return Ok(TypedChange::Delete { key }) };
        Ok(match self.op() {
            Op::Read => TypedChange::Read { key, row },
            Op::Insert => TypedChange::Insert { key, row },
            _ => TypedChange::Update {
                key,
                old_key: old_key.map(|it| it.deserialize()).transpose()?,
                row,
            },
        })
    }
}
