use fastrand::Rng;

use crate::{
    Version,
    round_trip::{self, Column, clock, column, date, digits},
};

fn text(random: &mut Rng, most: usize) -> String {
    let alphabet: Vec<_> = "aZ0 é€世😀\"'\\\n\t\0\u{1a}\u{7f}".chars().collect();
    let text: String =
        (0..random.usize(..=most)).map(|_| *random.choice(&alphabet).unwrap()).collect();
    format!("_utf8mb4 {}", hex(text.as_bytes()))
}

fn hex(bytes: &[u8]) -> String {
    format!("x'{}'", round_trip::hex(bytes))
}

fn bytes(random: &mut Rng, most: usize) -> String {
    hex(&(0..random.usize(..=most))
        .map(|_| if random.bool() { 0 } else { random.u8(..) })
        .collect::<Vec<_>>())
}

fn json(random: &mut Rng, depth: u8) -> String {
    let count = random.usize(..5);
    match random.u8(if depth == 0 { 2..14 } else { 0..6 }) {
        0 => format!(
            "JSON_ARRAY({})",
            (0..count).map(|_| json(random, depth - 1)).collect::<Vec<_>>().join(",")
        ),
        1 => format!(
            "JSON_OBJECT({})",
            (0..count)
                .map(|_| format!("{},{}", text(random, 4), json(random, depth - 1)))
                .collect::<Vec<_>>()
                .join(",")
        ),
        2..6 if depth > 0 => json(random, 0),
        2 => (random.i64(..) >> random.u32(..64)).to_string(),
        3 => format!("CAST({} AS UNSIGNED)", random.u64(..) >> random.u32(..64)),
        4 => format!("{:e}", (random.f64() - 0.5) * 10f64.powi(random.i32(-300..300))),
        5 => format!("-1{}.{}", digits(random, 8 * count), digits(random, 5 * count + 1)),
        6 => random.choice(["NULL", "TRUE", "FALSE"]).unwrap().into(),
        7 => format!("DATE '{}'", date(random, 1..=9999)),
        8 => format!("TIME '-{}'", clock(random, 838, count)),
        9 => format!("TIMESTAMP '{} {}'", date(random, 1..=9999), clock(random, 24, count)),
        10 => bytes(random, 130),
        _ => text(random, 200),
    }
}

fn numbers(random: &mut Rng) -> Vec<Column> {
    // YEAR comes first, since it takes a place among the signedness bits of the columns after it.
    let mut columns =
        vec![column("year", &["0", "1901", "2155"], || random.u32(1901..=2155).to_string())];
    for (name, bits) in
        [("tinyint", 8), ("smallint", 16), ("mediumint", 24), ("int", 32), ("bigint", 64)]
    {
        let (least, greatest) = (i64::MIN >> (64 - bits), u64::MAX >> (64 - bits));
        columns.push(column(format!("{name} unsigned"), &["0", &greatest.to_string()], || {
            random.u64(..=greatest).to_string()
        }));
        columns.push(column(name, &["-1", "0", &least.to_string(), &(!least).to_string()], || {
            random.i64(least..=!least).to_string()
        }));
    }
    columns.push(column("bool", &["-128"], || random.bool().to_string()));
    for (precision, scale) in [
        (1, 0),
        (1, 1),
        (9, 0),
        (10, 2),
        (12, 3),
        (18, 9),
        (20, 0),
        (25, 14),
        (30, 30),
        (41, 17),
        (65, 0),
        (65, 30),
    ] {
        let greatest = format!("0{}.{}0", "9".repeat(precision - scale), "9".repeat(scale));
        let tiny = format!("-1 / POW(10, {scale})");
        columns.push(column(
            format!("decimal({precision},{scale})"),
            &["0", &greatest, &format!("-{greatest}"), &tiny],
            || {
                let (sign, whole) =
                    (if random.bool() { "-" } else { "" }, random.usize(..=precision - scale));
                format!("{sign}0{}.{}0", digits(random, whole), digits(random, scale))
            },
        ));
    }
    let finite = |number: f64| if number.is_finite() { format!("{number:e}") } else { "0".into() };
    columns.push(column("float", &["0", "3.402823466e38", "-1.175494351e-38", "1.1"], || {
        finite(f32::from_bits(random.u32(..)).into())
    }));
    columns.push(column("double", &["-0e0", "1.7976931348623157e308", "-5e-324"], || {
        finite(f64::from_bits(random.u64(..)))
    }));
    for bits in [1, 7, 8, 9, 10, 17, 33, 63, 64] {
        let greatest = u64::MAX >> (64 - bits);
        columns.push(column(format!("bit({bits})"), &["0", "1", &greatest.to_string()], || {
            random.u64(..=greatest).to_string()
        }));
    }
    columns
}

