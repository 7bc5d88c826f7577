use fastrand::Rng;

use crate::round_trip::{Column, clock, column, date, digits, hex};

/// Creates the types that are not built in.
pub const POSTGRES_TYPES: &str = r#"CREATE TYPE mood AS ENUM ('a,b', 'it''s', 'q"', '', 'NULL', '😀', '{\}');
    CREATE DOMAIN price AS numeric(10,2); CREATE DOMAIN nested AS price; CREATE DOMAIN list AS int[];
    CREATE DOMAIN feeling AS mood; CREATE TYPE pair AS (a int, b text);
    CREATE EXTENSION hstore; CREATE EXTENSION citext"#;

/// A column whose values are given as text.
fn typed(
    type_text: impl Into<String>,
    boundaries: &[&str],
    random: impl FnMut() -> String,
) -> Column {
    let (type_text, values) = column(type_text, boundaries, random);
    let literal = |value: &String| format!("'{}'::{type_text}", value.replace('\'', "''"));
    let values = values.iter().map(literal).collect();
    (type_text, values)
}

fn text(random: &mut Rng, most: usize) -> String {
    let alphabet: Vec<_> = "aZ0 é€世😀\"'\\\n\t{},;\u{1a}\u{7f}".chars().collect();
    (0..random.usize(..=most)).map(|_| *random.choice(&alphabet).unwrap()).collect()
}

fn numbers(random: &mut Rng, major: u32) -> Vec<Column> {
    let mut columns = vec![typed("bool", &[], || random.bool().to_string())];
    for (name, bits) in [("int2", 16), ("int4", 32), ("int8", 64)] {
        let least = i64::MIN >> (64 - bits);
        let boundaries = ["0", &least.to_string(), &(!least).to_string()];
        columns.push(typed(name, &boundaries, || random.i64(least..=!least).to_string()));
    }
    for name in ["oid", "xid", "cid"] {
        columns.push(typed(name, &["0", "4294967295"], || random.u32(..).to_string()));
    }
    columns.push(typed("xid8", &["18446744073709551615"], || random.u64(..).to_string()));
    let special = ["NaN", "Infinity", "-Infinity", "-0"];
    columns.push(typed("float4", &[&special[..], &["1e-45", "3.4028235e38"]].concat(), || {
        format!("{:e}", f32::from_bits(random.u32(..)))
    }));
    columns.push(typed("float8", &[&special[..], &["5e-324"]].concat(), || {
        format!("{:e}", f64::from_bits(random.u64(..)))
    }));
    let mut decimal = |whole: usize, scale: usize| {
        let (sign, whole) = (if random.bool() { "-" } else { "" }, random.usize(..=whole));
        format!("{sign}0{}.{}", digits(random, whole), digits(random, scale))
    };
    let extremes = [&special[..], &["1e131071", "-1e-16383", "1.500"]].concat();
    columns.push(typed("numeric", &extremes, || decimal(60, 40)));
    columns.push(typed("numeric(1000,500)", &["NaN", "0"], || decimal(500, 500)));
    columns.push(typed("numeric(1)", &["-9"], || decimal(1, 0)));
    if major >= 15 {
        columns.push(typed("numeric(5,-3)", &["0"], || decimal(7, 0)));
        columns.push(typed("numeric(2,5)", &["0.00099"], || "-0.00001".into()));
    }
    for name in ["price", "nested"] {
        columns.push(typed(name, &[], || decimal(8, 2)));
    }
    let amounts = ["0", "-0.01", "-92233720368547758.08", "92233720368547758.07"];
    columns.push(typed("money", &amounts, || decimal(15, 2)));
    for width in [1, 7, 8, 9, 63, 64, 65, 200] {
        let boundaries = ["0".repeat(width), "1".repeat(width)];
        columns.push(typed(format!("bit({width})"), &[&boundaries[0], &boundaries[1]], || {
            (0..width).map(|_| random.digit(2)).collect()
        }));
    }
    columns.push(typed("varbit", &["", "0"], || {
        (0..random.u8(..)).map(|_| random.digit(2)).collect()
    }));
    columns
}

fn times(random: &mut Rng, major: u32) -> Vec<Column> {
    let days =
        ["infinity", "-infinity", "4713-01-01 BC", "0001-12-31 BC", "0001-01-01", "10000-01-01"];
    let era = |random: &mut Rng| if random.u8(..4) == 0 { (" BC", 4000) } else { ("", 12_000) };
    let mut columns = vec![typed("date", &[&days[..], &["5874897-12-31"]].concat(), || {
        let (era, last) = era(random);
        date(random, 1..=last) + era
    })];
    for precision in [0, 1, 3, 5, 6] {
        let last = format!("294276-12-31 23:59:59.{}0", "9".repeat(precision));
        for name in ["timestamp", "timestamptz"] {
            columns.push(typed(
                format!("{name}({precision})"),
                &[&days[..], &[&last]].concat(),
                || {
                    let (era, last) = era(random);
                    format!(
                        "{} {}+05:45{era}",
                        date(random, 1..=last),
                        clock(random, 24, precision)
                    )
                },
            ));
        }
        columns.push(typed(format!("time({precision})"), &["00:00", "24:00"], || {
            clock(random, 24, precision)
        }));
    }
    columns.push(typed("timetz", &["24:00-15:59", "00:00+01:02:03"], || {
        format!("{}{:+03}:30", clock(random, 24, 6), random.i8(-14..14))
    }));
    let spans = ["0", "-178000000 years", "1 mon -1 day -0.000001 sec", "infinity", "-infinity"];
    columns.push(typed("interval", &spans[..if major >= 17 { 5 } else { 3 }], || {
        format!("{} mon {} day {} microseconds", random.i16(..), random.i16(..), random.i32(..))
    }));
    columns
}

