//! Keeps a member that the group may have dropped from writing to a mirror.
//!
//! Versions keep its late rows from replacing newer ones. But after a truncate there is no newer
//! row to lose to. So the sinks write only while this thread keeps extending their deadline. After a
//! freeze that deadline has passed before any thread can learn what the group did meanwhile.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Instant,
};

use cdc_core::offsets::LeaseDeadline;
use rdkafka::consumer::Consumer;

use crate::group::Group;

const CHECKS_PER_LEASE: u32 = 20;

/// Ends the deadline, and so has the pipeline start again, when in doubt. Returns then, or once the
/// sender of `stop` is gone.
pub(crate) fn watch(group: &Group, deadline: &LeaseDeadline, stop: Receiver<()>) {
    // The last heartbeat can be a third of the session's timeout old.
    let lease = group.session_timeout / 2;
    let mut until = Instant::now() + lease;
    loop {
        deadline.extend(until);
        if stop.recv_timeout(lease / CHECKS_PER_LEASE) != Err(RecvTimeoutError::Timeout) {
            break;
        }
        let now = Instant::now();
        if now >= until || group.consumer.assignment_lost() {
            break;
        }
        until = now + lease;
    }
    deadline.end();
}
