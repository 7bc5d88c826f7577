//! The model and the pipeline's guarantees, with fake parts to inject faults.

mod delivery;
mod exactly_once;
mod fakes;
mod filter;
mod model;
mod offsets;
mod recovery;
mod serde_rows;
mod simulation;
mod snapshots;
mod stream;
mod transforms;
