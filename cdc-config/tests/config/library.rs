use cdc_config::{Config, sink::SinkKind, source::SourceConfig};
use cdc_testkit::{MySql, Scratch, Server};

const START: &str = "name = 'a'\nsource.url = 'mysql://cdc:hunter2@h'\n";

fn parse(rest: &str) -> Config {
    Config::parse(&format!("{START}{rest}"), "/etc/cdc").unwrap()
}

#[tokio::test]
async fn a_pipeline_writes_under_its_folder_and_leaves_the_current_directory() {
    let mut session = MySql::shared().database("in_process").await;
    session.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (7)").await;
    let (folder, directory) = (Scratch::new(), std::env::current_dir().unwrap());
    let text = format!(
        "name = 'a'\nsource = {{ url = '{}', tables = 'in_process.*' }}\nsinks = [\
         {{ type = 'jsonl', path = 'a.jsonl', spool.path = 'spool' }}, \
         {{ type = 'files', url = 'plain 100%' }}, {{ type = 'files', url = 'file:as%20url' }}]",
        MySql::shared().url()
    );
    let pipeline = Config::parse(&text, folder.path()).unwrap().pipeline().unwrap();
    pipeline.until_caught_up().spawn().join().await.unwrap();
    assert!(folder.read("a.jsonl").contains(r#""after":{"id":7}"#));
    for made in ["state", "spool", "plain 100%", "as url"] {
        assert!(folder.join(made).is_dir(), "{made}");
    }
    assert_eq!(std::env::current_dir().unwrap(), directory);
}

#[tokio::test]
async fn a_tls_file_in_a_url_is_looked_for_in_the_folder() {
    let folder = Scratch::new();
    let text = format!(
        "name = 'a'\nsource.url = '{}?ssl-ca=ca.pem'\nsinks.type = 'stdout'",
        MySql::shared().url()
    );
    let outcome = async { Config::parse(&text, folder.path())?.pipeline()?.check().await }.await;
    let expected = folder.path().canonicalize().unwrap().join("ca.pem");
    assert!(format!("{outcome:?}").contains(expected.to_str().unwrap()), "{outcome:?}");
}

#[test]
fn debug_shows_no_secret() {
    let config = parse(
        "offsets = { type = 'postgres', url = 'postgres://cdc:hunter2@h' }\n\
         transforms = { type = 'mask_columns', columns = 'a', mask = 'hash', secret = 'hunter2' }\n\
         sinks = [\n\
           { type = 'clickhouse', url = 'http://cdc:hunter2@h' },\n\
           { type = 'elasticsearch', url = 'http://cdc:hunter2@h', api_key = 'hunter2' },\n\
           { type = 'files', url = 's3://b?session_token=hunter2', properties.key = 'hunter2' },\n\
           { type = 'kafka', url = 'kafka://h?a=hunter2', properties.sasl.password = 'hunter2' },\n\
           { type = 'rabbitmq', url = 'amqp://cdc:hunter2@h' },\n\
         ]",
    );
    let shown = format!("{config:?}");
    assert!(shown.contains("sasl.password") && !shown.contains("hunter2"), "{shown}");
}

#[test]
fn a_default_name_is_the_type_and_avoids_the_given_names() {
    let config = parse(
        "sinks = [{ type = 'stdout' }, { type = 'stdout' }, { type = 'stdout', name = 'stdout-2' }]",
    );
    assert_eq!(config.sink_names(), ["stdout", "stdout-3", "stdout-2"]);
}

#[test]
fn columns_keep_the_order_of_the_file() {
    let text = "name = 'a'\nsinks.type = 'stdout'\n[source]\nurl = 'kafka://h'\ntopics = 't'\n\
        [[source.schemas]]\ntable = 'a.b'\nkey = []\ncolumns = { z = 'i64', a = 'i64', m = 'i64' }";
    let SourceConfig::Kafka(source) = Config::parse(text, "").unwrap().source else { panic!() };
    let names: Vec<_> = source.schemas[0].columns.0.iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["z", "a", "m"]);
}

#[test]
fn a_config_can_come_from_another_format() {
    let config = |sink| {
        let json =
            serde_json::json!({"name": "a", "source": {"url": "mysql://u@h"}, "sinks": [sink]});
        serde_json::from_value::<Config>(json)
    };
    let read = config(serde_json::json!({"type": "jsonl", "path": "p", "file_mode": "0640"}));
    let SinkKind::Jsonl(sink) = &read.as_ref().unwrap().sinks[0].kind else { panic!() };
    assert_eq!(sink.file_mode.as_ref().unwrap().0, 0o640);
    let error = config(serde_json::json!({"type": "jsonl"})).unwrap_err();
    assert_eq!(error.to_string(), "sinks.path: this key is missing");
}

#[test]
fn an_edit_of_a_route_needs_a_restart_and_one_of_the_pipelines_transforms_does_not() {
    let sink = "[[sinks]]\ntype = 'stdout'\n";
    let running = parse(sink);
    running.check_edit(&parse(&format!("{sink}[[transforms]]\ntype = 'camel_case'"))).unwrap();
    for (edit, key) in [
        ("[[sinks.transforms]]\ntype = 'camel_case'", "sinks[1].transforms[1].type"),
        ("exclude_tables = 'a.b'", "sinks[1].exclude_tables"),
        ("name = 'b'", "sinks[1].name"),
    ] {
        let error = running.check_edit(&parse(&format!("{sink}{edit}"))).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{key} can change only with a restart")), "{error}");
    }
}

#[test]
fn a_sinks_own_rule_gives_labels_to_that_sink_alone() {
    let sink =
        "[[sinks]]\ntype = 'kafka'\nurl = 'kafka://h'\nroutes = { label = 'a', topic = 't' }\n";
    let rule = "transforms = { type = 'rule', label = 'a', when = 'true' }\n";
    assert_eq!(
        parse(&format!("{sink}{rule}{sink}")).unmatched_labels(),
        ["sinks[2].routes[1].label"]
    );
}
