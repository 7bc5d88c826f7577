//! A log that proves its continuity, and a table that is read at the log's head.

use std::sync::{Arc, LazyLock};

use cdc_core::{
    model::Place,
    source::{Chunk, ReadOutcome, Scope, TableReader, TableSession, Watermarks},
    *,
};

use super::world::{BUDGET, Entry, Process};

/// What a row weighs, so that the budget counts.
pub(super) const ROW_BYTES: usize = 2000;

/// With no added columns, with one, and so on.
static TABLES: LazyLock<Vec<Arc<TableSchema>>> = LazyLock::new(|| {
    let table = |added: usize| {
        let int = |name: &str| Column::new(name, DataType::Int(64), "bigint");
        let columns = [int("id"), int("n"), Column::new("pad", DataType::Text, "text")];
        let added = (0..added).map(|index| int(&format!("c{index}")));
        TableSchema::new("shop", "t", columns.into_iter().chain(added).collect(), vec![0]).unwrap()
    };
    (0..32).map(table).collect()
});
static PAD: LazyLock<String> = LazyLock::new(|| "x".repeat(ROW_BYTES));

#[derive(Clone, Copy)]
pub(super) struct Cursor {
    /// Where the pipeline began to follow the log.
    pub(super) start: usize,
    pub(super) index: usize,
}

impl Cursor {
    pub(super) fn read(text: &str) -> Self {
        let (start, index) = text.split_once(' ').unwrap();
        Self { start: start.parse().unwrap(), index: index.parse().unwrap() }
    }

    fn position(self, added: usize) -> Position {
        let text = format!("{} {}", self.start, self.index);
        Position::new(&text, &text, added.to_string())
    }
}

fn write_row(table: &TableSchema, (key, value): (i64, i64), row: &mut RowWriter<'_>) -> Result<()> {
    [Value::Int(key), Value::Int(value), Value::Text(&PAD)].into_iter().for_each(|it| row.push(it));
    table.columns()[3..].iter().for_each(|_| row.push(Value::Null));
    Ok(())
}

pub(super) struct SimulatedSource(pub(super) Process);

impl SimulatedSource {
    async fn follow(&self, cx: &SourceContext) -> Result<()> {
        let (process, world) = (&self.0, &self.0.world);
        process.call(format!("connect at {:?}", cx.resume_from())).await?;
        let (head, resumed) =
            (world.with(|it| it.log.len()), cx.resume_from().map(|it| Cursor::read(it.cursor())));
        let mut at = resumed.unwrap_or(Cursor { start: head, index: head });
        let is_added = |entry: &&Entry| matches!(entry, Entry::AddColumn);
        let mut added = world.with(|it| it.log[..at.index].iter().filter(is_added).count());
        let (mut length, mut has_begun, mut has_caught_up) =
            (world.log_length.subscribe(), false, false);
        loop {
            if at.index < world.with(|it| it.oldest) {
                world.count("lost logs");
                return Err(Error::lost_log("the log is purged"));
            }
            if !std::mem::replace(&mut has_begun, true) {
                cx.advance(Batch::default(), at.position(added)).await?;
            }
            if at.index >= head
                && cx.until_caught_up()
                && !std::mem::replace(&mut has_caught_up, true)
            {
                cx.caught_up().await?;
            }
            length.wait_for(|length| *length > at.index).await.unwrap();
            let mut builder = BatchBuilder::new();
            builder.begin(&at.index.to_string(), DateTime::from_unix_micros(0), [])?;
            match world.with(|it| it.log[at.index].clone()) {
                Entry::Rows(rows) => {
                    self.send_rows(cx, &rows, &TABLES[added], &mut builder).await?
                }
                Entry::AddColumn => {
                    let step = SchemaStep::AddColumn(format!("c{added}"));
                    let change = SchemaChange::alter(
                        TABLES[added].clone(),
                        TABLES[added + 1].clone(),
                        vec![step],
                    );
                    builder.schema_change(change, Place::new(0))?;
                    builder.commit()?;
                    added += 1;
                }
                Entry::Uncaptured => builder.rollback(),
                Entry::Undecodable => return Err(Error::fatal("it cannot be decoded")),
            }
            at.index += 1;
            cx.advance(builder.finish(), at.position(added)).await?;
        }
    }

