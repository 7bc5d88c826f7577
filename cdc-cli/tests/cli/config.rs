use cdc_testkit::{MySql, Project, Server};

const VALID: &str = "name = 'shop'\n[source]\nurl = 'mysql://cdc:hunter2@127.0.0.1:1'\n\
    [[sinks]]\ntype = 'stdout'\n";

#[test]
fn an_error_names_the_file_and_exits_non_zero() {
    let cases = [
        ("url =", "uri =", "cdc.toml, line 3: source.uri: unknown key\nhint: the keys here are"),
        (":1'", ":1?a=b'", "cdc.toml, line 3: source.url: "),
        ("'shop'", &format!("'a'\n#{}", "x".repeat(1 << 20)), "at most 1 MiB"),
    ];
    Project::assert_refused(VALID, &cases);
}

#[tokio::test]
async fn a_config_as_people_type_it_works() {
    let mut session = MySql::shared().database("typed").await;
    session.execute("CREATE TABLE t (id int); CREATE TABLE skipped (id int)").await;
    let config = "\u{feff}name = 'my shop/é'\r\nmemory_budget = '1 MB'\r\n\r\n[source]\r\n\turl = \
                  ' ${URL} '\r\ntables = 'typed.*'\r\nexclude_tables = \
                  ['/.*\\.skip.*/']\r\nserver_id = '${ID}'\r\nreplace_invalid_text = \
                  'True'\r\n[offsets]\r\npath = 'deep/$${state}'\r\n[sinks]\r\ntype = \
                  'JSONL'\r\npath = 'changes.jsonl'";
    let project = Project::with_config(config);
    let catch_up = || {
        cdc_testkit::run(
            project
                .command("run")
                .arg("--until-caught-up")
                .env("URL", MySql::shared().url())
                .env("ID", "99"),
        )
    };
    catch_up();
    session.execute("INSERT INTO skipped VALUES (1); INSERT INTO t VALUES (2)").await;
    catch_up();
    assert_eq!(
        project.changes().iter().map(|change| &change["op"]).collect::<Vec<_>>(),
        ["snapshot_start", "snapshot_end", "insert"]
    );
    assert_eq!(project.changes()[2]["after"]["id"], 2);
    assert!(project.folder.join("deep/${state}").is_dir());
}
