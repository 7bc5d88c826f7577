use cdc_testkit::Project;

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
    Project::assert_refused(
        valid,
        &cases.each_ref().map(|(old, new, error)| (*old, &**new, *error)),
    );
}
