//! One history, in steps, after each of which the destination must be right.

use std::{collections::HashSet, ops::Range, time::Duration};

use cdc_core::{
    Error, MemoryOffsetStore, OffsetStore, Pipeline, PipelineBuilder, Result, Sink, StoreContext,
};

use crate::{
    Contents, Destination,
    destination::by_key,
    lossy_store::LossyStore,
    require,
    script::{Entry, Fault},
    source::{ScriptedSource, index_of},
    with_timeout,
};

const POLL: Duration = Duration::from_millis(10);
const AWKWARD: [&str; 5] =
    ["", " it's \"quoted\" \\ `", "two\nlines\r\tand a \u{1}", "naïve 名前 😀", "NULL"];

/// Tests a sink that takes each change at least once. `name` is for the pipeline and for the
/// table's namespace, and has only lower-case letters and underscores.
pub async fn sink(name: &str, destination: &impl Destination) -> Result<()> {
    SinkTest::new(name, destination, Some(MemoryOffsetStore::new())).run().await
}

/// Tests a sink that [stores the checkpoint](Sink::offset_store) with its data. Test its store with
/// [`offset_store`](crate::offset_store) too.
pub async fn exactly_once_sink(name: &str, destination: &impl Destination) -> Result<()> {
    SinkTest::new(name, destination, None).run().await
}

struct SinkTest<'a, D> {
    destination: &'a D,
    source: ScriptedSource,
    /// `None` for an exactly-once sink, which stores the checkpoint itself.
    store: Option<MemoryOffsetStore>,
}

impl<'a, D: Destination> SinkTest<'a, D> {
    fn new(name: &str, destination: &'a D, store: Option<MemoryOffsetStore>) -> Self {
        Self {
            destination,
            source: ScriptedSource { name: name.into(), script: Default::default() },
            store,
        }
    }

    async fn run(&self) -> Result<()> {
        with_timeout("a first run", self.first_run()).await?;
        with_timeout("a crash just after a checkpoint", self.crash_after_checkpoint()).await?;
        with_timeout("an error inside a transaction", self.error_inside_transaction()).await?;
        with_timeout("a stop inside a transaction", self.end_inside_transaction(true)).await?;
        with_timeout("a crash inside a transaction", self.end_inside_transaction(false)).await?;
        with_timeout(
            "a replay",
            self.replayed(vec![self.notes(1..4), Entry::Rows(vec![(2, None)])]),
        )
        .await?;
        with_timeout("a second snapshot", self.second_snapshot()).await?;
        with_timeout("a schema change that replays", self.replayed(vec![Entry::AddColumn])).await?;
        with_timeout(
            "a truncate that replays",
            self.replayed(vec![Entry::Truncate, self.notes(5..8)]),
        )
        .await
    }

    async fn first_run(&self) -> Result<()> {
        self.append([self.notes(0..3), Entry::Uncaptured]);
        let awkward = (10..)
            .zip(AWKWARD.map(String::from))
            .chain([(i64::MIN, "x".repeat(100_000)), (i64::MAX, "last".into())]);
        let again = [(0, None), (0, Some("back".into())), (1, Some("changed".into())), (1, None)];
        self.append(
            [awkward.map(|(id, note)| (id, Some(note))).collect(), again.into()].map(Entry::Rows),
        );
        self.catch_up().await
    }

    async fn crash_after_checkpoint(&self) -> Result<()> {
        let end = self.append([self.notes(2..6)]);
        let pipeline = self.builder()?.spawn();
        self.until(&pipeline, || saved_at(&pipeline) == Some(end)).await?;
        drop(pipeline);
        // A spool, for one, delivers what it has made durable only at its next run.
        self.catch_up().await
    }

    async fn error_inside_transaction(&self) -> Result<()> {
        self.set_fault(Fault::Fail);
        self.catch_up().await
    }

    async fn end_inside_transaction(&self, is_orderly: bool) -> Result<()> {
        let (start, pipeline) = (self.set_fault(Fault::Hang), self.builder()?.spawn());
        let has_taken_half = || {
            self.source.script.borrow().has_reached_fault
                && pipeline.status().changes() > 250
                && pipeline.status().queued_bytes() == 0
        };
        self.until(&pipeline, has_taken_half).await?;
        if is_orderly {
            pipeline.shutdown().await?;
        }
        drop(pipeline);
        if self.store.is_none() {
            self.compare(start).await.map_err(|it| it.context("before the transaction's end"))?;
        }
        self.catch_up().await
    }