fn times(random: &mut Rng) -> Vec<Column> {
    let dates = [
        "'0000-00-00'",
        "'2024-00-10'",
        "'2024-02-00'",
        "'2023-02-31'",
        "'0001-01-01'",
        "'1000-01-01'",
        "'9999-12-31'",
    ];
    let mut columns = vec![column("date", &dates, || format!("'{}'", date(random, 0..=9999)))];
    for precision in 0..=6 {
        let nines = "9".repeat(precision);
        let tiny = format!("{:0>precision$}", "1");
        let times = [
            "838:59:59",
            "-838:59:59",
            "00:00:00",
            &format!("-00:00:00.{tiny}"),
            &format!("-00:00:01.{tiny}"),
            "-00:00:01.1",
            &format!("-838:59:58.{nines}0"),
        ];
        let times = times.map(|time| format!("'{time}'"));
        columns.push(column(
            format!("time({precision})"),
            &times.each_ref().map(|time| &**time),
            || {
                format!(
                    "'{}{}'",
                    if random.bool() { "-" } else { "" },
                    clock(random, 838, precision)
                )
            },
        ));
        let last = format!("'9999-12-31 23:59:59.{nines}0'");
        columns.push(column(
            format!("datetime({precision})"),
            &[&dates[..], &[&last, "'0000-00-00 12:00:01'"]].concat(),
            || format!("'{} {}'", date(random, 0..=9999), clock(random, 24, precision)),
        ));
        let last = format!("'2038-01-19 03:14:07.{nines}0'");
        columns.push(column(
            format!("timestamp({precision})"),
            &["'0000-00-00'", "'1970-01-01 00:00:01'", &last],
            || format!("'{} {}'", date(random, 1971..=2037), clock(random, 24, precision)),
        ));
    }
    columns
}

fn strings(version: Version, random: &mut Rng) -> Vec<Column> {
    let mut columns = vec![column("char(0)", &[], || "''".into())];
    for (name, most) in [
        ("char(10)", 10),
        ("char(64)", 64),
        ("char(255)", 255),
        ("varchar(63)", 63),
        ("varchar(64)", 64),
        ("tinytext", 63),
        ("text", 300),
        ("mediumtext", 300),
        ("longtext", 300),
    ] {
        columns.push(column(name, &["''", "'a  '", &format!("REPEAT('😀', {most})")], || {
            text(random, most)
        }));
    }
    for (name, most) in [
        ("binary(4)", 4),
        ("binary(255)", 255),
        ("varbinary(255)", 255),
        ("varbinary(256)", 256),
        ("tinyblob", 255),
        ("blob", 300),
        ("mediumblob", 300),
        ("longblob", 300),
    ] {
        columns.push(column(
            name,
            &["''", "x'01000000'", "x'0120'", &format!("REPEAT(x'ff', {most})")],
            || bytes(random, most),
        ));
    }
    let labels =
        |count: u32| (0..count).map(|index| format!("'m{index}'")).collect::<Vec<_>>().join(",");
    let awkward = r#"'a,b','it''s','q"','back\\slash','line\nbreak','','why?','😀',' unsigned'"#;
    for (members, count) in [(awkward.to_string(), 9), (labels(255), 255), (labels(256), 256)] {
        columns.push(column(
            format!("enum({members})"),
            &["'not a member'", &count.to_string()],
            || random.u32(1..=count).to_string(),
        ));
    }
    for (members, count) in [
        ("'','x','😀','it''s'".to_string(), 4),
        (labels(9), 9),
        (labels(17), 17),
        (labels(32), 32),
        (labels(33), 33),
        (labels(64), 64),
    ] {
        let all = u64::MAX >> (64 - count);
        columns.push(column(format!("set({members})"), &["0", &all.to_string()], || {
            random.u64(..=all).to_string()
        }));
    }
    // MySQL 5.7 cannot list a label that is not UTF-8.
    let byte = if version == Version::V5_7 { "7f" } else { "ff" };
    columns.push(column(format!("enum('a',x'{byte}',x'c3a9') CHARACTER SET binary"), &[], || {
        random.u8(1..=3).to_string()
    }));
    columns
        .push(column("set('a',x'c3a9') CHARACTER SET binary", &[], || random.u8(..=3).to_string()));

    // There it is text.
    if version == Version::MariaDb {
        return columns;
    }
    let deep = format!("'{}1{}'", "[".repeat(99), "]".repeat(99));
    let documents = [
        "'null'",
        "'{}'",
        "'[]'",
        // MySQL 5.7 prints a whole double as an integer.
        if version == Version::V5_7 { "'1.5'" } else { "'1.0'" },
        "'\"\"'",
        &deep,
        "JSON_ARRAY(REPEAT('x', 70000), 70000, -70000, 4000000000, JSON_OBJECT('k', REPEAT('y', \
         70000), 'n', 1))",
    ];
    columns.push(column("json", &documents, || {
        format!("JSON_ARRAY({}, {})", json(random, 4), json(random, 0))
    }));
    columns
}

