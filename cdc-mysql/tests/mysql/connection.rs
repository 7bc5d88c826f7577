//! Logins, TLS, and connections that break.

use std::time::Duration;

use cdc_core::ErrorKind;
use cdc_mysql::{MySqlOffsetStore, MySqlSource, ServerError};
use cdc_testkit::{
    Capture, MySql, Proxy, Scratch, Server, Version,
    capture::{assert_fatal, check, next_lines},
    eventually, soon, write_certificates,
};
use futures::{FutureExt, TryStreamExt};
use tokio::{io::AsyncWriteExt, net::TcpListener};

use crate::capture::{capture_of, source};

const TABLE: &str = "CREATE TABLE t (note text)";
const GRANT: &str = "GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO";

#[tokio::test]
async fn each_ssl_mode_checks_what_it_promises() {
    let scratch = Scratch::new();
    ["ours", "theirs"].iter().for_each(|name| write_certificates(&scratch, name));
    let at = scratch.path().display();
    let server = MySql::start(&[
        &format!("--ssl-ca={at}/ours.pem"),
        &format!("--ssl-cert={at}/ours-leaf.pem"),
        &format!("--ssl-key={at}/ours-leaf.key"),
    ]);
    let mut session = server.database("d").await;
    session
        .execute(&format!(
            "{TABLE}; CREATE USER tls REQUIRE SSL; CREATE USER x509 REQUIRE X509; {GRANT} tls, \
             x509"
        ))
        .await;

    let (by_address, by_name) =
        (server.address(), server.address().replace("127.0.0.1", "localhost"));
    let cases = [
        (format!("tls@{by_address}"), None),
        (format!("tls@{by_address}?ssl-mode=REQUIRED"), None),
        (format!("tls@{by_address}?ssl-mode=disabled"), Some("Access denied")),
        (format!("tls@{by_address}?ssl-ca={at}/ours.pem"), None),
        (format!("tls@{by_address}?ssl-ca={at}/theirs.pem"), Some("UnknownIssuer")),
        (format!("tls@{by_address}?ssl-mode=verify_ca"), Some("UnknownIssuer")),
        (format!("tls@{by_address}?ssl-ca={at}/missing.pem"), Some("missing.pem")),
        (format!("tls@{by_name}?ssl-mode=verify_identity&ssl-ca={at}/ours.pem"), None),
        (
            format!("tls@{by_address}?ssl-mode=verify_identity&ssl-ca={at}/ours.pem"),
            Some("not valid for name"),
        ),
        (format!("x509@{by_address}"), Some("Access denied")),
        (format!("x509@{by_address}?ssl-cert={at}/ours-leaf.pem&ssl-key={at}/ours-leaf.key"), None),
    ];
    for (url, refusal) in cases {
        let source = source(&format!("mysql://{url}"), "d");
        if let Some(refusal) = refusal {
            assert_fatal(check(source.clone()).await.expect_err(&url), refusal);
            continue;
        }
        let capture = Capture::start(source).await;
        session.execute("INSERT INTO t VALUES ('a')").await;
        assert_eq!(capture.lines().await.len(), 1, "{url}");
    }
}

