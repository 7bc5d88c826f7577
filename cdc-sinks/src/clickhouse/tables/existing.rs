//! A table as the server has it.

use std::collections::{BTreeSet, HashMap};

use cdc_core::{Error, Result};

use super::{HASH, Layout, design::RECORD};
use crate::{
    clickhouse::{
        client::Client,
        features::Feature,
        names::fitted,
        options::FAMILY,
        sql::{identifier, list, literal, qualified},
        values::{Type, Zone},
    },
    mirror::{ExistingColumn, Found, Location, Record},
};

pub(crate) struct ExistingTable {
    /// Its record, if it has one, or else a person's comment.
    comment: String,
    /// With its keys, its TTL and its settings.
    pub(crate) engine: String,
    /// One that is fixed has a part in the sorting or the partitioning.
    pub(crate) columns: Vec<ExistingColumn>,
    pub(crate) is_empty: bool,
    /// The server has started since it was last altered.
    has_outlived_server: bool,
    pub(crate) server_zone: String,
}

impl ExistingTable {
    pub(crate) async fn at(client: &Client, location: &Location) -> Result<Option<Self>> {
        let location = fitted(location);
        let (database, name) = (literal(&location.database), literal(&location.name));
        let sql = format!(
            "SELECT comment, engine_full, total_rows, timezone(), \
             metadata_modification_time <= now() - uptime() + 1, (\
               SELECT groupArray((name, type, is_in_sorting_key + is_in_partition_key, \
                 if(name = '{RECORD}', default_expression, ''))) \
               FROM system.columns WHERE database = {database} AND table = {name}) \
             FROM system.tables WHERE database = {database} AND name = {name}"
        );
        type Row = (String, String, Option<u64>, String, u8, Vec<(String, String, u8, String)>);
        let Some((comment, engine, rows, server_zone, is_older, columns)) =
            client.rows::<Row>(&sql).await?.pop()
        else {
            return Ok(None);
        };
        let alias = columns.iter().find(|it| it.0 == RECORD).map(|it| unquoted(&it.3));
        let column =
            |(name, type_name, keys, _)| ExistingColumn { name, type_name, is_fixed: keys > 0 };
        Ok(Some(Self {
            comment: alias.unwrap_or(comment),
            engine,
            columns: columns.into_iter().map(column).collect(),
            is_empty: rows == Some(0),
            has_outlived_server: is_older == 1,
            server_zone,
        }))
    }

    /// One that has just been made, and is sorted by its key alone.
    pub(crate) fn created_for(record: &Record) -> Result<Self> {
        let layout = Layout::of(record)?;
        let columns = record.columns().iter().map(|it| (&*it.name, &*it.type_name));
        let columns = columns.chain(layout.hashed_columns.map(|_| (HASH, "UInt32")));
        let column = |(name, type_name): (&str, &str)| ExistingColumn {
            name: name.into(),
            type_name: type_name.into(),
            is_fixed: layout.key.iter().any(|it| it == name),
        };
        Ok(Self {
            comment: String::new(),
            engine: layout.engine.clone(),
            columns: columns.map(column).collect(),
            is_empty: true,
            has_outlived_server: false,
            // Each of its types names its zone.
            server_zone: "UTC".into(),
        })
    }

