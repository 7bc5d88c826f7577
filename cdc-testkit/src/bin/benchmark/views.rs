//! A view of a million users with two roles each, into a file.

use std::{
    fs::{self, File},
    io::BufReader,
    process::Command,
};

use cdc_testkit::{Process, Session};

use crate::{Setup, measure, ours::Ours, subject::Subject};

const USERS: usize = 1_000_000;
pub(crate) const TRANSACTIONS: usize = 1000;
const TABLES: &str = "CREATE TABLE users (id int PRIMARY KEY, name varchar(40));
    CREATE TABLE roles (id int PRIMARY KEY, name varchar(40));
    CREATE TABLE user_role (user_id int, role_id int, PRIMARY KEY (user_id, role_id));
    INSERT INTO roles SELECT n, concat('role ', n) FROM numbers;
    INSERT INTO users SELECT a.n * 10000 + b.n, concat('user ', a.n, '-', b.n) FROM numbers a CROSS JOIN numbers b WHERE a.n < 100 ORDER BY 1;
    INSERT INTO user_role SELECT id, n * (1 + id % 9000) FROM users CROSS JOIN numbers WHERE n < 2 ORDER BY 1, 2;
    CREATE INDEX by_role ON user_role (role_id)";
pub(crate) const VIEW: &str = "[[views]]\nname = 'bench.user_roles'\nkey = 'id'\n\
    sql = 'SELECT u.id, u.name, r.name AS roles FROM users u \
    LEFT JOIN user_role ur ON ur.user_id = u.id LEFT JOIN roles r ON r.id = ur.role_id'";

/// 60 users are renamed, 39 get a role, and a role of about 110 is renamed.
pub(crate) fn transaction(number: usize) -> String {
    let users = |count: usize| {
        let ids = (0..count).map(|turn| ((number * 100 + turn + count) * 7919 % USERS).to_string());
        ids.collect::<Vec<_>>().join(",")
    };
    format!(
        "BEGIN; UPDATE users SET name = concat(name, '!') WHERE id IN ({});
         INSERT INTO user_role SELECT id, 9000 + {number} % 1000 FROM users WHERE id IN ({});
         UPDATE roles SET name = concat(name, '!') WHERE id = 1 + {number}; COMMIT",
        users(60),
        users(39)
    )
}

async fn queries<S: Subject>(session: &mut Session) -> u64 {
    let row = session.rows(S::QUERIES).await.remove(0);
    str::from_utf8(row.last().unwrap().as_ref().unwrap()).unwrap().parse().unwrap()
}

pub(crate) async fn create<S: Subject>(session: &mut Session) {
    session.execute(TABLES).await;
    for table in ["users", "roles", "user_role"] {
        session.execute(&format!("{} {table}", S::ANALYZE)).await;
    }
}

pub(crate) async fn report<S: Subject>(setup: &Setup<S>) {
    let (mut session, scratch) = (setup.session().await, setup.scratch());
    create::<S>(&mut session).await;
    let output = scratch.join("output");
    let sink = format!("type = 'jsonl'\npath = '{}'\n{VIEW}", output.display());
    let measure = async |name: &str, command: &mut Command| {
        let mut session = setup.session().await;
        let before = queries::<S>(&mut session).await;
        let usage = measure::until_exit(Process::spawn(command));
        let count = queries::<S>(&mut setup.session().await).await - before;
        let rows = measure::count_lines(BufReader::new(File::open(&output).unwrap()));
        fs::remove_file(&output).unwrap();
        let (rate, megabytes) = (rows as f64 / usage.seconds / 1e3, usage.peak_megabytes);
        println!(
            "| {name} | {rows} | {:.1} | {rate:.0}k | {count} | {megabytes:.0} |",
            usage.seconds
        );
        rows
    };
    println!(
        "\nA view of {USERS} users\n\n| Work | Lines | Seconds | Lines/s | Queries | Peak MB |\n|---|---|---|---|---|---|"
    );
    assert!(measure("Snapshot", &mut Ours::unstarted(setup).first_run("", &sink)).await >= USERS);

    let ours = Ours::at_head(setup);
    for number in 1..=TRANSACTIONS {
        session.execute(&transaction(number)).await;
    }
    // Postgres adds a session's statements to its count when that ends.
    drop(session);
    let name = format!("{} changes in {} batches", 100 * TRANSACTIONS, ours.count_batches().await);
    measure(&name, ours.deliver(&sink).arg("--until-caught-up")).await;

    let ours = Ours::at_head(setup);
    setup.session().await.execute("UPDATE roles SET name = 'everyone' WHERE id = 0").await;
    assert!(
        measure("A change of the role that all have", ours.deliver(&sink).arg("--until-caught-up"))
            .await
            >= USERS
    );
    setup.session().await.execute("DROP TABLE users, roles, user_role").await;
}
