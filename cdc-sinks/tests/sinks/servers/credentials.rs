//! A password changes under a running pipeline.

use cdc_testkit::{
    ClickHouse, Dialect, Kafka, MinIo, Mirror, MySql, Postgres, Process, Project, RabbitMq,
    Scratch, Server, eventually, topics,
};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)";

fn assert_unharmed(project: &Project, running: &mut Process) {
    let log = project.folder.read("log");
    assert!(running.exited().is_none() && !log.contains("hunter"), "{log}");
}

async fn a_source_and_a_store_go_on_with_the_new_password<S: Server>(server: &S) {
    let mut source = Mirror::of(server, "rotated", TABLE).await;
    let (create, alter, sessions) = match S::DIALECT {
        Dialect::MySql => (
            "CREATE USER rotating IDENTIFIED BY 'hunter 1'; GRANT ALL ON *.* TO rotating",
            "ALTER USER rotating IDENTIFIED BY 'hunter 2'",
            "SELECT concat('KILL ', id) FROM information_schema.processlist WHERE user = 'rotating'",
        ),
        Dialect::Postgres => (
            "CREATE ROLE rotating SUPERUSER LOGIN PASSWORD 'hunter 1'",
            "ALTER ROLE rotating PASSWORD 'hunter 2'",
            "SELECT 'SELECT pg_terminate_backend(' || pid || ')' FROM pg_stat_activity WHERE usename = 'rotating'",
        ),
    };
    source.each(&[create]).await;
    let (kind, name) = (source.either("mysql", "postgres"), source.name.clone());
    let url = format!("{kind}://rotating@{}/{name}", server.address());
    let copy = format!(
        ", {{ type = 'postgres', url = 'postgres://rotating@{}/postgres', password_file = 'secret' }}",
        server.address()
    );
    let copy = source.either("", &copy).to_string();
    let config = format!(
        "name = '{name}'\nsinks = [{{ type = 'jsonl', path = 'changes.jsonl' }}{copy}]
         source = {{ url = '{url}', tables = '{name}.t', password_file = 'secret' }}
         offsets = {{ type = '{kind}', url = '{url}', password_command = 'test $CDC_USER = rotating && cat secret' }}"
    );
    source.project.folder.write("cdc.toml", config);
    source.project.folder.write("secret", "hunter 1\n");
    let mut running = source.spawn();
    source.project.logs("the snapshot is complete").await;

    source.each(&[alter]).await;
    for kill in source.session.texts(sessions).await {
        // It may have ended.
        let _ = source.session.try_execute(kill).await;
    }
    source.each(&["INSERT INTO t VALUES (2)"]).await;
    source.project.logs("the password's file").await;
    source.project.folder.write("secret", "hunter 2\r\n");
    source.project.request_snapshot("*");
    let has_read = async || {
        source.project.changes().iter().any(|it| it["op"] == "read" && it["key"]["id"] == 2)
    };
    eventually("it reads the table again", has_read).await;
    if !copy.is_empty() {
        let mut target = cdc_testkit::Session::to(&server.url_of("postgres")).await;
        target.until(&format!("SELECT 1 FROM {name}.t WHERE id = 2")).await;
    }
    assert_unharmed(&source.project, &mut running);
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql() {
    a_source_and_a_store_go_on_with_the_new_password(MySql::shared()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres() {
    let scratch = Scratch::new();
    let rules =
        scratch.write("rules", "host all rotating all scram-sha-256\nhost all all all trust");
    let rules = format!("hba_file = '{}'", rules.display());
    a_source_and_a_store_go_on_with_the_new_password(&Postgres::start_in(
        scratch,
        Postgres::usual(),
        &[&rules],
    ))
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn clickhouse_takes_the_new_password_as_soon_as_the_old_is_refused() {
    let (mut source, mut server) =
        (Mirror::of(MySql::shared(), "rotated_sink", TABLE).await, ClickHouse::start());
    let url = format!("http://cdc@{}", server.address());
    let keys = format!(
        "password_file = 'secret'\n[offsets]\ntype = 'clickhouse'\nurl = '{url}'\npassword_command = ['cat', 'secret']"
    );
    source.configure_for(&url, &keys);
    source.project.folder.write("secret", "p@ss/wörd");
    let mut running = source.spawn();
    source.project.logs("the snapshot is complete").await;
    running.signal("STOP");
    source.project.folder.write("secret", "hunter2");
    server.rotate_password("hunter2");
    running.signal("CONT");
    source.each(&["INSERT INTO t VALUES (2)"]).await;
    server.until(&format!("SELECT 1 FROM {}.t WHERE id = 2", source.name)).await;
    source.project.request_snapshot("*");
    let log = || source.project.folder.read("log");
    eventually("the store has saved it", async || {
        log().matches("snapshot is complete").count() == 2
    })
    .await;
    assert!(running.exited().is_none() && !log().contains("Authentication failed"), "{}", log());
}

#[tokio::test(flavor = "multi_thread")]
async fn rabbitmq_goes_on_with_the_new_password() {
    let (mut source, broker) =
        (Mirror::of(MySql::shared(), "rotated_queue", TABLE).await, RabbitMq::shared());
    let change = |call: &str| {
        broker.control(&["eval", &format!("U = <<\"rotating\">>, A = <<\".*\">>, {call}.")])
    };
    change(
        r#"rabbit_auth_backend_internal:add_user(U, <<"hunter1">>, U), rabbit_auth_backend_internal:set_permissions(U, <<"/">>, A, A, A, U)"#,
    );
    cdc_testkit::queues::publish(
        &source,
        &format!("amqp://rotating@{}", broker.address()),
        "queue = 'rotated'\npassword_file = 'secret'",
    );
    source.project.folder.write("secret", "hunter1");
    let mut running = source.spawn();
    source.project.logs("following the log").await;
    change(
        r#"rabbit_auth_backend_internal:change_password(U, <<"hunter2">>, U), rabbit_networking:close_all_user_connections(U, "rotated"), A"#,
    );
    source.each(&["INSERT INTO t VALUES (2)"]).await;
    source.project.logs("the password's file").await;
    source.project.folder.write("secret", "hunter2");
    let has_row = async || {
        broker.drain("rotated").await.iter().any(|it| cdc_testkit::shop::json(it)["key"]["id"] == 2)
    };
    eventually("it publishes the row", has_row).await;
    assert_unharmed(&source.project, &mut running);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_iam_token_is_made_from_the_keys_in_the_environment() {
    let url = format!("mysql://iam@{}", MySql::shared().address());
    let project =
        Project::new(&url, "iam", "rds_iam.region = 'eu-west-1'\n[[sinks]]\ntype = 'stdout'");
    let keys = [("AWS_ACCESS_KEY_ID", "AKID"), ("AWS_SECRET_ACCESS_KEY", "hunter2")];
    // This server knows nothing of IAM.
    for (keys, expected) in
        [(&keys[..0], "there are no AWS keys"), (&keys, "Access denied for user 'iam'")]
    {
        let mut command = project.run_command();
        command.env_remove("AWS_ACCESS_KEY_ID").env("AWS_EC2_METADATA_DISABLED", "true");
        let _running = project.spawn(command.envs(keys.iter().copied()));
        project.logs(expected).await;
        assert!(!project.folder.read("log").contains("X-Amz"));
    }
}

/// A capture into the shared Kafka, and a reader of it. Both have these properties and the file `secret`.
async fn through_kafka(name: &str, properties: &str) -> (Mirror, Project) {
    let (url, authority) = Kafka::shared().secure_url();
    let keys = format!(
        "password_file = 'secret'\n[$.properties]\nsecurity.protocol = 'SASL_SSL'\nssl.ca.location = {authority:?}\n{properties}\n"
    );
    let own =
        format!("exactly_once = true\n{}message.timeout.ms = 3000", keys.replace('$', "sinks"));
    let source = topics::capture(MySql::shared(), name, TABLE, &url, &own).await;
    let reader = topics::reader(
        name,
        &format!("topics = '{}.t'\n{}", source.name, keys.replace('$', "source")),
    );
    reader
        .folder
        .write("cdc.toml", reader.folder.read("cdc.toml").replace(&Kafka::shared().url(), &url));
    (source, reader)
}

async fn has_row(reader: &Project, id: u8) {
    eventually("it reads the row", async || {
        reader.changes().iter().any(|it| it["key"]["id"] == id)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kafka_sink_store_and_source_go_on_with_the_new_password() {
    let (mut source, reader) = through_kafka(
        "rotated_topic",
        "sasl.mechanism = 'SCRAM-SHA-256'\nsasl.username = 'rotating'",
    )
    .await;
    let set = |source: &Mirror, password| {
        [&source.project, &reader].map(|it| it.folder.write("secret", password))
    };
    Kafka::shared().rotate_password("hunter1");
    set(&source, "hunter1");
    let mut running = [source.spawn(), reader.start()];
    has_row(&reader, 1).await;
    Kafka::shared().rotate_password("hunter2");
    source.project.logs("Authentication failed").await;
    reader.logs("Authentication failed").await;
    source.each(&["INSERT INTO t VALUES (2)"]).await;
    set(&source, "hunter2");
    has_row(&reader, 2).await;
    assert_unharmed(&source.project, &mut running[0]);
    assert_unharmed(&reader, &mut running[1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn kafka_takes_a_token_from_an_identity_provider() {
    use axum::http::{HeaderMap, StatusCode};
    // With no signature: {"alg":"none"}, {"sub":"cdc","iat":1700000000,"exp":4000000000}
    const TOKEN: &str =
        "eyJhbGciOiJub25lIn0.eyJzdWIiOiJjZGMiLCJpYXQiOjE3MDAwMDAwMDAsImV4cCI6NDAwMDAwMDAwMH0.";
    let issue = async |headers: HeaderMap| match headers["authorization"]
        == "Basic Y2RjOmh1bnRlcjI="
    {
        true => {
            Ok(([("content-type", "application/json")], format!(r#"{{"access_token":"{TOKEN}"}}"#)))
        }
        false => Err(StatusCode::UNAUTHORIZED),
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let properties = format!(
        "sasl.mechanism = 'OAUTHBEARER'\nsasl.oauthbearer.method = 'oidc'\nsasl.oauthbearer.client.id = 'cdc'
         sasl.oauthbearer.token.endpoint.url = 'http://{}'",
        listener.local_addr().unwrap()
    );
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(issue)).into_future());
    let (source, reader) = through_kafka("bearer", &properties).await;
    [&source.project, &reader].iter().for_each(|it| drop(it.folder.write("secret", "hunter2")));
    let _running = [source.spawn(), reader.start()];
    has_row(&reader, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn s3_goes_on_once_the_secret_key_is_right() {
    let (source, (id, secret)) =
        (Mirror::of(MySql::shared(), "rotated_keys", TABLE).await, MinIo::KEYS);
    let url = format!(
        "s3://{}/rotated?endpoint={}&access_key_id={id}",
        MinIo::BUCKET,
        MinIo::shared().await.endpoint()
    );
    source.configure_for(&url, "password_file = 'secret'");
    let folder = &source.project.folder;
    folder.write("cdc.toml", folder.read("cdc.toml").replace("clickhouse", "files"));
    folder.write("secret", "hunter1");
    let mut running = source
        .project
        .spawn(source.project.catch_up_command().env("AWS_EC2_METADATA_DISABLED", "true"));
    source.project.logs("the password's file").await;
    folder.write("secret", secret);
    assert!(running.wait().await.success(), "{}", folder.read("log"));
}
