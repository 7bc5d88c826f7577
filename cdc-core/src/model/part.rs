use serde::{Deserialize, Serialize};

/// How much of its transaction a [commit](crate::Event::Commit) ends. A schema change in the middle of a
/// Postgres transaction splits it, and each part has the same id and a commit of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    /// All of it.
    #[default]
    Whole,
    /// The rest follows a schema change, unless nothing of that is delivered.
    Unfinished,
    /// The rest.
    Last,
}
