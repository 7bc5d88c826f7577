//! From one host to a running stream.

use cdc_core::{Result, SourceContext};

use crate::{
    binlog::Dump,
    check,
    client::{Line, Options},
    continuity,
    cursor::{Cursor, FORMAT},
    schema::{Catalog, Selection, Tracker, visible_tables},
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
    let mut line = Line::new(options);
    let settings = Settings::read(line.open().await?).await?;
    line.options.pinned_server = Some(settings.identity().into());
    check::require_row_log(line.open().await?, &settings).await?;
    if cx.resume_from().is_none() {
        continuity::outwait_creation(&mut line, &settings).await?;
    }
    let mut tracker = Tracker::new(line, settings, selection, cx.warnings()).await?;

    let mut attempt = 0;
    let (cursor, head) = loop {
        let Tracker { line, settings, filter, catalog, .. } = &mut tracker;
        let head = Head::read(line.open().await?, settings).await?;
        let visible = visible_tables(line.open().await?, settings).await?;
        check::require_logged_tables(line.open().await?, &head, filter, &visible).await?;
        let cursor;
        (cursor, *catalog) = match cx.resume_from() {
            Some(saved) => (
                continuity::resume(line, settings, &head, FORMAT.read(saved.cursor())?).await?,
                Catalog::from_stored(saved.schemas())?,
            ),
            None => (first_cursor(first, line, settings, &head).await?, Catalog::default()),
        };
        attempt += 1;
        let may_move =
            cx.resume_from().is_none() && matches!(first, FirstStart::Head) && attempt < ATTEMPTS;
        if tracker.admit_tables(&visible, &cursor).await? || !may_move {
            break (cursor, head);
        }
    };
    tracker.line.close().await;
    let mut dump = Dump::open(&tracker.line.options, cursor.start(), Some(server_id)).await?;
    dump.continue_from(&cursor.at);
    Ok(Started { tracker, cursor, dump, head })
}
