//! A real log, damaged in every part, gives errors or values, with no panic and in little memory.

use cdc_core::Warnings;
use cdc_testkit::{MySql, Server, Version};
use fastrand::Rng;

use super::*;
use crate::{
    binlog::{Events, earlier_gtids},
    client::{Options, QueryClient},
    schema::{Catalog, Selection, Tracker},
    server::Settings,
};

/// A batch's own buffers count too.
const MOST_BYTES: u64 = 4 << 20;
const HEADER: usize = 19;

const COMMON: &[&str] = &[
    "CREATE TABLE t (id int unsigned PRIMARY KEY, d decimal(20,5) DEFAULT 1.5, b bit(9) DEFAULT \
     b'1', y year, t time(3) DEFAULT '1:2:3', dt datetime(6), ts timestamp(2) NULL, c char(4) \
     CHARSET latin1 DEFAULT 'é', v varchar(300) COLLATE utf16_bin, n binary(3) DEFAULT x'00', l \
     text(70), e enum('a','b') DEFAULT 'b', s set('x','y'), j json, g point, f float(7,2), UNIQUE \
     u (c(2), y)) /*!50100 COMMENT 'x' */",
    "INSERT INTO t VALUES (1, -2.5, 3, 2024, '-1:2:3.4', NOW(6), NOW(), 'é', 'ü', 'a', \
     REPEAT('l', 99), 'a', 'x,y', '{\"a\": [1, 2.5, \"a long text\"], \"b\": {}}', POINT(1, 2), \
     1.5)",
    "UPDATE t SET j = JSON_REMOVE(JSON_SET(j, '$.a[2]', 'short'), '$.a[0]'), id = 2",
    "BEGIN; UPDATE t SET y = 1999; SAVEPOINT s; UPDATE t SET y = 2000; COMMIT",
    "XA START 'x'; UPDATE t SET e = 'b'; XA END 'x'; XA PREPARE 'x'; XA COMMIT 'x'",
    "ALTER TABLE t ADD z bigint(5) zerofill NOT NULL DEFAULT 7 AFTER id, CHANGE c k varchar(9) \
     FIRST, RENAME COLUMN y TO w, DROP INDEX u, ALTER d SET DEFAULT -2e1, DROP b, MODIFY dt \
     datetime(3)",
    "ALTER TABLE t CONVERT TO CHARACTER SET utf8mb4, ADD UNIQUE (z, w)",
    "CREATE TABLE c AS SELECT id, e, j FROM t",
    "CREATE TABLE k LIKE c",
    "RENAME TABLE c TO spare, k TO c, spare TO k",
    "CREATE TABLE p (id int PRIMARY KEY, up int, j json, CONSTRAINT f FOREIGN KEY (up) REFERENCES \
     p (id) ON DELETE SET NULL, FOREIGN KEY (up) REFERENCES d.p (id) ON UPDATE CASCADE)",
    "INSERT INTO p VALUES (1, NULL, '[1, 2]'), (2, NULL, '[3]'); ALTER TABLE p DROP FOREIGN KEY f",
    "UPDATE p SET id = id + 2, j = JSON_SET(j, '$[0]', 4)",
    "TRUNCATE c",
    "DROP TABLE k",
];
const ONLY_MYSQL: &[&str] = &[
    "CREATE TABLE m (v vector(2))",
    "SET gtid_next = 'AUTOMATIC:tag'; INSERT INTO m VALUES (STRING_TO_VECTOR('[1,2]'))",
    "SET binlog_transaction_compression = ON; UPDATE t SET l = REPEAT('m', 99)",
];
const ONLY_MARIADB: &[&str] = &[
    "CREATE TABLE m (u uuid, i inet6, c text COMPRESSED, h blob UNIQUE)",
    "INSERT INTO m VALUES (UUID(), '::1', REPEAT('c', 500), 'h')",
    "SET GLOBAL log_bin_compress = ON, GLOBAL log_bin_compress_min_len = 10",
    "UPDATE m SET h = 'i'",
    "ALTER TABLE m DROP COLUMN IF EXISTS i",
];
const WORDS: [&str; 16] = [
    "(",
    ")",
    ",",
    "'",
    "`",
    "/*!",
    "*/",
    "-",
    " 0 ",
    "4294967295",
    "99999999999999999999",
    "1e999",
    " DEFAULT ",
    " KEY ",
    "é",
    "\\",
];

/// The events at the top of the file, and then those of each transaction.
fn transactions(mut file: &[u8]) -> Vec<Vec<Vec<u8>>> {
    let mut all = vec![Vec::new()];
    file = &file[4..];
    while !file.is_empty() {
        let event;
        (event, file) = file.split_at(Reader::new(&file[9..]).u32().unwrap() as usize);
        if matches!(event[4], kind::GTID | kind::TAGGED_GTID | kind::MARIADB_GTID) {
            all.push(Vec::new());
        }
        all.last_mut().unwrap().push(event.to_vec());
    }
    all
}

fn damage(event: &mut Vec<u8>, random: &mut Rng) {
    let at = random.usize(HEADER..=event.len());
    let end = event.len().min(at + random.usize(..9));
    let bytes = match random.u8(..8) {
        0 => return event[4] = if random.bool() { random.u8(..43) } else { random.u8(160..173) },
        1 => return event.truncate(at),
        2 => vec![0xff; end - at],
        3 => vec![0; end - at],
        4 | 5 if event[4] == kind::QUERY => random.choice(WORDS).unwrap().into(),
        4 => event[random.usize(..=end)..end].to_vec(),
        _ => {
            return event.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << random.u8(..8));
        }
    };
    event.splice(at..end, bytes);
}

