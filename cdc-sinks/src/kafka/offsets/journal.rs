//! The records of a checkpoint, and the transactions that write them.

use cdc_core::{Checkpoint, Error, Result};
use cdc_net::kafka::{Producer, Record, Sent, headers};
use serde::{Deserialize, Serialize};

use super::follower::Records;

pub(super) const OWNER: &str = "owner";
/// A request's key is this and its text.
pub(super) const REQUEST: &str = "request ";
pub(super) const REPORT: &str = "report";
const CHECKPOINT: &str = "checkpoint";
const FORMAT: u32 = 1;
/// Schemas can be far larger than a message, so they go in parts.
const PART_BYTES: usize = 128 << 10;

#[derive(Serialize, Deserialize)]
struct Head {
    format: u32,
    #[serde(default)]
    position: String,
    #[serde(default)]
    state_parts: usize,
    #[serde(default)]
    schemas_parts: usize,
}

fn part_key(text: &str, index: usize) -> String {
    format!("{text} {index}")
}

pub(super) fn restore(records: &Records) -> Result<Option<Checkpoint>> {
    let Some(head) = records.get(CHECKPOINT) else { return Ok(None) };
    let damaged = || Error::fatal("the checkpoint's topic is damaged");
    let head: Head = serde_json::from_slice(head).map_err(|_| damaged())?;
    if head.format != FORMAT {
        let problem =
            format!("the checkpoint has format {}, and this release reads {FORMAT}", head.format);
        return Err(
            Error::fatal(problem).with_hint("run the release that wrote it, or a later one")
        );
    }
    let join = |text: &str, parts: usize| {
        let parts = (0..parts).map(|index| records.get(&part_key(text, index)).map(Vec::as_slice));
        let bytes = parts.collect::<Option<Vec<_>>>().ok_or_else(damaged)?.concat();
        String::from_utf8(bytes).map_err(|_| damaged())
    };
    Checkpoint::restore(&join("state", head.state_parts)?, join("schemas", head.schemas_parts)?)
        .map(Some)
}

pub(crate) struct Journal {
    topic: String,
    is_open: bool,
    schemas_id: String,
    /// How many parts the state and the schemas have in the topic.
    parts: [usize; 2],
}

impl Journal {
    pub(super) fn new(topic: String) -> Self {
        Self { topic, is_open: false, schemas_id: String::new(), parts: [0; 2] }
    }

    /// Says what the topic holds.
    pub(super) fn note(&mut self, saved: Option<&Checkpoint>) {
        self.schemas_id = saved.map(|it| it.schemas_id().into()).unwrap_or_default();
        let sizes = saved.map(|it| [it.state().len(), it.schemas().len()]).unwrap_or_default();
        self.parts = sizes.map(|bytes| bytes.div_ceil(PART_BYTES));
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open
    }

    /// Starts a transaction, unless one is open.
    pub(crate) fn begin(&mut self, producer: &Producer) -> Result<()> {
        if !std::mem::replace(&mut self.is_open, true) {
            producer.begin()?;
        }
        Ok(())
    }

    pub(super) async fn end(&mut self, producer: &mut Producer) -> Result<()> {
        self.is_open = false;
        producer.commit().await
    }

    /// Ends the transaction with this checkpoint.
    pub(crate) async fn commit(&mut self, at: &Checkpoint, producer: &mut Producer) -> Result<()> {
        self.begin(producer)?;
        if at.schemas_id() != self.schemas_id {
            self.parts[1] =
                self.put_parts("schemas", at.schemas(), self.parts[1], producer).await?;
            self.schemas_id = at.schemas_id().into();
        }
        self.parts[0] = self.put_parts("state", &at.state(), self.parts[0], producer).await?;
        let [state_parts, schemas_parts] = self.parts;
        let position = format!("{:.1000}", at.summary());
        let head = Head { format: FORMAT, position, state_parts, schemas_parts };
        self.put(CHECKPOINT, Some(&serde_json::to_vec(&head).map_err(Error::fatal)?), producer)
            .await?;
        self.end(producer).await
    }

    pub(super) async fn clear(&mut self, producer: &mut Producer) -> Result<()> {
        self.begin(producer)?;
        self.put(CHECKPOINT, None, producer).await?;
        for (text, parts) in ["state", "schemas"].into_iter().zip(self.parts) {
            self.put_parts(text, "", parts, producer).await?;
        }
        self.note(None);
        self.end(producer).await
    }

    /// Replaces the `old` parts, and returns how many there now are.
    async fn put_parts(
        &self,
        name: &str,
        text: &str,
        old: usize,
        producer: &Producer,
    ) -> Result<usize> {
        let parts: Vec<_> = text.as_bytes().chunks(PART_BYTES).collect();
        for index in 0..old.max(parts.len()) {
            self.put(&part_key(name, index), parts.get(index).copied(), producer).await?;
        }
        Ok(parts.len())
    }

    pub(super) async fn put(
        &self,
        key: &str,
        value: Option<&[u8]>,
        producer: &Producer,
    ) -> Result<()> {
        let (topic, key) = (&self.topic, Some(key.as_bytes()));
        let record = Record { topic, partition: Some(0), key, value, headers: headers([]) };
        match producer.send(record).await? {
            Sent::Queued => Ok(()),
            Sent::TooLarge => {
                Err(Error::fatal("message.max.bytes is too small for the checkpoint"))
            }
        }
    }
}
