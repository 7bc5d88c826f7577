//! URLs, logins, TLS, and connections that break.

use std::{process::Command, time::Duration};

use cdc_postgres::{PostgresOffsetStore, PostgresSource, ServerError};
use cdc_testkit::{
    Capture, Postgres, Proxy, Scratch, Server, Session, TlsRelay,
    capture::{assert_fatal, check, next_lines},
    eventually, run, soon, write_certificates,
};

use crate::capture::capture_of;

const RULES: &str = "host all postgres all trust\nlocal all all trust\nhostssl all tls all trust\n\
    hostnossl all plain all trust\nhostssl all leaf all cert\nhost all scram all scram-sha-256\n\
    host all md5 all md5\nhost all clear all password";

/// Every role has the password `p@ss/w:rd#é`.
async fn secured(certificate: &str) -> Postgres {
    let scratch = Scratch::new();
    ["ours", "theirs"].iter().for_each(|name| write_certificates(&scratch, name));
    let rules = format!("hba_file = '{}'", scratch.write("rules", RULES).display());
    let files =
        format!("ssl_cert_file = '../{certificate}.pem'\nssl_key_file = '../{certificate}.key'");
    let server = Postgres::start_in(
        scratch,
        Postgres::usual(),
        &["ssl = on", "ssl_ca_file = '../ours.pem'", &files, &rules],
    );
    let mut session = server.database("d").await;
    session.execute("CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL").await;
    for role in ["tls", "plain", "leaf", "scram", "clear", "md5"] {
        let hash = if role == "md5" { "md5" } else { "scram-sha-256" };
        let sql = format!(
            "SET password_encryption = '{hash}'; CREATE ROLE {role} SUPERUSER LOGIN PASSWORD 'p@ss/w:rd#é'"
        );
        session.execute(&sql).await;
    }
    server
}

/// `IP` and `NAME` stand for the server's address, `AT` for its folder and `PW` for the password.
async fn try_each(server: &Postgres, cases: &[(&str, Option<&str>)]) {
    let mut session = cdc_testkit::Session::to(&server.url_of("d")).await;
    let mut capture = Capture::start(PostgresSource::new(&server.url_of("d")).unwrap()).await;
    for (url, refusal) in cases {
        let url = url
            .replace("IP", server.address())
            .replace("NAME", &server.address().replace("127.0.0.1", "localhost"))
            .replace("PORT", server.address().rsplit(':').next().unwrap())
            .replace("AT", server.folder().to_str().unwrap())
            .replace("PW", "p@ss%2Fw:rd#é");
        capture.source = PostgresSource::new(&format!("postgresql://{url}")).unwrap();
        if let Some(refusal) = refusal {
            let error = check(capture.source.clone()).await.expect_err(&url);
            assert!(!error.to_string().contains("hunter2"));
            assert_fatal(error, refusal);
        } else {
            session.execute("INSERT INTO t VALUES (1)").await;
            assert_eq!(capture.lines().await.len(), 1, "{url}");
        }
    }
}

#[tokio::test]
async fn each_sslmode_checks_what_it_promises() {
    let cases = [
        ("tls@IP/d?sslmode=disable", Some("no encryption")),
        ("plain@IP/d?sslmode=disable", None),
        ("tls@IP/d?sslmode=allow", None),
        ("plain@IP/d?sslmode=allow", None),
        ("tls@IP/d", None),
        ("plain@IP/d", None),
        ("tls@IP/d?sslmode=require", None),
        ("plain@IP/d?sslmode=require", Some("SSL encryption")),
        ("tls@IP/d?sslmode=require&sslrootcert=AT/theirs.pem", Some("UnknownIssuer")),
        ("tls@IP/d?sslmode=verify-ca&sslrootcert=AT/ours.pem", None),
        ("tls@IP/d?sslmode=verify-ca&sslrootcert=AT/theirs.pem", Some("UnknownIssuer")),
        ("tls@IP/d?sslmode=verify-ca&sslrootcert=AT/missing.pem", Some("missing.pem")),
        ("tls@NAME/d?sslmode=verify-full&sslrootcert=AT/ours.pem", None),
        ("tls@IP/d?sslmode=verify-full&sslrootcert=AT/ours.pem", Some("not valid for name")),
        ("tls@NAME/d?sslmode=verify-full", Some("UnknownIssuer")),
        ("tls@NAME/d?sslrootcert=system", Some("UnknownIssuer")),
        ("leaf@IP/d?sslmode=require", Some("client certificate")),
        ("leaf@IP/d?sslcert=AT/ours-leaf.pem&sslkey=AT/ours-leaf.key", None),
    ];
    try_each(&secured("ours-leaf").await, &cases).await;

    let plain = Postgres::start(Postgres::usual(), &[]);
    let source = PostgresSource::new(&format!("{}?sslmode=require", plain.url())).unwrap();
    assert_fatal(check(source).await.unwrap_err(), "does not offer TLS");
}