    /// The checkpoint's save is lost, after the sink has flushed.
    async fn replayed(&self, entries: Vec<Entry>) -> Result<()> {
        self.append(entries);
        if let Some(store) = &self.store {
            let start = store.peek(&StoreContext::new(&self.source.name)).await?;
            let start = start.map(|saved| saved.summary().to_string()).unwrap_or_default();
            let lossy_store = LossyStore { store: store.clone(), start };
            self.builder()?.offsets(lossy_store).until_caught_up().spawn().join().await?;
        }
        self.catch_up().await
    }

    async fn second_snapshot(&self) -> Result<()> {
        self.append([Entry::UnloggedDelete(3)]);
        self.builder()?.until_caught_up().spawn().join().await?;
        self.builder()?.request_snapshot(["*"]).await?;
        self.catch_up().await
    }

    fn builder(&self) -> Result<PipelineBuilder> {
        let (builder, sink) = (
            Pipeline::builder(&self.source.name).source(self.source.clone()),
            self.destination.sink()?,
        );
        Ok(match &self.store {
            Some(store) => builder.sink(sink).offsets(store.clone()),
            None => {
                require(sink.offset_store().is_some(), "an exactly-once sink has an offset store")?;
                builder.exactly_once_sink(sink)
            }
        })
    }

    /// A transaction that writes these rows.
    fn notes(&self, ids: Range<i64>) -> Entry {
        let index = self.source.script.borrow().log.len();
        Entry::Rows(ids.map(|id| (id, Some(format!("{id} at {index}")))).collect())
    }

    /// Returns the log's new length.
    fn append(&self, entries: impl IntoIterator<Item = Entry>) -> usize {
        self.source.script.send_modify(|script| script.log.extend(entries));
        self.source.script.borrow().log.len()
    }

    /// Adds a small transaction, and a large one with a trap, whose index it returns.
    fn set_fault(&self, fault: Fault) -> usize {
        let index = self.append([self.notes(100..102)]);
        self.append([self.notes(100..600)]);
        self.source.script.send_modify(|script| {
            (script.fault, script.has_reached_fault) = (Some((index, fault)), false)
        });
        index
    }

    async fn until(&self, pipeline: &Pipeline, holds: impl Fn() -> bool) -> Result<()> {
        while !holds() {
            if let Ok(ended) = tokio::time::timeout(POLL, pipeline.join()).await {
                return ended.and(Err(Error::fatal("the pipeline has ended")));
            }
        }
        Ok(())
    }

    async fn catch_up(&self) -> Result<()> {
        self.builder()?.until_caught_up().retry_for(Duration::from_secs(30)).spawn().join().await?;
        let end = self.source.script.borrow().log.len();
        self.compare(end).await
    }

    async fn compare(&self, end: usize) -> Result<()> {
        let (contents, script) =
            (self.destination.contents().await?, self.source.script.borrow().clone());
        let found = match contents {
            Contents::Rows(mut rows) => {
                rows.sort();
                let expected = Vec::from_iter(script.rows_at(end));
                return same(&rows, &expected, "a copy holds what the source does");
            }
            Contents::Changes(changes) => by_key(changes),
        };
        let expected = by_key(script.changes(end));
        if self.store.is_none() {
            return same(
                &Vec::from_iter(found),
                &Vec::from_iter(expected),
                "each change is written exactly once, and in order",
            );
        }
        // A repeat starts again from an earlier change, so the first of each is in order, and the last is last.
        let firsts = |(id, notes): (i64, Vec<Option<String>>)| {
            let (last, mut seen) = (notes.last().cloned(), HashSet::new());
            (
                id,
                notes.into_iter().filter(|note| seen.insert(note.clone())).collect::<Vec<_>>(),
                last,
            )
        };
        let [found, expected] =
            [found, expected].map(|all| Vec::from_iter(all.into_iter().map(firsts)));
        same(&found, &expected, "each change is written at least once, and in order")
    }
}

fn saved_at(pipeline: &Pipeline) -> Option<usize> {
    index_of(pipeline.status().checkpoint()?.summary()).ok()
}

fn same<T: PartialEq + std::fmt::Debug>(found: &[T], expected: &[T], rule: &str) -> Result<()> {
    let mut pairs =
        (0..found.len().max(expected.len())).map(|index| (found.get(index), expected.get(index)));
    let Some((found, expected)) = pairs.find(|(found, expected)| found != expected) else {
        return Ok(());
    };
    let [found, expected] =
        [found, expected].map(|it| it.map_or("nothing".into(), |it| format!("{it:?}")));
    require(false, &format!("{rule}; it has {found:.300} where {expected:.300} should be"))
}
