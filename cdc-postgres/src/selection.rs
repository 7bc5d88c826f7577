//! Which tables are captured, and what becomes of the changes that the log lacks.

use cdc_core::TableFilter;

use crate::survey::{TableInfo, TableTree};

pub(crate) struct Selection {
    pub(crate) filter: TableFilter,
    /// The text of the filter's patterns.
    pub(crate) patterns: String,
    pub(crate) insert_only: TableFilter,
    /// The publications are those that a pipeline keeps for itself.
    pub(crate) owns_publications: bool,
    pub(crate) takes_snapshots: bool,
    pub(crate) is_on_standby: bool,
    /// The server's statistics count the changes of its tables.
    pub(crate) has_counts: bool,
    /// The server goes on sending a detached table's rows as the root's, whatever their range.
    pub(crate) misses_detachments: bool,
    pub(crate) unlogged: UnloggedPolicy,
}

/// What is done about a table with changes that the server does not publish.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum UnloggedPolicy {
    /// It is read again when it has changed.
    Poll,
    /// The start is refused, and a run stops when it has changed.
    Refuse,
    /// Only the latter, since a pipeline with no checkpoint leaves no copy to go wrong meanwhile.
    Stop,
    /// The pipeline's owner deals with it.
    Ignore,
}

impl UnloggedPolicy {
    pub(crate) fn of(takes_snapshots: bool, is_ephemeral: bool) -> Self {
        match (takes_snapshots, is_ephemeral) {
            (true, _) => Self::Poll,
            (false, false) => Self::Refuse,
            (false, true) => Self::Stop,
        }
    }
}

/// A table or partition with such changes.
pub(crate) struct CaptureGap<'a> {
    pub(crate) root: &'a TableInfo,
    pub(crate) leaf: &'a TableInfo,
    /// Otherwise it lacks only updates and deletes.
    pub(crate) lacks_inserts: bool,
}

impl Selection {
    /// A table of which the log has nothing is left out, unless it can be read.
    pub(crate) fn takes_unlogged_tables(&self) -> bool {
        matches!(self.unlogged, UnloggedPolicy::Poll | UnloggedPolicy::Ignore) && self.has_counts
    }

    pub(crate) fn delivers(&self, tree: &TableTree) -> bool {
        tree.is_captured
            && (self.owns_publications || tree.root.is_published)
            && (tree.root.is_logged || self.takes_unlogged_tables())
    }

    pub(crate) fn is_counted(&self, gap: &CaptureGap<'_>) -> bool {
        self.has_counts && !gap.leaf.is_foreign
    }

    pub(crate) fn gaps<'a>(&self, tree: &'a TableTree) -> impl Iterator<Item = CaptureGap<'a>> {
        let root = &tree.root;
        let is_declared = self.insert_only.matches(&root.namespace, &root.name);
        let is_unpublishable = self.owns_publications
            && !root.is_published
            && (root.lacking_grant.is_some() || !root.is_logged);
        let is_whole = tree.has_identity_throughout();
        tree.leaves().filter(move |_| self.delivers(tree)).filter_map(move |leaf| {
            let lacks_inserts = !leaf.is_logged || is_unpublishable;
            let listed = if is_whole { root } else { leaf };
            let cannot_be_listed = listed.lacking_grant.is_some() && !listed.is_listed_for_updates;
            let lacks_updates = match self.owns_publications {
                true => !leaf.has_identity || cannot_be_listed,
                // The server refuses the updates that it cannot send. But it sends those of a
                // partition by its own key, which does not identify a row of the root.
                false => {
                    leaf.has_any_identity
                        && !leaf.has_identity
                        && !leaf.has_full_identity
                        && self.unlogged == UnloggedPolicy::Poll
                }
            };
            let is_polled_anyway = lacks_inserts
                && self.unlogged == UnloggedPolicy::Poll
                && self.has_counts
                && !leaf.is_foreign;
            ((lacks_inserts || lacks_updates) && (!is_declared || is_polled_anyway))
                .then_some(CaptureGap { root, leaf, lacks_inserts })
        })
    }
}