#[tokio::test]
async fn every_login_method_and_form_of_url_works() {
    let cases = [
        ("scram:PW@IP/d?sslmode=disable", None),
        ("scram:PW@IP/d?channel_binding=disable", None),
        (
            "scram:PW@NAME/d?sslmode=verify-full&sslrootcert=AT/ours.pem&channel_binding=require",
            None,
        ),
        ("scram:PW@IP/d?sslmode=disable&channel_binding=require", Some("channel binding")),
        ("clear:PW@IP/d?channel_binding=require", Some("channel binding")),
        ("md5:PW@IP/d", None),
        ("clear:PW@IP/d", None),
        ("scram:hunter2@IP/d", Some("password authentication failed")),
        ("scram@IP/d", Some("the URL has none")),
        ("postgres@IP/nowhere", Some("does not exist")),
        ("/d?host=AT&port=PORT&user=postgres", None),
        (
            "IP?dbname=d&user=scram&password=PW&connect_timeout=60&application_name=a%20b&options=-c%20DateStyle%3DSQL",
            None,
        ),
    ];
    // Its certificate is self-signed.
    try_each(&secured("ours").await, &cases).await;
}

/// Has the server show a new self-signed certificate, which `openssl req` makes with these options.
async fn show_certificate(server: &Postgres, options: &str) {
    let openssl = || Command::new(Postgres::program(Postgres::usual(), "openssl"));
    let mut request = openssl();
    request.current_dir(server.folder()).args(options.split(' '));
    run(request.args("-x509 -nodes -subj /CN=a -keyout ours.key -out ours.pem".split(' ')));
    let certificate = std::fs::read_to_string(server.folder().join("ours.pem")).unwrap();
    server.session().await.execute("SELECT pg_reload_conf()").await;
    eventually("the server shows it", async || {
        let mut client = openssl();
        client.args(["s_client", "-starttls", "postgres", "-connect", server.address()]);
        String::from_utf8_lossy(&client.output().unwrap().stdout).contains(&certificate)
    })
    .await;
}

#[tokio::test]
async fn channel_binding_hashes_a_certificate_as_the_server_does() {
    let server = secured("ours").await;
    let login = async |binding: &str| {
        let address = server.address();
        let url = format!("postgres://scram:p@ss%2Fw:rd#é@{address}/d?channel_binding={binding}");
        check(PostgresSource::new(&url).unwrap()).await
    };
    let rsa = "req -newkey rsa:2048";
    let pss = "req -newkey rsa:2048 -sigopt rsa_padding_mode:pss";
    let ecdsa = "req -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    let cases: [(_, &[_]); 4] = [
        ("req -newkey rsa-pss", &["sha256", "sha384", "sha512"]),
        (pss, &["sha224", "sha256", "sha384", "sha512", "sha512-256"]),
        (rsa, &["sha224", "sha384", "sha512", "sha3-256", "sha3-512"]),
        (ecdsa, &["sha224", "sha256", "sha512"]),
    ];
    for (algorithm, hashes) in cases {
        for hash in hashes {
            show_certificate(&server, &format!("{algorithm} -{hash}")).await;
            login("require").await.unwrap_or_else(|error| panic!("{algorithm} {hash}: {error}"));
        }
    }

    show_certificate(&server, "req -newkey ed25519").await;
    assert_fatal(login("require").await.unwrap_err(), "has no hash for channel binding");
    login("prefer").await.unwrap();
}

#[tokio::test]
async fn a_failed_channel_binding_is_not_tried_again_in_plain_text() {
    let server = secured("ours").await;
    let scratch = Scratch::new();
    write_certificates(&scratch, "relay");
    let relay = TlsRelay::to(server.address(), &scratch).await;
    let url = format!("postgres://scram:p@ss%2Fw:rd#é@127.0.0.1:{}/d", relay.port);
    let login = async |url: &str| check(PostgresSource::new(url).unwrap()).await;
    login(&format!("{url}?sslmode=disable")).await.unwrap();
    login(&format!("{url}?channel_binding=disable")).await.unwrap();
    assert_fatal(login(&url).await.unwrap_err(), "channel binding check failed");
}

