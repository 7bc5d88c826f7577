//! A store that fences, and whose answers can be lost.

use std::time::{Duration, Instant};

use cdc_core::{offsets::LeaseDeadline, *};

use super::world::{Process, ProcessState, State};

pub(super) struct SimulatedStore(pub(super) Process);

struct Held {
    process: Process,
    turn: u64,
    deadline: LeaseDeadline,
}

pub(super) fn deposed(state: &mut State) -> Error {
    state.count("fenced saves");
    Error::transient("it has been taken over")
}

#[async_trait]
impl OffsetStore for SimulatedStore {
    async fn acquire(&self, _: &StoreContext) -> Result<Box<dyn Lease>> {
        self.0.call("acquire".into()).await?;
        let deadline = LeaseDeadline::until(Instant::now() + Duration::from_secs(1 << 20));
        let claim = |it: &mut State| {
            if let Some(old) = it.holder.take_if(|_| it.has_expired) {
                it.count("takeovers");
                // Otherwise it goes on writing until a save fails.
                it.random.bool().then(|| old.end());
            }
            it.holder.is_none().then(|| {
                (it.turn, it.holder, it.has_expired) = (it.turn + 1, Some(deadline.clone()), false);
                it.processes[self.0.id] = ProcessState { turn: it.turn, ..ProcessState::default() };
                it.history.push(format!("{}: owns", self.0.id));
                it.turn
            })
        };
        loop {
            match self.0.world.with(claim) {
                Some(turn) => {
                    return Ok(Box::new(Held { process: self.0.clone(), turn, deadline }));
                }
                None => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn peek(&self, _: &StoreContext) -> Result<Option<Checkpoint>> {
        Ok(self.0.world.with(|it| it.saved.clone()))
    }

    async fn add_request(&self, _: &StoreContext, request: &str) -> Result<()> {
        self.0.world.with(|it| it.requests.push(request.into()));
        self.0.call("add a request".into()).await
    }

    async fn requests(&self, _: &StoreContext) -> Result<Vec<String>> {
        self.0.call("list requests".into()).await?;
        Ok(self.0.world.with(|it| it.requests.clone()))
    }

    async fn remove_request(&self, _: &StoreContext, request: &str) -> Result<()> {
        self.0.call("remove a request".into()).await?;
        self.0.world.with(|it| it.requests.retain(|other| other != request));
        Ok(())
    }

    fn fences(&self) -> bool {
        true
    }
}

#[async_trait]
impl Lease for Held {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        self.process.call("load".into()).await?;
        Ok(self.process.world.with(|it| it.saved.clone()))
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.process.call(format!("save {}", checkpoint.summary())).await?;
        self.process.world.with(|it| match it.turn == self.turn {
            true => {
                it.save(checkpoint);
                Ok(())
            }
            false => Err(deposed(it)),
        })?;
        self.process.call("saved".into()).await
    }

    async fn clear(&mut self) -> Result<()> {
        Err(Error::fatal("a pipeline never clears its checkpoint"))
    }

    fn deadline(&self) -> Option<LeaseDeadline> {
        Some(self.deadline.clone())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.process.world.with(|it| drop(it.holder.take_if(|_| it.turn == self.turn)));
    }
}
