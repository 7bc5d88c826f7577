//! Tables that users have made or have added to, rows that the source no longer has, and loops.

use cdc_testkit::{MySql, Postgres, Server};

use super::Pair;

const SHOP: &str = "CREATE TABLE users (id int PRIMARY KEY, email varchar(20) UNIQUE, is_on tinyint(1), tags json);
    CREATE TABLE orders (id int PRIMARY KEY, owner int, FOREIGN KEY (owner) REFERENCES users (id) ON DELETE CASCADE);
    INSERT INTO users VALUES (1, 'a', 1, '{\"bb\": 1, \"a\": 2}'), (2, 'b', 0, NULL), (3, 'c', 0, NULL);
    INSERT INTO orders VALUES (1, 1), (2, 3)";

const OWN_SHOP: &str = "CREATE TABLE users (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
      email varchar(20) NOT NULL UNIQUE, is_on boolean, tags jsonb, note text DEFAULT 'new');
    CREATE TABLE orders (id int PRIMARY KEY, owner bigint REFERENCES users);
    CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.email = 'spoilt'; RETURN NEW; END $$;
    CREATE TRIGGER spoil BEFORE INSERT OR UPDATE OF email ON users FOR EACH ROW EXECUTE FUNCTION spoil()";

const ORDERS: &str =
    "SELECT u.id, email, o.id FROM users u LEFT JOIN orders o ON owner = u.id ORDER BY 1, 3";

