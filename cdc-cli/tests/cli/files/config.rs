use cdc_testkit::MySql;

use super::{capture, configure, script};
use crate::{config::assert_refused, project::text};

#[test]
fn a_wrong_key_is_named() {
    let valid = "name = 'a'\n[source]\nurl = 'mysql://cdc@127.0.0.1:2'\n[[sinks]]\ntype = 'files'\n\
        url = 's3://lake/a?endpoint=http://127.0.0.1:1&access_key_id=a&secret_access_key=hunter2'\n";
    let with = |keys: &str| format!("hunter2'\n{keys}");
    let text = |keys: &str| with(&format!("format = 'hive_text'\n{keys}"));
    let cases = [
        ("s3://", "https://".into(), "line 6: sinks.url: expected a path, or a URL"),
        ("//lake", "//key:hunter2@lake".into(), "followed by the name of a bucket"),
        ("//lake", "//key:hunter2/x@lake".into(), "the URL has an @ after its host"),
        ("/a?", "/../a?".into(), "cannot have . or .."),
        ("=http://", "=".into(), "an endpoint is as in http://host:9000"),
        ("access_key_id", "user".into(), "S3 has no property user"),
        ("s3://", "hdfs://".into(), "HDFS has no property endpoint"),
        ("hunter2'", with("properties.bucket = 'b'"), "line 7: sinks.properties.bucket: S3 has no"),
        ("hunter2'", with("format = 'orc'"), "line 7: sinks.format: expected \"parquet\""),
        ("hunter2'", with("time_zone = 'CST+8'"), "line 7: sinks.time_zone: there is no time zone"),
        ("hunter2'", with("partition = 'pt_hour=YYYYMMDDHH'"), "as in pt_hour=%Y%m%d%H"),
        ("hunter2'", with("partition = 'dt=%'"), "line 7: sinks.partition: "),
        ("hunter2'", with("partition = 'dt=%F/dt=%H'"), "dt cannot be a partition column"),
        ("hunter2'", with("file_size = '3GiB'"), "line 7: sinks.file_size: a file's size must be"),
        ("hunter2'", with("field_delimiter = ','"), "only Hive's text has delimiters"),
        ("hunter2'", text("field_delimiter = '||'"), "line 8: sinks.field_delimiter: expected one"),
        ("hunter2'", text("field_delimiter = '.'"), "'.' cannot be a delimiter"),
        ("hunter2'", text("field_delimiter = '\\002'"), "the two delimiters must differ"),
        ("hunter2'", text("compression = 'snappy'"), "line 8: sinks.compression: Snappy is for"),
    ];
    assert_refused(valid, &cases.each_ref().map(|(old, new, error)| (*old, &**new, *error)));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sql_can_be_narrowed_and_moved() {
    let setup =
        "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b LIKE a; INSERT INTO a VALUES (1)";
    let source = capture(MySql::shared(), "scripted", setup, "").await;
    let refusal = |arguments: &[&str]| {
        let output =
            source.project.command("hive").arg("--engine=hive").args(arguments).output().unwrap();
        assert!(!output.status.success() && output.stdout.is_empty());
        text(&output.stderr).to_string()
    };
    assert!(refusal(&[]).contains("no table has been committed"));
    source.catch_up();
    let sql = script(
        &source.project,
        "--engine hive *.a --database ods_{database} --location s3a://b/c/",
    );
    let statements: Vec<_> = sql
        .split(";\n")
        .filter(|it| !it.contains("SET "))
        .map(|it| it.trim().lines().last().unwrap_or(""))
        .collect();
    assert_eq!(
        statements,
        [
            "CREATE DATABASE IF NOT EXISTS `ods_scripted_mysql`",
            "DROP TABLE IF EXISTS `ods_scripted_mysql`.`a__log`",
            "LOCATION 's3a://b/c/scripted_mysql/a'",
            "MSCK REPAIR TABLE `ods_scripted_mysql`.`a__log`",
            ""
        ]
    );
    assert!(refusal(&["*.c"]).contains("no table matches *.c"));
    assert!(refusal(&["--database", "a`;b"]).contains("cannot name a database"));
    configure(&source, "lake", "[[sinks]]\ntype = 'files'\nurl = 'pond'");
    assert!(refusal(&[]).contains("give --sink a number from 1 to 2"));
    configure(&source, "lake", "[[sinks]]\ntype = 'files'\nurl = 'file://./lake'");
    assert!(refusal(&[]).contains("another sink writes to this file or folder"));
}
