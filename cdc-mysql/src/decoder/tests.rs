//! Events that no test server can be made to log on demand.

use super::*;
use crate::{binlog::Events, cursor::FilePosition};

fn decoder() -> Decoder {
    Decoder::new(Cursor::default(), Scratch::new(None), 1000)
}

fn event<'a>(kind: u8, body: &'a [u8], end: &'a FilePosition) -> Event<'a> {
    Event { kind, timestamp: 0, server_id: 1, ignorable: false, body, offset: 0, end }
}

#[test]
fn an_unknown_event_stops_it_unless_the_server_marks_it_ignorable() {
    let end = FilePosition::start_of("binlog.1");
    for (kind, expected) in [(200, "type 200"), (kind::INCIDENT, "incident")] {
        let error = decoder().event(&event(kind, &[], &end)).err().unwrap();
        assert!(error.to_string().contains(expected), "{error}");
    }
    assert!(decoder().event(&Event { ignorable: true, ..event(200, &[], &end) }).is_ok());
}

#[test]
fn a_logged_rollback_stops_it_only_if_rows_have_been_sent() {
    let (end, rollback) =
        (FilePosition::start_of("binlog.1"), [&[0; 14][..], b"ROLLBACK"].concat());
    for is_sent in [false, true] {
        let (mut decoder, start) = (decoder(), event(kind::ANONYMOUS_GTID, &[0; 25], &end));
        decoder.event(&start).unwrap();
        let transaction = current(&mut decoder.transaction).unwrap();
        transaction.capture(&start, &mut decoder.identity, &mut decoder.builder).unwrap();
        if is_sent {
            decoder.take_part().unwrap();
        }
        let outcome = decoder.event(&event(kind::QUERY, &rollback, &end));
        assert_eq!(outcome.is_err_and(|error| error.to_string().contains("rolls back")), is_sent);
    }
}

fn packet(kind: u8, end: u32, body: &[u8]) -> Vec<u8> {
    let size = (19 + body.len() + 4) as u32;
    let event = [
        &[0, 0, 0, 0, kind, 1, 0, 0, 0][..],
        &size.to_le_bytes(),
        &end.to_le_bytes(),
        &[0; 2],
        body,
    ]
    .concat();
    [&[0][..], &event, &crc32fast::hash(&event).to_le_bytes()].concat()
}

/// As MariaDB 11.4 writes them, and here across 4 GiB.
#[test]
fn events_with_no_position_have_the_one_that_follows_from_their_size() {
    let start = u64::from(u32::MAX) - 60;
    let packets = [
        packet(kind::ROTATE, 0, &[&start.to_le_bytes()[..], b"binlog.1"].concat()),
        packet(kind::MARIADB_GTID, (start + 40) as u32, &[0; 17]),
        packet(kind::TABLE_MAP, 0, &[0; 7]),
        packet(kind::WRITE_ROWS_V1, 0, &[0; 77]),
        packet(kind::XID, (start + 201) as u32, &[0; 8]),
    ];
    let mut events = Events::new();
    let ends = packets.map(|packet| events.read(&packet).unwrap().end.offset - start);
    assert_eq!(ends, [0, 40, 70, 170, 201]);
}
