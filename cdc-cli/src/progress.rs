//! Shows how far snapshots have got: as bars on a terminal, and otherwise in the log.

use std::{
    collections::HashMap,
    convert::Infallible,
    io::{self, Write},
    sync::LazyLock,
    time::Duration,
};

use cdc_core::{Pipeline, SnapshotStatus, Status};
use indicatif::{
    HumanCount, HumanDuration, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle,
};

const REDRAW: Duration = Duration::from_millis(200);
/// Many small tables can have been read, and wait for one flush.
const MOST_TABLES: usize = 16;
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// It is hidden unless standard error is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Standard error, above the bars.
pub(crate) struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        BARS.suspend(|| io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

pub(crate) async fn show(pipeline: &Pipeline) -> Infallible {
    let mut bars = HashMap::new();
    loop {
        tokio::time::sleep(if BARS.is_hidden() { LOG_INTERVAL } else { REDRAW }).await;
        let status = pipeline.status();
        if BARS.is_hidden() {
            for table in status.snapshots().iter().take(MOST_TABLES) {
                tracing::info!("reading {}: {}", table.table().escape_debug(), figures(table));
            }
        } else {
            draw(&status, &mut bars);
        }
    }
}

fn draw(status: &Status, bars: &mut HashMap<String, ProgressBar>) {
    let mut gone = std::mem::take(bars);
    let mut bar = |name: &str, template| {
        let bar = gone.remove(name).unwrap_or_else(|| {
            let style = ProgressStyle::with_template(template).expect("the template is valid");
            let bar = ProgressBar::hidden().with_style(style).with_finish(ProgressFinish::AndClear);
            BARS.add(bar.with_prefix(name.escape_debug().to_string()))
        });
        bars.entry(name.into()).or_insert(bar).clone()
    };
    for table in status.snapshots().iter().take(MOST_TABLES) {
        let bar = bar(table.table(), "{prefix:24} {wide_bar} {msg}");
        bar.set_length(table.estimated_rows().unwrap_or(u64::MAX));
        bar.set_position(table.rows());
        bar.set_message(figures(table));
    }
    if status.snapshots_waiting() > 0 {
        bar("", "{msg}").set_message(format!("{} more to read", status.snapshots_waiting()));
    }
}

pub(crate) fn figures(table: &SnapshotStatus) -> String {
    let total = table.estimated_rows().map(|rows| format!(" of about {}", HumanCount(rows)));
    let left = table.estimated_time_left().map(|left| format!(", {} left", HumanDuration(left)));
    format!(
        "{}{} rows{}",
        HumanCount(table.rows()),
        total.unwrap_or_default(),
        left.unwrap_or_default()
    )
}
