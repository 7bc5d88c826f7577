use cdc_core::{Op, Value::*, *};
use cdc_transforms::{Rows, Rule};

use crate::log::{Log, table};

async fn labels(log: &Log, rules: Vec<Rule>) -> String {
    let batches = log.batches(rules.into_iter().map(|rule| Box::new(rule) as _).collect()).await;
    batches.unwrap().iter().flat_map(Batch::changes).map(|it| it.label().unwrap_or("-")).collect()
}

fn prices(steps: &[Value<'_>]) -> Log {
    let sku = table("sku", &["id i32", "price decimal"]);
    let log = Log::default().row(&sku, Op::Read, &[Int(1), steps[0]]).row(
        &sku,
        Op::Insert,
        &[Int(2), steps[0]],
    );
    steps
        .windows(2)
        .fold(log, |log, pair| log.row(&sku, Op::Update, &[Int(1), pair[0], Int(1), pair[1]]))
}

#[tokio::test]
async fn a_threshold_is_exact_where_a_double_is_not() {
    const LIMIT: &str = "9007199254740992.000000000000000000001";
    let [at, below] = [Decimal(LIMIT), Decimal("9007199254740992.0000000000000000000009")];
    let log = prices(&[below, at, below, Null, at, Null, below, Decimal("NaN"), below]);
    let in_cel = vec![
        Rule::when("v", &format!("'é' != '' && fell_below('price', {LIMIT})")).unwrap(),
        Rule::when("^", &format!("rose_to(price, decimal('{LIMIT}'))")).unwrap(),
    ];
    let in_rust = vec![
        Rule::on_update("v", |sku| sku.fell_below("price", LIMIT)),
        Rule::on_update("^", |sku| sku.rose_to("price", LIMIT)),
    ];
    assert_eq!(labels(&log, in_cel).await, "--^v------");
    assert_eq!(labels(&log, in_rust).await, "--^v------");
}

#[tokio::test]
async fn a_change_is_one_of_value_and_a_snapshot_row_is_no_transition() {
    let log = prices(&[Decimal("1.5"), Decimal("1.50"), Null, Null, Decimal("2"), Absent]);
    assert_eq!(labels(&log, vec![Rule::when("c", "changed('price')").unwrap()]).await, "---c-c-");
    assert_eq!(labels(&log, vec![Rule::on_update("c", |it| it.changed("price"))]).await, "---c-c-");
    assert_eq!(
        labels(&log, vec![Rule::when("c", "old.price != new.price").unwrap()]).await,
        "-c-c-c-"
    );
    assert_eq!(labels(&log, vec![Rule::when("c", "new.price < 2").unwrap()]).await, "ccc----");
}

#[tokio::test]
async fn the_first_rule_that_holds_for_the_table_prevails() {
    let rules = vec![
        Rule::when("x", "true").unwrap().tables(["shop.other"]),
        Rule::on_change("i", |change| Ok(change.op() == Op::Insert)),
        Rule::when("a", "op in ['insert', 'update'] && table == 'shop.sku'").unwrap(),
    ];
    assert_eq!(labels(&prices(&[Null, Null]), rules).await, "-ia");
}

#[tokio::test]
async fn an_old_value_that_was_not_sent_stops_a_rule_unless_it_asks_first() {
    let log = prices(&[Absent, Decimal("1")]);
    let expected = "the rule \"low\", on the update of shop.sku with id 2-7: the source did not send the old value";
    log.refuses(Rule::when("low", "fell_below(price, 2)").unwrap(), expected).await;
    log.refuses(Rule::on_update("low", |it| it.before("price").map(|_| true)), expected).await;
    log.refuses(Rule::on_update("low", |it| it.changed("cost")), "no column cost").await;
    let careful = Rule::when("low", "fell_below(price, 2) && has(old.price)").unwrap();
    assert_eq!(labels(&log, vec![careful]).await, "---");
}

fn sample() -> Log {
    let columns = [
        "id u64",
        "price decimal",
        "ratio f32",
        "name text",
        "nothing i32",
        "active bool",
        "born date",
        "seen timestamp(6)",
        "opens time(0)",
        "until date",
        "tags text[]",
        "doc json",
        "blob bytes",
        "odd name i32",
    ];
    let day = cdc_core::Date::new(2026, 1, 31);
    let nine = cdc_core::Time::from_micros(9 * 3_600_000_000);
    let tags = [Text("red"), Text("sale")];
    let values = [
        UInt(u64::MAX),
        Decimal("19.90"),
        Float32(0.1),
        Text("Tëa pot"),
        Null,
        Bool(true),
        Date(day),
        Timestamp(cdc_core::DateTime::new(day, nine)),
        Time(nine),
        Infinity,
        Value::Array(cdc_core::Array::new(&tags)),
        Json(r#"{"a": {"b": [1, 2.50, null]}, "s": "x\"", "e": 1e2}"#),
        Bytes(b"ab"),
        Int(-7),
    ];
    Log::default().row(&table("t", &columns), Op::Insert, &values)
}

#[tokio::test]
async fn conditions_hold_as_the_manual_says() {
    let truths = [
        "row.id == 18446744073709551615u && row.id + 1 > row.id && row.id > -1",
        "row.price == 19.9 && row.price * 3 == 59.7 && 0.1 + 0.2 == 0.3 && row.price / 2 == 9.95",
        "7 / 2 == 3 && 7.0 / 2 == 3.5 && -7 % 2 == -1 && -row.price == -19.9 && 1 - -0.5 == 1.5 && .5 == 0.5",
        "row.ratio == 0.1 && row.ratio < 1e-0 && double(row.price) > 19 && int(row.price) == 19",
        "row.name.startsWith('Të') && row.name.endsWith('ot') && row.name.contains(' ') && size(row.name) == 7",
        "row.name.lowerAscii() + '!' == 'tëa pot!' && row.name.matches('^T.a') && 'a'.upperAscii() < 'B'",
        "string(row.price) == '19.90' && row.blob == b'ab' && row.active",
        "row.nothing == null && row.nothing != 1 && row.nothing + 1 == null && 1 / 0 == null && !has(row.nothing)",
        "(row.nothing < 1 || true) && !(row.nothing < 1 && false) && (row.nothing < 1 ? 1 : 2) == 2",
        "row.born == '2026-01-31' && '2026-01-31 08:59:59' < row.seen && row.seen == '2026-01-31T10:00:00+01:00'",
        "row.seen > timestamp('2026-01-01T00:00:00Z') && row.opens == '09:00' && row.until > row.born",
        "row.born in ['2026-01-30', '2026-01-31'] && 'red' in row.tags && row.tags[1] == 'sale' && row.tags[2] == null",
        "row.tags.exists(t, t == 'sale') && row.tags.all(t, size(t) > 2) && row.tags.filter(t, t < 's') == ['red']",
        "row.doc.a.b[1] == 2.5 && row.doc['s'] == 'x\"' && row.doc.e == 100 && 'a' in row.doc && size(row.doc) == 3",
        "has(row.doc.a) && !has(row.doc.z) && row.doc.z.y == null && row.doc.s != 1",
        "row['odd name'] == -7 && row.`odd name` < 0 && !has(row.later)",
    ];
    let unknowns =
        ["row.nothing < 1", "!(row.nothing < 1)", "row.nothing > 0 && true", "row.doc.z"];
    let falsehoods = truths.map(|truth| format!("!({truth})"));
    let others = unknowns.into_iter().chain(falsehoods.iter().map(String::as_str));
    for (condition, count) in truths.map(|it| (it, 1)).into_iter().chain(others.map(|it| (it, 0))) {
        let filter =
            Rows::matching(condition).unwrap_or_else(|error| panic!("{condition}: {error}"));
        assert_eq!(sample().through(filter).await.len(), count, "{condition}");
    }
}

#[tokio::test]
async fn a_condition_that_cannot_work_says_why() {
    let deep = format!("{}true{}", "(".repeat(2000), ")".repeat(2000));
    let (long, chain) = ("true || ".repeat(600) + "true", "1+".repeat(2000) + "1>0");
    let (negations, parts) = ("-(".repeat(1000) + "1", "new".to_string() + &".a".repeat(2000));
    let at_once = [
        ("new.a = 1", "not valid CEL"),
        ("new.a > 1 AND new.b", "write ==, !=, &&"),
        ("new.a == “x”", "straight quotes"),
        ("", "not valid CEL"),
        ("stock < 30", "write a column as new.stock"),
        ("op == 'DELETE'", "op is never \"DELETE\""),
        ("crossed('a', 1)", "there is no function crossed"),
        ("fell_below('a')", "there is no function fell_below, or none with"),
        ("1 + 1", "a condition needs a boolean, and has a number"),
        ("'a'.matches('(')", "unclosed group"),
        ("{'a': 1}.a == 1", "maps and messages"),
        (&long, "at most 4096 bytes"),
        (&deep, "not valid CEL"),
        (&chain, "not valid CEL"),
        (&negations, "not valid CEL"),
        (&parts, "not valid CEL"),
    ];
    for (condition, expected) in at_once {
        let error = Rule::when("x", condition).expect_err(condition).to_string();
        assert!(error.contains(expected), "{condition:.50}: {error}");
    }
    assert!(Rows::matching("changed(a)").err().unwrap().to_string().contains("is for rules"));
    let with_the_table = [
        ("new.price < '30'", "< needs a number, and has text"),
        ("new.id && true", "compare it with 1"),
        ("new.born > 'yesterday'", "\"yesterday\" is not a date"),
        ("fell_below(name, 3)", "fell_below needs text, and has a number"),
        ("new.name.first == 1", "only JSON has parts"),
        ("new.gone > 1", "the table has no column gone"),
        ("new.doc.s > 1", "cannot compare text and a number"),
        ("new.id * new.id * new.id > 0", "outgrew 128 bits"),
    ];
    for (condition, expected) in with_the_table {
        sample().refuses(Rule::when("x", condition).unwrap(), expected).await;
    }
}

#[tokio::test]
async fn no_mangled_condition_panics() {
    let words = [
        "row.price",
        "row.doc",
        "row.tags",
        "row.name",
        "row.until",
        "row.nothing",
        "1",
        "0.0",
        "-",
        "+",
        "/",
        "%",
        "*",
        "<",
        "==",
        "in",
        "&&",
        "!",
        "?",
        ":",
        "(",
        ")",
        "[",
        "]",
        ".a",
        "size(",
        "int(",
        "'é'",
        "null",
        ".exists(x,",
        "x",
        ",",
        "1e999",
        "\\",
    ];
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..3000 {
        let text: Vec<_> =
            (0..random.usize(1..5)).map(|_| words[random.usize(..words.len())]).collect();
        if let Ok(filter) = Rows::matching(&format!("({}) != 2", text.join(" "))) {
            let outcome = sample().batches(vec![Box::new(filter)]).await;
            assert!(
                outcome.err().is_none_or(|error| !error.to_string().contains("panic")),
                "{text:?}"
            );
            accepted += 1;
        }
    }
    assert!(accepted > 200, "{accepted}");
}
