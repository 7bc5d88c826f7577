//! The arguments of `cdc hive`.

use cdc_testkit::{Mirror, MySql, run, text, views};

fn configure(source: &Mirror, rest: &str) {
    views::configure(
        source,
        &format!("tables = ['$db.*']\n[[sinks]]\ntype = 'files'\nurl = 'lake'\n{rest}"),
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sql_can_be_narrowed_and_moved() {
    let setup =
        "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b LIKE a; INSERT INTO a VALUES (1)";
    let source = Mirror::of(MySql::shared(), "scripted", setup).await;
    configure(&source, "");
    let refusal = |arguments: &[&str]| {
        let output =
            source.project.command("hive").arg("--engine=hive").args(arguments).output().unwrap();
        assert!(!output.status.success() && output.stdout.is_empty());
        text(&output.stderr).to_string()
    };
    assert!(refusal(&[]).contains("no table has been committed"));
    source.catch_up();
    let sql = run(source
        .project
        .command("hive")
        .args("--engine hive *.a --database ods_{database} --location s3a://b/c/".split(' ')));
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
    configure(&source, "[[sinks]]\ntype = 'files'\nurl = 'pond'");
    assert!(refusal(&[]).contains("give --sink a number from 1 to 2"));
    assert!(refusal(&["--sink", "2"]).contains("no table has been committed"));
    let merge = |kind| {
        run(source.project.command("hive").args(["--engine=spark", "--sink=1", "--merge", kind]))
    };
    let [full, incremental] = ["full", "incremental"].map(merge);
    assert!(full.contains("`a__next`") && !full.contains("`a__merged_a`"), "{full}");
    assert!(incremental.contains("`a__merged_a`"), "{incremental}");
    configure(&source, "[[sinks]]\ntype = 'files'\nurl = 'file://./lake'");
    assert!(refusal(&[]).contains("another sink writes to this file or folder"));
}
