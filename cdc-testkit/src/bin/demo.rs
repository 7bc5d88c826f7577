//! Starts a throwaway database, writes to it, and shows the changes arriving in `cdc tail`.

use std::{
    io::BufRead,
    process::{Command, Stdio},
};

use cdc_testkit::{MySql, Process, Release, Scratch, Server, build_cdc, eventually};

/// Each statement, with the number of changes that it makes.
const SCRIPT: [(&str, usize); 5] = [
    ("INSERT INTO sku VALUES (7, 'Teapot', 24.50, 31), (8, 'Café cup', 6.00, 120)", 2),
    ("UPDATE sku SET stock = stock - 2 WHERE id = 7", 1),
    ("BEGIN; UPDATE sku SET price = 0; ROLLBACK", 0),
    ("UPDATE sku SET price = price * 1.1", 2),
    ("DELETE FROM sku WHERE id = 8", 1),
];

#[tokio::main]
async fn main() {
    let cdc = build_cdc();
    let server = MySql::start_in(Scratch::new(), Release::any(), &[]);
    let mut session = server.database("shop").await;
    session
        .execute(
            "CREATE TABLE sku (id int PRIMARY KEY, name varchar(40), price decimal(8,2), stock \
             int)",
        )
        .await;
    println!(
        "Started a throwaway server, version {}, with an empty table shop.sku.",
        session.text("SELECT VERSION()").await
    );

    let (url, scratch) = (format!("{}/shop", server.url()), Scratch::new());
    println!("\n$ cdc tail {url}");
    let mut tail = Process::spawn(
        Command::new(cdc).args(["tail", &url]).stdout(Stdio::piped()).stderr(scratch.log("log")),
    );
    eventually("cdc tail is ready", async || {
        assert!(tail.exited().is_none(), "{}", scratch.read("log"));
        scratch.read("log").contains("following the log")
    })
    .await;

    let mut lines = tail.stdout().lines();
    for (statement, changes) in SCRIPT {
        println!("\nsql> {statement}");
        session.execute(statement).await;
        for _ in 0..changes {
            println!(
                "{}",
                lines.next().unwrap_or_else(|| panic!("{}", scratch.read("log"))).unwrap()
            );
        }
    }
    println!("\nThat is all. The server and its files are removed.");
}