    async fn send_rows(
        &self,
        cx: &SourceContext,
        rows: &[(i64, Option<i64>)],
        table: &Arc<TableSchema>,
        builder: &mut BatchBuilder,
    ) -> Result<()> {
        for (turn, (key, value)) in (0..).zip(rows) {
            if turn % 2 == 1 {
                self.0.call("read the log".into()).await?;
                cx.send(builder.finish()).await?;
            }
            // Bounded memory: beside the budget, the source, the feed and a sink each hold a batch.
            self.0.world.with(|it| {
                let process = &mut it.processes[self.0.id];
                process.sent_bytes += ROW_BYTES;
                let held = process.sent_bytes
                    - process.taken_bytes[..it.sinks.len()].iter().min().unwrap();
                assert!(held <= BUDGET + 6 * ROW_BYTES, "{held} bytes are on their way");
                if held > BUDGET * 2 / 3 {
                    it.count("full queues");
                }
            });
            let op = if value.is_some() { Op::Update } else { Op::Delete };
            builder.change(table, op, Place::new(turn), |row| {
                write_row(table, (*key, value.unwrap_or(0)), row)
            })?;
        }
        builder.commit()
    }
}

#[async_trait]
impl Source for SimulatedSource {
    async fn run(&mut self, cx: &SourceContext) -> Result<()> {
        let confirm = async {
            let mut durable = cx.durable();
            while let Some(position) = durable.next().await {
                // Nothing lost: the source is confirmed only after the save.
                let index = Cursor::read(position.cursor()).index;
                self.0.world.with(|it| assert!(index <= it.saved_at().unwrap().index));
            }
            std::future::pending().await
        };
        tokio::select! {
            never = confirm => never,
            outcome = self.follow(cx) => outcome,
        }
    }

    fn tables(&mut self) -> Option<Arc<dyn TableReader>> {
        Some(Arc::new(Self(self.0.clone())))
    }
}

impl TableReader for SimulatedSource {
    fn tables(&self, at: &Position) -> Result<Vec<Arc<TableSchema>>> {
        Ok(vec![TABLES[at.schemas().parse::<usize>().unwrap()].clone()])
    }

    fn session(self: Arc<Self>) -> Box<dyn TableSession> {
        Box::new(Self(self.0.clone()))
    }
}

struct Head(usize);

impl Watermarks for Head {
    fn is_passed(&self, position: &Position) -> Result<bool> {
        Ok(Cursor::read(position.cursor()).index >= self.0)
    }

    fn saw(&self, _: Transaction<'_>) -> Option<bool> {
        None
    }
}

#[async_trait]
impl TableSession for SimulatedSource {
    async fn read(&mut self, chunk: &mut Chunk) -> Result<ReadOutcome> {
        self.0.call("start a read".into()).await?;
        let (head, rows) = self.0.world.with(|it| (it.log.len(), it.rows_at(it.log.len())));
        self.0.call(format!("read at {head}")).await?;
        let Scope::Range { after, .. } = chunk.scope() else { panic!("{:?}", chunk.scope()) };
        let (first, table) = (
            after.as_ref().map_or(0, |key| key.parse::<i64>().unwrap() + 1),
            chunk.table().clone(),
        );
        chunk.begin(String::new(), [], 0)?;
        chunk.set_watermarks(Head(head));
        let mut outcome = ReadOutcome::Done;
        for (key, value) in rows.range(first..).take(2) {
            chunk.push(|row| write_row(&table, (*key, *value), row)).await?;
            outcome = ReadOutcome::More(key.to_string());
        }
        Ok(outcome)
    }
}
