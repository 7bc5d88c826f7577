//! A process's time and memory, from Linux's `/proc`.

use std::{
    fs,
    io::BufRead,
    time::{Duration, Instant},
};

use cdc_testkit::Process;

const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) seconds: f64,
    pub(crate) cpu_seconds: f64,
    pub(crate) peak_megabytes: f64,
}

pub(crate) fn cpu_seconds(process: &Process) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap();
    let user_and_system = stat.rsplit(')').next().unwrap().split_whitespace().skip(11).take(2);
    user_and_system.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_PER_SECOND
}

/// The kernel's high-water mark of resident memory. It is gone once the process has ended.
fn peak_megabytes(process: &Process) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<f64>().ok()? * 1024.0 / 1e6)
}

/// Watches a process that has just been started, until it succeeds.
pub(crate) fn until_exit(mut process: Process) -> Usage {
    let (started, mut usage) = (Instant::now(), Usage::default());
    loop {
        usage.peak_megabytes = peak_megabytes(&process).unwrap_or(usage.peak_megabytes);
        usage.cpu_seconds = cpu_seconds(&process);
        if let Some(status) = process.exited() {
            assert!(status.success(), "a measured process failed");
            return Usage { seconds: started.elapsed().as_secs_f64(), ..usage };
        }
        // A short run needs a finer clock.
        let pause = (started.elapsed() / 200).min(Duration::from_millis(5));
        std::thread::sleep(pause.max(Duration::from_micros(500)));
    }
}

pub(crate) fn count_lines(mut input: impl BufRead) -> usize {
    std::iter::repeat_with(|| input.skip_until(b'\n').unwrap())
        .take_while(|length| *length > 0)
        .count()
}

/// The rate of runs that are sorted by their times, and their CPU time and memory.
pub(crate) fn columns(rows: usize, runs: &[Usage]) -> (String, String) {
    let rate = |index: usize| format!("{:.0}k", rows as f64 / runs[index].seconds / 1e3);
    let peak = runs.iter().map(|usage| usage.peak_megabytes).fold(0.0, f64::max);
    let cpu_seconds = runs[runs.len() / 2].cpu_seconds;
    let costs = if peak > 0.0 { format!("{cpu_seconds:.2} | {peak:.0}") } else { " | ".into() };
    (format!("{} ({} to {})", rate(runs.len() / 2), rate(runs.len() - 1), rate(0)), costs)
}

/// The runs are Debezium's, the executable's, those of `others`, and those that decode nothing.
pub(crate) fn report(rows: usize, others: &[&str], limits: &[&str], mut runs: Vec<Vec<Usage>>) {
    runs.iter_mut()
        .for_each(|runs| runs.sort_by(|left, right| left.seconds.total_cmp(&right.seconds)));
    let median = |runs: &[Usage]| runs[runs.len() / 2];
    println!(
        "| Reader | Rows/s (slowest to fastest) | × Debezium | × {} | CPU s | Peak MB \
         |\n|---|---|---|---|---|---|",
        limits[0]
    );
    let names = ["Debezium, to a file", "`cdc run`, to a file"];
    let names = names
        .iter()
        .chain(others)
        .map(|name| name.to_string())
        .chain(limits.iter().map(|name| format!("No decoding: {name}")));
    for (name, own) in names.zip(&runs) {
        let ((rate, costs), seconds) = (columns(rows, own), median(own).seconds);
        println!(
            "| {name} | {rate} | {:.1} | {:.2} | {costs} |",
            median(&runs[0]).seconds / seconds,
            median(&runs[2 + others.len()]).seconds / seconds,
        );
    }
}
