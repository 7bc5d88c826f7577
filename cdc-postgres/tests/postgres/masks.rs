//! What a transform hides stays hidden.

use cdc_testkit::{
    Capture, Postgres, Server,
    capture::{assert_fatal, catch_up, lines},
};
use cdc_transforms::{Columns, Mask};

use crate::capture::source;

#[tokio::test]
async fn a_copy_of_a_masked_table_stops_it_until_the_mask_covers_that() {
    let server = Postgres::shared();
    let mut session = server.database("masked_copy").await;
    let setup = "CREATE TABLE users (id int PRIMARY KEY, email text, name text, age int, fax text); \
                 INSERT INTO users VALUES (1, 'secret', 'Ann', 30, NULL)";
    session.execute(setup).await;
    let capture = Capture::with_snapshots("masked_copy", source(server, "masked_copy"));
    let run = async |table| {
        let mask = Columns::mask(["email"], Mask::text("masked")).tables([table]);
        let (batches, outcome) = catch_up(capture.builder().transform(mask)).await;
        let lines: Vec<_> = batches.iter().flat_map(lines).collect();
        assert!(!lines.iter().any(|line| line.contains("secret")), "{lines:?}");
        outcome.map(|()| lines)
    };
    run("masked_copy.users").await.unwrap();
    session.execute("CREATE TABLE letters (id int PRIMARY KEY, email text, name text)").await;
    run("masked_copy.users").await.unwrap();

    let copying = "CREATE TABLE users_v2 AS SELECT id, email, name, age, 1 AS rank FROM users; \
                   ALTER TABLE users_v2 ADD PRIMARY KEY (id)";
    session.execute(copying).await;
    assert_fatal(run("masked_copy.users").await.unwrap_err(), "as masked_copy.users_v2.email");
    let expected = r#"read users_v2 [Int(1), Text("masked"), Text("Ann"), Int(30), Int(1)]"#;
    assert!(run("masked_copy.users*").await.unwrap().iter().any(|line| line == expected));
}
