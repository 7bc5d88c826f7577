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
    client::{Connection, MessageReader, MessageWriter, ServerError, code, identifier, literal},
    cursor::{Cursor, FORMAT, Lsn},
    names::lost_log,
    pace::Pacer,
    pgoutput::{EPOCH_MICROS, sent_at},
    wire::{backend, frontend},
};

/// The server's functions that report a publication as missing at a place in the log. Recovery from
/// a lost log drops the slot, so a SQLSTATE is not proof enough: a standby that is down has the same.
const PUBLICATION_ROUTINES: [&str; 3] =
    ["get_publication_oid", "GetPublicationByName", "LoadPublications"];
/// The functions that refuse a slot, whether or not it is lost. The next connection finds out from
/// the catalog.
const SLOT_ROUTINES: [&str; 4] =
    ["ReplicationSlotAcquire", "StartLogicalReplication", "CreateDecodingContext", "xlog_decode"];
const STANDBY_STATUS_UPDATE: &[u8] = b"r";
const QUIET_PERIOD: Duration = Duration::from_secs(60);

pub(crate) struct ReplicationStream {
    incoming: OwnedMutexGuard<MessageReader>,
    reporter: AbortHandle,
    /// Pacing is only for such a connection. On a slower one, pauses just keep the receive buffer
    /// from growing.
    is_low_latency: bool,
    pacer: Pacer,
    opened: Instant,
    control: ControlMessages,
}

impl ReplicationStream {
    pub(crate) async fn open(
        connection: Connection,
        cursor: &Cursor,
        publications: &[String],
        with_messages: bool,
        durable: DurablePositions,
        read_timeout: Duration,
    ) -> Result<Self> {
        let publications: Vec<_> = publications.iter().map(|name| identifier(name)).collect();
        let command = format!(
            "START_REPLICATION SLOT {} LOGICAL {} (proto_version '1', publication_names {}{})",
            identifier(&cursor.slot),
            cursor.lsn,
            literal(&publications.join(",")),
            if with_messages { ", messages 'true'" } else { "" }
        );
        let mut connection = connection.into_raw()?;
        connection.submit(&command).await?;
        let mut control = ControlMessages::default();
        loop {
            match connection.incoming.next().await? {
                (backend::COPY_BOTH_RESPONSE, _) => break,
                (tag, body) => control.handle(tag, body)?,
            }
        }
        let shared = Arc::new(Mutex::new(connection.incoming));
        let incoming = shared.clone().lock_owned().await;
        let interval = (read_timeout / 4).max(Duration::from_millis(1));
        let reporter = tokio::spawn(report(connection.outgoing, shared, durable, interval));
        Ok(Self {
            incoming,
            reporter: reporter.abort_handle(),
            is_low_latency: connection.is_low_latency,
            pacer: Pacer::new(),
            opened: Instant::now(),
            control,
        })
    }

    /// Aborting this closes the connection at once. Otherwise it stays open until the last position
    /// is confirmed.
    pub(crate) fn abort_handle(&self) -> AbortHandle {
        self.reporter.clone()
    }

    /// Moves to the next message of the stream, if that has been received.
    #[inline]
    pub(crate) fn advance(&mut self) -> Result<bool> {
        while self.incoming.advance()? {
            match self.incoming.current() {
                (backend::COPY_DATA, body) => {
                    sent_at(body).into_iter().for_each(|at| self.pacer.saw(at));
                    return Ok(true);
                }
                (tag, body) => self.control.handle(tag, body)?,
            }
        }
        Ok(false)
    }

    #[inline]
    pub(crate) fn current(&self) -> &[u8] {
        self.incoming.current().1
    }

    /// Reads whatever has arrived, and returns whether anything had. It may pause first, but only
    /// if the reader `is_behind`, when the delay costs nothing.
    pub(crate) async fn poll(&mut self, is_behind: bool) -> Result<bool> {
        if is_behind
            && self.is_low_latency
            && let Some(micros) = self.pacer.pause(self.opened.elapsed().as_micros() as i64)
        {
            tokio::time::sleep(Duration::from_micros(micros.unsigned_abs())).await;
        }
        self.incoming.try_receive()
    }

