//! What an application gets: typed changes, whole rows, transactions and messages.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use cdc_core::{
    Batch, Checkpoint, Event, Op, Pipeline, State, TypedChange, Value, model::Part, sink_with,
};
use cdc_postgres::PostgresSource;
use cdc_testkit::{
    Capture, Postgres, Server,
    capture::{assert_fatal, catch_up, lines},
    eventually,
    every_type::{self, POSTGRES_TYPES},
    refusing_address, round_trip, soon,
};
use cdc_transforms::{Columns, Map, Outbox, Rows};
use fastrand::Rng;

use crate::capture::{capture_of, source};

const ARTICLES: &str = "CREATE TABLE t (id int PRIMARY KEY, n int, body text); ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
    INSERT INTO t SELECT id, 0, repeat(id::text, 9000) FROM generate_series(1, 9) id";

type Cache = BTreeMap<i32, (i32, i32, String)>;

fn apply(cache: &mut Cache, batch: &Batch) -> cdc_core::Result<()> {
    for change in batch.changes() {
        match change.typed()? {
            TypedChange::Read { key, row } | TypedChange::Insert { key, row } => {
                cache.insert(key, row)
            }
            TypedChange::Update { key, old_key, row } => {
                cache.remove(&old_key.unwrap_or(key));
                cache.insert(key, row)
            }
            TypedChange::Delete { key } => cache.remove(&key),
        };
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn whole_rows_keep_a_typed_copy_equal_through_key_moves_and_restarts() {
    let (mut capture, mut session) = capture_of(Postgres::shared(), "whole", "SELECT 1").await;
    session.execute(ARTICLES).await;
    let (cache, mut random) = (Arc::<Mutex<Cache>>::default(), Rng::with_seed(1));
    capture.source = source(Postgres::shared(), "whole");
    for round in 0..6 {
        let sink = sink_with(cache.clone(), async |cache: &mut Arc<Mutex<Cache>>, batch: Batch| {
            apply(&mut cache.lock().unwrap(), &batch)
        });
        let pipeline = capture.builder().whole_rows().sink(sink).spawn();
        for _ in 0..60 {
            let (id, other) = (random.u8(1..15), random.u8(1..15));
            let statement = match random.u8(..8) {
                0 => format!("DELETE FROM t WHERE id = {id}"),
                1 | 2 => format!("UPDATE t SET id = {other} WHERE id = {id}"),
                3 | 4 => format!(
                    "INSERT INTO t VALUES ({id}, 0, repeat('{other}', 9000)); UPDATE t SET n = 1 WHERE id = {id}"
                ),
                _ => format!("UPDATE t SET n = n + 1 WHERE id < {id}"),
            };
            // A key may be taken.
            let _ = session.try_execute(statement).await;
        }
        if round % 2 == 1 {
            soon(pipeline.caught_up()).await.unwrap();
            let rows = Vec::from_iter(
                cache.lock().unwrap().values().map(|(id, n, body)| format!("{id} {n} {body}")),
            );
            assert!(
                rows == session
                    .texts("SELECT concat_ws(' ', id, n, body) FROM t ORDER BY id")
                    .await
            );
            assert_eq!(pipeline.status().state(), State::Running);
        }
    }
}

#[tokio::test]
async fn whole_rows_are_refused_at_start_unless_the_role_can_read_them() {
    let setup = format!(
        "{ARTICLES}; CREATE PUBLICATION all_of_it FOR TABLE t; CREATE ROLE blind REPLICATION LOGIN PASSWORD 'p';
        GRANT USAGE ON SCHEMA unreadable TO blind"
    );
    let server = Postgres::shared();
    server.database("unreadable").await.execute(&setup).await;
    let source =
        PostgresSource::new(&format!("postgres://blind:p@{}/unreadable", server.address()))
            .unwrap();
    let pipeline = || Pipeline::builder("blind").source(source.clone().publication("all_of_it"));
    catch_up(pipeline()).await.1.unwrap();
    let unread = Pipeline::builder("unread")
        .source(crate::capture::source(server, "unreadable"))
        .whole_rows();
    assert_fatal(
        catch_up(unread.transform(Rows::skip([Op::Read]))).await.1.unwrap_err(),
        "come as reads",
    );
    assert_fatal(catch_up(pipeline().whole_rows()).await.1.unwrap_err(), "GRANT SELECT");
}

#[tokio::test]
async fn a_map_rewrites_new_rows_and_hides_the_column_of_a_partial_old_one() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, email text, n smallint)";
    let (capture, mut session) = capture_of(Postgres::shared(), "mapped", setup).await;
    session.each(&["INSERT INTO t VALUES (1, 'Ann@X', 1)", "UPDATE t SET id = 2"]).await;
    let wide = Map::column("n", |_, n| n.set(Value::Int(1 << 15)));
    assert_fatal(
        catch_up(capture.builder().transform(wide)).await.1.unwrap_err(),
        "of the type i16",
    );
    let key = Map::column("id", |_, _| Ok(()));
    assert_fatal(catch_up(capture.builder().transform(key)).await.1.unwrap_err(), "in the key");

    let lower = Map::column("email", |row, email| {
        email.set(Value::Text(&row.try_get::<&str>("email")?.to_lowercase()))
    });
    let (batches, outcome) = catch_up(capture.builder().transform(lower)).await;
    outcome.unwrap();
    let expected = [
        r#"insert t [Int(1), Text("ann@x"), Int(1)]"#,
        r#"update t [Int(1), Absent, Absent] [Int(2), Text("ann@x"), Int(1)]"#,
    ];
    let lines: Vec<_> = batches.iter().flat_map(lines).collect();
    assert!(lines.ends_with(&expected.map(String::from)), "{lines:?}");
}

