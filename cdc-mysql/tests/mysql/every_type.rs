//! A table of every type, with boundary and seeded random values, against the server's SELECT.

use cdc_testkit::{
    Capture, MySql, Server, Version, every_type,
    round_trip::{self, Column},
};
use fastrand::Rng;

use crate::{
    capture::{capture_of, source},
    printed::Select,
};

/// Once with the definition parsed from the log, and once with it read from the server.
async fn decodes_to_what_select_gives(version: Version) {
    let (server, random) = (MySql::shared_of(version), &mut Rng::with_seed(version as u64));
    let columns = every_type::of_mysql(version, random);
    let (parsed, mut session) = capture_of(
        server,
        "every_type",
        "SET sql_mode = 'ALLOW_INVALID_DATES', time_zone = '+00:00'",
    )
    .await;
    session.execute(&round_trip::create_table(&columns)).await;
    round_trip::run(&parsed, &mut session, &columns, &Select, random).await;

    // MySQL 5.7 reveals a label only in a row that holds it.
    let doubtful = |(at, (type_text, _)): (usize, &Column)| {
        let member = if type_text.starts_with("set") { "1 << (n - 1)" } else { "n" };
        (type_text.contains('😀') || type_text.ends_with("SET binary"))
            .then(|| format!("c{at} = {member}"))
    };
    let members: Vec<_> = columns.iter().enumerate().filter_map(doubtful).collect();
    for number in (1..10).filter(|_| version == Version::V5_7) {
        let members = members.join(",").replace('n', &number.to_string());
        session.execute(&format!("INSERT INTO t SET id = {number}, {members}")).await;
    }
    let loaded = Capture::start(source(server.url(), "every_type")).await;
    session.execute("TRUNCATE t").await;
    round_trip::run(&loaded, &mut session, &columns, &Select, random).await;
}

crate::on_each_version!(decodes_to_what_select_gives);

async fn serves_as_a_key(version: Version) {
    let (server, random) = (MySql::shared_of(version), &mut Rng::with_seed(version as u64));
    let mut session = server.database("every_key").await;
    session.execute("SET sql_mode = 'ALLOW_INVALID_DATES', time_zone = '+00:00', binlog_row_image = MINIMAL, explicit_defaults_for_timestamp = 1").await;
    let (source, mut columns) =
        (source(server.url(), "every_key"), every_type::of_mysql(version, random));
    // MySQL 5.7 reveals such a label only in a row that holds it.
    columns.retain(|(type_text, _)| version != Version::V5_7 || !type_text.contains('😀'));
    assert!(round_trip::as_keys(source, &mut session, MySql::DIALECT, &columns).await > 50);
}

crate::on_each_version!(serves_as_a_key: V5_7, V8_4, MariaDb);
