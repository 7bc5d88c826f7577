//! DDL on a view's tables, and edits of the config.

use cdc_testkit::{
    JSONL, Server, eventually, from_each_source, users,
    views::{Oracle, configure, view},
};
use serde_json::json;

use super::{folded, follow, viewing};

fn has(events: &[String], op: &str) -> bool {
    events.iter().any(|event| event == op)
}

async fn it_follows_ddl_of_its_tables(server: &impl Server) {
    let mut source = viewing(server, "redefined", users::TABLES, &view("'id'", users::SQL)).await;
    follow(&mut source, &users::ORACLE, &[]).await;
    let widen = source
        .either("ALTER TABLE users MODIFY id bigint", "ALTER TABLE users ALTER id TYPE bigint");
    let swap = source.either(
        "RENAME TABLE roles TO old_roles, new_roles TO roles",
        "ALTER TABLE roles RENAME TO old_roles; ALTER TABLE new_roles RENAME TO roles",
    );
    let steps: [(&[&str], bool, bool); 5] = [
        (
            &["ALTER TABLE roles ADD unused int", "UPDATE roles SET name = 'x' WHERE id = 10"],
            false,
            false,
        ),
        (
            &[
                "UPDATE users SET name = 'y'",
                widen,
                "INSERT INTO users VALUES (5000000000, 'big', 0)",
            ],
            true,
            true,
        ),
        (
            &[
                "CREATE TABLE new_roles (id int PRIMARY KEY, name varchar(20))",
                "INSERT INTO new_roles VALUES (20, 'swapped')",
                swap,
            ],
            false,
            true,
        ),
        (&["UPDATE roles SET name = 'later'"], false, false),
        (&["TRUNCATE user_role", "INSERT INTO user_role VALUES (3, 20)"], false, true),
    ];
    for (statements, is_altered, is_read) in steps {
        let events = follow(&mut source, &users::ORACLE, statements).await;
        assert_eq!(
            (has(&events, "schema"), has(&events, "snapshot_end")),
            (is_altered, is_read),
            "{statements:?}: {events:?}"
        );
    }

    source
        .each(&[
            "UPDATE user_role SET user_id = 2",
            "ALTER TABLE user_role RENAME COLUMN user_id TO member",
        ])
        .await;
    source.stops_with("view redefined_");
    source.stops_with("there is no column ur.user_id");
    configure(
        &source,
        &format!("{}{JSONL}", view("'id'", &users::SQL.replace("ur.user_id", "ur.member"))),
    );
    source.catch_up();
    let roles: Vec<_> = folded(&source, "v").into_values().map(|row| row["role"].clone()).collect();
    assert_eq!(roles, [json!([]), json!(["later"]), json!([]), json!([])]);
}
from_each_source!(it_follows_ddl_of_its_tables);

async fn while_it_runs_it_gains_columns_and_a_lost_unique_key_makes_arrays(server: &impl Server) {
    let setup = "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY, a int NOT NULL, n int);
        CREATE UNIQUE INDEX one ON b (a); INSERT INTO a VALUES (1); INSERT INTO b VALUES (1, 1, 5)";
    let mut source = viewing(
        server,
        "live_ddl",
        setup,
        &view("'id'", "SELECT a.*, n FROM a LEFT JOIN b ON b.a = a.id"),
    )
    .await;
    source.each(&[source.either("DO 0", "ALTER TABLE b REPLICA IDENTITY FULL")]).await;
    let _pipeline = source.spawn();
    let unindex = source.either("DROP INDEX one ON b", "DROP INDEX one");
    let steps: [(&[&str], _); 3] = [
        (&[], json!({"id": "1", "n": "5"})),
        (&["ALTER TABLE a ADD c int DEFAULT 7"], json!({"id": "1", "c": "7", "n": "5"})),
        (
            &[unindex, "INSERT INTO b VALUES (2, 1, 6)"],
            json!({"id": "1", "c": "7", "n": ["5", "6"]}),
        ),
    ];
    for (statements, expected) in steps {
        source.each(statements).await;
        eventually(&expected.to_string(), async || {
            assert!(
                !source.project.folder.read("log").contains("\nerror: "),
                "{}",
                source.project.folder.read("log")
            );
            folded(&source, "v").get("1") == Some(&expected)
        })
        .await;
    }
}
from_each_source!(while_it_runs_it_gains_columns_and_a_lost_unique_key_makes_arrays);

async fn views_and_their_tables_can_come_later(server: &impl Server) {
    let mut source = viewing(server, "later", users::TABLES, "tables = ['$db.users']").await;
    source.catch_up();
    let with = |tables: &str, sql: &str| format!("{tables}\n{}{JSONL}", view("'id'", sql));
    configure(&source, &with("tables = ['$db.*']\nexclude_tables = ['$db.*role*']", users::SQL));
    let events = follow(&mut source, &users::ORACLE, &["UPDATE roles SET name = 'x'"]).await;
    assert_eq!((&*events[0], has(&events, "snapshot_end")), ("schema", true));
    let count = |source: &super::Mirror, table: &str| {
        let table = format!("{}.{table}", source.name);
        source
            .project
            .changes()
            .iter()
            .filter(|line| line["table"] == table && line["op"] == "read")
            .count()
    };
    assert_eq!((count(&source, "users"), count(&source, "roles")), (3, 0));

    // It has been captured all along, and the sink still lacks it.
    configure(&source, &with("tables = ['$db.roles']", users::SQL));
    assert_eq!(follow(&mut source, &users::ORACLE, &[]).await, [""; 0]);
    assert_eq!(count(&source, "roles"), 2);

    configure(&source, &with("tables = []", &format!("{} WHERE u.name <> 'bob'", users::SQL)));
    let oracle = Oracle {
        scalars: (&["id", "name"], "SELECT id, id, name FROM users WHERE id <> 2"),
        ..users::ORACLE
    };
    follow(&mut source, &oracle, &[]).await;
    assert_eq!(follow(&mut source, &oracle, &[]).await, [""; 0]);
    source.project.request_snapshot(&format!("{}.v", source.name));
    assert_eq!(
        follow(&mut source, &oracle, &[]).await,
        ["snapshot_start", "read 1", "read 3", "snapshot_end"]
    );
    assert_eq!((count(&source, "users"), count(&source, "roles")), (3, 2));
}
from_each_source!(views_and_their_tables_can_come_later);

async fn nests_have_an_object_for_each_row(server: &impl Server) {
    let nests = "nest = { roles = ['role_id', 'role', 'name'], 'a \"b\"' = ['name'] }";
    let source =
        viewing(server, "nests", users::TABLES, &format!("{}{nests}", view("'id'", users::SQL)))
            .await;
    source.catch_up();
    let rows = folded(&source, "v");
    let roles = json!([{"role_id": "10", "role": "admin", "name": "ann"}, {"role_id": "20", "role": "editor", "name": "ann"}]);
    assert_eq!(rows["1"], json!({"id": "1", "a \"b\"": {"name": "ann"}, "roles": roles}));
    assert_eq!(rows["3"]["roles"], json!([]));
}
from_each_source!(nests_have_an_object_for_each_row);
