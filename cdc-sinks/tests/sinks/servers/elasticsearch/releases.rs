//! Elasticsearch itself. The other tests run on OpenSearch unless they are told otherwise.

use cdc_testkit::{Mirror, MySql, OpenSearch, SearchRelease};
use serde_json::json;

use super::configure;
use crate::servers::pass_with;

fn passes_on(release: SearchRelease) {
    let modules = ["crashes", "documents", "indexes"].map(|it| format!("::elasticsearch::{it}::"));
    // It needs analysers that these builds lack.
    let skipped = "overrides_decide_how_a_view_is_searched";
    pass_with((SearchRelease::VARIABLE, release), &modules, skipped);
}

#[test]
#[ignore = "`cargo test-all` runs it"]
fn values_ddl_and_crashes_on_7() {
    passes_on(SearchRelease::Seven);
}

#[test]
#[ignore = "`cargo test-all` runs it"]
fn values_ddl_and_crashes_on_8() {
    passes_on(SearchRelease::Eight);
}

#[test]
#[ignore = "`cargo test-all` runs it"]
fn values_ddl_and_crashes_on_9() {
    passes_on(SearchRelease::Nine);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "`cargo test-all` runs it"]
async fn an_account_or_an_api_key_needs_only_the_documented_privileges() {
    for release in [SearchRelease::Seven, SearchRelease::Eight] {
        let search = OpenSearch::start_with_accounts(release);
        let role = |index: &str| {
            let names = [index.into(), format!("{index}_cdc_rebuild*")];
            json!({"indices": [{"names": names, "privileges": ["read", "write", "manage"]}]})
        };
        search.ask("PUT /_security/role/mirror", role("account_mysql.t")).await;
        let user = json!({"password": "p@ssword", "roles": ["mirror"]});
        search.ask("PUT /_security/user/cdc", user).await;
        let key = json!({"name": "cdc", "role_descriptors": {"mirror": role("key_mysql.t")}});
        let key = search.ask("PUT /_security/api_key", key).await["encoded"].clone();

        for (name, account, rest) in
            [("account", "cdc:p%40ssword@", String::new()), ("key", "", format!("api_key = {key}"))]
        {
            let setup = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)";
            let mut source = Mirror::of(MySql::shared(), name, setup).await;
            configure(&source, &format!("http://{account}{}", search.address()), &rest);
            assert!(source.project.findings().iter().all(|it| !it.is_error()));
            source.catch_up();
            for statement in [
                "ALTER TABLE t ADD c int DEFAULT 5",
                "ALTER TABLE t MODIFY n text",
                "ALTER TABLE t MODIFY c text",
                "TRUNCATE t; INSERT INTO t VALUES (2, 'a', 'b')",
            ] {
                source.each(&[statement]).await;
                source.catch_up();
                assert_eq!(cdc_testkit::search::difference(&mut source, &search).await, None);
            }
            source.assert_verified();
            if name == "account" {
                configure(
                    &source,
                    &format!("http://cdc@{}", search.address()),
                    "password_file = 'secret'",
                );
                source.project.folder.write("secret", "p@ssword");
                let _running = source.spawn();
                for (id, password) in [(3, "p@ssword"), (4, "hunter2")] {
                    source.project.folder.write("secret", password);
                    search
                        .ask("PUT /_security/user/cdc/_password", json!({"password": password}))
                        .await;
                    source.each(&[&format!("INSERT INTO t (id) VALUES ({id})")]).await;
                    let has_row =
                        async || search.documents("account_mysql.t").await.unwrap().len() == id - 1;
                    cdc_testkit::eventually(password, has_row).await;
                }
            }
            source.each(&["CREATE TABLE other LIKE t"]).await;
            source.stops_with("is unauthorized for");
        }
    }
}
