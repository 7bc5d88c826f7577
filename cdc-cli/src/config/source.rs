//! The `[source]` section. The URL's scheme picks the source.

use std::time::Duration;

use cdc_core::{Error, PipelineBuilder, Result, SnapshotMode, TablePattern};
use cdc_mysql::MySqlSource;
use cdc_postgres::PostgresSource;

use super::document::{Entry, Section};

const COMMON_KEYS: [&str; 8] = [
    "url",
    "tables",
    "exclude_tables",
    "snapshot",
    "snapshot_parallelism",
    "snapshot_rows_per_second",
    "read_timeout",
    "replace_invalid_text",
];
const MYSQL_KEYS: [&str; 6] = [
    "server_id",
    "ddl",
    "account_statements",
    "start_after_gtids",
    "start_at_position",
    "start_at_time",
];
const POSTGRES_KEYS: [&str; 3] = ["slot", "publication", "insert_only_tables"];

#[derive(Clone)]
pub(crate) enum Source {
    MySql(MySqlSource),
    Postgres(PostgresSource),
}

/// Declares the settings that every source has under one name.
macro_rules! common_settings {
    ($($name:ident: $value:ty),*) => {$(
        pub(crate) fn $name(self, value: $value) -> Self {
            match self {
                Self::MySql(source) => Self::MySql(source.$name(value)),
                Self::Postgres(source) => Self::Postgres(source.$name(value)),
            }
        }
    )*};
}

impl Source {
    common_settings!(tables: Vec<String>, exclude_tables: Vec<String>, read_timeout: Duration, replace_invalid_text: bool);

    pub(crate) fn at(url: &str) -> Result<Self> {
        let lower = url.trim().to_ascii_lowercase();
        match lower.trim_start_matches("jdbc:").split_once("://").unwrap_or_default().0 {
            "mysql" | "mariadb" => MySqlSource::new(url).map(Self::MySql),
            "postgres" | "postgresql" => PostgresSource::new(url).map(Self::Postgres),
            "kafka" => Err(Error::fatal("a Kafka source needs a config file, for its topics")),
            _ => Err(Error::fatal("the URL does not start with mysql://, postgres:// or kafka://")),
        }
    }

    pub(crate) fn feeding(self, pipeline: PipelineBuilder) -> PipelineBuilder {
        match self {
            Self::MySql(source) => pipeline.source(source),
            Self::Postgres(source) => pipeline.source(source),
        }
    }

    pub(super) fn read(root: &Section<'_>) -> Result<Self> {
        let section = &root.required("source")?.section()?;
        // Before the URL is read, so that a misspelt key is not reported as a missing one.
        section.allow(&[&COMMON_KEYS[..], &MYSQL_KEYS, &POSTGRES_KEYS].concat())?;
        let mut source = match section.required("url")?.parsed(Self::at)? {
            Self::MySql(source) => Self::MySql(mysql(source, section)?),
            Self::Postgres(source) => Self::Postgres(postgres(source, section)?),
        };
        if let Some(entry) = section.get("tables") {
            let read = if root.list("views")?.is_empty() { some_patterns } else { patterns };
            source = source.tables(read(&entry)?);
        }
        if let Some(entry) = section.get("exclude_tables") {
            source = source.exclude_tables(patterns(&entry)?);
        }
        if let Some(entry) = section.get("read_timeout") {
            source = source.read_timeout(entry.timeout()?);
        }
        if let Some(entry) = section.get("replace_invalid_text") {
            source = source.replace_invalid_text(entry.boolean()?);
        }
        Ok(source)
    }
}

pub(super) fn snapshots(
    section: &Section<'_>,
    mut pipeline: PipelineBuilder,
) -> Result<PipelineBuilder> {
    if let Some(entry) = section.get("snapshot") {
        pipeline =
            pipeline.snapshot_mode(match entry.choice(&["initial", "when_needed", "never"])? {
                "initial" => SnapshotMode::Initial,
                "when_needed" => SnapshotMode::WhenNeeded,
                _ => SnapshotMode::Never,
            });
    }
    if let Some(entry) = section.get("snapshot_parallelism") {
        let chunks = entry.positive().ok().filter(|chunks| *chunks <= 64);
        let chunks = chunks.ok_or_else(|| entry.expected("a number from 1 to 64"))?;
        pipeline = pipeline.snapshot_parallelism(chunks as usize);
    }
    if let Some(entry) = section.get("snapshot_rows_per_second") {
        pipeline = pipeline.snapshot_rows_per_second(entry.positive()?);
    }
    Ok(pipeline)
}

fn mysql(mut source: MySqlSource, section: &Section<'_>) -> Result<MySqlSource> {
    section.allow(&[&COMMON_KEYS[..], &MYSQL_KEYS].concat())?;
    if let Some(entry) = section.get("server_id") {
        source = source.server_id(entry.positive()?);
    }
    if let Some(entry) = section.get("ddl") {
        source = source.ddl(entry.boolean()?);
    }
    if let Some(entry) = section.get("account_statements") {
        source = source.account_statements(entry.boolean()?);
    }
    let starts =
        ["start_after_gtids", "start_at_position", "start_at_time"].map(|key| section.get(key));
    if let Some(second) = starts.iter().flatten().nth(1) {
        return Err(second
            .blame(Error::fatal("another key says where to start").with_hint("keep one of them")));
    }
    Ok(match starts {
        [Some(gtids), ..] => source.start_after_gtids(gtids.text()?),
        [_, Some(position), _] => {
            let text = position.text()?;
            let parts = text
                .rsplit_once(':')
                .and_then(|(file, offset)| Some((file, offset.trim().parse().ok()?)));
            let (file, offset) = parts.ok_or_else(|| {
                position.expected("a file and an offset, as in \"binlog.000042:157\"")
            })?;
            source.start_at_position(file.trim(), offset)
        }
        [.., Some(time)] => source.start_at_time(time.instant()?),
        _ => source,
    })
}

fn postgres(mut source: PostgresSource, section: &Section<'_>) -> Result<PostgresSource> {
    section.allow(&[&COMMON_KEYS[..], &POSTGRES_KEYS].concat())?;
    if let Some(entry) = section.get("slot") {
        source = source.slot(entry.text()?.trim());
    }
    if let Some(entry) = section.get("publication") {
        source = source.publication(entry.text()?.trim());
    }
    if let Some(entry) = section.get("insert_only_tables") {
        source = source.insert_only_tables(patterns(&entry)?);
    }
    Ok(source)
}

pub(super) fn some_patterns(entry: &Entry<'_>) -> Result<Vec<String>> {
    Some(patterns(entry)?).filter(|patterns| !patterns.is_empty()).ok_or_else(|| {
        entry.blame(
            Error::fatal("the list is empty").with_hint("leave the key out to mean every table"),
        )
    })
}

fn patterns(entry: &Entry<'_>) -> Result<Vec<String>> {
    let checked =
        |item: Entry<'_>| item.parsed(|text| text.parse::<TablePattern>().map(|_| text.into()));
    entry.items().into_iter().map(checked).collect()
}