#[test]
fn a_wrong_url_is_explained_without_its_password() {
    let cases = [
        ("jdbc:postgresql://h/d?password=hunter2", "JDBC"),
        ("host=h password=hunter2", "does not start with postgres://"),
        ("postgres://u:hunter2/x@h/d", "an @ after the host"),
        ("postgres://u:x?hunter2@h/d", "an @ after the host"),
        ("postgres://u:hunter2", "port that is not a number"),
        ("postgres://u:hunter2@/d", "has no host"),
        ("postgres://h/d?password=hunter2", "has no user"),
        ("postgres://u:hunter2%00@h", "not UTF-8 text"),
        ("postgres://u@h/d?password=a&hunter2", "an unknown parameter"),
        ("postgres://u@h/d?sslmode=disable?password=hunter2", "misplaced password"),
        ("postgres://u@h/d&password=hunter2", "misplaced password"),
        ("postgres://u:hunter2@h?sslmode=on", "use one of disable, allow"),
        ("postgres://u:hunter2@h?sslmode=verify-ca", "any host"),
        ("postgres://u:hunter2@h?sslcert=a", "only one of"),
        ("postgres://u:hunter2@h?schema=public", "unknown parameter \"schema\""),
        ("postgres://u:hunter2@a,b,c?port=1,2", "as many ports"),
    ];
    for (url, expected) in cases {
        let error = PostgresSource::new(url).expect_err(url);
        assert!(!error.to_string().contains("hunter2"), "{error}");
        assert_fatal(error, expected);
    }
}

#[test]
fn debug_output_has_no_password() {
    for url in ["postgres://u:hunter2@h/d", "postgres://u@h/d?password=hunter2"] {
        let parts = (PostgresSource::new(url).unwrap(), PostgresOffsetStore::new(url).unwrap());
        let text = format!("{parts:?}");
        assert!(text.contains("h:5432/d") && !text.contains("hunter2"), "{text}");
    }
}

#[tokio::test]
async fn an_error_of_the_server_can_be_downcast_for_its_sqlstate() {
    let source = PostgresSource::new(&Postgres::shared().url_of("nowhere")).unwrap();
    let error = check(source).await.unwrap_err();
    let cause = error.downcast_ref::<ServerError>().unwrap();
    assert_eq!((cause.code(), cause.message()), ("3D000", "database \"nowhere\" does not exist"));
}

#[tokio::test]
async fn it_reconnects_after_a_cut_and_after_silence() {
    let server = Postgres::shared();
    let (mut capture, mut session) =
        capture_of(server, "breaks", "CREATE TABLE t (n int PRIMARY KEY)").await;
    let proxy = Proxy::to(server.address()).await;
    let source = PostgresSource::new(&proxy.url_for(&server.url_of("breaks"))).unwrap();
    capture.source = source.read_timeout(Duration::from_secs(2));
    let mut stream = capture.live().await;
    for (n, fault) in [(1, Proxy::cut as fn(&Proxy)), (2, Proxy::freeze)] {
        let retries = stream.status().retries();
        fault(&proxy);
        session.execute(&format!("INSERT INTO t VALUES ({n})")).await;
        while !next_lines(&mut stream, 1).await.contains(&format!("insert t [Int({n})]")) {}
        assert!(stream.status().retries() > retries);
    }
}

#[tokio::test]
async fn a_session_that_was_lost_before_it_began_to_stream_is_ended() {
    let server = Postgres::shared();
    let (mut capture, mut session) =
        capture_of(server, "orphan", "CREATE TABLE t (n int PRIMARY KEY)").await;
    let proxy = Proxy::to(server.address()).await;
    let source = PostgresSource::new(&proxy.url_for(&server.url_of("orphan"))).unwrap();
    capture.source = source.read_timeout(Duration::from_secs(2));
    // The start waits for this lock to publish the table, with its claim made.
    let mut blocker = Session::to(&server.url_of("orphan")).await;
    blocker.each(&["CREATE TABLE u (n int PRIMARY KEY)", "BEGIN; LOCK TABLE u"]).await;
    let freeze = async {
        let claims = "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid) \
            WHERE locktype = 'advisory' AND datname = 'orphan' AND state = 'idle'";
        while session.text(claims).await == "0" {}
        proxy.freeze();
        blocker.execute("COMMIT; INSERT INTO t VALUES (1)").await;
    };
    let (mut stream, ()) = tokio::join!(capture.live(), soon(freeze));
    while !next_lines(&mut stream, 1).await.contains(&"insert t [Int(1)]".into()) {}
}
