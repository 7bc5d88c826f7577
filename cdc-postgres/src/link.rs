//! The replication stream. A task of its own reports to the server, however long the reader stalls.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use cdc_core::{Error, ErrorKind, Result, source::DurablePositions};
use cdc_net::malformed;
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    task::AbortHandle,
    time::MissedTickBehavior,
};

use crate::{
    client::{Connection, Inbox, Outbox, code, error_code, identifier, literal, server_error},
    cursor::{Cursor, FORMAT, Lsn},
    names::lost,
    pace::Pace,
    pgoutput::{EPOCH_MICROS, sent_at},
};

/// The server's functions that report a publication as missing at a place in the log. Recovery from
/// a lost log drops the slot, so a SQLSTATE is not proof enough: a standby that is down has the same.
const PUBLICATION_ROUTINES: [&str; 3] =
    ["get_publication_oid", "GetPublicationByName", "LoadPublications"];
/// Those that refuse a slot, whether or not it is lost. The next connect asks the catalog which.
const SLOT_ROUTINES: [&str; 4] =
    ["ReplicationSlotAcquire", "StartLogicalReplication", "CreateDecodingContext", "xlog_decode"];
const QUIET_PERIOD: Duration = Duration::from_secs(60);

pub(crate) struct Link {
    inbox: OwnedMutexGuard<Inbox>,
    reporter: AbortHandle,
    /// Over a long link, pauses only keep the receive buffer from growing.
    is_nearby: bool,
    pace: Pace,
    opened: Instant,
    asides: Asides,
}

impl Link {
    pub(crate) async fn open(
        mut connection: Connection,
        cursor: &Cursor,
        publications: &[String],
        durable: DurablePositions,
        read_timeout: Duration,
    ) -> Result<Self> {
        let publications: Vec<_> = publications.iter().map(|name| identifier(name)).collect();
        let command = format!(
            "START_REPLICATION SLOT {} LOGICAL {} (proto_version '1', publication_names {})",
            identifier(&cursor.slot),
            cursor.lsn,
            literal(&publications.join(","))
        );
        connection.submit(&command).await?;
        let mut asides = Asides::default();
        loop {
            match connection.inbox.next().await? {
                (b'W', _) => break,
                (tag, body) => asides.handle(tag, body)?,
            }
        }
        let shared = Arc::new(Mutex::new(connection.inbox));
        let inbox = shared.clone().lock_owned().await;
        let interval = (read_timeout / 4).max(Duration::from_millis(1));
        let reporter = tokio::spawn(report(connection.outbox, shared, durable, interval));
        Ok(Self {
            inbox,
            reporter: reporter.abort_handle(),
            is_nearby: connection.is_nearby,
            pace: Pace::new(),
            opened: Instant::now(),
            asides,
        })
    }

    /// Closes the connection at once. Without this it stays until the last position is confirmed.
    pub(crate) fn cutter(&self) -> AbortHandle {
        self.reporter.clone()
    }

    /// Moves to the next message of the stream, if that has been received.
    #[inline]
    pub(crate) fn advance(&mut self) -> Result<bool> {
        while self.inbox.advance()? {
            match self.inbox.current() {
                (b'd', body) => {
                    sent_at(body).into_iter().for_each(|at| self.pace.saw(at));
                    return Ok(true);
                }
                (tag, body) => self.asides.handle(tag, body)?,
            }
        }
        Ok(false)
    }

    #[inline]
    pub(crate) fn current(&self) -> &[u8] {
        self.inbox.current().1
    }

    /// Takes in whatever has arrived, and returns whether anything had. A pause is worth its delay
    /// only to a reader that `is_behind` anyway.
    pub(crate) async fn poll(&mut self, is_behind: bool) -> Result<bool> {
        if is_behind
            && self.is_nearby
            && let Some(micros) = self.pace.pause(self.opened.elapsed().as_micros() as i64)
        {
            tokio::time::sleep(Duration::from_micros(micros.unsigned_abs())).await;
        }
        self.inbox.try_receive()
    }

    /// Waits for more, until the deadline. It is cancel-safe.
    pub(crate) async fn wait(&mut self) -> Result<()> {
        self.inbox.receive().await
    }
}

/// Handles the messages that are not part of the stream.
#[derive(Default)]
struct Asides {
    /// A server that waits for a standby says so again each time that it wakes.
    last_logged: Option<(String, Instant)>,
}

impl Asides {
    #[cold]
    fn handle(&mut self, tag: u8, body: &[u8]) -> Result<()> {
        match tag {
            b'E' | b'N' => {}
            b'S' => return Ok(()),
            b'c' | b'C' => return Err(Error::transient("the server is shutting down")),
            _ => return Err(malformed("a message has no place in replication")),
        }
        let said = server_error(body);
        let routine = body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(b"R"));
        let is_from = |routines: &[&str]| {
            matches!(error_code(&said), Some(code::UNDEFINED_OBJECT | code::NOT_IN_STATE))
                && routines.iter().any(|name| routine == Some(name.as_bytes()))
        };
        match tag {
            // From 18 on, the server skips the changes of a missing publication with only a warning.
            _ if is_from(&PUBLICATION_ROUTINES) => Err(lost(said)),
            b'E' if is_from(&SLOT_ROUTINES) => Err(Error::transient(said)),
            b'E' if said.kind() == ErrorKind::Fatal && said.hint().is_none() => Err(said.with_hint(
                "if this comes again, the server cannot send this part of its log. Run `cdc remove` \
                 (PipelineBuilder::remove), after which every table is read again",
            )),
            b'E' => Err(said),
            _ => {
                self.log(said.to_string());
                Ok(())
            }
        }
    }

    fn log(&mut self, notice: String) {
        let is_repeat =
            |(last, at): &(String, Instant)| *last == notice && at.elapsed() < QUIET_PERIOD;
        if !self.last_logged.as_ref().is_some_and(is_repeat) {
            tracing::warn!("the server says: {notice}");
            self.last_logged = Some((notice, Instant::now()));
        }
    }
}

/// A failure here shows on the reader's side too.
async fn report(
    mut outbox: Outbox,
    inbox: Arc<Mutex<Inbox>>,
    mut durable: DurablePositions,
    interval: Duration,
) -> Result<()> {
    let (mut confirmed, mut ticks) = (Lsn::default(), tokio::time::interval(interval));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        // The answers keep the reader's deadline from passing on an idle server.
        let wants_answer = tokio::select! {
            // With the reader gone nothing watches for a shutdown, so the server must time out.
            _ = ticks.tick() => if inbox.try_lock().is_ok() { continue } else { true },
            saved = durable.next() => {
                let Some(saved) = saved else { break };
                confirmed = FORMAT.read::<Cursor>(saved.cursor())?.lsn;
                false
            }
        };
        let (lsn, clock) =
            (confirmed.0.to_be_bytes(), (unix_micros() - EPOCH_MICROS).to_be_bytes());
        outbox
            .send(b"d", &[&b"r"[..], &lsn, &lsn, &lsn, &clock, &[wants_answer.into()]].concat())
            .await?;
    }
    // Once the server hangs up, it has taken the last report and let go of the slot.
    outbox.send(b"X", &[]).await?;
    let mut inbox = inbox.lock().await;
    loop {
        inbox.next().await?;
    }
}

pub(crate) fn unix_micros() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}
