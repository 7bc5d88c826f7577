use std::time::Duration;

use cdc_core::{Checkpoint, ErrorKind, Lease, OffsetStore, Position, Result, StoreContext};
use tokio::time::timeout;

use crate::{require, with_timeout};

/// They differ only where a careless store would not look.
const NAMES: [&str; 3] = ["conformance 'é'/\\", "Conformance 'é'/\\", "conformance 'é'/\\ "];
/// How long a second process is watched, to see that it waits.
const WAIT: Duration = Duration::from_millis(500);

/// Tests an offset store. `open` takes a pipeline's name, and gives a store as a new process would
/// make it. It has no checkpoint under that name at first.
///
/// A store whose leases run out should take over within a few seconds.
pub async fn offset_store<S: OffsetStore>(open: impl Fn(&str) -> Result<S>) -> Result<()> {
    let [name, others @ ..] = NAMES;
    let (cx, open_own) = (StoreContext::new(name), || open(name));
    with_timeout("saving", saves(&open_own, &cx)).await?;
    with_timeout("requests", requests(&open_own, &cx)).await?;
    for other in others {
        let (store, cx) = (open(other)?, StoreContext::new(other));
        let is_apart =
            async { Ok(store.peek(&cx).await?.is_none() && store.requests(&cx).await?.is_empty()) };
        require(
            with_timeout("other names", is_apart).await?,
            "each name has its own checkpoint and requests",
        )?;
    }
    with_timeout("a second process", ownership(&open_own, &cx)).await
}

fn checkpoint(cursor: &str, schemas: &str) -> Checkpoint {
    Checkpoint::at(Position::new(cursor, cursor, schemas.into()))
}

async fn give_up(mut lease: Box<dyn Lease>) {
    lease.close().await;
}

async fn saves<S: OffsetStore>(open: &impl Fn() -> Result<S>, cx: &StoreContext) -> Result<()> {
    require(open()?.peek(cx).await?.is_none(), "a peek finds nothing before the first save")?;
    let store = open()?;
    let mut lease = store.acquire(cx).await?;
    require(lease.load().await?.is_none(), "a load finds nothing before the first save")?;
    let large = "'\"\\%_\n名😀".repeat(200_000);
    for saved in [("1", "a"), ("it's \\ \"2\" 😀", "a"), ("3", &large), ("4", ""), ("5", "a")] {
        let saved = checkpoint(saved.0, saved.1);
        lease.save(&saved).await?;
        let saved = Some(saved);
        require(lease.load().await? == saved, "a load gives what was saved")?;
        require(open()?.peek(cx).await? == saved, "another process can peek at what was saved")?;
    }
    lease.clear().await?;
    require(open()?.peek(cx).await?.is_none(), "nothing is left of a checkpoint that was cleared")?;
    lease.save(&checkpoint("6", "a")).await?;
    // As in a crash.
    drop((lease, store));
    let store = open()?;
    let mut lease = store.acquire(cx).await?;
    require(
        lease.load().await? == Some(checkpoint("6", "a")),
        "the next owner loads what was saved",
    )?;
    for report in ["first", "it's \\ \"second\" 😀"] {
        store.save_report(cx, report).await?;
        require(
            open()?.report(cx).await?.as_deref() == Some(report),
            "another process reads the last report",
        )?;
    }
    give_up(lease).await;
    Ok(())
}

async fn requests<S: OffsetStore>(open: &impl Fn() -> Result<S>, cx: &StoreContext) -> Result<()> {
    let (texts, owner) = (["a".repeat(100_000), "it's \\ \"b\" 😀".into()], open()?);
    for text in &texts {
        open()?.add_request(cx, text).await?;
    }
    let mut found = owner.requests(cx).await?;
    found.sort();
    require(found == texts, "the requests that were added are listed")?;
    for _ in 0..2 {
        owner.remove_request(cx, &texts[0]).await?;
        require(
            open()?.requests(cx).await? == texts[1..],
            "a removal takes that one request, if it is there",
        )?;
    }
    Ok(())
}

async fn ownership<S: OffsetStore>(open: &impl Fn() -> Result<S>, cx: &StoreContext) -> Result<()> {
    let (stores, [old, late, new]) =
        ([open()?, open()?], ["7", "8", "9"].map(|it| checkpoint(it, it)));
    let mut first = stores[0].acquire(cx).await?;
    first.load().await?;
    first.save(&old).await?;
    let mut waiting = stores[1].acquire(cx);
    let early = timeout(WAIT, &mut waiting).await.ok().transpose()?;
    let (outcome, has_taken_over) = (first.save(&late).await, early.is_some());
    require(
        !has_taken_over || outcome.is_err(),
        "a second process waits, or else the first can no longer save",
    )?;
    let is_fenced =
        |error: &cdc_core::Error| stores[0].fences() && error.kind() == ErrorKind::Transient;
    require(
        outcome.as_ref().err().is_none_or(is_fenced),
        "a save fails only with a transient error, in a store that fences",
    )?;
    give_up(first).await;
    let mut second = match early {
        Some(lease) => lease,
        None => waiting.await?,
    };
    let loaded = second.load().await?;
    // A save that fails may still have come before the takeover.
    let is_last = loaded.as_ref() == Some(&late) && !has_taken_over
        || loaded == Some(old) && outcome.is_err();
    require(is_last, "the next owner loads the last checkpoint that was saved")?;
    second.save(&new).await?;
    require(open()?.peek(cx).await? == Some(new), "the next owner can save")?;
    give_up(second).await;
    Ok(())
}
