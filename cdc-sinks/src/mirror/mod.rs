//! The engine of a *mirror*: a sink that keeps a table equal to its source.
//!
//! Implement [`Destination`] and [`Writer`] for a store, and give it to a pipeline in a
//! [`MirrorSink`]. The engine does the rest:
//!
//! - It reduces changes to upserts and deletes by key, and completes the rows that the log gives in part.
//! - It finds the rows that a foreign key has changed unlogged, and changes them too.
//! - It follows schema changes, in place or by a rebuild beside the table that is being served.
//! - It records each table's owner, and refuses other writers.
//! - It lets shards share one table, each under its own origin.
//! - It sweeps after a truncate or a snapshot, and has a lost table read again.
//! - It pauses a table that the store [refuses](cdc_core::Error::into_refusal), while the others go on.
//!
//! # Why a replay is safe
//!
//! Every row is stored with its change's version, and a replay has higher ones. So rows may be
//! written any number of times. DDL may not: a second swap undoes the first. So each mirror has a
//! [`Record`], which says what source column each of its columns holds and which schema change it
//! last took in. A schema change only relabels the record, once. The rest is the plan from that
//! record to the one that is wanted, which can stop anywhere and be made again.
//!
//! A snapshot is always requested before the DDL that needs it, so no crash can lose the request.

mod cascade;
mod catalog;
mod destination;
mod inspect;
mod naming;
mod owner;
mod pace;
mod partial;
mod places;
mod plan;
mod record;
mod rows;
mod sender;
mod session;
mod shard;
mod sink;
mod table;
mod writer;

#[cfg(feature = "elasticsearch")]
pub(crate) use self::owner::Owner;
#[cfg(feature = "clickhouse")]
pub(crate) use self::record::SIDE_PREFIX;
#[cfg(any(feature = "clickhouse", feature = "elasticsearch", feature = "postgres"))]
pub(crate) use self::sink::delegate_sink;
pub use self::{
    cascade::{FoundRow, Scalar},
    destination::{
        Destination, ExistingColumn, Found, Keyless, Location, Method, Prepared, Profile,
    },
    plan::Alteration,
    record::{Design, MirrorColumn, Record},
    shard::Origin,
    sink::MirrorSink,
    writer::{Cell, Delete, StoredRows, Upsert, Writer},
};
