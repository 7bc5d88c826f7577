//! From one host to a running stream.

use cdc_core::{Result, SourceContext};

use crate::{
    binlog::Dump,
    check,
    client::{Options, QueryClient},
    continuity,
    cursor::{Cursor, FORMAT},
    schema::{Catalog, Prefetch, Selection, Tracker, visible_tables},
    seek::{FirstStart, first_cursor},
    server::{Head, Settings},
};

/// How often a first start reads the definitions again, if DDL ran while it read them.
const ATTEMPTS: usize = 4;

pub(crate) struct Started<'a> {
    pub(crate) tracker: Tracker<'a>,
    pub(crate) cursor: Cursor,
    pub(crate) dump: Dump,
    pub(crate) head: Head,
}

pub(crate) async fn start<'a>(
    cx: &'a SourceContext,
    options: Options,
    selection: &'a Selection,
    first: &FirstStart,
    server_id: u32,
) -> Result<Started<'a>> {
    let mut client = QueryClient::new(options);
    let settings = Settings::read(client.connection().await?).await?;
    client.options.pinned_server = Some(settings.identity().into());
    let stored = cx.resume_from().map(|saved| Catalog::from_stored(saved.schemas()));
    let stored = stored.transpose()?.unwrap_or_default();
    let prefetch = match cx.until_caught_up() && !selection.is_observer {
        true => Prefetch::start(&client.options, &stored),
        false => Prefetch::default(),
    };
    // A new task waits for this one to yield, and the server can answer before that.
    tokio::task::yield_now().await;
    check::require_row_log(client.connection().await?, &settings).await?;
    if cx.resume_from().is_none() {
        continuity::wait_past_creation_second(&mut client, &settings).await?;
    }
    let mut tracker = Tracker::new(client, settings, selection, cx.warnings()).await?;
    (tracker.catalog, tracker.prefetch) = (stored, prefetch);

    let mut attempt = 0;
    let (cursor, head) = loop {
        let Tracker { client, settings, filter, catalog, .. } = &mut tracker;
        let head = Head::read(client.connection().await?, settings).await?;
        let visible = visible_tables(client.connection().await?, settings).await?;
        check::require_logged_tables(&head, filter, &visible)?;
        let cursor = match cx.resume_from() {
            Some(saved) => {
                continuity::resume(client, settings, &head, FORMAT.read(saved.cursor())?).await?
            }
            None => {
                *catalog = Catalog::default();
                first_cursor(first, client, settings, &head).await?
            }
        };
        attempt += 1;
        let may_move =
            cx.resume_from().is_none() && matches!(first, FirstStart::Head) && attempt < ATTEMPTS;
        if tracker.load_new_tables(&visible, &cursor).await? || !may_move {
            break (cursor, head);
        }
    };
    tracker.load_foreign_keys(&cursor).await?;
    // A restored copy can have the same id, so the address counts too.
    cx.identify(&format!(
        "{} (server {})",
        tracker.client.options.name(),
        tracker.settings.identity()
    ));
    let mut dump = Dump::follow(&mut tracker.client, cursor.start(), server_id).await?;
    dump.continue_from(&cursor.at);
    Ok(Started { tracker, cursor, dump, head })
}
