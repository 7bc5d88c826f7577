use std::fmt;

/// What happened to a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// A snapshot found it.
    Read,
    /// It was inserted.
    Insert,
    /// It was updated, perhaps to another key.
    Update,
    /// It was deleted.
    Delete,
}

/// `read`, `insert`, `update` or `delete`.
impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Read => "read",
            Self::Insert => "insert",
            Self::Update => "update",
            Self::Delete => "delete",
        })
    }
}
