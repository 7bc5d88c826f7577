//! The `cdc` executable: a config file in, calls of the public API out.
//!
//! To ship it with your own sources, sinks and transforms, add them to its registry:
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     cdc_cli::main(cdc_config::Registry::new())
//! }
//! ```

mod check;
mod config;
mod hive;
mod progress;
mod readable;
mod run;
mod serve;
mod signals;
mod source_url;
mod status;
mod tail;
mod terminal;
mod verify;
mod watch;

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use cdc_config::{ListenAddress, Registry};
use cdc_core::{Error, Result};
use clap::{Parser, Subcommand, ValueEnum};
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
    /// How to write the log: as text, or as a line of JSON for each entry
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Run pipelines until SIGINT or SIGTERM, taking up edits of their transforms and their tables
    Run {
        /// Each pipeline's TOML file
        #[arg(required = true)]
        config: Vec<PathBuf>,
        /// Finish any snapshots, deliver everything committed so far, save the checkpoint and exit
        #[arg(long)]
        until_caught_up: bool,
        /// Serve /metrics, /healthz and /readyz on this port of loopback, or at this address
        #[arg(long, value_name = "ADDRESS")]
        listen: Option<ListenAddress>,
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
        /// Show the existing rows too
        #[arg(long)]
        snapshot: bool,
    },
    /// Have the existing rows of some tables read again, whether the pipeline is running or stopped
    Snapshot {
        /// The pipeline's TOML file
        config: PathBuf,
        /// The tables, as in shop.orders or 'shop.*'; the default is every captured table
        #[arg(value_name = "PATTERN")]
        tables: Vec<String>,
        /// Give the rows only to the sink of this name; can be repeated
        #[arg(long = "sink", value_name = "NAME")]
        sinks: Vec<String>,
    },
    /// Show the state, the owner, the position, the lag, the snapshots, the last error and the sinks
    Status {
        /// The pipeline's TOML file
        config: PathBuf,
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// List the rows in which a mirror differs from the source
    Verify(verify::Arguments),
    /// Have the events that a spool has set aside tried again
    Retry {
        /// The pipeline's TOML file
        config: PathBuf,
    },
    /// Print the SQL that defines the files as Hive tables, and merges them
    Hive(hive::Arguments),
    /// Report what is wrong with the source, the offset store and the sinks, each with its fix
    Check {
        /// The pipeline's TOML file, or a source's URL
        config: PathBuf,
    },
    /// Print the JSON Schema of a config, for editors
    Schema,
    /// Remove a stopped pipeline's checkpoint, and the slot and publications that it created
    Remove {
        /// The pipeline's TOML file
        config: PathBuf,
    },
}

/// Carries out the command in the process's arguments. Call it once, outside any runtime.
pub fn main(registry: Registry) -> ExitCode {
    config::REGISTRY.get_or_init(|| registry);
    let arguments = Arguments::parse();
    let log = tracing_subscriber::fmt()
        .with_max_level(arguments.log)
        .with_target(false)
        .with_writer(|| progress::Log);
    match arguments.log_format {
        LogFormat::Text => log.init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
    match (execute(arguments.command), arguments.log_format) {
        (Ok(()), _) => return ExitCode::SUCCESS,
        (Err(error), LogFormat::Text) => eprintln!("error: {error}"),
        (Err(error), LogFormat::Json) => tracing::error!("{error}"),
    }
    ExitCode::FAILURE
}

fn execute(command: Command) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new().map_err(Error::fatal)?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Run { config, until_caught_up, listen } => {
                run::run(&config, until_caught_up, listen).await
            }
            Command::Tail { url, tables, publication, snapshot } => {
                tail::tail(&url, tables, publication, snapshot).await
            }
            Command::Snapshot { config, tables, sinks } => snapshot(&config, tables, sinks).await,
            Command::Status { config, json } => status::status(&config, json).await,
            Command::Verify(arguments) => verify::verify(arguments).await,
            Command::Retry { config } => status::retry(&config).await,
            Command::Hive(arguments) => hive::hive(arguments).await,
            Command::Check { config } => check::check(&config).await,
            Command::Schema => {
                writeln!(std::io::stdout(), "{:#}", config::registry().json_schema())
                    .map_err(Error::fatal)
            }
            Command::Remove { config } => remove(&config).await,
        }
    });
    // A write to a stalled pipe would keep a plain drop waiting.
    runtime.shutdown_background();
    outcome
}

async fn snapshot(config: &Path, tables: Vec<String>, sinks: Vec<String>) -> Result<()> {
    let tables = if tables.is_empty() { vec!["*".into()] } else { tables };
    let pipeline = config::load(config)?.pipeline()?;
    match sinks.is_empty() {
        true => pipeline.request_snapshot(tables).await?,
        false => pipeline.request_snapshot_for(sinks, tables).await?,
    }
    tracing::info!(
        "stored the request; the pipeline takes it up now if it is running, or else at its next run"
    );
    Ok(())
}

async fn remove(config: &Path) -> Result<()> {
    config::load(config)?.pipeline()?.remove().await?;
    tracing::info!("removed the pipeline; its next run is a first run");
    Ok(())
}
