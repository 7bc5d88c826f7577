use cdc_core::{Op, SchemaStep::*, Value::*, *};
use cdc_transforms::{Columns, Mask, RenameTables};

use crate::log::{Log, table};

const USERS: [&str; 3] = ["id i32", "user_name text", "api_token text"];

fn users() -> Log {
    let users = table("users", &USERS);
    Log::default().row(&users, Op::Update, &[Int(1), Text("a"), Absent, Int(2), Null, Text("t")])
}

#[tokio::test]
async fn columns_are_kept_dropped_renamed_and_masked_in_both_images() {
    let cases = [
        (
            Columns::keep(["user_name", "id"]),
            "{id: Int(1), user_name: Text(a)} {id: Int(2), user_name: Null}",
        ),
        (Columns::drop(["*_token", "user*"]), "{id: Int(1)} {id: Int(2)}"),
        (
            Columns::rename([("id", "user_name"), ("user_name", "id")]),
            "{user_name: Int(1), id: Text(a), api_token: Absent} {user_name: Int(2), id: Null, api_token: Text(t)}",
        ),
        (
            Columns::mask(["user_name", "api_token"], Mask::text("x")),
            "{id: Int(1), user_name: Text(x), api_token: Absent} {id: Int(2), user_name: Null, api_token: Text(x)}",
        ),
        (
            Columns::mask(["*_*"], Mask::null()),
            "{id: Int(1), user_name: Null, api_token: Absent} {id: Int(2), user_name: Null, api_token: Null}",
        ),
        (
            Columns::keep(["id"]).tables(["other.*"]),
            "{id: Int(1), user_name: Text(a), api_token: Absent} {id: Int(2), user_name: Null, api_token: Text(t)}",
        ),
    ];
    for (columns, expected) in cases {
        assert_eq!(users().through(columns).await, [format!("update shop.users {expected}")]);
    }
}

#[tokio::test]
async fn a_change_keeps_its_id_its_label_and_a_version_that_the_source_gave() {
    let log = Log::default().with(|builder, place| {
        let table = table("t", &["id i32", "a i32"]);
        builder.change(&table, Op::Insert, place.with_version(99)?, |row| {
            [Int(1), Int(2)].into_iter().for_each(|value| row.push(value));
            Ok(())
        })?;
        builder.label("low")
    });
    let batches = log.batches(vec![Box::new(Columns::drop(["a"]))]).await.unwrap();
    let change = batches[0].changes().next().unwrap();
    assert_eq!(
        (&*change.meta().id().to_string(), change.meta().version(), change.label()),
        ("0-7", 99, Some("low"))
    );
}

#[tokio::test]
async fn names_become_camel_case_unless_two_would_be_the_same() {
    let names = [
        ("user_id", "userId"),
        ("ORDER_NO", "orderNo"),
        ("_id", "_id"),
        ("ID", "id"),
        ("CreatedAt", "createdAt"),
        ("line__2", "line2"),
        ("unit price", "unitPrice"),
        ("größe_über", "größeÜber"),
        ("-", "-"),
    ];
    let columns = names.map(|(name, _)| format!("{name} i32"));
    let log = Log::default().row(
        &table("t", &columns.each_ref().map(|it| &**it)),
        Op::Insert,
        &[Null; 9],
    );
    let expected = names.map(|(_, name)| format!("{name}: Null")).join(", ");
    assert_eq!(log.through(Columns::camel_case()).await, [format!("insert shop.t {{{expected}}}")]);

    let twins = Log::default().row(&table("t", &["a_b i32", "aB i32"]), Op::Insert, &[Null; 2]);
    twins.refuses(Columns::camel_case(), "shop.t: two columns would have the name aB").await;
}

#[tokio::test]
async fn the_key_goes_only_when_that_is_asked_for() {
    let lossy = || {
        [
            Columns::keep(["user_name"]),
            Columns::drop(["i*"]),
            Columns::mask(["id"], Mask::text("x")),
        ]
    };
    for (refused, allowed) in lossy().into_iter().zip(lossy()) {
        users().refuses(refused, "shop.users: id is in the key").await;
        let batches = users().batches(vec![Box::new(allowed.drop_key(true))]).await.unwrap();
        assert_eq!(batches[0].changes().next().unwrap().key().values().len(), 0);
    }
}

