//! A source that sends what a test has written.

use std::sync::Arc;

use cdc_core::{model::Place, *};

/// Takes `name type` for each column. The first is the key.
pub(crate) fn table(name: &str, columns: &[&str]) -> Arc<TableSchema> {
    let column = |text: &&str| {
        let (name, data_type) = text.rsplit_once(' ').unwrap();
        Column::new(name, data_type.parse().unwrap(), data_type)
    };
    TableSchema::new("shop", name, columns.iter().map(column).collect(), vec![0]).unwrap()
}

#[derive(Clone, Default)]
pub(crate) struct Log(Vec<Batch>);

impl Log {
    /// Adds a transaction.
    pub(crate) fn with(
        mut self,
        write: impl FnOnce(&mut BatchBuilder, Place) -> Result<()>,
    ) -> Self {
        let mut builder = BatchBuilder::new();
        builder.begin(&self.0.len().to_string(), DateTime::from_unix_micros(0), []).unwrap();
        write(&mut builder, Place::new(7)).unwrap();
        builder.commit().unwrap();
        self.0.push(builder.finish());
        self
    }

    /// `values` are those of the old row, if any, and then of the new.
    pub(crate) fn row(self, table: &Arc<TableSchema>, op: Op, values: &[Value<'_>]) -> Self {
        self.with(|builder, place| {
            builder.change(table, op, place, |row| {
                values.iter().for_each(|value| row.push(*value));
                Ok(())
            })
        })
    }

    pub(crate) fn alter(
        self,
        before: &Arc<TableSchema>,
        after: &Arc<TableSchema>,
        steps: &[SchemaStep],
    ) -> Self {
        let change = SchemaChange::alter(before.clone(), after.clone(), steps.into());
        self.with(|builder, place| builder.schema_change(change.with_statement("ALTER"), place))
    }

    pub(crate) async fn batches(&self, transforms: Vec<Box<dyn Transform>>) -> Result<Vec<Batch>> {
        let pipeline = Pipeline::builder("test").source(self.clone()).until_caught_up();
        let mut stream =
            transforms.into_iter().fold(pipeline, PipelineBuilder::transform).stream().await?;
        let mut batches = Vec::new();
        while let Some(batch) = stream.try_next().await? {
            stream.commit(&batch);
            batches.push(batch);
        }
        Ok(batches)
    }

    /// A line for each event but the commits.
    pub(crate) async fn through(&self, transform: impl Transform) -> Vec<String> {
        let batches = self.batches(vec![Box::new(transform)]).await.unwrap();
        batches.iter().flat_map(Batch::events).filter_map(line).collect()
    }

    pub(crate) async fn refuses(&self, transform: impl Transform, expected: &str) {
        let error = self.batches(vec![Box::new(transform)]).await.expect_err(expected);
        assert!(
            error.kind() == ErrorKind::Fatal && error.to_string().contains(expected),
            "{error}"
        );
    }
}

fn line(event: Event<'_>) -> Option<String> {
    let table = event.meta()?.table();
    Some(match event {
        Event::Change(change) => {
            let images = change.before().into_iter().chain(change.after());
            let images: String = images.map(|row| format!(" {row:?}").replace('"', "")).collect();
            let label = change.label().map(|label| format!(" #{label}"));
            format!("{} {table}{images}{}", change.op(), label.unwrap_or_default())
        }
        Event::Schema(_, change) => {
            let unlogged = if change.has_unlogged_rows() { " unlogged" } else { "" };
            let statement = change.statement().unwrap_or("alter");
            format!("{statement} {table} {:?}{unlogged}", change.steps()).replace('"', "")
        }
        _ => format!("{} {table}", format!("{event:?}").split('(').next()?),
    })
}

#[async_trait]
impl Source for Log {
    async fn run(&mut self, cx: &SourceContext) -> Result<()> {
        let start = Position::new("", "", String::new());
        cx.advance(Batch::default(), start.clone()).await?;
        for (index, batch) in self.0.iter().enumerate() {
            cx.advance(batch.clone(), start.moved_to(&index.to_string(), "")).await?;
        }
        Ok(())
    }
}
