//! One run's writes: events in, bulk items out.

use std::sync::Arc;

use cdc_core::{Batch, Change, Error, Event, Meta, Op, Result, SinkContext};

use super::{
    bulk::{Action, Target},
    client::Client,
    document::{DocumentEncoder, Members, is_partial, members},
    indexes::Indexes,
    lanes::Lanes,
    scan::Scan,
    stored::{self, DocumentKey, StoredDocuments},
};

/// Batches with partial updates wait for this much, so that one read serves many.
const WAITING_BYTES: usize = 4 << 20;

pub(super) struct Writer {
    pub(super) client: Client,
    pub(super) cx: SinkContext,
    pub(super) indexes: Indexes,
    pub(super) lanes: Lanes,
    waiting: Vec<Batch>,
    waiting_bytes: usize,
    /// How many stored documents to read at once.
    pub(super) fetch_size: usize,
    ids: (String, String),
}

impl Writer {
    pub(super) fn new(client: Client, cx: SinkContext, indexes: Indexes, lanes: Lanes) -> Self {
        Self {
            client,
            cx,
            indexes,
            lanes,
            waiting: Vec::new(),
            waiting_bytes: 0,
            fetch_size: 4,
            ids: Default::default(),
        }
    }

    pub(super) async fn write(&mut self, batch: Batch) -> Result<()> {
        let may_wait = !self.waiting.is_empty() || batch.changes().any(is_partial);
        self.waiting_bytes += batch.memory_bytes();
        self.waiting.push(batch);
        match may_wait && self.waiting_bytes < WAITING_BYTES {
            true => Ok(()),
            false => self.catch_up().await,
        }
    }

    /// Gives the lanes all that has been written.
    pub(super) async fn catch_up(&mut self) -> Result<()> {
        let batches = std::mem::take(&mut self.waiting);
        self.waiting_bytes = 0;
        let events: Vec<_> = batches.iter().flat_map(Batch::events).collect();
        let (mut stored, mut fetched_to, mut latest) =
            (StoredDocuments::new(), 0, None::<Arc<DocumentEncoder>>);
        for (turn, event) in events.iter().enumerate() {
            let Some(meta) = event.meta() else { continue };
            let Event::Change(change) = *event else {
                (latest, fetched_to) = (None, 0);
                self.table_event(*event, &events[turn + 1..])
                    .await
                    .map_err(|it| it.context(meta.table()))?;
                continue;
            };
            let outcome = async {
                let is_partial = is_partial(change);
                if is_partial && turn >= fetched_to {
                    let count;
                    (stored, count) = self.fetch(&events[turn..]).await?;
                    fetched_to = turn + count;
                }
                let encoder =
                    match latest.take().filter(|it| Arc::ptr_eq(&it.schema, meta.schema())) {
                        Some(encoder) => encoder,
                        None => self.indexes.encoder(meta).await?,
                    };
                let stored = (turn < fetched_to).then_some(&mut stored);
                self.change(latest.insert(encoder), change, is_partial, stored).await
            };
            outcome.await.map_err(|error| error.context(meta.table()))?;
        }
        Ok(())
    }