#[tokio::test]
async fn a_hash_can_mask_the_key_and_masks_the_default_too() {
    // The second case of RFC 4231.
    let (text, hash) = (
        "what do ya want for nothing?",
        "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843",
    );
    let column = Column::new("id", DataType::Bytes, "blob").with_default(Text(text));
    let table = TableSchema::new("shop", "t", vec![column], vec![0]).unwrap();
    let log = Log::default().row(&table, Op::Insert, &[Bytes(text.as_bytes())]);
    let batches =
        log.batches(vec![Box::new(Columns::mask(["id"], Mask::hash("Jefe")))]).await.unwrap();
    let (column, value) = batches[0].changes().next().unwrap().key().iter().next().unwrap();
    assert_eq!(
        (value, column.default_value(), column.data_type()),
        (Text(hash), Some(Text(hash)), &DataType::Text)
    );
}

#[tokio::test]
async fn ddl_is_told_in_terms_of_what_is_delivered() {
    let old = table("users", &USERS);
    let added = table("users", &[USERS[0], USERS[1], USERS[2], "pin_token text"]);
    let log = Log::default().alter(&old, &added, &[AddColumn("pin_token".into())]);
    assert_eq!(log.through(Columns::drop(["*_token"])).await, [""; 0]);
    assert_eq!(
        log.through(Columns::camel_case()).await,
        ["alter shop.users [AddColumn(pinToken)]"]
    );
    assert_eq!(
        log.through(Columns::drop(["other"])).await,
        ["ALTER shop.users [AddColumn(pin_token)]"]
    );

    let renamed = table("users", &[USERS[0], USERS[1], "secret text"]);
    let log =
        Log::default().alter(&old, &renamed, &[RenameColumn("api_token".into(), "secret".into())]);
    assert_eq!(
        log.through(Columns::keep(["id", "api_token"])).await,
        ["alter shop.users [DropColumn(api_token)]"]
    );
    assert_eq!(
        log.through(Columns::keep(["id", "secret"])).await,
        ["alter shop.users [AddColumn(secret)] unlogged"]
    );
    assert_eq!(
        log.through(Columns::mask(["secret"], Mask::null())).await,
        ["alter shop.users [RenameColumn(api_token, secret)] unlogged"]
    );
}

#[tokio::test]
async fn a_rename_never_reveals_what_was_hidden() {
    let old = table("users", &USERS);
    let renamed = table("users", &[USERS[0], USERS[1], "secret text"]);
    let log =
        Log::default().alter(&old, &renamed, &[RenameColumn("api_token".into(), "secret".into())]);
    let expected =
        "shop.users.api_token is hidden, and a rename would deliver it as shop.users.secret";
    log.refuses(Columns::drop(["api_token"]), expected).await;
    log.refuses(Columns::mask(["api_token"], Mask::null()), expected).await;
    assert_eq!(log.through(Columns::drop(["api_token", "secret"])).await, [""; 0]);

    let log = Log::default().alter(&old, &table("people", &USERS), &[]);
    log.refuses(
        Columns::keep(["id"]).tables(["shop.users"]),
        "deliver it as shop.people.user_name",
    )
    .await;
}

#[tokio::test]
async fn tables_are_renamed_in_every_kind_of_event_and_never_merged() {
    let (odd, plain) = (table("{database}.x", &["id i32"]), table("t", &["id i32"]));
    let log = Log::default()
        .row(&odd, Op::Insert, &[Int(1)])
        .row(&plain, Op::Insert, &[Int(1)])
        .with(|builder, place| builder.truncate(&plain, place))
        .with(|builder, place| builder.snapshot_end(&plain, 1, place))
        .alter(&plain, &table("u", &["id i32"]), &[]);
    assert_eq!(
        log.through(RenameTables::to("old.{table}_of_{database}").unwrap()).await,
        [
            "insert old.{database}.x_of_shop {id: Int(1)}",
            "insert old.t_of_shop {id: Int(1)}",
            "Truncate old.t_of_shop",
            "SnapshotEnd old.t_of_shop",
            "alter old.u_of_shop []"
        ]
    );
    log.refuses(RenameTables::to("all.rows").unwrap(), "would both be delivered as all.rows").await;
    for template in ["products", "a.", "{db}.{table}"] {
        assert!(RenameTables::to(template).is_err(), "{template}");
    }
}

#[test]
fn debug_does_not_show_a_hashs_secret() {
    let mask = Mask::hash("hunter2");
    assert_eq!(format!("{mask:?}"), "Mask::hash(..)");
    let columns = Columns::mask(["email"], mask).tables(["shop.users"]);
    assert_eq!(format!("{columns:?}"), r#"Columns { tables: "shop.users", .. }"#);
}
