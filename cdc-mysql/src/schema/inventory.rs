//! The captured tables as they are now, apart from any place in the log.

use std::sync::Arc;

use cdc_core::{Result, TableSchema, source::Inventory};
use futures::future::try_join_all;

use super::{Patterns, TableName, filter_of, load::Loader, visible_tables};
use crate::{
    check,
    client::{Options, QueryClient},
    server::Settings,
    values::Encodings,
};

/// A table takes two round trips, so many tables are shared out among connections.
const MOST_CONNECTIONS: usize = 4;
const LEAST_SHARE: usize = 100;

pub(crate) async fn inventory(options: Options, patterns: &Patterns) -> Result<Inventory> {
    let mut client = QueryClient::new(options.clone());
    let settings = Settings::read(client.connection().await?).await?;
    let filter = filter_of(patterns, settings.lowercases_names())?;
    let mut names = visible_tables(client.connection().await?, &settings).await?;
    client.close().await;
    names.retain(|name| filter.matches(&name.database, &name.table));
    names.sort();

    let shares = names.chunks(names.len().div_ceil(MOST_CONNECTIONS).max(LEAST_SHARE));
    let shares = shares.map(|names| schemas(options.clone(), &settings, names));
    let mut inventory = Inventory::default();
    for table in try_join_all(shares).await?.into_iter().flatten() {
        if !filter.lists(table.namespace(), table.name()) {
            inventory.hide(&table);
        }
        inventory.add(table, check::old_values(&settings));
    }
    Ok(inventory)
}

async fn schemas(
    options: Options,
    settings: &Settings,
    names: &[TableName],
) -> Result<Vec<Arc<TableSchema>>> {
    let (mut client, mut tables) = (QueryClient::new(options), Vec::new());
    let encodings = &mut Encodings::read(client.connection().await?, settings).await?;
    let mut loader = Loader { client: &mut client, settings, encodings };
    for (name, entry) in names.iter().zip(loader.entries(names).await?) {
        if let Some(definition) = entry?.as_ref().and_then(|it| it.known()) {
            tables.push(definition.schema(name)?);
        }
    }
    client.close().await;
    Ok(tables)
}