fn shapes(random: &mut Rng) -> Vec<Column> {
    let shapes = [
        ("geometry", "POINT(@ 1)"),
        ("point", "POINT(@ -2.5)"),
        ("linestring", "LINESTRING(0 0,@ 1)"),
        ("polygon", "POLYGON((0 0,@ 1,1 2,0 0))"),
        ("multipoint", "MULTIPOINT((0 0),(@ 1))"),
        ("multilinestring", "MULTILINESTRING((0 0,@ 1))"),
        ("multipolygon", "MULTIPOLYGON(((0 0,@ 1,1 2,0 0)))"),
        ("geometrycollection", "GEOMETRYCOLLECTION(POINT(@ 1))"),
    ];
    let mut value = |shape: &str| {
        format!(
            "ST_GeomFromText('{}', {})",
            shape.replace('@', &random.f64().to_string()),
            random.choice([0, 3857, 4326]).unwrap()
        )
    };
    shapes.into_iter().map(|(name, shape)| column(name, &[], || value(shape))).collect()
}

fn own_types(version: Version, random: &mut Rng) -> Vec<Column> {
    let group = |random: &mut Rng| format!("{:x}", if random.bool() { 0 } else { random.u16(..) });
    match version {
        Version::V9 => vec![column("vector(3)", &["STRING_TO_VECTOR('[0]')"], || {
            format!("STRING_TO_VECTOR('[{},-1e30,{}]')", random.f32(), random.f32())
        })],
        Version::MariaDb => vec![
            column(
                "uuid",
                &[
                    "'00000000-0000-0000-0000-000000000000'",
                    "'123e4567-e89b-12d3-a456-426655440000'",
                ],
                || format!("'{:032x}'", random.u128(..)),
            ),
            column("inet4", &["'0.0.0.0'", "'10.0.0.0'"], || {
                format!("INET_NTOA({})", random.u32(..))
            }),
            column(
                "inet6",
                &["'::'", "'::1'", "'::1.2.3.4'", "'::ffff:1.2.3.4'", "'::ffff:0:0'", "'1::'"],
                || format!("'{}'", [(); 8].map(|()| group(random)).join(":")),
            ),
            column("varchar(63) compressed", &["''", "REPEAT('😀', 63)"], || text(random, 63)),
            column("varbinary(255) compressed", &["REPEAT(x'00', 255)"], || bytes(random, 255)),
            column("text compressed", &["''", "REPEAT('ab', 9999)"], || text(random, 300)),
        ],
        _ => Vec::new(),
    }
}

/// They need `sql_mode = 'ALLOW_INVALID_DATES'` and the zone UTC.
pub fn of_mysql(version: Version, random: &mut Rng) -> Vec<Column> {
    [
        numbers(random),
        times(random),
        strings(version, random),
        shapes(random),
        own_types(version, random),
    ]
    .concat()
}

/// JSON without spaces, and with one spelling for each double. A decimal keeps every digit.
pub fn canonical_json(mut text: &str) -> String {
    let mut canonical = String::new();
    while let Some(first) = text.chars().next() {
        let mut escaped = false;
        let closes = |(_, character): &(usize, char)| {
            !std::mem::replace(&mut escaped, false) && {
                escaped = *character == '\\';
                *character == '"'
            }
        };
        let length = match first {
            '"' => text.char_indices().skip(1).find(closes).unwrap().0 + 1,
            '-' | '0'..='9' => {
                text.find(|character| !"+-.e0123456789".contains(character)).unwrap_or(text.len())
            }
            _ => 1,
        };
        let token;
        (token, text) = text.split_at(length);
        let is_double = |number: &f64| {
            token.contains('e')
                || (token.contains('.') && number.to_string() == token.trim_end_matches(".0"))
        };
        match token.parse().ok().filter(is_double) {
            Some(double) => canonical += &format!("{double:e}"),
            // MySQL 5.7 leaves a line break in base64 as it is.
            None => canonical += &token.trim().replace('\n', "\\n"),
        }
    }
    canonical
}
