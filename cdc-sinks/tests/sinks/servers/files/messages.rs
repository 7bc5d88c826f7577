//! Rows from messages, which no schema event explains.

use std::sync::Arc;

use cdc_core::{
    BatchBuilder, Column, DataType, DateTime, Op, Pipeline, Position, Result, Source,
    SourceContext, TableSchema, Value, async_trait, model::Place,
};
use cdc_sinks::{FilesSink, HiveEngine};
use cdc_testkit::{Scratch, Spark};

/// A table, its columns, a second of commit, an operation and the row. `c` has the default 5.
type Message = (&'static str, &'static str, u64, Op, &'static [i64]);

struct Messages(&'static [Message]);

fn schema(table: &str, columns: &str) -> Result<Arc<TableSchema>> {
    let column = |name| match Column::new(name, DataType::Int(32), "int") {
        column if name == "c" => column.with_default(Value::Int(5)),
        column => column,
    };
    let key = Vec::from_iter((table != "bag").then_some(0));
    TableSchema::new("messages", table, columns.split(' ').map(column).collect(), key)
}

#[async_trait]
impl Source for Messages {
    async fn run(&mut self, cx: &SourceContext) -> Result<()> {
        let (mut batch, start) = (BatchBuilder::new(), Position::new("0", "0", String::new()));
        cx.advance(batch.finish(), start.clone()).await?;
        for (table, columns, second, op, values) in self.0 {
            batch.begin(
                &second.to_string(),
                DateTime::from_unix_micros(*second as i64 * 1_000_000),
                [],
            )?;
            batch.change(
                &schema(table, columns)?,
                *op,
                Place::new(0).with_version(*second)?,
                |row| {
                    values.iter().for_each(|value| row.push(Value::Int(*value)));
                    Ok(())
                },
            )?;
            batch.commit()?;
        }
        cx.advance(batch.finish(), start.moved_to("1", "1")).await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn partial_and_late_rows_take_no_column_and_no_default_away() {
    let messages = Messages(&[
        // The first has overtaken the rows from before `c` was added.
        ("t", "id c a", 9, Op::Insert, &[9, 90, 91]),
        ("t", "id a", 1, Op::Insert, &[1, 11]),
        ("t", "id a", 2, Op::Insert, &[2, 21]),
        ("t", "id c", 10, Op::Update, &[9, 92]),
        ("t", "id", 11, Op::Delete, &[2]),
        ("bag", "a", 3, Op::Insert, &[1]),
        ("bag", "a", 4, Op::Insert, &[3]),
        ("bag", "a c", 5, Op::Insert, &[2, 2]),
        ("bag", "a c", 6, Op::Delete, &[1, 5]),
    ]);
    let (scratch, spark) = (Scratch::new(), Spark::shared());
    let sink = FilesSink::new(scratch.path().to_str().unwrap()).unwrap();
    let script = sink.hive().tables(["messages.t", "messages.bag"]);
    let pipeline = Pipeline::builder("messages").source(messages).sink(sink).spawn();
    pipeline.join().await.unwrap();
    spark.run(&script.incremental_merge(HiveEngine::Spark).await.unwrap().join(";")).await;
    assert_eq!(spark.lines("SELECT * FROM messages.t ORDER BY id").await, ["1 5 11", "9 92 91"]);
    assert_eq!(spark.lines("SELECT * FROM messages.bag ORDER BY a").await, ["2 2", "3 5"]);
}
