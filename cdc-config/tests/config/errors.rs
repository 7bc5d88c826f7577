use cdc_config::Config;

const VALID: &str = r#"name = "shop"

[source]
url = "mysql://cdc:hunter2@127.0.0.1:1"
tables = [
  "shop.a",
  "shop.b",
]

[[sinks]]
type = "jsonl"
path = "changes.jsonl"
"#;

#[test]
fn an_error_names_its_key_and_line_and_never_the_password() {
    let cases = [
        ("name = \"shop\"", "", "line 1: name: this key is missing"),
        ("\"shop\"", "\"\"", "line 1: name: it is empty"),
        ("\"shop\"", "“shop”", "curly quotes"),
        ("name = ", "name =\u{a0}", "no-break"),
        ("\"shop\"", "\"shop\"\nmemory_budget = 16", "line 2: memory_budget: expected a size"),
        (
            "\"shop\"",
            "\"shop\"\nretry_for = 30",
            "line 2: retry_for: expected a time with its unit",
        ),
        ("[source]", "[sources]", "line 3: sources: unknown key"),
        ("[source]", "[[source]]", "line 3: source: expected one [source] section"),
        ("url =", "uri =", "line 4: source.uri: unknown key\nhint: the keys here are url, tables"),
        (
            "url = \"mysql",
            "url = \"jdbc:mysql",
            "line 4: source.url: this is a JDBC URL\nhint: drop \"jdbc:\"",
        ),
        (
            "url = \"mysql",
            "url = \"oracle",
            "line 4: source.url: the URL does not start with mysql://, postgres:// or kafka://",
        ),
        ("url = \"mysql", "url = \"jdbc:postgresql", "line 4: source.url: this is a JDBC URL"),
        (
            "url = \"mysql",
            "server_id = 1\nurl = \"postgres",
            "line 4: source.server_id: unknown key",
        ),
        ("url = \"mysql", "slot = 'a'\nurl = \"mysql", "line 4: source.slot: unknown key"),
        ("url = \"mysql", "url = mysql", "line 4: url: this is not valid TOML"),
        (
            "hunter2",
            "${CDC_TEST_UNSET}",
            "line 4: source.url: the environment variable CDC_TEST_UNSET is not set",
        ),
        ("hunter2", "${hunter2", "line 4: source.url: a variable is not of the form"),
        ("\"shop.b\"", "\"b\"", "line 7: source.tables: table pattern 'b'"),
        ("\"shop.b\"", "7", "line 7: source.tables: expected text"),
        ("\"shop.b\"", r#""/shop\.b/""#, "single quotes"),
        ("  \"shop.a\",\n  \"shop.b\",\n", "", "line 5: source.tables: the list is empty"),
        (",\n]", "]\nserver_id = -1", "line 8: source.server_id: expected a whole number"),
        (",\n]", "]\nsnapshot = 'always'", "line 8: source.snapshot: "),
        (
            ",\n]",
            "]\nsnapshot_parallelism = 65",
            "source.snapshot_parallelism: expected a number from 1 to 64",
        ),
        (
            ",\n]",
            "]\nsnapshot_rows_per_second = 0",
            "line 8: source.snapshot_rows_per_second: expected",
        ),
        (",\n]", "]\nstart_at_position = 157", "line 8: source.start_at_position: expected"),
        (",\n]", "]\nstart_at_position = 'binlog.1'", "expected a file and an offset"),
        (",\n]", "]\nstart_at_time = 2026-01-31 09:00:00", "expected a time with its offset"),
        (
            ",\n]",
            "]\nstart_after_gtids = '0-1-1'\nstart_at_time = 2026-01-31T09:00:00Z",
            "line 9: source.start_at_time: another key",
        ),
        (
            ",\n]",
            "]\nread_timeout = '0s'",
            "line 8: source.read_timeout: it must be more than zero",
        ),
        (
            "\"jsonl\"",
            "\"json\"",
            r#"line 11: sinks.type: expected "clickhouse" or "elasticsearch" or "files" or "jsonl" or "kafka" or "postgres" or "rabbitmq" or "stdout", and not "json""#,
        ),
        ("\"jsonl\"", "\"mysql://cdc:hunter2@h\"", "line 11: sinks.type: expected"),
        ("\"jsonl\"", "\"stdout\"", "line 12: sinks.path: unknown key"),
        ("path = \"changes.jsonl\"", "", "line 10: sinks.path: this key is missing"),
        ("changes.jsonl", "~/changes.jsonl", "line 12: sinks.path: expected a plain path"),
        (
            "changes.jsonl\"",
            "a\"\n[[sinks]]\ntype = 'jsonl'\npath = './a'",
            "line 15: sinks.path: another sink writes to this file",
        ),
        (
            "changes.jsonl\"",
            "a\"\n[offsets]\ntype = 'redis'",
            "line 14: offsets.type: expected \"file\"",
        ),
    ];
    assert_refused(VALID, &cases);
}

#[test]
fn so_does_one_about_clickhouse() {
    let valid = "name = 'a'\n[source]\nurl = 'mysql://cdc@127.0.0.1:2'\n[[sinks]]\ntype = 'clickhouse'\n\
        url = 'http://cdc:hunter2@127.0.0.1:1'\n[[sinks.tables]]\nmatch = 'a.b'\n";
    let cases = [
        ("http:", "clickhouse:", "line 6: sinks.url: a ClickHouse URL starts with http"),
        ("hunter2", "hunter2/x", "percent-encode"),
        ("hunter2", "1#hunter2", "percent-encode"),
        (":1'", ":1/a/b'", "the name of a database"),
        (":1'", ":1?ssl-ca=ca.pem'", "must start with https://"),
        (":1'", ":1'\ntime_zone = '+08:00'", "line 7: sinks.time_zone: there is no time zone"),
        (":1'", ":1'\nunfit_values = 'skip'", "line 7: sinks.unfit_values: expected \"keep\""),
        (":1'", ":1'\ntimeout = '0s'", "line 7: sinks.timeout: it must be more than zero"),
        ("'a.b'", "'b'", "line 8: sinks.tables.match: table pattern 'b'"),
        ("'a.b'", "'a.b'\nengine = 'MergeTree'", "line 9: sinks.tables.engine: the engine must"),
        ("'a.b'", "'a.b'\ncolumn_types.c = 'Map'", "sinks.tables.column_types.c: cannot write"),
        ("'a.b'", "'a.b'\n[offsets]\ntype = 'clickhouse'", "offsets.url: this key is missing"),
        (
            "'a.b'",
            "'a.b'\n[offsets]\ntype = 'clickhouse'\nurl = 'http://127.0.0.1:1'\ntakeover_after = '2h'",
            "line 12: offsets.takeover_after: the time before a takeover must be",
        ),
    ];
    assert_refused(valid, &cases);
}

#[test]
fn so_does_one_about_kafka() {
    let valid = "name = 'a'\n[source]\nurl = 'kafka://127.0.0.1:2'\ntopics = ['a.*']\n[[sinks]]\n\
        type = 'kafka'\nurl = 'kafka://127.0.0.1:1?sasl.password=hunter2'\n";
    let sink = |keys: &str| format!("hunter2'\n{keys}");
    let source = |keys: &str| format!("['a.*']\n{keys}");
    let table = |keys: &str| source(&format!("[[source.schemas]]\ntable = 'a.b'\n{keys}"));
    let cases = [
        ("kafka://127.0.0.1:1", "127.0.0.1:1".into(), "line 7: sinks.url: a Kafka URL starts with"),
        ("//127.0.0.1:1", "//cdc:hunter2@127.0.0.1:1".into(), "the properties sasl.username and"),
        (
            "hunter2'",
            sink("properties.sasl.jaas.config = 'hunter2'"),
            "line 8: sinks.properties.sasl.jaas.config: Java",
        ),
        (
            "hunter2'",
            sink("properties = { acks = 'most' }"),
            "sinks.properties.acks: Invalid value",
        ),
        ("hunter2'", sink("topic = '{db}.{table}'"), "{pipeline}, {database}, {table}"),
        ("hunter2'", sink("dynamic_topic = '*.*'"), "neither a name nor a regular expression"),
        ("hunter2'", sink("partition_by = ['id']"), "set partition_hash"),
        ("hunter2'", sink("partitions = 0"), "a whole number from 1 to 65535"),
        ("hunter2'", sink("include_schemas = true"), "sinks.include_schemas: unknown key"),
        ("hunter2'", sink("format = 'canal'\ntime_zone = 'CST8'"), "there is no time zone"),
        ("hunter2'", sink("exactly_once = true\n[offsets]\npath = 's'"), "remove [offsets]"),
        ("hunter2'", sink("[offsets]\ntype = 'sink'"), "no sink stores the checkpoint"),
        ("topics", "tables".into(), "line 4: source.tables: unknown key"),
        ("'a.*'", "'^a\\..+'".into(), "or a /regular expression/"),
        ("['a.*']", source("start = '2026-01-01'"), "a time goes in start_at_time"),
        (
            "['a.*']",
            source("properties.enable.auto.commit = true"),
            "enable.auto.commit cannot be set",
        ),
        (
            "['a.*']",
            table("key = 'id'\ncolumns.id = 'bigint'"),
            "columns.id: there is no type bigint",
        ),
        ("['a.*']", table("key = 'ID'\ncolumns.id = 'i64'"), "ID is not among the columns"),
    ];
    assert_refused(
        valid,
        &cases
            .each_ref()
            .map(|(right, wrong, expected): &(_, String, _)| (*right, &**wrong, *expected)),
    );
}

#[test]
fn so_does_one_about_a_route_or_a_file_mode() {
    let valid = "name = 'a'\n[source]\nurl = 'mysql://cdc:hunter2@h'\n[[sinks]]\ntype = 'stdout'\n\
        name = 'one'\n[[sinks]]\ntype = 'jsonl'\npath = 'p'\n";
    let mode = "line 10: sinks.file_mode: expected octal permissions in quotes";
    let cases = [
        ("name = 'one'", "line 10: sinks.name: another sink has this name"),
        ("include_tables = []", "line 10: sinks.include_tables: the list is empty"),
        ("exclude_tables = [\n'a.b',\n'c']", "line 12: sinks.exclude_tables: table pattern 'c'"),
        ("tables = ['a.b']", "unknown key\nhint: the keys here are name, include_tables, "),
        ("[[sinks.transforms]]\ntype = 'camel_case'\nto = 'a'", "line 12: sinks.transforms.to: "),
        (
            "[[sinks.transforms]]\ntype = 'filter_rows'\nwhere = '('",
            "line 12: sinks.transforms.where: this is not valid CEL",
        ),
        ("file_mode = 640", mode),
        ("file_mode = 0o640", mode),
        ("file_mode = '0680'", mode),
        ("file_mode = '4755'", mode),
        ("file_mode = '0440'", mode),
    ];
    for (keys, expected) in cases {
        assert_refused(valid, &[("'p'\n", &format!("'p'\n{keys}"), expected)]);
    }
}

#[test]
fn a_missing_url_is_not_blamed_on_the_keys_of_some_source() {
    let url = "url = \"mysql://cdc:hunter2@127.0.0.1:1\"";
    let cases = [
        (url, "slot = 'a'", "line 3: source.url: this key is missing"),
        (url, "slot = 'a'\nuri = 'hunter2'", "line 5: source.uri: unknown key"),
    ];
    assert_refused(VALID, &cases);
}

/// Each case is a part of the config, what replaces it, and a part of the error.
fn assert_refused(valid: &str, cases: &[(&str, &str, &str)]) {
    let build = |text: &str| Config::parse_file(text, "cdc.toml")?.pipeline();
    drop(build(valid).unwrap());
    for (right, wrong, expected) in cases {
        assert!(valid.contains(right));
        let error = build(&valid.replacen(right, wrong, 1)).unwrap_err().to_string();
        assert!(
            error.starts_with("cdc.toml, line ") && error.contains(expected),
            "expected {expected:?} in: {error}"
        );
        assert!(!error.contains("hunter2"), "{error}");
    }
}