fn strings(random: &mut Rng) -> Vec<Column> {
    let awkward = ["", "NULL", " a ", "{a}", "infinity", "\\"];
    let mut columns: Vec<_> =
        [("text", 300), ("varchar(20)", 20), ("char(10)", 10), ("name", 15), ("citext", 9)]
            .map(|(name, most)| typed(name, &awkward, || text(random, most)))
            .into();
    let bytes =
        |random: &mut Rng, count| hex(&(0..count).map(|_| random.u8(..)).collect::<Vec<_>>());
    columns.push(typed("bytea", &["", "\\x00"], || format!("\\x{}", bytes(random, 100))));
    columns.push(typed("uuid", &[], || bytes(random, 16).to_uppercase()));
    for name in ["json", "jsonb"] {
        let documents = ["null", "{\"b\": 1,\n \"a\": 1.50, \"a\": 1e400}", "\"\\u00e9\""];
        columns.push(typed(name, &documents, || {
            serde_json::json!([text(random, 30), random.f64()]).to_string()
        }));
    }
    for name in ["mood", "feeling"] {
        let labels = ["a,b", "it's", "q\"", "", "NULL", "😀", "{\\}"];
        columns.push(typed(name, &labels, || random.choice(labels).unwrap().into()));
    }
    columns.push(typed("list", &["{}", "[0:1]={1,NULL}", "{{1},{2}}"], || {
        format!("{{{}}}", random.i32(..))
    }));
    columns.push(typed("point", &["(NaN,-Infinity)", "(-0,5e-324)"], || {
        format!("({},{})", random.f64(), -random.f64())
    }));
    columns
}

/// They are delivered as the server writes them. `@` becomes a random number.
fn others(random: &mut Rng) -> Vec<Column> {
    let examples = [
        ("\"char\"", "@"),
        ("refcursor", "c@"),
        ("xml", "<a b=\"@\">é</a>"),
        ("jsonpath", "$.a[@] ? (1 > 0)"),
        ("inet", "10.0.0.@/8"),
        ("cidr", "2001:db8:@::/48"),
        ("macaddr", "08:00:2b:01:02:@"),
        ("macaddr8", "08:00:2b:01:02:03:04:@"),
        ("line", "{1,-@,0.5}"),
        ("lseg", "[(0,0),(@,1)]"),
        ("box", "(0.1,0),(@,1)"),
        ("path", "[(0,0),(@,1)]"),
        ("polygon", "((0,0),(@,1),(2,3))"),
        ("circle", "<(0,1),@>"),
        ("tsvector", "'a b':@ c"),
        ("tsquery", "a & !b@"),
        ("pg_lsn", "FFFFFFFF/@"),
        ("tid", "(@,1)"),
        ("txid_snapshot", "@:200:"),
        ("pg_snapshot", "@:200:150"),
        ("aclitem", "postgres=r/postgres"),
        ("int2vector", "1 @"),
        ("oidvector", "1 @"),
        ("int4range", "[-@,@]"),
        ("int8range", "(,@]"),
        ("numrange", "(0.50,@]"),
        ("daterange", "[20@-01-01,infinity)"),
        ("tsrange", "[20@-01-01 12:00,)"),
        ("tstzrange", "[20@-01-01 12:00+02,)"),
        ("int4multirange", "{[1,2],[5,@]}"),
        ("int8multirange", "{}"),
        ("nummultirange", "{(0.5,@)}"),
        ("datemultirange", "{[20@-01-01,)}"),
        ("tsmultirange", "{[20@-01-01,)}"),
        ("tstzmultirange", "{[20@-01-01,)}"),
        ("regclass", "pg_class"),
        ("regcollation", "\"C\""),
        ("regconfig", "english"),
        ("regdictionary", "simple"),
        ("regnamespace", "pg_catalog"),
        ("regoper", "||/"),
        ("regoperator", "+(int,int)"),
        ("regproc", "now"),
        ("regprocedure", "sum(int)"),
        ("regrole", "postgres"),
        ("regtype", "int"),
        ("pair", "(@,\"a, \"\"b\")"),
        ("hstore", "a=>@, \"b c\"=>NULL"),
    ];
    let column = |(name, example): (&str, &str)| {
        typed(name, &[], || example.replace('@', &random.u8(10..100).to_string()))
    };
    examples.map(column).into()
}

/// Empty, with NULLs, with another lower bound, and with up to three dimensions.
fn array_of((type_text, values): &Column, random: &mut Rng) -> Column {
    let is_list = ["list", "int2vector", "oidvector"].contains(&&**type_text);
    let (array, mut values) = (format!("{type_text}[]"), values.iter().cycle());
    let empty = format!("'{{}}'::{array}");
    column(&array, &[&empty], || {
        let (a, b) = (values.next().unwrap(), values.next().unwrap());
        match random.u8(..4) {
            // `ARRAY` would join lists into one.
            _ if is_list => format!("array_fill({a}, '{{2}}')"),
            0 => format!("ARRAY[{a}, NULL, {b}]"),
            1 => format!("ARRAY[[[{a}], [{b}]], [[NULL::{type_text}], [{a}]]]"),
            2 => format!("array_fill({a}, '{{2,1}}', '{{{},{}}}')", random.i8(..), random.u8(..2)),
            _ => format!("ARRAY[{a}, {b}]"),
        }
    })
}

/// Every built-in type and an array of it.
pub fn of_postgres(major: u32, random: &mut Rng) -> Vec<Column> {
    let scalars =
        [numbers(random, major), times(random, major), strings(random), others(random)].concat();
    let arrays: Vec<_> = scalars.iter().map(|scalar| array_of(scalar, random)).collect();
    [scalars, arrays].concat()
}
