use cdc_core::{Op, Value::*, *};
use cdc_transforms::{Columns, Rows};

use crate::log::{Log, table};

#[tokio::test]
async fn an_update_that_leaves_a_filter_is_a_delete_and_one_that_enters_it_an_insert() {
    let orders = table("t", &["id i32", "zone text", "note text"]);
    let row = |id, zone| [Int(id), zone, Text("n")];
    let (eu, us) = (Text("eu"), Text("us"));
    let log = Log::default()
        .row(&orders, Op::Read, &row(1, eu))
        .row(&orders, Op::Insert, &row(2, Null))
        .row(&orders, Op::Update, &[row(1, eu), row(3, us)].concat())
        .row(&orders, Op::Update, &[row(2, Null), [Int(2), eu, Absent]].concat())
        .row(&orders, Op::Update, &[row(3, us), row(4, us)].concat())
        .row(&orders, Op::Update, &[row(2, eu), row(5, eu)].concat())
        .row(&orders, Op::Delete, &row(4, us))
        .row(&orders, Op::Delete, &row(5, eu));
    let shown = |id| format!("{{id: Int({id}), zone: Text(eu), note: Text(n)}}");
    let expected = [
        format!("read shop.t {}", shown(1)),
        format!("delete shop.t {}", shown(1)),
        format!("insert shop.t {}", shown(2)),
        format!("update shop.t {} {}", shown(2), shown(5)),
        format!("delete shop.t {}", shown(5)),
    ];
    assert_eq!(log.through(Rows::matching("row.zone == 'eu'").unwrap()).await, expected);
    let is_european =
        |row: Row<'_>| Ok(row.get("zone") == Some(Text("eu")) && row.get("note") != Some(Absent));
    assert_eq!(log.through(Rows::matching_with(is_european)).await, expected);
}

#[tokio::test]
async fn without_old_values_only_a_filter_on_the_key_can_tell() {
    let log = Log::default().row(
        &table("t", &["id i32", "zone text"]),
        Op::Update,
        &[Int(1), Text("eu")],
    );
    assert_eq!(log.through(Rows::matching("row.id < 5").unwrap()).await.len(), 1);
    assert_eq!(log.through(Rows::skip_unchanged()).await.len(), 1);
    let expected =
        "the update of shop.t with id 0-7: the source did not send the old value of zone";
    log.refuses(Rows::matching("row.zone == 'eu'").unwrap(), expected).await;
    log.refuses(Rows::matching("has(row.zone)").unwrap(), expected).await;
    log.refuses(Rows::matching_with(|_| Ok(true)), expected).await;
}

#[tokio::test]
async fn operations_are_skipped_and_so_are_the_transactions_that_this_empties() {
    let t = table("t", &["id i32"]);
    let log = Log::default()
        .with(|builder, place| builder.snapshot_start(&t, place))
        .row(&t, Op::Read, &[Int(1)])
        .with(|builder, place| builder.snapshot_end(&t, 0, place))
        .row(&t, Op::Delete, &[Int(1)])
        .with(|builder, place| builder.truncate(&t, place));
    assert_eq!(
        log.through(Rows::skip([Op::Read])).await,
        ["delete shop.t {id: Int(1)}", "Truncate shop.t"]
    );
    assert_eq!(log.through(Rows::skip([Op::Read]).tables(["shop.other"])).await.len(), 5);
    let nothing = Rows::skip([Op::Read, Op::Delete]).and_truncates();
    assert_eq!(log.batches(vec![Box::new(nothing)]).await.unwrap().len(), 0);
}

#[tokio::test]
async fn an_update_is_unchanged_only_if_every_kept_value_is_identical() {
    let t = table("t", &["id i32", "x f64", "seen i32"]);
    let pairs = [
        (Float64(1.0), Float64(1.0), false),
        (Float64(f64::NAN), Float64(f64::NAN), false),
        (Float64(1.0), Absent, false),
        (Null, Null, false),
        (Float64(0.0), Float64(-0.0), true),
        (Absent, Float64(1.0), true),
        (Null, Float64(0.0), true),
    ];
    for (old, new, is_delivered) in pairs {
        let log = Log::default().row(&t, Op::Update, &[Int(1), old, Int(1), Int(1), new, Int(2)]);
        let batches = log
            .batches(vec![Box::new(Columns::drop(["seen"])), Box::new(Rows::skip_unchanged())])
            .await;
        assert_eq!(!batches.unwrap().is_empty(), is_delivered, "{old:?} {new:?}");
    }
}

#[tokio::test]
async fn a_table_that_is_renamed_into_a_filter_needs_reading_again() {
    let log = Log::default().alter(&table("a", &["id i32"]), &table("b", &["id i32"]), &[]);
    let filter = Rows::matching("row.id > 1").unwrap().tables(["shop.b"]);
    assert_eq!(log.through(filter).await, ["ALTER shop.b [] unlogged"]);
}
