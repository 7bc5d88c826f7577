//! The transforms of a pipeline and of its sinks, and which sinks get the same batches.

use async_trait::async_trait;

use super::dispatcher::Dispatcher;
use crate::{
    checkpoint::{Checkpoint, SinkSet},
    error::Result,
    model::{Batch, Downstream},
    transform::{Chain, Planner, RouteChain, Trial},
    view::OpenedViews,
};

pub(super) struct Routes {
    pub(super) pipeline: Chain,
    /// By the index of the sink.
    chains: Vec<RouteChain>,
    /// The indexes of the sinks that get a snapshot in place of [removed rows](crate::model::RemovedRows).
    pub(super) rereaders: Vec<usize>,
    branches: Vec<Branch>,
}

/// Sinks that get the same batches.
pub(super) struct Branch {
    pub(super) sinks: Vec<usize>,
    /// It has one sink, whose tables are recorded apart from the others'.
    is_own: bool,
}

impl Routes {
    pub(super) fn new(pipeline: Chain, chains: Vec<RouteChain>) -> Self {
        Self { pipeline, chains, rereaders: Vec::new(), branches: Vec::new() }
    }

    /// Call it before the rest. A sink that has lost its own transforms still knows its tables as
    /// they left them, and so stays apart.
    pub(super) fn group(&mut self, saved: Option<&Checkpoint>) {
        let (own, shared): (Vec<_>, Vec<_>) = (0..self.chains.len()).partition(|sink| {
            let chain = &self.chains[*sink];
            !chain.is_empty() || saved.is_some_and(|it| it.delivered.has_own(chain.sink()))
        });
        let own = own.into_iter().map(|sink| Branch { sinks: vec![sink], is_own: true });
        let shared =
            Some(Branch { sinks: shared, is_own: false }).filter(|it| !it.sinks.is_empty());
        self.branches = shared.into_iter().chain(own).collect();
    }

    /// Whether every sink gets the tables as they are.
    pub(super) fn is_plain(&self) -> bool {
        self.pipeline.is_empty() && !self.has_own_chains()
    }

    pub(super) fn has_own_chains(&self) -> bool {
        !self.chains.iter().all(RouteChain::is_empty)
    }

    pub(super) fn validate(&self, trial: &Trial, views: &OpenedViews) -> Result<()> {
        self.planners(views).try_for_each(|(_, planner)| trial.validate(planner).map(drop))
    }

    /// Replaces the pipeline's transforms, unless they do not suit some sink. Returns the old ones.
    pub(super) fn replace(
        &mut self,
        transforms: Chain,
        trial: &Trial,
        views: &OpenedViews,
    ) -> Result<Chain> {
        let old = std::mem::replace(&mut self.pipeline, transforms);
        match self.validate(trial, views) {
            Ok(()) => Ok(old),
            Err(error) => {
                self.pipeline = old;
                Err(error)
            }
        }
    }

    /// Each with its sink's name, if it is one sink's own.
    pub(super) fn branches(&self) -> impl Iterator<Item = (&Branch, Option<&str>)> {
        self.branches.iter().map(|it| (it, it.is_own.then(|| self.chains[it.sinks[0]].sink())))
    }

    pub(super) fn planners<'a>(
        &'a self,
        views: &'a OpenedViews,
    ) -> impl Iterator<Item = (&'a Branch, Planner<'a>)> {
        self.branches.iter().map(move |branch| {
            let route = branch.is_own.then(|| &self.chains[branch.sinks[0]]);
            (branch, Planner { views, pipeline: &self.pipeline, route })
        })
    }

    pub(super) fn names(&self, sinks: &[usize]) -> SinkSet {
        match self.branches.as_slice() {
            [Branch { sinks: all, is_own: false }] if all == sinks => SinkSet::All,
            _ => SinkSet::only(sinks.iter().map(|sink| self.chains[*sink].sink())),
        }
    }

    /// Those of the branch's sinks that are in the set.
    pub(super) fn among(&self, branch: &Branch, sinks: &SinkSet) -> Vec<usize> {
        among(&self.chains, branch, sinks)
    }

    /// With no dispatcher, the transforms see the batch and what they make of it is discarded.
    pub(super) async fn apply(
        &mut self,
        batch: Batch,
        sinks: &SinkSet,
        dispatcher: Option<&mut Dispatcher>,
    ) -> Result<()> {
        let Self { pipeline, chains, rereaders, branches } = self;
        pipeline.apply(batch, &mut FanOut { chains, rereaders, branches, sinks, dispatcher }).await
    }
}

fn among(chains: &[RouteChain], branch: &Branch, sinks: &SinkSet) -> Vec<usize> {
    branch.sinks.iter().copied().filter(|sink| sinks.contains(chains[*sink].sink())).collect()
}

struct FanOut<'a> {
    chains: &'a mut [RouteChain],
    rereaders: &'a [usize],
    branches: &'a [Branch],
    sinks: &'a SinkSet,
    dispatcher: Option<&'a mut Dispatcher>,
}

#[async_trait]
impl Downstream for FanOut<'_> {
    async fn send(&mut self, batch: Batch) -> Result<()> {
        for branch in self.branches {
            let sinks = among(self.chains, branch, self.sinks);
            // The chains of the sinks that share a branch are all empty.
            let Some(&first) = sinks.first() else { continue };
            let chain = &mut self.chains[first];
            let dispatcher = self.dispatcher.as_deref_mut();
            let mut end = BranchEnd { sinks, rereaders: self.rereaders, dispatcher };
            chain.apply(batch.clone(), &mut end).await?;
        }
        Ok(())
    }
}

struct BranchEnd<'a> {
    sinks: Vec<usize>,
    rereaders: &'a [usize],
    dispatcher: Option<&'a mut Dispatcher>,
}

#[async_trait]
impl Downstream for BranchEnd<'_> {
    async fn send(&mut self, mut batch: Batch) -> Result<()> {
        batch.cut_broken_chains();
        let Some(dispatcher) = &mut self.dispatcher else { return Ok(()) };
        let mut sinks = self.sinks.clone();
        if batch.removals().next().is_some() {
            let rereaders: Vec<_> =
                sinks.extract_if(.., |it| self.rereaders.contains(it)).collect();
            if !rereaders.is_empty() {
                let mut plain = batch.clone();
                plain.set_removed_rows(|_| None);
                dispatcher.push(rereaders, plain).await?;
            }
        }
        if sinks.is_empty() { Ok(()) } else { dispatcher.push(sinks, batch).await }
    }
}
