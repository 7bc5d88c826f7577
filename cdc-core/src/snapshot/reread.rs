/// The rows of a table that a source [asks](crate::SourceContext::reread) to have read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reread {
    /// All of them, after any snapshot of the table that has begun to deliver rows.
    Table,
    /// Those of one [part](crate::Chunk::part), such as a partition, under a name that only the
    /// source's reader understands. They are added to a copy, and none is removed from it. A table
    /// with no key is read whole.
    Part(String),
    /// Those that the batch changes. Nothing is read if snapshots are off.
    Changed,
}
