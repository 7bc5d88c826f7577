//! Values that other tools get wrong, spelled out, and every character set.

use cdc_core::Value;
use cdc_testkit::{Capture, MySql, Release, Scratch, Server, Version, capture::next_lines};

use crate::capture::capture_of;

#[tokio::test]
async fn awkward_values_are_exact() {
    let cases = [
        ("mediumint", "-1", "Int(-1)"),
        ("year", "0", "Int(0)"),
        ("tinyint unsigned", "255", "UInt(255)"),
        ("bigint unsigned", "18446744073709551615", "UInt(18446744073709551615)"),
        ("date", "'0000-00-00'", "Date(Date { year: 0, month: 0, day: 0 })"),
        ("date", "'2024-00-10'", "Date(Date { year: 2024, month: 0, day: 10 })"),
        ("time", "'-838:59:59'", "Time(Time(-3020399000000))"),
        ("time(2)", "'-00:00:01.10'", "Time(Time(-1100000))"),
        ("enum('a')", "'not a member'", r#"Text("")"#),
        ("binary(4)", "x'01000000'", "Bytes([1, 0, 0, 0])"),
        ("bit(10)", "b'1000000001'", "UInt(513)"),
        ("int(5) zerofill", "7", "UInt(7)"),
        (
            "decimal(65,30)",
            "-12345678901234567890123456789012345.123456789012345678901234567890",
            r#"Decimal("-12345678901234567890123456789012345.123456789012345678901234567890")"#,
        ),
        (
            "json",
            "JSON_ARRAY(1.50, 12345678901234567890.123456789012345678, DATE '2024-02-29')",
            r#"Json("[1.50,12345678901234567890.123456789012345678,\"2024-02-29\"]")"#,
        ),
        ("json NOT NULL", "DEFAULT", r#"Json("null")"#),
    ];
    let definitions: Vec<_> = cases
        .iter()
        .enumerate()
        .map(|(index, (type_text, ..))| format!("c{index} {type_text}"))
        .collect();
    let (capture, mut session) = capture_of(
        MySql::shared(),
        "awkward",
        &format!("SET sql_mode = ''; CREATE TABLE t ({})", definitions.join(",")),
    )
    .await;
    session
        .execute(&format!("INSERT INTO t VALUES ({})", cases.map(|(_, value, _)| value).join(",")))
        .await;
    assert_eq!(
        capture.lines().await,
        [format!("insert t [{}]", cases.map(|(.., expected)| expected).join(", "))]
    );
}

async fn every_character_of_every_character_set_is_what_convert_gives(version: Version) {
    let server = MySql::shared_of(version);
    let sql = "SELECT character_set_name FROM information_schema.character_sets WHERE \
               character_set_name <> 'binary' ORDER BY 1";
    let charsets = server.session().await.texts(sql).await;
    assert!(charsets.len() >= 39);
    let tables: String = charsets
        .iter()
        .map(|charset| {
            format!(
                "CREATE TABLE {charset} (long_text mediumtext, short_text char(5)) CHARACTER SET \
                 {charset};"
            )
        })
        .collect();
    let (capture, mut session) = capture_of(server, "charsets", &tables).await;

    // What a character set lacks becomes `?` on the way in, or in TIS-620 an unassigned byte.
    let unicode = ('\0'..='\u{ffff}')
        .chain(('\u{10000}'..=char::MAX).step_by(97))
        .chain([char::MAX])
        .filter(|character| *character != '\u{fffd}');
    let hex: String =
        unicode.collect::<String>().bytes().map(|byte| format!("{byte:02x}")).collect();
    session.execute(&format!("SET sql_mode = '', @all = _utf8mb4 x'{hex}'")).await;
    for charset in &charsets {
        let held = format!(
            "REPLACE(CONVERT(CONVERT(@all USING {charset}) USING utf8mb4), '\u{fffd}', '')"
        );
        session
            .execute(&format!(
                "INSERT INTO {charset} VALUES (CONVERT({held} USING {charset}), 'a[~  ')"
            ))
            .await;
    }

    let batches = capture.batches().await;
    let changes: Vec<_> = batches.iter().flat_map(|batch| batch.changes()).collect();
    assert_eq!(changes.len(), charsets.len());
    for (change, charset) in changes.iter().zip(&charsets) {
        let selected = session
            .rows(&format!(
                "SELECT CONVERT(long_text USING utf8mb4), CONVERT(short_text USING utf8mb4) FROM \
                 {charset}"
            ))
            .await;
        let selected = selected[0]
            .iter()
            .map(|bytes| Value::Text(str::from_utf8(bytes.as_ref().unwrap()).unwrap()));
        assert!(change.after().unwrap().values().eq(selected), "{charset} differs");
    }
}

crate::on_each_version!(every_character_of_every_character_set_is_what_convert_gives);

#[tokio::test]
async fn labels_in_other_character_sets_are_utf8() {
    let setup = "CREATE TABLE t (a enum('€','é') CHARACTER SET latin1, b set('中','文') CHARACTER \
                 SET gbk, c enum('😀','?') CHARACTER SET utf16)";
    let (capture, mut session) = capture_of(MySql::shared(), "labels", setup).await;
    session.execute("INSERT INTO t VALUES (1, 3, 1), (2, 2, 2)").await;
    assert_eq!(
        capture.lines().await,
        [
            r#"insert t [Text("€"), Text("中,文"), Text("😀")]"#,
            r#"insert t [Text("é"), Text("文"), Text("?")]"#
        ]
    );
}

async fn text_with_no_unicode_equivalent_stops_unless_replacing_is_chosen(version: Version) {
    let setup = "CREATE TABLE t (a text CHARACTER SET cp1250, b text CHARACTER SET gbk, c text \
                 CHARACTER SET ucs2, d text CHARACTER SET utf8mb3)";
    let (mut capture, mut session) =
        capture_of(MySql::shared_of(version), "unassigned", setup).await;
    session.execute("INSERT INTO t VALUES (x'618162', x'61a14062', x'0061d8000062', 'fine')").await;
    assert!(
        capture
            .stops_with("unassigned.t.a: the text has bytes that stand for no Unicode character")
            .await
            .is_empty()
    );

    capture.source = capture.source.replace_invalid_text(true);
    let mut stream = capture.live().await;
    assert_eq!(
        next_lines(&mut stream, 1).await,
        ["insert t [Text(\"a\u{fffd}b\"), Text(\"a\u{fffd}b\"), Text(\"a\u{fffd}b\"), \
          Text(\"fine\")]"]
    );
    assert_eq!(stream.status().warnings()["mysql_invalid_text"], 3);
}

crate::on_each_version!(text_with_no_unicode_equivalent_stops_unless_replacing_is_chosen);

#[tokio::test]
async fn rows_around_and_over_the_size_of_a_protocol_frame_arrive_whole() {
    let server = MySql::start(&[]);
    let (capture, mut session) =
        capture_of(&server, "large", "CREATE TABLE t (body longblob)").await;
    // One of these makes a packet that fills its frame exactly, and is followed by an empty one.
    let sizes: Vec<usize> = (0xff_ffff - 44..0xff_ffff - 38).chain([40_000_000, 1]).collect();
    for size in &sizes {
        session
            .execute(&format!(
                "INSERT INTO t VALUES (CONCAT(REPEAT('abcdefg', {size} DIV 7), LEFT('abcdefg', \
                 {size} % 7)))"
            ))
            .await;
    }
    let events = session.rows("SHOW BINLOG EVENTS").await;
    let number = |field: &Option<Vec<u8>>| {
        str::from_utf8(field.as_ref().unwrap()).unwrap().parse::<usize>().unwrap()
    };
    assert!(events.iter().any(|event| 1 + number(&event[4]) - number(&event[1]) == 0xff_ffff));

    let (batches, longest) = (capture.batches().await, b"abcdefg".repeat(6_000_000));
    let bodies = batches
        .iter()
        .flat_map(|batch| batch.changes())
        .map(|change| change.after().unwrap().get("body").unwrap());
    assert!(bodies.eq(sizes.iter().map(|size| Value::Bytes(&longest[..*size]))));
}

async fn a_label_that_is_not_text_is_invalid_text(version: Version) {
    let create = "CREATE TABLE t (id int, e enum('fine', x'62ff63') CHARSET utf8mb4, \
                  s set('fine', x'62ff63') CHARSET utf8mb4, \
                  w enum('fine', x'628163') CHARSET cp1250)";
    let rows = "INSERT INTO t VALUES (1, 1, 1, 1); INSERT INTO t VALUES (2, 2, 2, 2)";
    let server = MySql::shared_of(version);
    let (from_log, mut session) = capture_of(server, "bad_label", "DO 0").await;
    session.each(&[create, rows]).await;
    assert_eq!(session.text("SELECT HEX(e) FROM t WHERE id = 2").await, "62FF63");
    let from_server = Capture::with_snapshots("test", from_log.source.clone());
    for mut capture in [from_log, from_server] {
        capture.stops_with("bad_label.t.e: the text has bytes that stand for no Unicode").await;
        capture.source = capture.source.replace_invalid_text(true);
        let last = capture.lines().await.pop().unwrap();
        let label = ", Text(\"b\u{fffd}c\")";
        assert!(last.ends_with(&format!("[Int(2){}]", label.repeat(3))), "{last}");
    }
}

crate::on_each_version!(a_label_that_is_not_text_is_invalid_text);

#[tokio::test]
async fn mariadbs_vectors_are_arrays() {
    let server = MySql::start_in(Scratch::new(), Release::mariadb_11(), &[]);
    let columns = "(id int PRIMARY KEY, small vector(2) NOT NULL, large vector(70), VECTOR INDEX (small) M = 4)";
    let (capture, mut session) =
        capture_of(&server, "d", &format!("CREATE TABLE t {columns}")).await;
    let large: Vec<_> = (0..70u8).map(f32::from).collect();
    let row = format!("(1, VEC_FromText('[1.5,-2]'), VEC_FromText('{large:?}'))");
    session
        .execute(&format!(
            "INSERT INTO t VALUES {row}; SET GLOBAL binlog_row_metadata = FULL;
             CREATE TABLE u {columns}; INSERT INTO u VALUES {row}"
        ))
        .await;
    let printed = session
        .text("SELECT CONCAT('[', VEC_ToText(small), ',', VEC_ToText(large), ']') FROM t")
        .await;
    let expected: Vec<Vec<f32>> = serde_json::from_str(&printed).unwrap();

    let read = Capture::with_snapshots("test", capture.source.clone()).batches().await;
    let batches = [capture.batches().await, read].concat();
    let floats = |value| match value {
        Value::Array(array) => array.iter().collect::<Vec<_>>(),
        other => panic!("{other:?} is no vector"),
    };
    let expected: Vec<Vec<_>> =
        expected.into_iter().map(|it| it.into_iter().map(Value::Float32).collect()).collect();
    let rows = batches
        .iter()
        .flat_map(|batch| batch.changes())
        .map(|change| change.after().unwrap().values().skip(1).map(floats).collect::<Vec<_>>());
    assert_eq!(rows.collect::<Vec<_>>(), vec![expected; 4]);
}