#[tokio::test]
async fn every_password_method_works_and_no_error_shows_the_password() {
    let server = MySql::start(&["--mysql-native-password=ON"]);
    let mut session = server.database("d").await;
    session.execute(TABLE).await;
    let url = |user: &str, password: &str, mode: &str| {
        format!("mysql://{user}:{password}@{}?ssl-mode={mode}", server.address())
    };
    for method in ["caching_sha2_password", "mysql_native_password", "sha256_password"] {
        session
            .execute(&format!(
                "CREATE USER {method} IDENTIFIED WITH {method} BY 'p@ss/w:rd#é'; {GRANT} {method}"
            ))
            .await;
        for mode in ["disabled", "required"] {
            // This empties the server's cache, so both the full login and the quick one are used.
            session.execute("FLUSH PRIVILEGES").await;
            let findings = check(source(&url(method, "p@ss%2Fw:rd%23é", mode), "d")).await.unwrap();
            assert!(findings.is_empty(), "{findings:?}");

            let error = check(source(&url(method, "hunter2", mode), "d")).await.unwrap_err();
            assert!(!error.to_string().contains("hunter2"));
            let cause = error.downcast_ref::<ServerError>().unwrap();
            assert_eq!((cause.code(), cause.sql_state()), (1045, Some("28000")));
            assert_fatal(error, "Access denied");
        }
    }

    session
        .execute("SET GLOBAL tls_version = ''; ALTER INSTANCE RELOAD TLS NO ROLLBACK ON ERROR")
        .await;
    assert_fatal(
        check(source(&url("root", "", "required"), "d")).await.unwrap_err(),
        "does not offer TLS",
    );
}

#[test]
fn debug_output_has_no_password() {
    let url = "mysql://cdc:hunter2@127.0.0.1/shop";
    let printed =
        format!("{:?} {:?}", MySqlSource::new(url).unwrap(), MySqlOffsetStore::new(url).unwrap());
    let as_bytes = format!("{:?}", b"hunter2");
    assert!(printed.contains("127.0.0.1"), "{printed}");
    assert!(!printed.contains("hunter2") && !printed.contains(&as_bytes), "{printed}");
}

