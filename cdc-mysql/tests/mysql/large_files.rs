//! Binlog files past 4 GiB, where the log's own 32-bit positions wrap around.

use std::{fs::File, os::unix::fs::FileExt};

use cdc_core::Batch;
use cdc_testkit::{Capture, MySql, Server, capture::lines};

use crate::capture::{head, inserts, source};

const GAP: u64 = 1 << 32;
const FILLER: u32 = 1 << 18;

/// Puts 4 GiB of ignorable events into a closed file. Their bodies are holes, which take no room,
/// and the positions in the events after them stay true in their low 32 bits.
fn stretch(file: &std::path::Path, at: u64) {
    const IGNORABLE_KIND: u8 = 28;
    const IGNORABLE_FLAG: [u8; 2] = [0x80, 0];
    let rest = std::fs::read(file).unwrap().split_off(at as usize);
    let file = File::options().write(true).open(file).unwrap();
    file.set_len(at).unwrap();
    for start in (at..at + GAP).step_by(FILLER as usize) {
        let [size, end] = [FILLER, (start as u32).wrapping_add(FILLER)].map(u32::to_le_bytes);
        let header = [&[1, 0, 0, 0, IGNORABLE_KIND, 1, 0, 0, 0][..], &size, &end, &IGNORABLE_FLAG];
        file.write_all_at(&header.concat(), start).unwrap();
    }
    file.write_all_at(&rest, at + GAP).unwrap();
}

async fn resumes_past_4_gib(options: &[&str]) {
    let server = MySql::start(&[options, &["--binlog-checksum=NONE"]].concat());
    let mut session = server.database("d").await;
    session.execute("CREATE TABLE t (id int)").await;
    let mut capture = Capture::start(source(server.url(), "d")).await;
    session.execute("INSERT INTO t VALUES (1)").await;
    let (file, before_gap) = head(&mut session).await;
    session.execute("INSERT INTO t VALUES (2); CREATE TABLE u (id int)").await;
    let (_, before_stop) = head(&mut session).await;
    session.execute("SET binlog_format = 'STATEMENT'; INSERT INTO u VALUES (0)").await;
    session.execute("SET binlog_format = 'ROW'; INSERT INTO t VALUES (3); FLUSH BINARY LOGS").await;
    session.execute("INSERT INTO t VALUES (4)").await;
    stretch(&server.binlog(&file), before_gap);

    // The stop leaves a checkpoint beyond the gap.
    let (batches, outcome) = capture.run(true).await;
    assert!(outcome.unwrap_err().to_string().contains("as a statement"));
    let delivered: Vec<_> = batches.iter().flat_map(lines).collect();
    assert_eq!(delivered, [inserts([1, 2]), vec!["create u".into()]].concat());
    assert!(capture.position().await.starts_with(&format!("{file}:{}", before_stop + GAP)));

    capture.source = capture.source.exclude_tables(["d.u"]);
    let batches = capture.batches().await;
    assert_eq!(batches.iter().flat_map(lines).collect::<Vec<_>>(), inserts([3, 4]));
    let first = batches.iter().flat_map(Batch::changes).next().unwrap();
    let offset = first.meta().place().offset();
    assert!((before_stop + GAP..before_stop + GAP + 999).contains(&offset), "{offset}");
}

#[tokio::test]
#[ignore = "`cargo test-all` runs it"]
async fn by_position() {
    resumes_past_4_gib(&[]).await;
}

#[tokio::test]
async fn by_gtid() {
    resumes_past_4_gib(MySql::GTID).await;
}
