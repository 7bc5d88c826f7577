//! The model and the pipeline's guarantees, with fake parts to inject faults.

mod delivery;
mod errors;
mod exactly_once;
mod fakes;
mod filter;
mod layers;
mod model;
mod offsets;
mod recovery;
mod routes;
mod serde_rows;
mod shop;
mod simulation;
mod snapshots;
mod stopping;
mod stream;
mod transactions;
mod transforms;
