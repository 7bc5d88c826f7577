//! The checkpoint of an exactly-once sink, in a compacted topic.
//!
//! Kafka lets one producer at a time use a transactional id, and the latest to ask wins. So a lease
//! is that producer, which the store hands over to the sink. A fenced producer cannot tell a rival
//! from its own transaction's timeout. So each owner signs the topic, and a process that finds a
//! signature after its own stops, rather than take the pipeline back.

mod follower;
mod journal;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cdc_core::{Checkpoint, Error, Lease, OffsetStore, Result, StoreContext, async_trait};
use cdc_net::kafka::{Cluster, NewTopics, Producer, blocking};

pub(super) use self::journal::Journal;
use self::{
    follower::{Follower, Records},
    journal::{OWNER, REPORT, REQUEST},
};

/// Small segments are compacted soon, and all of the topic is read at each start.
const TOPIC_CONFIG: [(&str, &str); 3] = [
    ("cleanup.policy", "compact"),
    ("segment.bytes", "8388608"),
    ("min.cleanable.dirty.ratio", "0.1"),
];

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Holds the producer from the lease's start until the sink opens.
#[derive(Clone, Default)]
pub(super) struct Handover(Arc<Mutex<Option<(Producer, Journal)>>>);

impl Handover {
    pub(super) fn take(&self) -> Option<(Producer, Journal)> {
        lock(&self.0).take()
    }
}

pub(super) struct Store {
    cluster: Cluster,
    new_topics: NewTopics,
    handover: Handover,
    signature: String,
    has_owned: Mutex<bool>,
    follower: Arc<Mutex<Follower>>,
    /// For what is written outside transactions.
    idle: Mutex<Option<Producer>>,
}

/// Pipelines whose names differ have different topics.
fn topic_of(cx: &StoreContext) -> String {
    let escaped =
        cx.pipeline().bytes().map(|byte| match byte.is_ascii_alphanumeric() || byte == b'_' {
            true => char::from(byte).to_string(),
            false if byte == b'-' => "--".into(),
            false => format!("-{byte:02x}"),
        });
    format!("cdc-checkpoints-{}", escaped.collect::<String>())
}

impl Store {
    pub(super) fn new(cluster: Cluster, replicas: Option<i32>, handover: Handover) -> Self {
        let config = TOPIC_CONFIG.map(|(name, value)| (name.into(), value.into())).into();
        Self {
            follower: Arc::new(Mutex::new(Follower::new(cluster.clone()))),
            cluster,
            new_topics: NewTopics { partitions: Some(1), replicas, config },
            handover,
            signature: format!("process {} ({:016x})", std::process::id(), fastrand::u64(..)),
            has_owned: Mutex::new(false),
            idle: Mutex::default(),
        }
    }

    /// Reads the committed records until `look` finds what it wants.
    async fn read<T: Send + 'static>(
        &self,
        cx: &StoreContext,
        look: impl Fn(&Records) -> Option<T> + Send + 'static,
    ) -> Result<T> {
        // The lock can be held for seconds, and only by one that has a client.
        if self.follower.try_lock().is_ok_and(|it| !it.is_connected()) {
            self.cluster.refresh_credentials().await?;
        }
        let (follower, topic) = (self.follower.clone(), topic_of(cx));
        blocking(move || lock(&follower).until(&topic, look)).await
    }

    async fn put(&self, cx: &StoreContext, key: &str, value: Option<&str>) -> Result<()> {
        let idle = lock(&self.idle).take();
        let mut producer = match idle {
            Some(producer) => producer,
            None => {
                self.cluster.refresh_credentials().await?;
                Producer::new(&self.cluster, None)?
            }
        };
        producer.ensure_topic(&topic_of(cx), &self.new_topics).await?;
        Journal::new(topic_of(cx)).put(key, value.map(str::as_bytes), &producer).await?;
        producer.delivered().await?;
        *lock(&self.idle) = Some(producer);
        Ok(())
    }
}

#[async_trait]
impl OffsetStore for Store {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        let topic = topic_of(cx);
        cdc_net::kafka::check_topic(&topic)?;
        self.cluster.refresh_credentials().await?;
        let mut producer = Producer::new(&self.cluster, Some(&format!("cdc-{}", cx.pipeline())))?;
        producer.ensure_topic(&topic, &self.new_topics).await?;
        if *lock(&self.has_owned) {
            let owner = self.read(cx, |records| Some(records.get(OWNER).cloned())).await?;
            if let Some(owner) = owner.filter(|owner| owner != self.signature.as_bytes()) {
                let owner = String::from_utf8_lossy(&owner);
                return Err(Error::fatal(format!(
                    "this process is fenced: {owner:.100} has taken over"
                ))
                .with_hint("run one process at a time under a pipeline's name"));
            }
        }
        producer.take_over().await?;
        let (mut journal, turn) = (Journal::new(topic), format!("{:016x}", fastrand::u64(..)));
        journal.begin(&producer)?;
        journal.put(OWNER, Some(self.signature.as_bytes()), &producer).await?;
        journal.put("turn", Some(turn.as_bytes()), &producer).await?;
        journal.end(&mut producer).await?;
        *lock(&self.has_owned) = true;

        // Whatever an earlier owner committed comes before this turn.
        let is_ours =
            move |records: &Records| records.get("turn").is_some_and(|it| it == turn.as_bytes());
        let saved = self
            .read(cx, move |records| is_ours(records).then(|| journal::restore(records)))
            .await??;
        journal.note(saved.as_ref());
        *lock(&self.handover.0) = Some((producer, journal));
        Ok(Box::new(KafkaLease { saved, handover: self.handover.clone() }))
    }

    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        self.read(cx, |records| Some(journal::restore(records))).await?
    }

    async fn add_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.put(cx, &format!("{REQUEST}{request}"), Some("waiting")).await
    }

    async fn requests(&self, cx: &StoreContext) -> Result<Vec<String>> {
        let request = |key: &String| key.strip_prefix(REQUEST).map(String::from);
        self.read(cx, move |records| Some(records.keys().filter_map(request).collect())).await
    }

    async fn remove_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.put(cx, &format!("{REQUEST}{request}"), None).await
    }

    async fn save_report(&self, cx: &StoreContext, report: &str) -> Result<()> {
        self.put(cx, REPORT, Some(report)).await
    }

    async fn report(&self, cx: &StoreContext) -> Result<Option<String>> {
        self.read(cx, |records| {
            Some(records.get(REPORT).map(|it| String::from_utf8_lossy(it).into()))
        })
        .await
    }

    fn fences(&self) -> bool {
        true
    }
}

struct KafkaLease {
    saved: Option<Checkpoint>,
    handover: Handover,
}

impl KafkaLease {
    async fn replace(&mut self, checkpoint: Option<&Checkpoint>) -> Result<()> {
        let taken = || Error::transient("the sink has the producer, and saves checkpoints itself");
        let (mut producer, mut journal) = self.handover.take().ok_or_else(taken)?;
        match checkpoint {
            Some(checkpoint) => journal.commit(checkpoint, &mut producer).await?,
            None => journal.clear(&mut producer).await?,
        }
        self.saved = checkpoint.cloned();
        *lock(&self.handover.0) = Some((producer, journal));
        Ok(())
    }
}

#[async_trait]
impl Lease for KafkaLease {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        Ok(self.saved.clone())
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.replace(Some(checkpoint)).await
    }

    async fn clear(&mut self) -> Result<()> {
        self.replace(None).await
    }
}
