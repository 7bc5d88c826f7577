//! `cdc verify`.

use std::{io::Write, path::PathBuf, time::Duration};

use cdc_core::{Difference, Error, Pipeline, PipelineBuilder, Result, State, Verification};
use indicatif::HumanCount;
use serde_json::json;

use crate::{config, terminal::print};

/// For a run that is started only to repair.
const RETRY_LIMIT: Duration = Duration::from_secs(30);
const UNREPAIRED_HINT: &str = "they have outlasted the repair: see the pipeline's log, and try again in a minute; \
    if another writer has raised their versions, drop that table or index and run `cdc snapshot`";
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The pipeline's TOML file
    config: PathBuf,
    /// The source's tables and the views, as in shop.orders or 'shop.*'; the default is all of them
    #[arg(value_name = "PATTERN", default_value = "*", hide_default_value = true)]
    tables: Vec<String>,
    /// Have the pipeline mend those rows, and compare again; a stopped one is run meanwhile
    #[arg(long)]
    repair: bool,
    /// Print a line of JSON for each row, and one for the totals
    #[arg(long)]
    json: bool,
}

pub(crate) async fn verify(Arguments { config, tables, repair, json }: Arguments) -> Result<()> {
    let config = config::load(&config)?;
    let pipeline = config.pipeline()?;
    // The exit status still tells, if nothing reads the list to its end.
    let list = |wrong: Difference| drop(show(&wrong, json));
    if !repair {
        return conclude(
            &pipeline.verify(&tables, list).await?,
            json,
            "`cdc verify --repair` mends them",
        );
    }
    let mut found = pipeline.repair(&tables, list).await?;
    let mut owner = None;
    let repairing = async {
        if found.is_pipeline_behind() {
            (found.differences() > 0).then(|| summarize(&found, json)).transpose()?;
            owner = run_for_repair(config.pipeline()?).await?;
            found = config.pipeline()?.repair(&tables, list).await?;
        }
        if found.differences() > 0 && !found.is_pipeline_behind() {
            summarize(&found, json)?;
            tracing::info!("comparing again, after the repair");
            found = config.pipeline()?.verify(&tables, list).await?;
        }
        Ok::<_, Error>(())
    };
    let outcome = repairing.await;
    if let Some(owner) = owner {
        owner.shutdown().await?;
    }
    outcome.and_then(|()| conclude(&found, json, UNREPAIRED_HINT))
}

/// Runs the pipeline, unless its owner turns out to be there after all.
async fn run_for_repair(builder: PipelineBuilder) -> Result<Option<Pipeline>> {
    tracing::info!("the pipeline is not running, so it is run here until the repair is done");
    let pipeline = builder.retry_for(RETRY_LIMIT).spawn();
    tokio::time::timeout(TAKEOVER_TIMEOUT, pipeline.ready()).await.ok().transpose()?;
    Ok((pipeline.status().state() != State::Standby).then_some(pipeline))
}

fn show(wrong: &Difference, as_json: bool) -> Result<()> {
    if !as_json {
        return print(0, &wrong.to_string());
    }
    let line = json!({
        "kind": wrong.kind().to_string(),
        "sink": wrong.sink(),
        "sink_name": wrong.sink_name(),
        "table": wrong.table(),
        "row": wrong.row(),
        "columns": wrong.columns(),
    });
    writeln!(std::io::stdout(), "{line}").map_err(Error::fatal)
}

fn summarize(found: &Verification, as_json: bool) -> Result<()> {
    if as_json {
        let line = json!({
            "kind": "totals",
            "rows": found.rows(),
            "rows_in_flux": found.rows_in_flux(),
            "differences": found.differences(),
            "skipped": found.skipped(),
            "pipeline_behind": found.is_pipeline_behind(),
        });
        return writeln!(std::io::stdout(), "{line}").map_err(Error::fatal);
    }
    found.skipped().iter().try_for_each(|line| print(0, &format!("skipped   {line}")))?;
    let [rows, in_flux, wrong] =
        [found.rows(), found.rows_in_flux(), found.differences()].map(HumanCount);
    print(
        0,
        &format!("{rows} rows compared, {wrong} wrong; {in_flux} others were changing meanwhile"),
    )
}

fn conclude(found: &Verification, as_json: bool, advice: &str) -> Result<()> {
    summarize(found, as_json)?;
    let hint = match found.is_pipeline_behind() {
        true => "the pipeline is not running, so this includes what it has yet to deliver",
        false => advice,
    };
    match found.differences() {
        _ if found.is_ok() => Ok(()),
        0 => Err(Error::fatal("not every table could be compared")),
        _ => Err(Error::fatal("some rows are not as the source has them").with_hint(hint)),
    }
}
