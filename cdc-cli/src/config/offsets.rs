//! The `[offsets]` section.

use std::time::Duration;

use cdc_core::{Error, FileOffsetStore, PipelineBuilder, Result};
use cdc_mysql::MySqlOffsetStore;
use cdc_postgres::PostgresOffsetStore;
use cdc_sinks::ClickHouseOffsetStore;

use super::document::Section;

pub(super) const STATE: &str = "state";

pub(super) fn read(
    section: &Section<'_>,
    has_exactly_once: bool,
    pipeline: PipelineBuilder,
) -> Result<PipelineBuilder> {
    let kind = section
        .get("type")
        .map(|kind| kind.choice(&["file", "clickhouse", "mysql", "postgres", "sink"]));
    match (kind.transpose()?, has_exactly_once) {
        (Some("sink"), true) => section.allow(&["type"]).map(|()| pipeline),
        (Some("sink"), false) => Err(section.required("type")?.blame(
            Error::fatal("no sink stores the checkpoint").with_hint("give one exactly_once = true"),
        )),
        (_, true) => Err(section.blame(
            Error::fatal("an exactly-once sink stores the checkpoint")
                .with_hint("remove [offsets]"),
        )),
        (Some("clickhouse"), _) => {
            leased(section, ClickHouseOffsetStore::new, ClickHouseOffsetStore::takeover_after)
                .map(|store| pipeline.offsets(store))
        }
        (Some("mysql"), _) => {
            leased(section, MySqlOffsetStore::new, MySqlOffsetStore::takeover_after)
                .map(|store| pipeline.offsets(store))
        }
        (Some("postgres"), _) => {
            leased(section, PostgresOffsetStore::new, PostgresOffsetStore::takeover_after)
                .map(|store| pipeline.offsets(store))
        }
        _ => {
            section.allow(&["type", "path"])?;
            let path = section.get("path").map_or(Ok(STATE.into()), |entry| entry.path())?;
            Ok(pipeline.offsets(FileOffsetStore::new(path)))
        }
    }
}

fn leased<S>(
    section: &Section<'_>,
    new: fn(&str) -> Result<S>,
    takeover_after: fn(S, Duration) -> Result<S>,
) -> Result<S> {
    section.allow(&["type", "url", "takeover_after"])?;
    let store = section.required("url")?.parsed(new)?;
    let Some(entry) = section.get("takeover_after") else { return Ok(store) };
    takeover_after(store, entry.duration()?).map_err(|error| entry.blame(error))
}
