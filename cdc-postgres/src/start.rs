//! From a connection to a running stream.

use cdc_core::{Error, Result, SourceContext, TableFilter};
use tokio::sync::Mutex;

use crate::{
    check,
    client::{Connection, Options, Purpose},
    cursor::{Cursor, FORMAT},
    decoder::Decoder,
    follow::Follower,
    link::Link,
    names::{Names, Origin},
    publication,
    schema::{Catalog, Definition, Evolution, Tracker},
    server::{self, Server},
    slot::{self, History, Slot},
    tables::Tables,
    watch::Watcher,
};

pub(crate) async fn run(
    cx: &SourceContext,
    options: &Options,
    names: &Names,
    filter: &TableFilter,
    tables: &Tables,
) -> Result<()> {
    let saved = cx.resume_from().map(|saved| FORMAT.read::<Cursor>(saved.cursor())).transpose()?;
    if saved.is_none() && !cx.is_first_run() && names.slot_origin == Origin::Given {
        return Err(Error::fatal(format!(
            "slot {} has lost its place, and is not this pipeline's to replace",
            names.slot
        ))
        .with_hint(
            "create it again and run `cdc remove`, after which every table is re-snapshotted",
        ));
    }
    let (server, mut connection) = Server::find(options).await?;
    let findings = check::setup(&mut connection, options, names, filter, saved.is_none()).await?;
    check::require(&findings)?;
    if cx.may_evict() {
        slot::evict(&mut connection, &names.slot).await?;
    }
    let mut replication = server.connect(Purpose::Replication).await?;
    publication::claim(&mut replication, names, options.read_timeout).await?;
    let history = History::read(&mut replication).await?;
    let slot = Slot::read(&mut connection, &names.slot).await?;

    tables.read_from(&server, &names.publications);
    let mut watcher = Watcher::new(cx, names, filter, tables);
    let (cursor, catalog) = match saved.zip(cx.resume_from()) {
        Some((mut cursor, position)) => {
            history.prove(&cursor)?;
            slot::prove(slot.as_ref(), names, &cursor)?;
            watcher.survey(&mut connection, false).await?;
            cursor.due.take_if(|(oid, new)| {
                new.as_ref().is_some_and(|new| !new.table.is_in(filter, *oid))
            });
            (cursor, Catalog::from_stored(position.schemas(), filter)?)
        }
        None => {
            let existing = slot.as_ref().map(Slot::usable).transpose()?;
            if names.publication_origin != Origin::Given {
                publication::tie_to(&mut replication, &server, names).await?;
                publication::create(&mut connection, names).await?;
            }
            watcher.survey(&mut connection, true).await?;
            // An existing slot has a backlog, which today's definitions may not describe.
            let oids: Vec<_> =
                watcher.stamps.borrow().keys().copied().filter(|_| existing.is_none()).collect();
            let catalog = first_catalog(&mut connection, &oids, names).await?;
            let lsn = match existing {
                Some(lsn) => lsn,
                None => slot::create(&mut replication, &mut connection, names).await?,
            };
            (Cursor::at(history.system.clone(), 0, String::new(), lsn), catalog)
        }
    };
    let cursor = Cursor { timeline: history.timeline, slot: names.slot.clone(), ..cursor };
    let finish = match cx.until_caught_up() {
        true => Some(server::head(&mut connection).await?),
        false => None,
    };

    let link =
        Link::open(replication, &cursor, &names.publications, cx.durable(), options.read_timeout)
            .await?;
    let cutter = link.cutter();
    let outcome = async {
        // Only now can nothing else move the slot.
        slot::prove(Slot::read(&mut connection, &names.slot).await?.as_ref(), names, &cursor)?;
        watcher.measure(&mut connection).await?;
        let (connection, surveyed) = (Mutex::new(connection), watcher.stamps.subscribe());
        let tracker = Tracker::new(
            catalog,
            &connection,
            &names.publications,
            filter,
            cx.warnings(),
            surveyed,
        );
        let follower =
            Follower::new(cx, Decoder::new(cursor, options.database.clone()), tracker, tables);
        tokio::select! {
            biased;
            Err(error) = watcher.run(&server, &connection) => Err(error),
            outcome = follower.run(link, finish) => outcome,
        }
    };
    outcome.await.inspect_err(|_| cutter.abort())
}

/// It is read before the slot is created, so that DDL in between is a change and not a surprise.
pub(crate) async fn first_catalog(
    connection: &mut Connection,
    oids: &[u32],
    names: &Names,
) -> Result<Catalog> {
    let (found, types) =
        Definition::load(connection, oids, &names.publications, None, None).await?;
    let table =
        |it: &Definition| (it.oid, Evolution::new(None, &it.relation(), Some(it), &types).table);
    Ok(Catalog::starting_with(found.iter().map(table)))
}