    pub(crate) fn has_column(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column.name == name)
    }

    pub(crate) fn into_found(self) -> Result<Found> {
        let found = Found::new(Record::from_json(&self.comment)?, self.columns, !self.is_empty);
        Ok(Found { has_outlived_server: self.has_outlived_server, ..found })
    }

    /// Whether it has dates outside 1900 to 2299, unless its record says that it is given none.
    pub(crate) async fn has_far_dates(&self, client: &Client, location: &Location) -> Result<bool> {
        let record = Record::from_json(&self.comment)?;
        let layout = record.as_ref().map(Layout::of).transpose()?;
        let zone = Zone::named(&self.server_zone)?;
        let is_far = |column: &ExistingColumn| {
            Type::parse(&column.type_name, &zone).ok()?.is_far_date(&identifier(&column.name))
        };
        let terms: Vec<_> = self.columns.iter().filter_map(is_far).collect();
        if terms.is_empty() || layout.is_some_and(|it| it.lacks.contains(&Feature::AllYears)) {
            return Ok(false);
        }
        let (table, condition) = (qualified(location), terms.join(" OR "));
        // The first is much quicker, and finds old versions too.
        for rows in ["", "FINAL"] {
            let sql = format!("SELECT 1 FROM {table} {rows} WHERE {condition} LIMIT 1");
            if client.rows::<(u8,)>(&sql).await?.is_empty() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// For a table that a person or another tool has made, to be the mirror.
    pub(crate) fn check_engine(&self, layout: &Layout, location: &Location) -> Result<()> {
        let arguments = format!("{}, {})", layout.version, layout.is_deleted);
        let is_sorted_by = |name: &String| {
            self.columns.iter().any(|column| column.name == *name && column.is_fixed)
        };
        if self.engine.contains(FAMILY)
            && self.engine.contains(&arguments)
            && layout.key.iter().all(is_sorted_by)
        {
            return Ok(());
        }
        let key: Vec<_> = layout.key.iter().map(|name| identifier(name)).collect();
        Err(Error::transient(format!(
            "{location} must be a {FAMILY}({arguments} with {} in its ORDER BY",
            key.join(" and ")
        ))
        .with_hint("drop it, and it is made as it should be")
        .into_refusal())
    }
}

/// The text of a literal that the server has written. A record has no control characters.
fn unquoted(literal: &str) -> String {
    let inside = literal.strip_prefix('\'').and_then(|it| it.strip_suffix('\''));
    let mut letters = inside.unwrap_or_default().chars();
    std::iter::from_fn(|| {
        letters.next().and_then(|it| if it == '\\' { letters.next() } else { Some(it) })
    })
    .collect()
}

pub(crate) async fn records(
    client: &Client,
    locations: &[Location],
) -> Result<Vec<Option<Record>>> {
    Ok(records_and_comments(client, locations)
        .await?
        .into_iter()
        .map(|(record, _)| record)
        .collect())
}

/// A place with nothing in it has no comment.
pub(super) async fn records_and_comments(
    client: &Client,
    locations: &[Location],
) -> Result<Vec<(Option<Record>, Option<String>)>> {
    let locations: Vec<_> = locations.iter().map(fitted).collect();
    if locations.is_empty() {
        return Ok(Vec::new());
    }
    let distinct = |part: fn(&Location) -> &String| {
        list(BTreeSet::from_iter(locations.iter().map(|it| literal(part(it)))))
    };
    let (databases, names) = (distinct(|it| &it.database), distinct(|it| &it.name));
    let sql = format!(
        "SELECT database, name, comment, 0 AS is_alias FROM system.tables \
           WHERE database IN ({databases}) AND name IN ({names}) \
         UNION ALL SELECT database, table, default_expression, 1 FROM system.columns \
           WHERE database IN ({databases}) AND table IN ({names}) AND name = '{RECORD}'"
    );
    let mut rows =
        client.rows::<(String, String, String, u8)>(&format!("SELECT * FROM ({sql})")).await?;
    rows.sort_by_key(|(.., is_alias)| *is_alias);
    let text = |(database, name, text, is_alias): (_, _, String, _)| {
        (Location { database, name }, if is_alias == 1 { unquoted(&text) } else { text })
    };
    let comments: HashMap<_, _> = rows.into_iter().map(text).collect();
    let record = |location| {
        let comment = comments.get(location);
        let record = Record::from_json(comment.map_or("", String::as_str));
        Ok((record.map_err(|error| error.context(location))?, comment.cloned()))
    };
    locations.iter().map(record).collect()
}
