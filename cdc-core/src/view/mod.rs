//! Tables that are made from other tables, by asking the source's server.
//!
//! A view's rows are never worked out from the log. A change only says which of them to read again,
//! and they are read as they are by then, once that change is visible. So a row can run ahead of the
//! stream, but the last read of it follows the last change that bears on it.
//!
//! That holds only if reads are delivered in the order in which they were made. So one task makes
//! them all, after the snapshot merge. To the merge a view is a table whose rows are those of the
//! view's first input, and they too only say which of the view's rows to read.

mod context;
mod opened;
mod output;
mod reader;
mod set;

use std::sync::Arc;

use async_trait::async_trait;

pub use self::{context::ViewContext, output::ViewOutput};
pub(crate) use self::{
    opened::{OpenedView, OpenedViews},
    output::ViewQueries,
    set::Views,
};
use crate::{
    error::Result,
    model::{Change, Event, TableSchema},
    source::Dialect,
};

/// A table that is made from others, its inputs. It has at most one row for each row of the first.
///
/// The pipeline captures the inputs, and delivers only those that the source's filter has. To
/// transforms, snapshots and sinks the view is one more table of the source.
#[async_trait]
pub trait View: Send + 'static {
    /// Its namespace and its name.
    fn name(&self) -> (&str, &str);

    /// The namespace and the name of each input. It is called once, before the other methods.
    fn inputs(&mut self, dialect: Dialect) -> Result<Vec<(String, String)>>;

    /// Fits it to the server as that is now. It is called at start, on every recovery, and after a
    /// schema change or other DDL of an input.
    ///
    /// Returns its schema, and a text that changes when its rows would. If either is not what it
    /// was, the sinks get a schema change.
    async fn open(&mut self, cx: &mut ViewContext) -> Result<(Arc<TableSchema>, String)>;

    /// Whether an event of an input may change rows that `apply` would not find. All of the view is
    /// then read again. A truncate of the first input is passed on as the view's own.
    fn is_outdated_by(&mut self, event: Event<'_>) -> bool;

    /// Reads again, and sends to `out`, the rows that these changes of its inputs bear on.
    ///
    /// In a snapshot the changes are [reads](crate::Op::Read) of the first input, under the view's
    /// name. A transient error leads to `open`. A fatal one has all of the view read again, and in
    /// that snapshot stops the pipeline.
    async fn apply(&mut self, changes: &[Change<'_>], out: &mut ViewOutput<'_>) -> Result<()>;
}

#[async_trait]
impl<V: View + ?Sized> View for Box<V> {
    fn name(&self) -> (&str, &str) {
        (**self).name()
    }

    fn inputs(&mut self, dialect: Dialect) -> Result<Vec<(String, String)>> {
        (**self).inputs(dialect)
    }

    async fn open(&mut self, cx: &mut ViewContext) -> Result<(Arc<TableSchema>, String)> {
        (**self).open(cx).await
    }

    fn is_outdated_by(&mut self, event: Event<'_>) -> bool {
        (**self).is_outdated_by(event)
    }

    async fn apply(&mut self, changes: &[Change<'_>], out: &mut ViewOutput<'_>) -> Result<()> {
        (**self).apply(changes, out).await
    }
}
