//! Types, awkward text and awkward names, as Spark reads them.

use cdc_sinks::HiveEngine;
use cdc_testkit::{
    Mirror, MySql, Postgres, Server, Spark, Version,
    every_type::{self, POSTGRES_TYPES},
    from_each_source,
    round_trip::{Column, create_table, insert_rows},
};
use fastrand::Rng;
use parquet::{
    basic::ColumnOrder,
    file::reader::{FileReader, SerializedFileReader},
};

use super::{
    capture, check, configure, lake, merge_into,
    oracle::{self, Text},
    script,
};

const FORMATS: [(&str, &str, Text); 3] = [
    ("parquet", "", Text::Whole),
    ("hive_text", "compression = 'gzip'", Text::OfHive),
    ("jsonl", "compression = 'gzip'", Text::Whole),
];

/// One sink for each of these formats and its further keys.
fn to_each(source: &Mirror, sinks: &[(&str, &str, Text)]) {
    let keys = |(format, rest, _): &(&str, &str, Text)| format!("format = '{format}'\n{rest}\n");
    let further = (2..).zip(&sinks[1..]).map(|(number, sink)| {
        format!("[[sinks]]\ntype = 'files'\nurl = 'lake{number}'\n{}", keys(sink))
    });
    configure(source, "lake", &(keys(&sinks[0]) + &further.collect::<String>()));
}

async fn check_each(source: &mut Mirror, sinks: &[(&str, &str, Text)]) {
    for (number, (_, _, text)) in (1..).zip(sinks) {
        let database = format!("s{number}_{{database}}");
        merge_into(&source.project, number - 1, HiveEngine::Spark, &database).await;
        oracle::assert_table(source, "t", &format!("s{number}_{}.t", source.name), *text).await;
    }
}

