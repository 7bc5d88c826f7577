//! Draws the rows of the published table that are multiples of Debezium's rate.

use std::{fmt::Write, fs, path::Path};

const LABELS: f64 = 250.0;
const BARS: f64 = 400.0;
const ROW: usize = 28;

/// The work, the measured ratio and the target.
fn parse(line: &str) -> Option<(&str, f64, f64)> {
    let [_, work, measured, target, ..] = line.split('|').map(str::trim).collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let measured = measured.strip_suffix("× Debezium")?.parse().ok()?;
    Some((work, measured, target.strip_suffix('×')?.parse().ok()?))
}

pub(crate) fn draw() {
    let page = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/performance.md");
    let text = fs::read_to_string(&page).unwrap();
    let rows: Vec<_> = text.lines().filter_map(parse).collect();
    let scale = BARS / rows.iter().map(|row| row.1.max(row.2)).reduce(f64::max).expect("no rows");
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{}' height='{}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='20' font-weight='bold'>Rows a second, with Debezium's as 1. The line is the target.</text>\n",
        LABELS + BARS + 70.0,
        ROW * rows.len() + 44
    );
    for (index, (work, measured, target)) in rows.into_iter().enumerate() {
        let (top, end, goal) = (36 + ROW * index, measured * scale, LABELS + target * scale);
        let (baseline, after) = (top + 15, goal.max(LABELS + end) + 8.0);
        writeln!(
            svg,
            "<text x='12' y='{baseline}'>{work}</text>\
             <rect x='{LABELS}' y='{top}' width='{end:.0}' height='20' fill='#5b9bd5'/>\
             <path d='M{goal:.0} {top}m0 -2v24' stroke='black' stroke-width='2'/>\
             <text x='{after:.0}' y='{baseline}'>{measured:.1}×</text>"
        )
        .unwrap();
    }
    fs::write(page.with_extension("svg"), svg + "</svg>\n").unwrap();
}
