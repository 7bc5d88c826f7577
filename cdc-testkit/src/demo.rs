//! Starts a throwaway database, and shows its rows and then its changes arriving in `cdc tail`.

use std::{
    io::{self, BufRead, Write},
    path::Path,
    process::{Command, Stdio},
};

use crate::{MySql, Process, Release, Scratch, Server, eventually};

/// Each statement, with the number of changes that it makes.
const SCRIPT: [(&str, usize); 5] = [
    ("INSERT INTO sku VALUES (9, 'Saucer', 3.50, 80)", 1),
    ("UPDATE sku SET stock = stock - 2 WHERE id = 7", 1),
    ("BEGIN; UPDATE sku SET price = 0; ROLLBACK", 0),
    ("UPDATE sku SET price = price * 1.1", 3),
    ("DELETE FROM sku WHERE id = 8", 1),
];

/// Runs the demo with this executable.
pub async fn demo(cdc: &Path, out: &mut impl Write) -> io::Result<()> {
    let server = MySql::start_in(Scratch::new(), Release::any(), &[]);
    let mut session = server.database("shop").await;
    session
        .execute(
            "CREATE TABLE sku (id int PRIMARY KEY, name varchar(40), price decimal(8,2), stock \
             int); INSERT INTO sku VALUES (7, 'Teapot', 24.50, 31), (8, 'Café cup', 6.00, 120)",
        )
        .await;
    writeln!(
        out,
        "Started a throwaway server, version {}, with two rows in shop.sku.",
        session.text("SELECT VERSION()").await
    )?;

    let (url, scratch) = (format!("{}/shop", server.url()), Scratch::new());
    writeln!(out, "\n$ cdc tail --snapshot {url}")?;
    let mut tail = Process::spawn(
        Command::new(cdc)
            .args(["tail", "--snapshot", &url])
            .stdout(Stdio::piped())
            .stderr(scratch.log("log")),
    );
    eventually("cdc tail is ready", async || {
        assert!(tail.exited().is_none(), "{}", scratch.read("log"));
        scratch.read("log").contains("following the log")
    })
    .await;

    let mut lines = tail.stdout().lines();
    let mut show = |out: &mut dyn Write, count| {
        for _ in 0..count {
            writeln!(
                out,
                "{}",
                lines.next().unwrap_or_else(|| panic!("{}", scratch.read("log"))).unwrap()
            )?;
        }
        io::Result::Ok(())
    };
    show(out, 2)?;
    for (statement, changes) in SCRIPT {
        writeln!(out, "\nsql> {statement}")?;
        session.execute(statement).await;
        show(out, changes)?;
    }
    writeln!(out, "\nThat is all. The server and its files are removed.")
}