#[test]
fn a_bad_url_is_explained_without_its_password() {
    let cases = [
        ("jdbc:mysql://h:3306/db?user=u&password=hunter2", "JDBC"),
        ("u:hunter2@tcp(h:3306)/db", "mysql://"),
        ("mysql://u:hunter2#x@h", "percent-encode"),
        ("mysql://u:1/hunter2@h", "percent-encode"),
        ("mysql://u:1?hunter2@h", "percent-encode"),
        ("mysql://u:hunter2@h:99999", "port"),
        ("mysql://h?password=hunter2", "no user"),
        ("mysql://u@h?password=hunter2", "unknown parameter"),
        ("mysql://u:hunter2@h?ssl-mode=on", "verify_identity"),
        ("mysql://u:hunter2@h?ssl-cert=a", "ssl-key"),
        ("mysql://u:hunter2@h?ssl-ca=a&ssl-mode=required", "would ignore"),
    ];
    for (url, expected) in cases {
        let error = MySqlSource::new(url).expect_err(url);
        assert!(!error.to_string().contains("hunter2"), "{error}");
        assert_fatal(error, expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_event_fails_its_checksum_and_is_read_again() {
    let (server, proxy) = (MySql::shared(), Proxy::to(MySql::shared().address()).await);
    let (mut capture, mut session) = capture_of(server, "damaged", TABLE).await;
    capture.source = source(&(proxy.url_for(server.url()) + "?ssl-mode=disabled"), "damaged");
    let mut stream = capture.live().await;
    proxy.corrupt("precious").await;
    session.execute("INSERT INTO t VALUES ('precious')").await;

    assert_eq!(next_lines(&mut stream, 1).await, [r#"insert t [Text("precious")]"#]);
    let error = stream.status().last_error().unwrap().clone();
    assert!(
        proxy.has_found_marker()
            && error.kind() == ErrorKind::Transient
            && error.to_string().contains("checksum"),
        "{error}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn heartbeats_keep_an_idle_connection_and_the_deadline_notices_a_dead_one() {
    let server = MySql::start(&[]);
    let proxy = Proxy::to(server.address()).await;
    let (mut capture, mut session) = capture_of(&server, "d", TABLE).await;
    capture.source = source(&proxy.url_for(server.url()), "d").read_timeout(Duration::from_secs(2));
    let mut stream = capture.live().await;
    session.execute("DO SLEEP(5); INSERT INTO t VALUES ('after a pause')").await;
    assert_eq!(next_lines(&mut stream, 1).await, [r#"insert t [Text("after a pause")]"#]);
    assert!(stream.status().last_error().is_none());

    proxy.freeze();
    session.execute("DO SLEEP(0.1); INSERT INTO t VALUES ('after a death')").await;
    assert_eq!(next_lines(&mut stream, 1).await, [r#"insert t [Text("after a death")]"#]);
    assert!(stream.status().last_error().unwrap().to_string().contains("silent for 2s"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stall_past_net_write_timeout_causes_no_replay() {
    let server = MySql::start(&["--net-write-timeout=1"]);
    let (mut capture, mut session) =
        capture_of(&server, "d", "CREATE TABLE t (body longblob)").await;
    capture.source = capture.source.read_timeout(Duration::from_secs(2));
    let mut stream = capture.live().await;
    // Far more than the pipeline and the sockets can hold.
    session.execute(&"INSERT INTO t VALUES (REPEAT('x', 1000000));".repeat(100)).await;
    let blocked = "SELECT id FROM information_schema.processlist WHERE command = 'Binlog Dump' \
                   AND state LIKE 'Sending%'";
    eventually("the server is blocked", async || !session.texts(blocked).await.is_empty()).await;
    session.execute("DO SLEEP(4)").await;
    assert!(stream.status().changes() < 50);

    let mut changes = 0;
    while changes < 100 {
        changes += soon(stream.try_next()).await.unwrap().unwrap().change_count();
    }
    assert_eq!((stream.status().changes(), stream.status().retries()), (100, 0));
}

async fn two_readers_with_one_server_id_are_told_so(version: Version) {
    let server = MySql::shared_of(version);
    server.database("clash").await;
    let clashing = || Capture::start(source(server.url(), "clash").server_id(4242));
    let (first, second) = (clashing().await, clashing().await);
    let (mut first, _second) = (first.live().await, second.live().await);
    let error = soon((&mut first).try_collect::<Vec<_>>()).await.unwrap_err();
    assert_fatal(error, "another reader has this source's server_id");
}

crate::on_each_version!(two_readers_with_one_server_id_are_told_so);

/// A server that greets each client with this error.
async fn failing_server(code: u16, message: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let error = [&[0xff][..], &code.to_le_bytes(), b"#HY000", message.as_bytes()].concat();
    let packet = [&(error.len() as u32).to_le_bytes()[..], &error].concat();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let _may_be_gone = client.write_all(&packet).await;
        }
    });
    address
}

#[tokio::test(flavor = "multi_thread")]
async fn errors_that_pass_by_themselves_are_retried() {
    let (server, proxy) = (MySql::shared(), Proxy::to(MySql::shared().address()).await);
    let (mut capture, mut session) = capture_of(server, "patched", TABLE).await;
    capture.source = source(&proxy.url_for(server.url()), "patched");
    let mut stream = capture.live().await;
    for (code, message) in [
        (1105, "The last transaction was aborted due to Zero Downtime Patch. Please retry."),
        (1105, "The last transaction was aborted due to Seamless Scaling. Please retry."),
        (1047, "WSREP has not yet prepared node for application use"),
        (9001, "Max connect timeout reached while reaching hostgroup 1 after 10000ms"),
    ] {
        proxy.redirect(&failing_server(code, message).await);
        proxy.cut();
        eventually(message, async || {
            // The pipeline reconnects only while its stream is read.
            assert!(stream.try_next().now_or_never().is_none_or(|it| it.is_ok()));
            stream.status().last_error().is_some_and(|it| it.to_string().contains(message))
        })
        .await;
        proxy.redirect(server.address());
        session.execute(&format!("INSERT INTO t VALUES ('{message}')")).await;
        while next_lines(&mut stream, 1).await.last()
            != Some(&format!("insert t [Text({message:?})]"))
        {}
    }
    proxy.redirect(&failing_server(1105, "Unknown error").await);
    stream.close().await.unwrap();
    assert_fatal(capture.run(true).await.1.unwrap_err(), "Unknown error");
}
