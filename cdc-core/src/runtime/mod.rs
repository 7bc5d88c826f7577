//! Runs a pipeline. One *attempt* runs these stages until it finishes or one of them fails, and the
//! supervisor then starts the next from the saved checkpoint, exactly as after a crash:
//!
//! ```text
//!            ┌──────────────────── one task ────────────────────┐
//! source ──► feed ──► view stage ──► router ──────► dispatcher ──► worker ──► saver
//!             ▲                      transforms,    versions,      one for
//!          chunk readers             routes         marks          each sink
//! ```
//!
//! Why nothing is lost: a checkpoint travels as a *mark*, in the same queue as the batches and
//! behind those that it covers. A worker acknowledges a mark only after a flush that came after it
//! has been confirmed, and the saver saves only the oldest of the workers' latest marks. No other
//! path leads to the store, so a failure can only leave the checkpoint further back.

mod admin;
mod attempt;
mod builder;
mod catch_up;
mod check;
mod chunk_readers;
mod delivery;
mod dispatcher;
mod feed;
mod handle;
mod intake;
mod lag;
mod monitor;
mod parts;
mod reload;
mod resume;
mod route;
mod router;
mod routes;
mod saver;
mod schema_tracker;
mod shared;
mod stages;
mod startup;
mod status;
mod status_json;
mod stream;
mod stream_receiver;
mod supervisor;
mod tables;
mod tasks;
mod transactions;
mod versions;
mod view_stage;
mod worker;

pub use self::{
    builder::PipelineBuilder,
    handle::Pipeline,
    reload::Reloader,
    route::Route,
    status::{State, Status},
    stream::ChangeStream,
    tables::{TableState, TableStatus},
    transactions::{TransactionStream, WholeTransaction},
};
pub(crate) use self::{
    handle::patterns,
    monitor::{OwnerReport, SILENCE},
};
