//! Accounts, TLS, and a server that is down or refuses.

use cdc_testkit::{ClickHouse, Gate, Mirror, MySql, Proxy, TlsFront, soon, write_certificates};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)";

#[tokio::test(flavor = "multi_thread")]
async fn it_says_why_it_waits_and_goes_on_once_the_cause_is_fixed() {
    let (mut clickhouse, mut mirror) =
        (ClickHouse::start(), Mirror::of(MySql::shared(), "outage", TABLE).await);
    let proxy = Proxy::to(&clickhouse.address()).await;
    mirror.configure_for(&proxy.url_for(clickhouse.url()), "timeout = '5s'\nflush_interval = '0s'");
    let mut pipeline = mirror.spawn();
    mirror.converges(&clickhouse).await;

    let alter = "ALTER TABLE outage_mysql.t";
    for (fault, expected, fix) in [
        ("ADD CONSTRAINT small CHECK id < 2", "Constraint `small`", "DROP CONSTRAINT small"),
        (
            "MODIFY SETTING max_parts_in_total = 0",
            "Too many parts",
            "RESET SETTING max_parts_in_total",
        ),
    ] {
        clickhouse.lines(&format!("{alter} {fault}")).await;
        mirror.each(&["UPDATE t SET id = id + 1"]).await;
        mirror.project.logs(expected).await;
        clickhouse.lines(&format!("{alter} {fix}")).await;
        mirror.converges(&clickhouse).await;
    }

    // A column that a person drops comes back whole.
    mirror.each(&["INSERT INTO t VALUES (20, 20)"]).await;
    mirror.converges(&clickhouse).await;
    clickhouse.lines(&format!("{alter} DROP COLUMN n")).await;
    mirror.each(&["INSERT INTO t VALUES (30, 30)"]).await;
    mirror.converges(&clickhouse).await;

    pipeline.signal("TERM");
    assert!(pipeline.wait().await.success());
    clickhouse.kill();
    mirror.configure_for(clickhouse.url(), "");
    mirror.each(&["UPDATE t SET n = 2"]).await;
    let _pipeline = mirror.spawn();
    mirror
        .project
        .logs(&format!("ClickHouse at {}: Connection refused", clickhouse.address()))
        .await;
    clickhouse.launch();
    mirror.converges(&clickhouse).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn tables_are_written_at_once_and_an_unanswered_insert_is_tried_again() {
    let setup = format!("{TABLE}; CREATE TABLE u LIKE t");
    let (mut mirror, mut gate) = (
        Mirror::of(MySql::shared(), "parallel", &setup).await,
        Gate::to(ClickHouse::shared()).await,
    );
    mirror.check().await;
    mirror.configure_for(gate.url(), "timeout = '5s'");
    mirror.each(&["BEGIN; UPDATE t SET n = 2; INSERT INTO u VALUES (1, 1); COMMIT"]).await;
    let (_pipeline, mut inserts) = (mirror.spawn(), Vec::new());
    while inserts.len() < 2 {
        match soon(gate.next()).await {
            held if held.statement.starts_with("INSERT") => inserts.push(held),
            held => held.pass(),
        }
    }
    assert!(!mirror.project.folder.read("log").contains("retrying"));
    assert!(inserts.iter().all(|it| it.statement.ends_with("FORMAT RowBinaryWithNamesAndTypes")));
    tokio::select! {
        () = mirror.converges(ClickHouse::shared()) => {}
        () = async { loop { gate.next().await.pass() } } => {}
    }
    mirror.project.logs("silent for 5s").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_and_accounts_are_checked_and_no_log_has_the_password() {
    let (mut mirror, clickhouse) =
        (Mirror::of(MySql::shared(), "secure", TABLE).await, ClickHouse::shared());
    write_certificates(&mirror.project.folder, "ca");
    write_certificates(&mirror.project.folder, "other");
    let front = TlsFront::to(clickhouse.address(), &mirror.project.folder, "ca").await;
    let (port, account) = (front.port, "cdc:p%40ss%2Fw%C3%B6rd");
    let identity = "ssl-cert=ca-leaf.pem&ssl-key=ca-leaf.key";
    for (url, expected) in [
        (format!("https://{account}@localhost:{port}?{identity}"), "UnknownIssuer"),
        (
            format!("https://{account}@localhost:{port}?ssl-ca=other.pem&{identity}"),
            "UnknownIssuer",
        ),
        (
            format!("https://{account}@127.0.0.1:{port}?ssl-ca=ca.pem&{identity}"),
            "not valid for name",
        ),
        (format!("https://{account}@localhost:{port}?ssl-ca=ca.pem"), "retrying"),
        (format!("http://{account}x@{}", clickhouse.address()), "Authentication failed"),
        (format!("http://reader@{}", clickhouse.address()), "readonly mode"),
        (format!("http://{account}@{}?no_such=1", clickhouse.address()), "no_such"),
    ] {
        mirror.configure_for(&url, "");
        let _pipeline = mirror.spawn();
        mirror.project.logs(expected).await;
        let log = mirror.project.folder.read("log");
        assert!(!log.contains("p%40ss") && !log.contains("p@ss"), "{log}");
    }
    mirror
        .configure_for(&format!("https://{account}@localhost:{port}?ssl-ca=ca.pem&{identity}"), "");
    tokio::task::block_in_place(|| mirror.catch_up());
    assert_eq!(mirror.difference(clickhouse).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn https_goes_through_the_proxy_that_the_environment_names() {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

    let (mut mirror, clickhouse) =
        (Mirror::of(MySql::shared(), "proxied", TABLE).await, ClickHouse::shared());
    write_certificates(&mirror.project.folder, "ca");
    let front = TlsFront::to(clickhouse.address(), &mirror.project.folder, "ca").await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (proxy, port) = (listener.local_addr().unwrap(), front.port);
    // The URL has the proxy's own port, so nothing but a tunnel reaches the server.
    let request = format!("CONNECT localhost:{} ", proxy.port());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (mut client, mut head) = (BufReader::new(client), String::new());
            while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await.unwrap() > 0 {}
            assert!(head.starts_with(&request), "{head}");
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            let mut server = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    });
    let files = "ssl-ca=ca.pem&ssl-cert=ca-leaf.pem&ssl-key=ca-leaf.key";
    mirror.configure_for(&format!("https://localhost:{}?{files}", proxy.port()), "");
    let mut command = mirror.project.catch_up_command();
    command
        .env("HTTPS_PROXY", format!("http://{proxy}"))
        .env_remove("NO_PROXY")
        .env_remove("no_proxy");
    assert!(mirror.project.spawn(&mut command).wait().await.success());
    assert_eq!(mirror.difference(clickhouse).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn many_quiet_tables_wait_longer_and_a_busy_one_does_not() {
    const QUIET: usize = 70;
    let quiet: String =
        (0..QUIET).map(|it| format!("CREATE TABLE quiet{it} (id int PRIMARY KEY);")).collect();
    let mut mirror = Mirror::of(MySql::shared(), "paced", &format!("{quiet} {TABLE}")).await;
    mirror.check().await;
    let mut gate = Gate::to(ClickHouse::shared()).await;
    mirror.configure_for(gate.url(), "");
    let _pipeline = mirror.spawn();
    let (mut busy, mut first_quiet) = (0, 0);
    let count = async {
        while first_quiet < 3 {
            let held = gate.next().await;
            let is_of =
                |table| held.statement.starts_with(&format!("INSERT INTO `paced_mysql`.`{table}`"));
            busy += usize::from(is_of("t"));
            first_quiet += usize::from(is_of("quiet0"));
            held.pass();
        }
    };
    let write = async {
        for id in 0.. {
            let quiet: String =
                (0..QUIET).map(|it| format!("INSERT INTO quiet{it} VALUES ({id});")).collect();
            let updates = "UPDATE t SET n = n + 1;".repeat(100);
            mirror.session.execute(&format!("BEGIN; {quiet} {updates} COMMIT")).await;
            tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        }
    };
    tokio::select! {
        () = soon(count) => {}
        () = write => {}
    }
    // They would be as many, if each flush took all the tables.
    assert!(busy > first_quiet, "{busy}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_program_can_downcast_the_servers_exception() {
    const UNKNOWN_SETTING: u32 = 115;
    let mirror = Mirror::of(MySql::shared(), "downcast", TABLE).await;
    let url = format!("{}?no_such_setting=1", ClickHouse::shared().url());
    let pipeline = cdc_core::Pipeline::builder("downcast")
        .source(cdc_mysql::MySqlSource::new(&mirror.source_url).unwrap())
        .sink(cdc_sinks::ClickHouseSink::new(&url).unwrap())
        .offsets(cdc_core::MemoryOffsetStore::new())
        .retry_for(std::time::Duration::ZERO);
    let error = soon(pipeline.spawn().join()).await.unwrap_err();
    let code = error.downcast_ref::<cdc_sinks::ClickHouseError>().map(|cause| cause.code);
    assert_eq!(code, Some(UNKNOWN_SETTING), "{error}");
}