#[tokio::test(flavor = "multi_thread")]
async fn a_users_own_keys_triggers_and_columns_are_not_tripped() {
    let mut pair = Pair::of(MySql::shared(), "users", SHOP).await;
    pair.make(OWN_SHOP).await;
    pair.agree_on(ORDERS).await;
    pair.target.execute("UPDATE users SET note = 'mine' WHERE id = 1").await;
    pair.source
        .each(&[
            "BEGIN; UPDATE users SET email = 'x' WHERE id = 1; UPDATE users SET email = 'a' WHERE id = 2;
             UPDATE users SET email = 'b' WHERE id = 1; INSERT INTO users VALUES (4, 'd', 1, NULL);
             INSERT INTO orders VALUES (3, 4); DELETE FROM users WHERE id = 3; COMMIT",
            "ALTER TABLE orders ADD price int DEFAULT 5",
        ])
        .await;
    assert!(!pair.agree_on(ORDERS).await.contains("snapshot"));
    pair.agree_on("SELECT * FROM orders ORDER BY id").await;
    let own =
        pair.target.texts("SELECT concat_ws(' ', is_on, tags, note) FROM users ORDER BY id").await;
    assert_eq!(own, [r#"t {"a": 2, "bb": 1} mine"#, "f new", "t new"]);
    pair.source.assert_verified();

    pair.source.each(&["DROP TABLE orders"]).await;
    pair.source.catch_up();
    assert_eq!(pair.target.text("SELECT count(*) FROM orders").await, "0");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_would_alter_its_rows_is_paused_and_the_others_go_on() {
    let mut pair = Pair::of(MySql::shared(), "refused", "DO 0").await;
    let cases = [
        ("id char(9) PRIMARY KEY, n float8", "would alter its values"),
        ("id text PRIMARY KEY, n real", "make it double precision"),
        ("id text, n float8", "no unique index on the source's key"),
        ("id text PRIMARY KEY, n float8 CHECK (n > 9)", "violates check constraint"),
        ("id text PRIMARY KEY REFERENCES t0, n float8", "GRANT SET ON PARAMETER"),
        ("id text PRIMARY KEY, n float8", ""),
        (
            "id text PRIMARY KEY, n float8); CREATE TABLE heir () INHERITS (t6",
            "others inherit from it",
        ),
    ];
    for (index, (columns, _)) in cases.iter().enumerate() {
        let table = format!("t{index}");
        pair.source.each(&[&format!("CREATE TABLE {table} (id varchar(9) PRIMARY KEY, n double); INSERT INTO {table} VALUES ('a', 0.1)")]).await;
        pair.make(&format!("CREATE TABLE {table} ({columns})")).await;
    }
    let name = &pair.source.name;
    let grants = format!(
        "CREATE ROLE plain_sink LOGIN PASSWORD 'p'; GRANT CREATE ON DATABASE {name}_copy TO plain_sink;
         GRANT USAGE ON SCHEMA {name} TO plain_sink; GRANT ALL ON ALL TABLES IN SCHEMA {name} TO plain_sink"
    );
    pair.url = format!("postgres://plain_sink:p@{}/{name}_copy", Postgres::shared().address());
    pair.target.execute(&grants).await;
    pair.configure("");
    let log = pair.source.project.stops_with("is paused");
    cases.iter().for_each(|(_, expected)| assert!(log.contains(expected), "{expected}\n{log}"));
    assert_eq!(pair.target.texts("SELECT n FROM t5 UNION ALL SELECT n FROM t1").await, ["0.1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rebuilt_table_keeps_its_indexes_and_views() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, n int, m text); INSERT INTO t VALUES (1, 5, '7'), (2, 6, '8')";
    let mut pair = Pair::of(Postgres::shared(), "rebuilt", setup).await;
    pair.source.catch_up();
    pair.make("CREATE INDEX mine ON t (n); CREATE VIEW v AS SELECT n FROM t").await;
    let alter = "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n), ALTER id DROP NOT NULL, ALTER m TYPE int USING m::int + 1";
    pair.source.each(&[alter, "INSERT INTO t VALUES (NULL, 7, 0), (1, 8, 0)"]).await;
    assert!(pair.agree_on("SELECT * FROM t ORDER BY n").await.contains("postgres_table_rebuilt"));
    assert_eq!(pair.types_of("t").await, "id integer, n integer, m integer");
    assert_eq!(
        pair.target.text("SELECT count(*) || ' ' || 'mine'::regclass FROM v").await,
        "4 mine"
    );

    pair.make("ALTER TABLE t ADD note text; UPDATE t SET note = 'mine'").await;
    pair.source.each(&["ALTER TABLE t ALTER m TYPE text"]).await;
    pair.source.stops_with("would empty its column note");
    assert_eq!(pair.target.text("SELECT count(note) FROM t").await, "4");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stale_row_makes_way_for_one_with_its_unique_value() {
    let mut pair = Pair::of(MySql::shared(), "stale", SHOP).await;
    pair.make(&format!("{}; INSERT INTO users (id, email, note) OVERRIDING SYSTEM VALUE VALUES (9, 'a', ''), (2, 'c', 'mine')", OWN_SHOP.replace("INSERT OR ", ""))).await;
    pair.configure("adopt = true");
    pair.agree_on(ORDERS).await;
    assert_eq!(
        pair.target.texts("SELECT note FROM users ORDER BY id").await,
        ["new", "mine", "new"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_users_table_follows_the_rest_of_a_change_whose_new_type_it_has_already() {
    let schema = "CREATE EXTENSION ltree; CREATE TABLE t (id ltree PRIMARY KEY, n bigint, old int NOT NULL, a int)";
    let rows = "INSERT INTO t VALUES ('a.b', 1, 1, 1), ('a.c', 2, 2, 2)";
    let mut pair = Pair::of(Postgres::shared(), "narrowed", &format!("{schema}; {rows}")).await;
    pair.make(schema).await;
    pair.source.catch_up();
    pair.source.each(&["DELETE FROM t WHERE n = 1"]).await;
    assert!(!pair.agree_on("SELECT * FROM t").await.contains("snapshot"));
    pair.source
        .each(&[
            "ALTER TABLE t ALTER n TYPE int, DROP old; ALTER TABLE t RENAME a TO b",
            "INSERT INTO t VALUES ('x', 3, 3)",
        ])
        .await;
    pair.agree_on("SELECT * FROM t ORDER BY n").await;
    assert_eq!(pair.types_of("t").await, "id ltree, n bigint, b integer");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_with_no_key_is_deleted_after_its_column_has_been_widened() {
    let setup = "CREATE TABLE bag (n int, m text); INSERT INTO bag VALUES (1, 'long'), (2, 'x')";
    let mut pair = Pair::of(MySql::shared(), "widened", setup).await;
    pair.make("CREATE TABLE bag (n int, m varchar(2) NOT NULL)").await;
    assert!(pair.agree_on("SELECT sum(n) FROM bag").await.contains("postgres_unfit_value"));
    pair.make("ALTER TABLE bag ALTER m TYPE text").await;
    pair.source.each(&["DELETE FROM bag WHERE n = 1"]).await;
    pair.agree_on("SELECT n, m FROM bag").await;

    pair.configure("spool.path = 'spool'\nadopt = true");
    pair.source.stops_with("a spool's repeats");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_a_repair_and_an_adoption_remove_the_rows_that_the_source_lacks() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2);
        CREATE TABLE bag (n int); INSERT INTO bag VALUES (1), (1), (NULL)";
    let mut pair = Pair::of(MySql::shared(), "swept", setup).await;
    let all = "SELECT id, coalesce(n, 0) FROM t UNION ALL SELECT 0, coalesce(n, 0) FROM bag ORDER BY 1, 2";
    let spoil =
        "INSERT INTO t VALUES (9, 9); UPDATE t SET n = 5; INSERT INTO bag VALUES (1), (2), (NULL)";
    pair.make(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE bag (n int); {spoil}"
    ))
    .await;
    pair.source.stops_with("has rows that no pipeline put there");
    pair.configure("adopt = true");
    pair.agree_on(all).await;

    pair.target.execute(spoil).await;
    pair.source.project.request_snapshot("*");
    pair.agree_on(all).await;

    pair.target.execute(spoil).await;
    let mut running = pair.source.spawn();
    pair.target
        .until("SELECT 1 FROM cdc.cdc_checkpoints WHERE owner <> '' AND report ILIKE '%running%'")
        .await;
    let found =
        pair.source.project.call(async |config| config.pipeline()?.repair(&["*"], drop).await);
    assert!(found.differences() >= 4, "{found:?}");
    running.signal("TERM");
    assert!(running.wait().await.success());
    pair.agree_on(all).await;
    assert_eq!(pair.target.text("SELECT count(*) FROM cdc.cdc_mirror_rows").await, "0");

    pair.target.execute("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, n int)").await;
    pair.agree_on(all).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn its_own_source_and_a_loop_of_two_pipelines_are_refused() {
    let mut pair =
        Pair::of(Postgres::shared(), "loop", "CREATE TABLE t (id int PRIMARY KEY)").await;
    pair.source.catch_up();
    let (name, there, here) =
        (pair.source.name.clone(), pair.url.clone(), pair.source.source_url.clone());
    for (pipeline, from, expected) in
        [("back", &there, "could come back in a loop"), ("round", &here, "source's own database")]
    {
        let config = format!(
            "name = '{name}_{pipeline}'\n[source]\nurl = '{from}'\ntables = ['{name}.*']\n\
             [[sinks]]\ntype = 'postgres'\nurl = '{here}'\nadopt = true"
        );
        let project = cdc_testkit::Project::with_config(config);
        project.stops_with(expected);
        project.remove();
    }
    pair.source.each(&["INSERT INTO t VALUES (1)"]).await;
    pair.agree_on("SELECT * FROM t").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stored_mirror_is_taken_up_in_place() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2)";
    let mut pair = Pair::of(MySql::shared(), "stored", setup).await;
    pair.make(include_str!("format_2.sql")).await;
    assert!(!pair.agree_on("SELECT * FROM t ORDER BY id").await.contains("rebuilt"));
}

#[tokio::test(flavor = "multi_thread")]
async fn neither_a_truncate_nor_a_key_that_does_not_fit_deletes_other_rows() {
    let setup = "CREATE TABLE t (id date PRIMARY KEY); INSERT INTO t VALUES ('2000-01-01')";
    let mut pair = Pair::of(MySql::shared(), "guarded", setup).await;
    let name = pair.source.name.clone();
    let role = format!(
        "CREATE ROLE guarded LOGIN PASSWORD 'p'; GRANT CREATE ON DATABASE {name}_copy TO guarded"
    );
    pair.target.execute(&role).await;
    pair.url = format!("postgres://guarded:p@{}/{name}_copy", Postgres::shared().address());
    pair.configure("");
    pair.source.catch_up();
    pair.source.each(&["INSERT INTO t VALUES ('0000-00-00')"]).await;
    pair.source.stops_with("its key id is date, which cannot hold");
    pair.source.each(&["DELETE FROM t WHERE id < '1000-01-01'"]).await;
    pair.source.project.try_catch_up();
    pair.agree_on("SELECT * FROM t").await;

    pair.make(
        "CREATE TABLE mine (id date REFERENCES t ON DELETE CASCADE); INSERT INTO mine TABLE t",
    )
    .await;
    pair.source.each(&["TRUNCATE t"]).await;
    pair.source.stops_with("has triggers or foreign keys");
    assert_eq!(pair.target.text("SELECT count(*) FROM mine").await, "1");
}
