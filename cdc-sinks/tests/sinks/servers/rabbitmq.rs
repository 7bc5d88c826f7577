//! Routes, refusals and connections.

use cdc_core::{MemoryOffsetStore, Pipeline};
use cdc_mysql::MySqlSource;
use cdc_sinks::{RabbitMqRoute, RabbitMqSink};
use cdc_testkit::{
    MySql, Proxy, RabbitMq, eventually,
    queues::{TABLE, bind, keys, publish, publishing},
    shop::{brief, id, json, shop},
    soon, text,
};
use lapin::types::{AMQPValue, FieldTable};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc,
};

#[tokio::test(flavor = "multi_thread")]
async fn messages_go_by_label_by_table_or_to_a_queue_with_their_tables_name() {
    let tables =
        format!("{TABLE}; CREATE TABLE u LIKE t; CREATE TABLE \"o'd.d/{{pipeline}}#\" LIKE t");
    let routes = "[[sinks.routes]]\nlabel = 'big'\ntables = '$db.t'\nqueue = '{pipeline}-big'\n\
                  [[sinks.routes]]\ntables = ['$db.t', '$db.u']\nexchange = '$db'\nrouting_key = 'row.{table}'\n\
                  [[transforms]]\ntype = 'rule'\nlabel = 'big'\nwhen = 'new.id > 5'";
    let mut shop = publishing("routed", &tables, routes).await;
    let broker = RabbitMq::shared();
    assert_eq!(broker.depth("routed_mysql-big").await, Some(0));
    shop.each(&["INSERT INTO t VALUES (1, REPEAT('é', 300000)), (6, NULL)"]).await;
    shop.stops_with("exchange routed_mysql has no queue for the routing key row.t of message");

    bind("routed-t", "routed_mysql", "*.t").await;
    bind("routed-u", "routed_mysql", "row.u").await;
    let odd = "INSERT INTO \"o'd.d/{pipeline}#\" VALUES (3, '')";
    shop.each(&["INSERT INTO u VALUES (7, '')", odd, "CREATE VIEW v AS SELECT 1", "TRUNCATE u"])
        .await;
    shop.catch_up();
    assert_eq!(keys("routed_mysql-big").await, [6]);
    assert_eq!(keys("routed_mysql.o'd.d/{pipeline}#").await, [3]);
    assert_eq!(json(&broker.drain("routed-t").await[0])["after"]["body"], "é".repeat(300_000));

    let messages = broker.drain("routed-u").await;
    let briefs: Vec<_> = messages.iter().map(|it| brief(&json(it))).collect();
    assert_eq!(briefs, [r#"insert {"body":"","id":7}"#, "truncate"]);
    let (properties, body) = (&messages[0].properties, json(&messages[0]));
    let headers = properties.headers().as_ref().unwrap().inner().iter();
    let headers: Vec<_> =
        headers.map(|(name, it)| format!("{name} {}", it.as_long_string().unwrap())).collect();
    let version = format!("cdc.version {}", body["version"].as_str().unwrap());
    assert_eq!(headers, ["cdc.label big", "cdc.table routed_mysql.u", &version]);
    assert_eq!(properties.content_type().as_ref().unwrap().as_str(), "application/json");
}

#[tokio::test(flavor = "multi_thread")]
async fn each_message_of_another_format_has_an_id_of_its_own() {
    let rest = format!(
        "queue = '$db-canal'\nformat = 'canal'\n[[sinks]]\ntype = 'rabbitmq'\nurl = '{}'\nqueue = '$db'\nformat = 'debezium'",
        RabbitMq::shared().url()
    );
    let mut shop = publishing("formats", TABLE, &rest).await;
    shop.each(&["INSERT INTO t VALUES (1, ''), (2, '')", "UPDATE t SET id = 3 WHERE id = 2"]).await;
    shop.catch_up();
    let canal: Vec<_> =
        RabbitMq::shared().drain("formats_mysql-canal").await.iter().map(id).collect();
    let debezium = RabbitMq::shared().drain("formats_mysql").await;
    assert_eq!(
        debezium.iter().map(|it| json(it)["op"].take()).collect::<Vec<_>>(),
        ["c", "c", "d", "c"]
    );
    assert_eq!(
        debezium.iter().map(id).collect::<Vec<_>>(),
        [&canal[..], &[format!("{}.1", canal[2])]].concat()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_full_or_missing_queue_does_not_take_is_sent_again() {
    let (broker, mut limits) = (RabbitMq::shared(), FieldTable::default());
    limits.insert("x-max-length".into(), AMQPValue::LongInt(2));
    limits.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
    broker.declare("refusing_mysql", limits).await;
    let mut shop = publishing("refusing", TABLE, "queue = '$db'").await;
    let _process = shop.spawn();
    shop.each(&["INSERT INTO t VALUES (1, ''), (2, ''), (3, '')"]).await;
    shop.project.logs("the broker refused a message").await;

    let channel = broker.channel().await;
    let delete =
        async || channel.queue_delete("refusing_mysql".into(), Default::default()).await.unwrap();
    let holds = async |count| {
        eventually("they arrive", async || broker.depth("refusing_mysql").await >= Some(count))
            .await
    };
    delete().await;
    holds(3).await;
    assert_eq!(keys("refusing_mysql").await, [1, 2, 3]);
    delete().await;
    shop.each(&["INSERT INTO t VALUES (4, '')"]).await;
    shop.project.logs("queue refusing_mysql is gone").await;
    holds(1).await;
    let mut all = broker.follow("refusing_mysql").await;
    while json(&soon(futures::StreamExt::next(&mut all)).await.unwrap())["key"]["id"] != 4 {}
}

#[tokio::test(flavor = "multi_thread")]
async fn it_reconnects_when_the_line_is_cut_or_goes_silent() {
    let (broker, mut shop) = (RabbitMq::shared(), shop(MySql::shared(), "flaky", TABLE).await);
    let proxy = Proxy::to(&broker.address()).await;
    publish(&shop, &format!("{}/?heartbeat=1", proxy.url_for(&broker.url())), "queue = '$db'");
    let mut process = shop.spawn();
    shop.project.logs("following the log").await;
    for (id, fault) in [(1, Proxy::freeze as fn(&Proxy)), (2, Proxy::cut)] {
        fault(&proxy);
        let before = broker.depth("flaky_mysql").await;
        shop.each(&[&format!("INSERT INTO t VALUES ({id}, '')")]).await;
        eventually("it arrives", async || broker.depth("flaky_mysql").await > before).await;
    }
    process.signal("TERM");
    assert!(process.wait().await.success());
    shop.project.logs("the server was silent").await;
    shop.project.try_catch_up();
    assert_eq!(keys("flaky_mysql").await, [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_checks_both_sides_and_a_refusal_names_its_cause() {
    let (broker, mut shop) =
        (RabbitMq::shared(), publishing("secure", TABLE, "queue = '$db'").await);
    shop.each(&["INSERT INTO t VALUES (1, '')"]).await;
    let (url, folder) = broker.secure_url();
    let identity = "ssl-cert=$f-leaf.pem&ssl-key=$f-leaf.key"
        .replace("$f", &format!("{}/authority", folder.display()));
    let trusting = format!("{url}?{identity}&ssl-ca={}/authority.pem", folder.display());
    let refusals = [
        (format!("{url}?{identity}"), "UnknownIssuer"),
        (trusting.replace("localhost", "127.0.0.1"), "not valid for name"),
        (url.replace("amqps", "amqp"), "does not speak AMQP"),
        (broker.url().replace("hunter2", "hunter3"), "ACCESS_REFUSED"),
        (broker.url() + "/nowhere", "vhost nowhere not found"),
    ];
    for (url, expected) in refusals {
        publish(&shop, &url, "queue = '$db'");
        let output = shop.project.try_catch_up();
        let log = text(&output.stderr);
        assert!(
            log.contains(expected) && !log.contains("hunter") && !log.contains("retrying"),
            "{expected}: {log}"
        );
    }
    publish(
        &shop,
        &broker.url(),
        "exchange = 'amq.reserved'\nspool = { path = 'spool', set_aside = true }",
    );
    shop.stops_with("the account needs write on the exchange");
    let spool = cdc_sinks::Spool::status(shop.project.folder.join("spool")).await.unwrap();
    assert!(spool.set_aside().is_empty());
    publish(&shop, &trusting, "queue = '$db'\nspool.path = 'spool'");
    shop.catch_up();
    assert_eq!(keys("secure_mysql").await, [1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn many_messages_arrive_in_order_and_a_new_queue_logs_no_error() {
    let mut shop = publishing("ordered", TABLE, "").await;
    let rows: Vec<_> = (1..=2500).map(|id| format!("({id}, '')")).collect();
    shop.each(&[&format!("INSERT INTO t VALUES {}", rows.join(","))]).await;
    let log = shop.catch_up();
    assert!(!log.contains("ERROR") && !log.contains("WARN"), "{log}");
    assert_eq!(keys("ordered_mysql.t").await, Vec::from_iter(1..=2500));
}

/// The frames `connection.blocked`, with the reason `low`, and `connection.unblocked`.
const BLOCKED: &[u8] = b"\x01\0\0\0\0\0\x08\0\x0a\0\x3c\x03low\xce";
const UNBLOCKED: &[u8] = b"\x01\0\0\0\0\0\x04\0\x0a\0\x3d\xce";

/// Relays one connection until the client hangs up, and adds `frames` to what the broker sends.
async fn relay(listener: TcpListener, mut frames: mpsc::UnboundedReceiver<&'static [u8]>) {
    let (mut client, _) = listener.accept().await.unwrap();
    let mut broker = TcpStream::connect(RabbitMq::shared().address()).await.unwrap();
    let (mut from_client, mut to_client) = client.split();
    let (mut from_broker, mut to_broker) = broker.split();
    let downstream = async {
        loop {
            let mut bytes = Vec::with_capacity(1 << 16);
            tokio::select! {
                Ok(1..) = from_broker.read_buf(&mut bytes) => {}
                Some(frame) = frames.recv() => bytes.extend(frame),
                else => break,
            }
            let _ = to_client.write_all(&bytes).await;
        }
    };
    tokio::select! {
        _ = tokio::io::copy(&mut from_client, &mut to_broker) => {}
        _ = downstream => {}
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_waits_for_a_blocked_broker_and_leaves_nothing_behind_when_dropped() {
    let (broker, mut shop) = (RabbitMq::shared(), shop(MySql::shared(), "blocked", TABLE).await);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = broker.url().replace(&broker.address(), &listener.local_addr().unwrap().to_string());
    let (frames, receiver) = mpsc::unbounded_channel();
    let relay = tokio::spawn(relay(listener, receiver));

    // A runtime of its own, so that its tasks can be counted.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.unwrap();
    let sink = RabbitMqSink::new(&url).unwrap().route(RabbitMqRoute::queue("blocked").unwrap());
    let builder = Pipeline::builder("blocked").source(MySqlSource::new(&shop.source_url).unwrap());
    let builder = builder.sink(sink).offsets(MemoryOffsetStore::new());
    let pipeline = {
        let _entered = runtime.enter();
        builder.snapshot_mode(cdc_core::SnapshotMode::Never).spawn()
    };
    pipeline.ready().await.unwrap();
    let mut block_and_insert = async |id: u64| {
        frames.send(BLOCKED).unwrap();
        let warnings = || pipeline.status().warnings().get("rabbitmq_blocked").copied();
        eventually("it warns", async || warnings() == Some(id)).await;
        shop.each(&[&format!("INSERT INTO t VALUES ({id}, '')")]).await;
        eventually("it is read", async || pipeline.status().changes() == id).await;
    };

    block_and_insert(1).await;
    frames.send(UNBLOCKED).unwrap();
    eventually("it arrives", async || broker.depth("blocked").await == Some(1)).await;
    assert_eq!(keys("blocked").await, [1]);
    assert_eq!(pipeline.status().retries(), 0);

    block_and_insert(2).await;
    drop(pipeline);
    // lapin's thread owns the socket, so this shows that it has ended.
    soon(relay).await.unwrap();
    eventually("its tasks end", async || runtime.metrics().num_alive_tasks() == 0).await;
    runtime.shutdown_background();
}
