use crate::{AdminContext, Checkpoint, Finding, OffsetStore, Result, Source, StoreContext};

/// Checks a source against the saved checkpoint, and returns that too.
///
/// A running pipeline can move on meanwhile, and let the server forget the log at that checkpoint.
/// It has then lost nothing.
pub(super) async fn check_source(
    source: &mut dyn Source,
    store: Option<&dyn OffsetStore>,
    cx: &AdminContext,
) -> Result<(Vec<Finding>, Option<Checkpoint>)> {
    let saved = peek(store, cx).await?;
    let resume_from = saved.as_ref().map(|saved| saved.position.clone());
    let mut findings = source.check(&AdminContext { resume_from, ..cx.clone() }).await?;
    if findings.iter().any(Finding::is_lost_log) && peek(store, cx).await? != saved {
        findings.retain(|finding| !finding.is_lost_log());
    }
    Ok((findings, saved))
}

pub(super) async fn peek(
    store: Option<&dyn OffsetStore>,
    cx: &AdminContext,
) -> Result<Option<Checkpoint>> {
    match store {
        Some(store) => store.peek(&StoreContext::new(&cx.pipeline)).await,
        None => Ok(None),
    }
}