#[tokio::test]
async fn a_change_of_every_type_serializes_as_in_the_native_format() {
    let (server, random) = (Postgres::shared(), &mut Rng::with_seed(1));
    let columns = every_type::of_postgres(Postgres::usual(), random);
    let setup = format!("{POSTGRES_TYPES}; {}", round_trip::create_table(&columns));
    let (capture, mut session) = capture_of(server, "serialized", &setup).await;
    session.execute(&round_trip::insert_rows(&columns, random)).await;
    let mut count = 0;
    for batch in capture.batches().await {
        let mut lines = Vec::new();
        cdc_formats::write_lines(&mut cdc_formats::Native::new(), &batch, &mut lines).unwrap();
        let lines = String::from_utf8(lines).unwrap();
        for (line, change) in
            lines.lines().filter(|it| it.starts_with(r#"{"op":"insert""#)).zip(batch.changes())
        {
            type Members = BTreeMap<String, Box<serde_json::value::RawValue>>;
            let members = |json: &str| {
                let all = serde_json::from_str::<Members>(json).unwrap().into_iter();
                Vec::from_iter(
                    all.filter(|it| it.0 != "json_text")
                        .map(|(name, it)| (name, it.get().replace(['\n', '\r'], ""))),
                )
            };
            assert_eq!(members(&serde_json::to_string(&change).unwrap()), members(line));
            count += 1;
        }
    }
    assert!(count > 3);
}

#[tokio::test]
async fn transactions_come_one_at_a_time_and_a_part_says_that_it_is_one() {
    let (capture, mut session) =
        capture_of(Postgres::shared(), "parts", "CREATE TABLE t (id int PRIMARY KEY)").await;
    let statements = [
        "INSERT INTO t VALUES (1), (2)",
        "INSERT INTO t VALUES (3); ALTER TABLE t ADD n int; INSERT INTO t VALUES (4), (5), (6)",
        "ALTER TABLE t ADD m int; INSERT INTO t VALUES (7)",
    ];
    session.each(&statements).await;
    let mut seen = Vec::new();
    // Each comes from another run.
    while seen.len() < 4 {
        let mut stream = capture.builder().transactions(1 << 20);
        loop {
            let transaction = soon(stream.try_next()).await.unwrap().unwrap();
            stream.commit(&transaction);
            if let (Some(Event::Commit(commit)), rows @ 1..) =
                (transaction.events().next_back(), transaction.changes().count())
            {
                seen.push((rows, commit.part()));
                break;
            }
        }
        stream.close().await.unwrap();
    }
    assert_eq!(seen, [(2, Part::Whole), (1, Part::Unfinished), (3, Part::Last), (1, Part::Whole)]);
}

#[tokio::test]
async fn the_slot_follows_a_stored_checkpoint_and_never_passes_it() {
    let server = Postgres::shared();
    let mut session = server.database("own_store").await;
    session.execute("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE public.other (n int)").await;
    let start = |stored: Option<Checkpoint>| {
        Pipeline::builder("own_store")
            .source(source(server, "own_store"))
            .transactions_after(stored, 1 << 20)
    };
    let (mut stream, mut stored) = (start(None), None);
    let mut caught_up = Box::pin(stream.caught_up());
    while let Some(it) =
        tokio::select! { it = stream.try_next() => it.unwrap(), _ = &mut caught_up => None }
    {
        stored = Some(it.checkpoint().clone());
        stream.commit(&it);
    }
    let slot = "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE database = 'own_store'";
    session.execute("INSERT INTO public.other VALUES (1)").await;
    let unstored = soon(stream.try_next()).await.unwrap().unwrap();
    assert_eq!(unstored.events().count(), 0);
    stream.close().await.unwrap();
    assert!(stored.as_ref().unwrap().summary().contains(&session.text(slot).await));

    session.execute("INSERT INTO t VALUES (1)").await;
    let mut stream = start(stored);
    while let Some(it) =
        soon(stream.try_next()).await.unwrap().filter(|it| it.changes().count() == 0)
    {
        stream.commit(&it);
    }
}

#[tokio::test]
async fn a_read_that_a_transform_asks_for_survives_a_crash_after_its_schema_change() {
    let server = Postgres::shared();
    let mut session = server.database("own_reads").await;
    session
        .execute("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)")
        .await;
    let mut stored = None;
    let mut run = async |crashes_at_ddl: bool| {
        let pipeline =
            Pipeline::builder("own_reads").source(source(server, "own_reads")).until_caught_up();
        let pipeline = pipeline.transform(Map::column("n", |_, _| Ok(())));
        let (mut stream, mut reads) = (pipeline.transactions_after(stored.clone(), 1 << 20), 0);
        while let Some(it) = soon(stream.try_next()).await.unwrap() {
            (stored, reads) = (Some(it.checkpoint().clone()), reads + it.changes().count());
            if crashes_at_ddl && it.events().any(|event| matches!(event, Event::Schema(..))) {
                break;
            }
            stream.commit(&it);
        }
        reads
    };
    assert_eq!(run(false).await, 1);
    session.execute("ALTER TABLE t ADD m int").await;
    assert_eq!([run(true).await, run(false).await], [0, 1]);
}

fn messages(batches: &[Batch]) -> Vec<String> {
    let text = |bytes: Option<&[u8]>| bytes.map_or("-".into(), |it| it.escape_ascii().to_string());
    let line = |event| match event {
        Event::Message(_, it) => {
            let headers: String =
                it.headers().map(|(name, it)| format!(" {name}={}", text(Some(it)))).collect();
            Some(format!("{} {} {}{headers}", it.topic(), text(it.key()), text(it.payload())))
        }
        Event::Change(it) => Some(it.op().to_string()),
        _ => None,
    };
    batches.iter().flat_map(Batch::events).filter_map(line).collect()
}

#[tokio::test]
async fn logical_messages_come_once_in_their_place_on_request() {
    let (mut capture, mut session) =
        capture_of(Postgres::shared(), "logical", "CREATE TABLE t (id int PRIMARY KEY)").await;
    let emit = |is_transactional: bool, prefix: &str, content: &str| {
        format!(
            "SELECT pg_logical_emit_message({is_transactional}, '{prefix}', '{content}'::bytea)"
        )
    };
    session.execute(&emit(true, "order.unasked", "a")).await;
    assert_eq!(messages(&capture.batches().await), [""; 0]);

    capture.source = capture.source.messages(["order.*"]);
    let statements = [
        format!(
            "INSERT INTO t VALUES (1); {}; ALTER TABLE t ADD n int; INSERT INTO t VALUES (2)",
            emit(true, "order.paid", r"\x00ff")
        ),
        format!(
            "BEGIN; {}; {}; ROLLBACK",
            emit(true, "order.undone", "b"),
            emit(false, "order.tried", "c")
        ),
        emit(true, "orders", "d"),
        emit(true, "order.alone", ""),
        emit(false, "order.last", "e"),
    ];
    session.each(&statements.each_ref().map(String::as_str)).await;
    let expected = [
        "insert",
        r"order.paid - \x00\xff",
        "insert",
        "order.tried - c",
        "order.alone - ",
        "order.last - e",
    ];
    assert_eq!(messages(&capture.batches().await), expected);
    assert_eq!(messages(&capture.batches().await), [""; 0]);

    let alone = Capture::named("only_messages", capture.source.clone().tables([""; 0])).await;
    session.each(&["INSERT INTO t VALUES (3)", &emit(true, "order.x", "f")]).await;
    assert_eq!(messages(&alone.batches().await), ["order.x - f"]);
}

#[tokio::test]
async fn an_outbox_gives_its_inserts_as_messages_and_no_snapshot_repeats_them() {
    let server = Postgres::shared();
    let mut session = server.database("outbox").await;
    let table = "CREATE TABLE outbox (id serial PRIMARY KEY, aggregatetype text, aggregateid uuid, payload jsonb, trace_id text)";
    session.each(&[table, "CREATE TABLE t (the_id int PRIMARY KEY); INSERT INTO outbox (aggregatetype) VALUES ('old')"]).await;
    let capture = Capture::with_snapshots("outbox", source(server, "outbox"));
    let run = async |outbox: Outbox| {
        let outbox = outbox.headers([("id", "id"), ("trace", "trace_id")]);
        let (batches, outcome) =
            catch_up(capture.builder().transform(outbox).transform(Columns::camel_case())).await;
        outcome.map(|()| messages(&batches))
    };
    let usual = || Outbox::new(["outbox.outbox"]);
    assert_fatal(run(usual().payload("body")).await.unwrap_err(), "has no column body");
    assert_eq!(run(usual()).await.unwrap(), [""; 0]);

    let id = "00000000-0000-0000-0000-000000000007";
    let first = format!(
        "INSERT INTO t VALUES (1); INSERT INTO outbox VALUES (2, 'order', '{id}', '[1]', 'x'); DELETE FROM outbox WHERE id = 2"
    );
    let statements = [
        &first,
        "INSERT INTO outbox VALUES (3, 'user')",
        "UPDATE outbox SET payload = '2'",
        "ALTER TABLE outbox ADD at float DEFAULT random()",
    ];
    session.each(&statements).await;
    let expected = [
        "insert".into(),
        format!("outbox.event.order {id} [1] id=2 trace=x"),
        "outbox.event.user - - id=3".into(),
    ];
    assert_eq!(run(usual()).await.unwrap(), expected);
    capture.request_snapshot().await;
    assert_eq!(run(usual()).await.unwrap(), ["read"]);

    session.execute("INSERT INTO outbox (id) VALUES (4)").await;
    assert_fatal(run(usual()).await.unwrap_err(), "aggregatetype is NULL");
    assert_eq!(run(usual().topic("lost").unwrap()).await.unwrap(), ["lost - - id=4"]);
    session
        .execute("CREATE TABLE late (LIKE outbox INCLUDING ALL); INSERT INTO late (id) VALUES (1)")
        .await;
    let both = || Outbox::new(["outbox.outbox", "outbox.late"]);
    assert_fatal(run(both()).await.unwrap_err(), "may have had inserts before it was captured");
    assert_eq!(run(both().skip_unlogged_rows(true)).await.unwrap(), [""; 0]);
    session.execute("CREATE UNLOGGED TABLE fast (LIKE outbox INCLUDING ALL)").await;
    assert_fatal(
        run(Outbox::new(["outbox.outbox", "outbox.fast"])).await.unwrap_err(),
        "needs all changes of outbox.fast",
    );
}

#[tokio::test]
async fn a_stream_has_a_status_while_its_server_is_down() {
    let source = PostgresSource::new(&format!("postgres://u@{}/d", refusing_address())).unwrap();
    let mut stream = Pipeline::builder("down").source(source).spawn_stream();
    eventually("it says why", async || {
        assert!(futures::FutureExt::now_or_never(stream.ready()).is_none());
        let status = serde_json::to_value(stream.status()).unwrap();
        status["last_error"]["message"].as_str().is_some_and(|it| it.contains("refused"))
    })
    .await;
}
