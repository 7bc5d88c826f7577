//! Compares mirrors with the source while both change.
//!
//! Two reads of a row never happen at the same moment, and reading again until they agree cannot
//! tell a wrong row from a busy one. So a second pipeline follows the log beside the owner, with the
//! same views and transforms, and writes nothing:
//!
//! 1. It takes a snapshot, and applies the log to that. So it knows every row at one place.
//! 2. From there on, a change only says that its row is *in flux*.
//! 3. It waits until the owner's checkpoint has passed that place, and reads the mirrors.
//! 4. It follows the log past whatever the mirrors can have held.
//!
//! A row that is not in flux was the same throughout the mirrors' read, so any difference is real.
//!
//! A mirror's order is not the source's, and a masked key cannot be looked up there. So both sides
//! are reduced to digests, which meet in a ledger on disk.

mod builder;
mod comparison;
mod entry;
mod ledger;
mod outcome;
mod owner;
mod recorder;
mod repairs;
mod run;
mod scan;
mod tally;

pub use self::outcome::{Difference, DifferenceKind, Verification};
