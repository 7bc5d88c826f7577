//! Answers that stay true, kept for a moment, since a new stream announces every table that it sends.

use std::time::{Duration, Instant};

use cdc_core::Result;
use tokio::sync::Mutex;

use super::Types;
use crate::{client::Connection, server::QUICK_RETRY, transactions::PgSnapshot};

/// Transaction ids wrap around, and a reload can change what `money` means.
const LIFETIME: Duration = Duration::from_secs(1);

pub(super) struct RecentAnswers {
    since: Instant,
    snapshot: Option<PgSnapshot>,
    pub(super) built_in_types: Types,
}

impl RecentAnswers {
    pub(super) fn new() -> Self {
        Self { since: Instant::now(), snapshot: None, built_in_types: Types::default() }
    }

    /// A commit reaches the log before others can see it, so the catalog may yet lack its DDL.
    pub(super) async fn until_visible(
        &mut self,
        shared: &Mutex<Connection>,
        xid: u32,
    ) -> Result<()> {
        if self.since.elapsed() > LIFETIME {
            *self = Self::new();
        }
        let mut attempts = 0;
        while !self.snapshot.as_ref().is_some_and(|it| it.has_ended(xid)) {
            if attempts > 0 {
                tokio::time::sleep(QUICK_RETRY.delay(attempts)).await;
            }
            attempts += 1;
            self.snapshot = Some(PgSnapshot::now(&mut *shared.lock().await).await?);
        }
        Ok(())
    }
}
