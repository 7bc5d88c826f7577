//! ```text
//! write ─► appender ─► segment files ─► reader ─► worker ─► the wrapped sink
//! flush ─► a mark, and a sync          only as far as a synced mark
//! ```
//!
//! Why nothing is lost: a flush is confirmed only once a mark behind its batches is synced, and
//! opening cuts off only what follows the last whole mark, which the source sends again. The
//! delivered place moves only to a mark that the wrapped sink has confirmed, and a segment is
//! removed only once a place past it has been saved.

mod appender;
mod aside;
mod disk;
mod events;
mod ledger;
mod reader;
mod records;
mod sink;
mod status;
mod values;
mod worker;

pub use self::{
    sink::Spool,
    status::{SetAside, SpoolStatus},
};
