//! `cdc hive`.

use std::{io::Write, path::PathBuf};

use cdc_core::{Error, Result};
use cdc_sinks::HiveEngine;
use clap::{Args, ValueEnum};

use crate::config::Config;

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
    /// Which of several files sinks, from 1
    #[arg(long, value_name = "NUMBER")]
    sink: Option<usize>,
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
    let scripts = Config::load(&config)?.hive_scripts;
    let script = match (&scripts[..], sink) {
        ([], _) => Err(Error::fatal("the config has no sink of the type files")),
        ([only], None) => Ok(only),
        (_, number) => number.and_then(|it| scripts.get(it.checked_sub(1)?)).ok_or_else(|| {
            Error::fatal(format!("give --sink a number from 1 to {}", scripts.len()))
        }),
    };
    let engine = match engine {
        Engine::Hive => HiveEngine::Hive,
        Engine::Spark => HiveEngine::Spark,
    };
    let mut script = script?.clone().tables(tables).database(&database)?;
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
