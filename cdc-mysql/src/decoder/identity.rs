//! Ids that are the same on every replay.
//!
//! A transaction's id is a hash of its origin and its GTID number, or else a hash of its file and
//! its offset. Within it, a change is numbered among those of its own table. So an id depends
//! neither on the table filter nor on how a replica splits the rows into events.

use std::{collections::BTreeMap, fmt::Write};

use sha2::{Digest, Sha256};

use crate::{gtid::Origin, schema::TableName};

fn digest(parts: &[&[u8]]) -> String {
    Sha256::digest(parts.concat())[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

#[derive(Default)]
pub(super) struct Identity {
    file_digest: String,
    /// The latest origin, with its digest and its text.
    origin: Option<(Origin, String, String)>,
    pub(super) transaction: String,
    /// Empty if the transaction has none.
    pub(super) gtid: String,
    counts: BTreeMap<u32, u64>,
}

impl Identity {
    pub(super) fn enter_file(&mut self, server: &str, file: &str, created: u32) {
        self.file_digest = digest(&[server.as_bytes(), file.as_bytes(), &created.to_le_bytes()]);
    }

    pub(super) fn enter_transaction(&mut self, gtid: Option<(Origin, u64)>, offset: u64) {
        self.counts.clear();
        self.transaction.clear();
        self.gtid.clear();
        // Writing to a `String` cannot fail.
        let Some((origin, number)) = gtid else {
            let _ = write!(self.transaction, "{}-{offset}", self.file_digest);
            return;
        };
        self.origin.take_if(|(latest, ..)| *latest != origin);
        let (_, digest, text) =
            self.origin.get_or_insert_with(|| (origin, digest(&[&origin.0]), origin.to_string()));
        let _ = write!(self.transaction, "{digest}-{number}");
        let _ = write!(self.gtid, "{text}:{number}");
    }

    pub(super) fn has_changed(&self, tag: u32) -> bool {
        self.counts.contains_key(&tag)
    }

    /// The next sequence number of a table, for the caller to count on from. Two tables with the
    /// same tag share a count, so their ids still differ.
    pub(super) fn sequence(&mut self, tag: u32) -> &mut u64 {
        self.counts.entry(tag).or_insert(u64::from(tag) << 32)
    }
}

pub(super) fn table_tag(name: &TableName) -> u32 {
    crc32fast::hash(name.to_string().as_bytes())
}
