//! The server's character sets.

use std::{collections::HashMap, sync::Arc};

use cdc_core::{Error, Result};

use super::charset::{Charset, Mapping};
use crate::{
    client::{Connection, QueryClient},
    server::Settings,
    sql::canonical_charset,
};

#[derive(Default)]
pub(crate) struct Encodings {
    of_collations: HashMap<u16, String>,
    longest: HashMap<String, u64>,
    /// Those that have been needed so far.
    mapped: HashMap<String, Arc<Charset>>,
}

impl Encodings {
    pub(crate) async fn read(connection: &mut Connection, settings: &Settings) -> Result<Self> {
        // The first has no id for a collation that goes with several character sets.
        let table = if settings.is_mariadb_since(10, 10) {
            "collation_character_set_applicability"
        } else {
            "collations"
        };
        let sql = format!(
            "SELECT id, character_set_name, maxlen FROM information_schema.{table} JOIN \
             information_schema.character_sets USING (character_set_name)"
        );
        let mut encodings = Self::default();
        for row in connection.query(&sql).await? {
            if let (Some(id), Some(longest @ 1..=4)) = (row.number(0)?, row.number(2)?) {
                encodings.insert(id, &canonical_charset(row.text(1)?), longest);
            }
        }
        Ok(encodings)
    }

    pub(crate) fn insert(&mut self, collation: u16, charset: &str, longest: u64) {
        self.of_collations.insert(collation, charset.into());
        self.longest.insert(charset.into(), longest);
    }

    pub(crate) fn of_collation(&self, id: u16) -> Option<&str> {
        self.of_collations.get(&id).map(String::as_str)
    }

    /// The most bytes that one character takes.
    pub(crate) fn longest(&self, charset: Option<&str>) -> u64 {
        charset.and_then(|name| self.longest.get(name)).map_or(1, |bytes| *bytes)
    }

    /// It is `None` until loaded, unless it is a Unicode encoding.
    pub(crate) fn get(&self, name: &str) -> Option<Arc<Charset>> {
        Some(Arc::new(match name {
            "utf8mb3" | "utf8mb4" => Charset::Utf8,
            "utf16" => Charset::Utf16 { big_endian: true },
            "utf16le" => Charset::Utf16 { big_endian: false },
            "ucs2" => Charset::Fixed(2),
            "utf32" => Charset::Fixed(4),
            _ => return self.mapped.get(name).cloned(),
        }))
    }

    pub(crate) async fn load(
        &mut self,
        name: &str,
        client: &mut QueryClient,
    ) -> Result<Arc<Charset>> {
        if let Some(charset) = self.get(name) {
            return Ok(charset);
        }
        let unknown = || Error::fatal(format!("the server has no character set {name}"));
        let longest = *self.longest.get(name).ok_or_else(unknown)?;
        let mapping = Mapping::load(client.connection().await?, name, longest).await?;
        Ok(self
            .mapped
            .entry(name.into())
            .or_insert(Arc::new(Charset::Mapped(Box::new(mapping))))
            .clone())
    }

    /// Bytes, and what is in no known collation, are taken for UTF-8.
    pub(crate) async fn load_collation(
        &mut self,
        id: Option<u16>,
        client: &mut QueryClient,
    ) -> Result<Arc<Charset>> {
        let name = self.text_charset(id).to_string();
        self.load(&name, client).await
    }

    pub(crate) fn text_charset(&self, collation: Option<u16>) -> &str {
        collation
            .and_then(|id| self.of_collation(id))
            .filter(|it| *it != "binary")
            .unwrap_or("utf8mb4")
    }
}