    /// Waits for more, until the deadline. It is cancel-safe.
    pub(crate) async fn wait(&mut self) -> Result<()> {
        self.incoming.receive().await
    }
}

/// Handles the messages that are not part of the stream.
#[derive(Default)]
struct ControlMessages {
    /// A server that waits for a standby says so again each time that it wakes.
    last_logged: Option<(String, Instant)>,
}

impl ControlMessages {
    #[cold]
    fn handle(&mut self, tag: u8, body: &[u8]) -> Result<()> {
        match tag {
            backend::ERROR_RESPONSE | backend::NOTICE_RESPONSE => {}
            backend::PARAMETER_STATUS => return Ok(()),
            backend::COPY_DONE | backend::COMMAND_COMPLETE => {
                return Err(Error::transient("the server is shutting down"));
            }
            _ => return Err(malformed("an unexpected message came during replication")),
        }
        let report = ServerError::parse(body);
        let is_from = |routines: &[&str]| {
            matches!(report.code(), code::UNDEFINED_OBJECT | code::NOT_IN_STATE)
                && routines.contains(&&*report.routine)
        };
        // From 18 on, the server skips the changes of a missing publication with only a warning.
        if is_from(&PUBLICATION_ROUTINES) {
            return Err(lost_log(report));
        }
        if tag == backend::NOTICE_RESPONSE {
            self.log(report.to_string());
            return Ok(());
        }
        if is_from(&SLOT_ROUTINES) {
            return Err(Error::transient(report));
        }
        let error = report.classify();
        if error.kind() == ErrorKind::Fatal && error.hint().is_none() {
            return Err(error.with_hint(
                "if this comes again, the server cannot send this part of its log. Run `cdc remove` \
                 (PipelineBuilder::remove), after which every table is read again",
            ));
        }
        Err(error)
    }

    fn log(&mut self, notice: String) {
        let is_repeat =
            |(last, at): &(String, Instant)| *last == notice && at.elapsed() < QUIET_PERIOD;
        if !self.last_logged.as_ref().is_some_and(is_repeat) {
            tracing::warn!("Postgres warns: {notice}");
            self.last_logged = Some((notice, Instant::now()));
        }
    }
}

/// Sends status updates with the last durable position. If it fails, the reader's side fails too.
async fn report(
    mut outgoing: MessageWriter,
    incoming: Arc<Mutex<MessageReader>>,
    mut durable: DurablePositions,
    interval: Duration,
) -> Result<()> {
    let mut confirmed = Lsn::default();
    let mut ticks = tokio::time::interval(interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        // The answers keep the reader's deadline from passing on an idle server.
        let wants_answer = tokio::select! {
            // With the reader gone nothing watches for a shutdown, so the server must time out.
            _ = ticks.tick() => if incoming.try_lock().is_ok() { continue } else { true },
            saved = durable.next() => {
                let Some(saved) = saved else { break };
                confirmed = FORMAT.read::<Cursor>(saved.cursor())?.lsn;
                false
            }
        };
        let lsn = confirmed.0.to_be_bytes();
        let clock = (unix_micros() - EPOCH_MICROS).to_be_bytes();
        outgoing
            .send(
                frontend::COPY_DATA,
                &[STANDBY_STATUS_UPDATE, &lsn, &lsn, &lsn, &clock, &[wants_answer.into()]].concat(),
            )
            .await?;
    }
    // Once the server hangs up, it has taken the last report and let go of the slot.
    outgoing.send(frontend::TERMINATE, &[]).await?;
    let mut incoming = incoming.lock().await;
    loop {
        incoming.next().await?;
    }
}

pub(crate) fn unix_micros() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}
