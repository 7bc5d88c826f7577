//! Events that a MySQL 8.4 cannot be made to log on demand.

use cdc_core::{TableFilter, Warnings};

use super::*;
use crate::{cursor::FilePosition, schema::Catalog, statement::Statement};

fn decoder() -> Decoder {
    let cursor =
        Cursor { server: String::new(), at: FilePosition::default(), file_created: 0, gtids: None };
    Decoder::new(cursor, Scratch::new(None))
}

fn event<'a>(kind: u8, body: &'a [u8], end: &'a FilePosition) -> Event<'a> {
    Event { kind, timestamp: 0, server_id: 1, ignorable: false, body, offset: 0, end }
}

#[test]
fn an_unknown_event_stops_it_unless_the_server_marks_it_ignorable() {
    let end = FilePosition::start_of("binlog.1");
    for (kind, expected) in
        [(200, "type 200"), (kind::INCIDENT, "incident"), (kind::TAGGED_GTID, "tagged")]
    {
        let error = decoder().event(&event(kind, &[], &end)).err().unwrap();
        assert!(error.to_string().contains(expected), "{error}");
    }
    assert!(decoder().event(&Event { ignorable: true, ..event(200, &[], &end) }).is_ok());
}

#[test]
fn a_logged_rollback_of_captured_changes_stops_it() {
    let (end, filter) =
        (FilePosition::start_of("binlog.1"), TableFilter::new(&["d.t"], &[]).unwrap());
    for (table, rollback) in [("t", "ROLLBACK"), ("t", "ROLLBACK TO s"), ("other", "ROLLBACK TO s")]
    {
        let mut decoder = decoder();
        decoder.event(&event(kind::ANONYMOUS_GTID, &[0; 25], &end)).unwrap();
        let outcome =
            ["BEGIN", &format!("TRUNCATE {table}"), rollback].into_iter().try_for_each(|sql| {
                let statement = Statement::parse(sql.into(), "d", 0, false);
                decoder.statement(
                    &event(kind::QUERY, &[], &end),
                    statement,
                    &mut Catalog::default(),
                    &filter,
                    &Warnings::default(),
                )
            });
        assert_eq!(
            outcome.is_err_and(|error| error.to_string().contains("rolls back")),
            table == "t"
        );
    }
}

#[test]
fn noise_as_events_gives_errors_and_no_panic() {
    let (end, mut random, mut errors) =
        (FilePosition::start_of("binlog.1"), fastrand::Rng::with_seed(1), 0);
    let mut decoder = decoder();
    for _ in 0..50_000 {
        let body: Vec<_> = (0..random.usize(..60))
            .map(|_| if random.bool() { random.u8(..4) } else { random.u8(..) })
            .collect();
        let outcome =
            decoder.event(&event(random.u8(..43), &body, &end)).and_then(|step| match step {
                Step::NewTable(map) => map.columns().map(drop),
                Step::Statement(query) => query.session().map(|(mode, _)| {
                    drop(Statement::parse(
                        String::from_utf8_lossy(query.text).into(),
                        "d",
                        mode,
                        true,
                    ))
                }),
                Step::Done | Step::NewFile => Ok(()),
            });
        errors += usize::from(outcome.is_err());
    }
    assert!(errors > 10_000);
}
