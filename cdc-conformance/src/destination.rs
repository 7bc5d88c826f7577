use std::{collections::BTreeMap, sync::Arc};

use cdc_core::{Result, Sink, async_trait};

/// The sink under test, and a way to see what it has written.
///
/// The pipeline and the table's namespace both have the name given to [`sink`](crate::sink). The table
/// is `items`, with the key `id`, a 64-bit integer, and the text `note`. It later gains a column.
#[async_trait]
pub trait Destination: Sync {
    /// The type of the sink.
    type Sink: Sink;

    /// Makes the sink as a new process would. All such sinks write to the same place, which starts
    /// empty.
    fn sink(&self) -> Result<Self::Sink>;

    /// What a reader finds there now, without the sink's help.
    async fn contents(&self) -> Result<Contents>;
}

#[async_trait]
impl<D: Destination + ?Sized> Destination for Box<D> {
    type Sink = D::Sink;

    fn sink(&self) -> Result<Self::Sink> {
        (**self).sink()
    }

    async fn contents(&self) -> Result<Contents> {
        (**self).contents().await
    }
}

#[async_trait]
impl<D: Destination + Send + ?Sized> Destination for Arc<D> {
    type Sink = D::Sink;

    fn sink(&self) -> Result<Self::Sink> {
        (**self).sink()
    }

    async fn contents(&self) -> Result<Contents> {
        (**self).contents().await
    }
}

/// What a sink has written of the table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// For a sink that keeps a copy: each row's `id` and `note`, in any order.
    Rows(Vec<(i64, String)>),
    /// For one that appends: each row change's `id` and new `note`, of which a delete has none. Those of
    /// one `id` are in their order. Leave out [reads](cdc_core::Op::Read) and all other events.
    Changes(Vec<(i64, Option<String>)>),
}

/// Each key's changes, in order.
pub(crate) fn by_key(changes: Vec<(i64, Option<String>)>) -> BTreeMap<i64, Vec<Option<String>>> {
    let mut keys = BTreeMap::<_, Vec<_>>::new();
    changes.into_iter().for_each(|(id, note)| keys.entry(id).or_default().push(note));
    keys
}
