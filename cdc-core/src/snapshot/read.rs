//! Carries out one read, through a session.

use tokio::sync::mpsc;

use crate::{
    error::{Error, ErrorKind, Result},
    source::{Chunk, ReadOrder, ReadOutcome, ReadRows, Scope, TableSession},
    warnings::Warnings,
};

/// Sends what it finds to `out`. `idle` gets the session before the last part, if it is fit for
/// another read.
pub(crate) async fn read_chunk(
    order: ReadOrder,
    mut session: Box<dyn TableSession>,
    warnings: Warnings,
    out: mpsc::Sender<ReadRows>,
    idle: impl FnOnce(Box<dyn TableSession>),
) {
    let mut chunk = Chunk::new(order, warnings, out.clone());
    let outcome = fill(&mut chunk, &mut *session).await;
    if outcome.is_ok() {
        idle(session);
    }
    let place = format!("reading {}", chunk.table().full_name());
    chunk.arrival.outcome = Some(outcome.map_err(|error| error.context(place)));
    // The merge may have given the read up.
    let _ = out.send(chunk.arrival).await;
}

async fn fill(chunk: &mut Chunk, session: &mut dyn TableSession) -> Result<ReadOutcome> {
    if chunk.order.wants_estimate && chunk.order.scope == Scope::Whole {
        chunk.arrival.estimate = optional(session.estimate(chunk).await)?;
    }
    let outcome = session.read(chunk).await?;
    chunk.commit()?;
    if let (ReadOutcome::More(last), Scope::Range { after, .. }) =
        (&outcome, &mut chunk.order.scope)
    {
        if after.replace(last.clone()).as_ref() == Some(last) {
            return Err(Error::fatal(format!("the rows after the key {last} end with it")));
        }
        if chunk.order.wants_split {
            chunk.arrival.middle = optional(session.split(chunk).await)?;
        }
        if chunk.order.wants_estimate {
            chunk.arrival.estimate = optional(session.estimate(chunk).await)?;
        }
    }
    Ok(outcome)
}

/// The snapshot can do without it, and the table may just have changed.
fn optional<T>(answer: Result<Option<T>>) -> Result<Option<T>> {
    answer.or_else(|error| if error.kind() == ErrorKind::Fatal { Ok(None) } else { Err(error) })
}
