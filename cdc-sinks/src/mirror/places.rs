//! Where a table's mirror is, in a store that can give two tables one name.

use cdc_core::{Result, TableSchema};

use super::{Destination, Location, Record, record::name_of};

/// The first to come has the usual place. The other keeps its spare one, also once that is free.
pub(super) async fn place<D: Destination>(store: &D, table: &TableSchema) -> Result<Location> {
    let usual = store.locate(table)?;
    if store.spare_location(table).is_none() {
        return Ok(usual);
    }
    let record = record_at(store, &usual).await?;
    settle(store, table, (usual, record)).await.map(|(location, _)| location)
}

/// Takes the table's usual place and the record there, and returns its own.
pub(super) async fn settle<D: Destination>(
    store: &D,
    table: &TableSchema,
    (usual, record): (Location, Option<Record>),
) -> Result<(Location, Option<Record>)> {
    let occupant = record.as_ref().and_then(|it| it.source.clone());
    let Some(spare) = store.spare_location(table).filter(|_| occupant != name_of(table)) else {
        return Ok((usual, record));
    };
    let other = record_at(store, &spare).await?;
    // Any other table is there by a mistake in the config, which is refused.
    let is_spelt_alike = occupant.is_some_and(|(namespace, name)| {
        store.locate(&TableSchema::named(&namespace, &name)).is_ok_and(|it| it == usual)
    });
    Ok(match is_spelt_alike || other.as_ref().is_some_and(|it| it.source == name_of(table)) {
        true => (spare, other),
        false => (usual, record),
    })
}

async fn record_at<D: Destination>(store: &D, location: &Location) -> Result<Option<Record>> {
    Ok(store.records(std::slice::from_ref(location)).await?.pop().flatten())
}