async fn has_every_type(mut source: Mirror, columns: &[Column], random: &mut Rng) {
    to_each(&source, &FORMATS);
    source.ignore_renames_of_objects();
    source.each(&[&create_table(columns), &insert_rows(columns, random)]).await;
    assert!(source.catch_up().contains("files_unfit_value"));
    source.each(&["UPDATE t SET id = id + 1000", &insert_rows(columns, random)]).await;
    source.catch_up();
    check_each(&mut source, &FORMATS).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_type_of_mysql_reads_back() {
    let source = Mirror::of(MySql::shared_of(Version::V9), "file_types", "DO 0").await;
    let random = &mut Rng::with_seed(10);
    has_every_type(source, &every_type::of_mysql(Version::V9, random), random).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_type_of_postgres_reads_back() {
    let source = Mirror::of(Postgres::shared(), "file_types", POSTGRES_TYPES).await;
    let random = &mut Rng::with_seed(10);
    let mut columns = every_type::of_postgres(Postgres::usual(), random);
    // The oracle compares only one level of elements.
    columns.retain(|(type_text, _)| type_text != "list[]");
    has_every_type(source, &columns, random).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn parquet_has_logical_types() {
    let columns = "a int2, b int8, c numeric(12,2), d numeric, e date, f timestamp, g timestamptz, \
                   h bytea, i bool, j float4, k jsonb, l timestamptz[], m bytea[], n time";
    let setup = format!(
        r"CREATE TABLE t (id int PRIMARY KEY, {columns});
        INSERT INTO t (id, f, g, l, m) VALUES (1, '2024-03-10 02:30', '2024-11-03 05:30Z',
          '{{2024-11-03 06:30Z,NULL}}', ARRAY['\x00ff'::bytea, ''])"
    );
    let mut source = capture(Postgres::shared(), "logical", &setup, "compression = 'zstd'").await;
    check(&mut source, "full").await;
    let file =
        source.project.folder.join("lake").join(&lake(&source.project).paths("logical").await[0]);
    // Hive can read no other order of floats.
    let reader = SerializedFileReader::new(std::fs::File::open(&file).unwrap()).unwrap();
    let orders = reader.metadata().file_metadata().column_orders().unwrap();
    assert!(orders.iter().all(|it| matches!(it, ColumnOrder::TYPE_DEFINED_ORDER(_))), "{orders:?}");
    let answer =
        Spark::shared().query(&format!("SELECT * FROM parquet.`{}`", file.display())).await;
    let columns: Vec<_> =
        answer.columns.iter().map(|(name, kind)| format!("{name} {kind}")).collect();
    assert_eq!(
        columns.join(", "),
        "_cdc_id string, _cdc_version bigint, _cdc_op string, _cdc_committed_at timestamp, \
         _cdc_processed_at timestamp, _cdc_fields int, _cdc_absent string, _cdc_unfit string, id int, \
         a smallint, b bigint, c decimal(12,2), d string, e date, f timestamp_ntz, g timestamp, \
         h binary, i boolean, j float, k string, l array<timestamp>, m array<binary>, n string"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn awkward_text_reads_back_with_any_delimiters() {
    let setup = r#"CREATE TABLE t (id serial PRIMARY KEY, s text, list text[], j jsonb);
        INSERT INTO t (s) SELECT unnest(ARRAY[E'a\tb', E'a\nb', E'\r\n', '\', '\\', 'a\', '\N', '\\N', '\n',
          'null', 'NULL', '', ' ', NULL, E'\x01\x02\x03', ',|:', '"', '''', '😀', E'\u2028\u0085', E'\ufeff']);
        UPDATE t SET list = ARRAY[s, NULL, s], j = to_jsonb(s); UPDATE t SET j = 'null' WHERE id = 1;
        INSERT INTO t (list) VALUES ('{}'), ('{""}'), ('{NULL}'), ('{"",""}'), (ARRAY['\N'])"#;
    let mut source = Mirror::of(Postgres::shared(), "awkward_text", setup).await;
    let sinks = [
        ("hive_text", "", Text::OfHive),
        ("hive_text", "field_delimiter = '\\t'\nelement_delimiter = '|'", Text::OfHive),
        ("hive_text", "field_delimiter = ','\nelement_delimiter = ':'", Text::OfHive),
        ("jsonl", "compression = 'zstd'", Text::Whole),
        ("parquet", "compression = 'gzip'", Text::Whole),
    ];
    to_each(&source, &sinks);
    source.catch_up();
    check_each(&mut source, &sinks).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_compressed_file_of_many_blocks_reads_whole() {
    let setup = "CREATE TABLE t AS SELECT id, repeat(md5(id::text), 30) AS s FROM generate_series(1, 3000) id;
        ALTER TABLE t ADD PRIMARY KEY (id)";
    let mut source = Mirror::of(Postgres::shared(), "blocks", setup).await;
    let sinks = [FORMATS[1], ("jsonl", "compression = 'zstd'", Text::Whole)];
    to_each(&source, &sinks);
    source.catch_up();
    check_each(&mut source, &sinks).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_that_does_not_fit_is_kept_beside_its_null() {
    let setup = "CREATE TABLE t (day date PRIMARY KEY, n numeric(4,1), list int[], id int);
        INSERT INTO t VALUES ('infinity', 'NaN', '{{1},{2}}', 1), ('-infinity', 1, '[0:0]={5}', 2),
          ('10000-01-01', 1, '{5}', 3)";
    let mut source = capture(Postgres::shared(), "unfit", setup, "").await;
    source.catch_up();
    source.each(&["DELETE FROM t WHERE id = 3"]).await;
    check(&mut source, "incremental").await;
    assert_eq!(
        lake(&source.project).lines("unfit", "day n _cdc_unfit").await,
        [
            r#"- 1.0 {"day":"-infinity","list":{"lower_bound":0,"elements":[5]}}"#,
            r#"- 1.0 {"day":"+10000-01-01"}"#,
            r#"- - {"day":"infinity","n":"NaN","list":[[1],[2]]}"#,
            r#"- - {"day":"+10000-01-01"}"#
        ]
    );
}

async fn old_rows_show_the_default_of_a_new_column(server: &impl Server) {
    let setup = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)";
    let mut source = Mirror::of(server, "file_defaults", setup).await;
    to_each(&source, &FORMATS);
    source.catch_up();
    let common = "bigint DEFAULT -9223372036854775807| int| decimal(40,1) DEFAULT -1.5| \
        decimal(5,2) DEFAULT 1.5| double precision DEFAULT 0.1| date DEFAULT '1000-01-01'| \
        time(3) DEFAULT '12:34:56.789'| varchar(20) DEFAULT 'it''s; `é` ${x}'| bool DEFAULT true";
    let own = source.either(
        "datetime(6) DEFAULT '2024-03-10 02:30:00.000001'| timestamp(2) NULL DEFAULT '2024-02-29 01:02:03.04'| \
         float DEFAULT 1.1| varbinary(4) DEFAULT x'00ff5c27'| int NOT NULL| bit(9) DEFAULT b'101'| \
         bigint unsigned DEFAULT 18446744073709551615",
        "timestamptz DEFAULT now()| float4 DEFAULT 'NaN'| int[] DEFAULT '{1,NULL}'| text[] DEFAULT '{}'| \
         date[] DEFAULT '{2024-02-29}'| text DEFAULT '😀\\'| date DEFAULT 'infinity'",
    );
    let each = common.split("| ").chain(own.split("| ")).enumerate();
    let adds: Vec<_> = each.map(|(at, column)| format!("ADD c{at} {column}")).collect();
    let alter = format!("ALTER TABLE t {}", adds.join(", "));
    let minimal = source.either("SET binlog_row_image = MINIMAL", "SELECT");
    let later = "INSERT INTO t (id, c0) VALUES (3, NULL); UPDATE t SET c1 = 7 WHERE id = 2";
    source.each(&[&alter, minimal, later]).await;
    let log = source.catch_up();
    assert!(!log.contains("snapshot"), "{log}");
    check_each(&mut source, &FORMATS).await;
}
from_each_source!(old_rows_show_the_default_of_a_new_column);

#[tokio::test(flavor = "multi_thread")]
async fn names_stay_text_in_paths_and_in_sql() {
    let columns = r#""a`'"".;b" int PRIMARY KEY, "A     B" int, pt_hour int, _cdc_id int, "名" int, "select" int"#;
    let tables = ["../x", "___x", "订单", "t", "T", "t__log"];
    let create = |(n, name)| {
        format!(
            r#"CREATE TABLE "{name}" ({columns}); INSERT INTO "{name}" VALUES ({n}, 2, 3, 4, 5, 6);"#
        )
    };
    let source = capture(Postgres::shared(), "file_names", "SELECT", "format = 'jsonl'").await;
    source.catch_up();
    let mut source = source;
    source.each(&[&(1..).zip(tables).map(create).collect::<String>()]).await;
    source.catch_up();
    let (spark, name) = (Spark::shared(), &source.name);
    spark.run(&script(&source.project, "full")).await;

    let mut found = Vec::new();
    for table in ["t___x", "t___x_2", "u8ba2u5355", "t", "t_2", "t__log_"] {
        assert!(!lake(&source.project).paths(&format!("{name}/{table}/")).await.is_empty());
        found.extend(spark.lines(&format!("SELECT * FROM {name}.{table}")).await);
    }
    found.sort();
    assert_eq!(found, (1..=6).map(|n| format!("{n} 2 3 4 5 6")).collect::<Vec<_>>());
    let described = spark.lines(&format!("DESCRIBE {name}.t__log")).await;
    assert_eq!(
        described[8..13],
        [
            "a_____b int a`'\".;b",
            "A_____B_2 int A     B",
            "pt_hour_2 int pt_hour",
            "c_cdc_id int _cdc_id",
            "名 int null"
        ]
    );
}
