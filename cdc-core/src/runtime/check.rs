use crate::{
    check::{AdminContext, Finding},
    checkpoint::Checkpoint,
    error::Result,
    offsets::{OffsetStore, StoreContext},
    source::Source,
};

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

pub(super) async fn check_store(store: &dyn OffsetStore, cx: &AdminContext) -> Vec<Finding> {
    let cx = StoreContext::new(&cx.pipeline);
    let outcome = async {
        let findings = store.check(&cx).await?;
        if !findings.iter().any(Finding::is_error) {
            store.peek(&cx).await?;
            store.requests(&cx).await?;
        }
        Ok(findings)
    };
    findings_of("offsets", outcome.await)
}

/// One part that cannot be reached must not hide what is wrong with the others.
pub(super) fn findings_of(part: &str, outcome: Result<Vec<Finding>>) -> Vec<Finding> {
    let findings = outcome.unwrap_or_else(|error| vec![Finding::from_error(&error)]);
    findings.into_iter().map(|finding| finding.within(part)).collect()
}

async fn peek(store: Option<&dyn OffsetStore>, cx: &AdminContext) -> Result<Option<Checkpoint>> {
    match store {
        Some(store) => store.peek(&StoreContext::new(&cx.pipeline)).await,
        None => Ok(None),
    }
}