    /// Also returns how many of the events it has read for.
    async fn fetch(&mut self, events: &[Event<'_>]) -> Result<(StoredDocuments, usize)> {
        loop {
            let (places, count) = self.places(events).await?;
            if places.is_empty() {
                return Ok((StoredDocuments::new(), count));
            }
            self.lanes.drain().await?;
            if let Some(stored) = stored::fetch(&self.client, places, &mut self.fetch_size).await? {
                return Ok((stored, count));
            }
        }
    }

    /// Those that the first few partial updates need, and how many events that covers.
    async fn places(&mut self, events: &[Event<'_>]) -> Result<(Vec<DocumentKey>, usize)> {
        let (mut places, mut count) = (Vec::new(), 0);
        for event in events {
            match *event {
                Event::Change(_) if places.len() >= self.fetch_size => break,
                Event::Change(change)
                    if is_partial(change) && !change.meta().schema().key().is_empty() =>
                {
                    let encoder = self.indexes.encoder(change.meta()).await?;
                    for key in change.old_key().into_iter().chain([change.key()]) {
                        let mut id = String::new();
                        encoder.id(key, &mut id)?;
                        places.push((encoder.index.clone(), id));
                    }
                }
                Event::Change(_) | Event::Commit(_) => {}
                _ => break,
            }
            count += 1;
        }
        Ok((places, count))
    }

    async fn change(
        &mut self,
        encoder: &DocumentEncoder,
        change: Change<'_>,
        is_partial: bool,
        stored: Option<&mut StoredDocuments>,
    ) -> Result<()> {
        let ((id, old_id), op) = (&mut self.ids, change.op());
        match (encoder.schema.key(), op) {
            ([], Op::Read | Op::Insert) => *id = change.meta().id().to_string(),
            ([], _) => {
                return Err(Error::fatal(format!(
                    "it has no key, so the document for this {op} cannot be found"
                ))
                .with_hint("give the table a primary key, or leave it out"));
            }
            _ => encoder.id(change.key(), id)?,
        }
        let old_id =
            change.old_key().map(|key| encoder.id(key, old_id).map(|()| &*old_id)).transpose()?;
        let old_id = old_id.filter(|old| *old != id);
        let target = |id| Target {
            index: &encoder.index,
            id,
            version: change.meta().version(),
            routing: None,
        };
        if let Some(gone) = old_id.or((op == Op::Delete).then_some(id)) {
            self.lanes.push(Action::Delete, target(gone), |_| Ok(())).await?;
        }
        let Some(stored) = stored else {
            return match op {
                Op::Delete => Ok(()),
                _ => {
                    self.lanes
                        .push(Action::Index, target(id), |out| {
                            encoder.write(change, &Members::new(), out)
                        })
                        .await
                }
            };
        };

        let place = |id: &String| -> DocumentKey { (encoder.index.clone(), id.clone()) };
        let mut take = |id| stored.get_mut(&place(id)).and_then(Option::take);
        // On a replay the row may have moved already.
        let (moved, own) = (old_id.and_then(&mut take), take(id));
        let base = moved.or(own).filter(|_| is_partial);
        if op == Op::Delete {
            return Ok(());
        }
        if is_partial && base.is_none() {
            let problem =
                "gave part of a row that its index lacks, and only a snapshot can bring it";
            self.cx.warnings().raise(
                "elasticsearch_row_unknown",
                format_args!("an update of {} {problem}", change.table()),
            );
            return Ok(());
        }
        let mut document = Vec::new();
        encoder.write(
            change,
            &base.as_deref().map(members).transpose()?.unwrap_or_default(),
            &mut document,
        )?;
        let write = |out: &mut Vec<u8>| {
            out.extend_from_slice(&document);
            Ok(())
        };
        self.lanes.push(Action::Index, target(id), write).await?;
        stored.entry(place(id)).and_modify(|held| *held = Some(document));
        Ok(())
    }

    async fn table_event(&mut self, event: Event<'_>, later: &[Event<'_>]) -> Result<()> {
        match event {
            Event::SnapshotStart(meta) => self.indexes.start_snapshot(meta).await,
            Event::Truncate(meta) => self.sweep_table(meta, meta.version()).await,
            Event::SnapshotEnd(meta, since) => self.sweep_table(meta, since).await,
            Event::Schema(meta, change) => self.change_schema(change, meta.version(), later).await,
            Event::Statement(..) => Ok(()),
            other => Err(Error::fatal(format!("this sink cannot apply {other:?}"))
                .with_hint("upgrade cdc-sinks")),
        }
    }

    async fn sweep_table(&mut self, meta: Meta<'_>, version: u64) -> Result<()> {
        let encoder = self.indexes.encoder(meta).await?;
        self.sweep(&encoder.index, version).await
    }

    /// Deletes the documents from before this version.
    pub(super) async fn sweep(&mut self, index: &str, version: u64) -> Result<()> {
        if version == 0 || self.indexes.has_nothing_before(index, version) {
            return Ok(());
        }
        self.lanes.drain().await?;
        let mut scan = Scan::new(&self.client, index);
        while let Some(hits) = scan.next().await? {
            for hit in hits.iter().filter(|hit| hit.version < version) {
                self.lanes
                    .push(
                        Action::Sweep,
                        Target { index, id: &hit.id, version, routing: hit.routing.as_deref() },
                        |_| Ok(()),
                    )
                    .await?;
            }
        }
        Ok(())
    }
}
