//! The `cdc` executable: a config file in, calls of the public API out.

mod check;
mod config;
mod readable;
mod run;
mod tail;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use cdc_core::{Error, Result};
use clap::{Parser, Subcommand};
use tracing::Level;

/// Follows a database's log and delivers its row changes.
#[derive(Parser)]
#[command(name = "cdc", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// How much to log to standard error: error, warn, info or debug
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info")]
    log: Level,
}

#[derive(Subcommand)]
enum Command {
    /// Run a pipeline until SIGINT or SIGTERM
    Run {
        /// The pipeline's TOML file
        config: PathBuf,
        /// Deliver everything committed so far, save the checkpoint and exit
        #[arg(long)]
        until_caught_up: bool,
    },
    /// Show live changes, with no config and no stored state
    Tail {
        /// As in mysql://user:password@host/database, or the same with postgres://
        url: String,
        /// Show only these tables, as in 'shop.*'; can be repeated
        #[arg(long, visible_alias = "table", value_name = "PATTERN")]
        tables: Vec<String>,
        /// For Postgres: read this existing publication, and so need to own no table
        #[arg(long, value_name = "NAME")]
        publication: Option<String>,
    },
    /// Report every wrong server setting and missing privilege, each with its fix
    Check {
        /// The pipeline's TOML file, or a source's URL
        config: PathBuf,
    },
    /// Remove a stopped pipeline's checkpoint, and the slot and publications that it created
    Remove {
        /// The pipeline's TOML file
        config: PathBuf,
    },
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    tracing_subscriber::fmt()
        .with_max_level(arguments.log)
        .with_target(false)
        .with_writer(std::io::stderr)
        .init();
    match execute(arguments.command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new().map_err(Error::fatal)?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Run { config, until_caught_up } => run::run(&config, until_caught_up).await,
            Command::Tail { url, tables, publication } => {
                tail::tail(&url, tables, publication).await
            }
            Command::Check { config } => check::check(&config).await,
            Command::Remove { config } => remove(&config).await,
        }
    });
    // A write to a stalled pipe would keep a plain drop waiting.
    runtime.shutdown_background();
    outcome
}

async fn remove(config: &Path) -> Result<()> {
    config::Config::load(config)?.pipeline.remove().await?;
    tracing::info!("removed the pipeline; its next run is a first run");
    Ok(())
}