/// Does what the follower does, apart from sending. Returns the number of changes.
async fn replay(tracker: &mut Tracker<'_>, log: impl Iterator<Item = &Vec<u8>>) -> Result<usize> {
    let (mut events, mut decoder) =
        (Events::new(), Decoder::new(Cursor::default(), Scratch::new(None), 1000));
    for bytes in log {
        let mut packet = [&[0], &bytes[..]].concat();
        packet[10..14].copy_from_slice(&(bytes.len() as u32).to_le_bytes());
        loop {
            let event = events.read(&packet)?;
            earlier_gtids(&event)?;
            match decoder.event(&event)? {
                Step::Done => {}
                Step::NewFile => decoder.enter_file(&event)?,
                Step::Release(_) | Step::Unprepared(_) => decoder.commit(&event)?,
                Step::NewTable(map) => {
                    let (name, mut row_decoder) = (tracker.name_of(&map), None);
                    if let Some(layout) = tracker.layout(&map).await? {
                        let revision = tracker.correction(&name, &layout, event.end).await?;
                        decoder.notify(&event, tracker.apply(revision.unwrap_or_default()))?;
                        row_decoder = tracker.row_decoder(&name, &layout).await?;
                    }
                    decoder.map_table(&event, map.id, row_decoder, tracker.cascades(&map)?)?;
                }
                Step::Statement(query) => {
                    let is_explicit = decoder.is_explicit();
                    let revision = tracker.revision(&query, is_explicit, false, event.end).await?;
                    decoder.notify(&event, tracker.apply(revision))?;
                    if !is_explicit {
                        decoder.commit(&event)?;
                    }
                }
            }
            if !events.has_more() {
                break;
            }
        }
    }
    Ok(decoder.builder.finish().change_count())
}

fn survives(version: Version, options: &[&str], own_statements: &[&str]) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let options = [options, &["--binlog-checksum=NONE", "--binlog-row-metadata=FULL"]].concat();
    let server = MySql::start_of(version, &options);
    let patterns = crate::schema::Patterns { include: vec!["d.*".into()], ..Default::default() };
    let (selection, warnings) = (
        Selection {
            patterns,
            ddl: true,
            account_statements: true,
            is_observer: false,
            has_mirror: false,
        },
        Warnings::default(),
    );
    let (mut tracker, log) = runtime.block_on(async {
        let mut session = server.database("d").await;
        session.each(&[COMMON, own_statements].concat()).await;
        let file = session.texts("SHOW BINARY LOGS").await.pop().unwrap();
        let mut client = QueryClient::new(Options::parse(server.url()).unwrap());
        let settings = Settings::read(client.connection().await.unwrap()).await.unwrap();
        let tracker = Tracker::new(client, settings, &selection, &warnings).await.unwrap();
        // The server names the file before it sends it.
        let mut log = transactions(&std::fs::read(server.binlog(&file)).unwrap());
        let rotate =
            [&[0, 0, 0, 0, kind::ROTATE][..], &[0; 14], &4u64.to_le_bytes(), file.as_bytes()];
        log[0].insert(1, rotate.concat());
        (tracker, log)
    });

    let rounds = std::env::var("CDC_TEST_MUTATIONS").map_or(150, |count| count.parse().unwrap());
    let (mut random, mut stored) =
        (Rng::with_seed(1), crate::cursor::FORMAT.write(&Catalog::default()).unwrap());
    let (mut changes, mut errors, mut peak) = (0, 0, 0);
    for transaction in &log[1..] {
        for _ in 0..rounds {
            let mut events = [&log[0][..], transaction].concat();
            let first = if random.u8(..8) == 0 { 0 } else { log[0].len() };
            let victim = random.usize(first..events.len());
            (0..random.u8(1..4)).for_each(|_| damage(&mut events[victim], &mut random));
            tracker.catalog = Catalog::from_stored(&stored).unwrap();
            let used = allocation_counter::measure(|| {
                errors +=
                    usize::from(runtime.block_on(replay(&mut tracker, events.iter())).is_err());
            });
            peak = peak.max(used.bytes_max);
            assert!(peak < MOST_BYTES, "{peak} bytes for {}", events[victim].escape_ascii());
        }
        tracker.catalog = Catalog::from_stored(&stored).unwrap();
        changes +=
            runtime.block_on(replay(&mut tracker, log[0].iter().chain(transaction))).unwrap();
        stored = tracker.catalog.take_changed().unwrap().unwrap_or(stored);
    }
    let runs = rounds * (log.len() - 1);
    println!("{version:?}: {runs} damaged transactions, {errors} refused, at most {peak} bytes");
    assert!(
        changes >= 6 && (runs / 10..runs * 9 / 10).contains(&errors),
        "{changes}, {errors} of {runs}"
    );
}

#[test]
fn of_mysql() {
    survives(
        Version::V9,
        &[
            MySql::GTID,
            &["--binlog-row-value-options=PARTIAL_JSON", "--innodb-native-foreign-keys"],
        ]
        .concat(),
        ONLY_MYSQL,
    );
}

#[test]
fn of_mariadb() {
    survives(Version::MariaDb, &[], ONLY_MARIADB);
}
