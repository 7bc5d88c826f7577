/// The rows of a table that a source [asks](crate::SourceContext::reread) to have read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reread {
    /// All of them, after any snapshot of the table that has begun to deliver rows.
    Table,
    /// Those of one [part](crate::source::Chunk::part), such as a partition, under a name that only the
    /// source's reader understands. They are added to a copy, and none is removed from it.
    ///
    /// With no key, the copy must have none of them. So ask only if the log has delivered none, and
    /// only after an [awaited](crate::Position::awaited) position from which a restart asks for the
    /// whole table.
    Part(String),
    /// The log has a change of this part of a table with no key. If the part is still to be read,
    /// the whole table is, since its rows could not be told from the logged ones.
    UnreadPart(String),
    /// Those that the batch changes. Nothing is read if snapshots are off.
    Changed,
}
