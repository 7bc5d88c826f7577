//! A view for each mirror, which needs no FINAL and has none of the mirror's own columns.
//!
//! The server fixes a view's columns when it is made. So its comment has a checksum of the mirror's
//! record, and it is made again whenever that differs.

use cdc_core::{Result, TableSchema};

use super::{ExistingTable, Layout, existing::records_and_comments};
use crate::{
    clickhouse::{
        destination::ClickHouse,
        sql::{identifier, list, literal, qualified},
    },
    mirror::{Location, Record, SIDE_PREFIX},
};

const MARK: &str = "cdc view ";

fn comment_for(record: &Record) -> String {
    format!("{MARK}{:08x}", crc32fast::hash(record.to_json().as_bytes()))
}

impl ClickHouse {
    /// Makes, replaces or drops the views of what is in these places now.
    pub(in crate::clickhouse) async fn update_views(&self, mirrors: &[Location]) -> Result<()> {
        let Some(suffix) = &self.options.view_suffix else { return Ok(()) };
        let views = mirrors.iter().map(|it| it.with_suffix(suffix));
        let all: Vec<_> = mirrors.iter().cloned().chain(views).collect();
        let found = records_and_comments(&self.ddl(), &all).await?;
        for (index, mirror) in mirrors.iter().enumerate() {
            let (view, comment) = (&all[mirrors.len() + index], &found[mirrors.len() + index].1);
            let is_ours = comment.as_ref().is_some_and(|it| it.starts_with(MARK));
            match found[index].0.as_ref().filter(|record| self.is_live(mirror, record)) {
                Some(record) if *comment == Some(comment_for(record)) => {}
                Some(record) if is_ours || comment.is_none() => {
                    self.create_view(view, mirror, record).await?
                }
                Some(_) => self.warnings().announce(
                    "clickhouse_view_refused",
                    format_args!("{mirror} has no view, since {view} is in the way"),
                ),
                None if is_ours => {
                    let on_cluster = self.replication(view).await?.on_cluster;
                    self.ddl()
                        .execute(&format!("DROP VIEW IF EXISTS {}{on_cluster}", qualified(view)))
                        .await?
                }
                None => {}
            }
        }
        Ok(())
    }

    /// Not a shadow, nor a copy that was kept.
    fn is_live(&self, location: &Location, record: &Record) -> bool {
        let is_of = |(namespace, name): &(String, String)| {
            self.options.locate(&TableSchema::named(namespace, name)) == *location
        };
        record.is_of_shards() || record.source.as_ref().is_some_and(is_of)
    }

    async fn create_view(&self, view: &Location, mirror: &Location, record: &Record) -> Result<()> {
        let Some(existing) = ExistingTable::at(&self.ddl(), mirror).await? else { return Ok(()) };
        let Layout { id, version, is_deleted, .. } = Layout::of(record)?;
        let sides =
            existing.columns.into_iter().map(|it| it.name).filter(|it| it.starts_with(SIDE_PREFIX));
        let hidden = sides.chain(id).chain([version, is_deleted]).map(|it| identifier(&it));
        let sql = format!(
            "CREATE OR REPLACE VIEW {}{} AS (SELECT * EXCEPT ({}) FROM {} FINAL) COMMENT {}",
            qualified(view),
            self.replication(view).await?.on_cluster,
            list(hidden),
            qualified(mirror),
            literal(comment_for(record))
        );
        self.ddl().execute(&sql).await
    }
}
