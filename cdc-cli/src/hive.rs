//! `cdc hive`.

use std::{io::Write, path::PathBuf};

use cdc_core::{Error, Result};
use cdc_sinks::{HiveEngine, HiveScript};
use clap::{Args, ValueEnum};

use crate::config;

#[derive(Args)]
pub(crate) struct Arguments {
    /// The pipeline's TOML file
    config: PathBuf,
    /// The tables, as in shop.orders or 'shop.*'; the default is every table
    #[arg(value_name = "PATTERN")]
    tables: Vec<String>,
    /// What will run the SQL
    #[arg(long)]
    engine: Engine,
    /// Also merge each log into a table equal to the source's
    #[arg(long)]
    merge: Option<Merge>,
    /// The name of Hive's databases, as in 'ods_{database}'
    #[arg(long, value_name = "TEMPLATE", default_value = "{database}")]
    database: String,
    /// The URL of the sink's folder, if the engine knows it by another
    #[arg(long, value_name = "URL")]
    location: Option<String>,
    /// Which of several files sinks, by its name or by its number from 1
    #[arg(long, value_name = "NAME")]
    sink: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Engine {
    Hive,
    Spark,
}

#[derive(Clone, Copy, ValueEnum)]
enum Merge {
    /// Read the whole log
    Full,
    /// Read only the partitions with new files since the last such merge
    Incremental,
}

pub(crate) async fn hive(arguments: Arguments) -> Result<()> {
    let Arguments { config, tables, engine, merge, database, location, sink } = arguments;
    let script = choose_sink(config::load_checked(&config)?.hive_scripts()?, sink)?;
    let engine = match engine {
        Engine::Hive => HiveEngine::Hive,
        Engine::Spark => HiveEngine::Spark,
    };
    let mut script = script.tables(tables).database(&database)?;
    if let Some(url) = location {
        script = script.location(&url);
    }
    let statements = match merge {
        None => script.ddl(engine).await?,
        Some(Merge::Full) => script.full_merge(engine).await?,
        Some(Merge::Incremental) => script.incremental_merge(engine).await?,
    };
    writeln!(std::io::stdout(), "{};", statements.join(";\n\n")).map_err(Error::fatal)
}

fn choose_sink(mut sinks: Vec<(String, HiveScript)>, chosen: Option<String>) -> Result<HiveScript> {
    if sinks.is_empty() {
        return Err(Error::fatal("the config has no sink of the type files"));
    }
    let index = match chosen {
        None => (sinks.len() == 1).then_some(0),
        Some(chosen) => (sinks.iter().position(|(name, _)| *name == chosen))
            .or_else(|| chosen.parse::<usize>().ok()?.checked_sub(1)),
    };
    if let Some(index) = index.filter(|index| *index < sinks.len()) {
        return Ok(sinks.swap_remove(index).1);
    }
    let names: Vec<_> = sinks.iter().map(|(name, _)| name.as_str()).collect();
    Err(Error::fatal(format!("give --sink a number from 1 to {}, or a name", sinks.len()))
        .with_hint(format!("the sinks of the type files are {}", names.join(", "))))
}
