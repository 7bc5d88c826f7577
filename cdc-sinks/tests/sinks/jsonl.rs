//! The file sink on what a crash can leave. The executable's tests kill it for real.

use std::{fs, path::Path, time::Duration};

use cdc_core::{model::Place, *};
use cdc_sinks::JsonlSink;

/// Sends one row, and then ends if asked to.
pub(crate) struct OneRow;

#[async_trait]
impl Source for OneRow {
    async fn run(&mut self, cx: &SourceContext) -> Result<()> {
        let start = Position::new("0", "0", String::new());
        cx.advance(Batch::default(), start.clone()).await?;
        let table = TableSchema::new("db", "t", Vec::new(), Vec::new())?;
        let mut builder = BatchBuilder::new();
        builder.begin("1", DateTime::from_unix_micros(0), [])?;
        builder.change(&table, Op::Insert, Place::new(0), |_row| Ok(()))?;
        cx.advance(builder.finish(), start.moved_to("1", "1")).await?;
        if cx.until_caught_up() { Ok(()) } else { std::future::pending().await }
    }
}

fn pipeline(path: &Path) -> PipelineBuilder {
    Pipeline::builder("test").source(OneRow).sink(JsonlSink::new(path)).retry_for(Duration::ZERO)
}

#[tokio::test]
async fn a_torn_last_line_is_removed_and_whole_lines_are_kept() {
    let long = format!("{{}}\n{{\"a\":\"{}", "x".repeat(200_000));
    let cases = [
        ("", ""),
        ("{}\n", "{}\n"),
        ("{\"a", ""),
        ("{}\n{\"a\":{}", "{}\n"),
        (&long, "{}\n"),
        ("{}\n\0\0\0", "{}\n"),
        ("{}\n{\"a\":1}", "{}\n{\"a\":1}\n"),
    ];
    for (found, kept) in cases {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, found).unwrap();
        pipeline(file.path()).until_caught_up().spawn().join().await.unwrap();
        let text = fs::read_to_string(&file).unwrap();
        let added = text.strip_prefix(kept).unwrap();
        assert!(
            added.starts_with("{\"op\":\"insert\"")
                && added.ends_with("}\n")
                && added.lines().count() == 1,
            "{added}"
        );
    }
}

#[tokio::test]
async fn some_other_kind_of_file_is_left_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "a,b\n1,2").unwrap();
    let error = pipeline(file.path()).spawn().join().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Fatal && error.to_string().contains("other than JSON lines"),
        "{error}"
    );
    assert_eq!(fs::read_to_string(&file).unwrap(), "a,b\n1,2");
}

#[tokio::test]
async fn one_sink_at_a_time_has_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/folder/changes.jsonl");
    let first = pipeline(&path).spawn();
    first.ready().await.unwrap();
    let error = pipeline(&path).spawn().join().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Transient
            && error.to_string().contains("another sink has it open"),
        "{error}"
    );

    first.shutdown().await.unwrap();
    pipeline(&path).until_caught_up().spawn().join().await.unwrap();
}
