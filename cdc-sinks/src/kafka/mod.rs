//! Messages in Kafka. [`routing`] says where each goes, [`writer`] sends them, and [`offsets`] keeps
//! the checkpoint in the same transactions when the sink is exactly once.

mod cascade_plan;
mod offsets;
mod routing;
mod rules;
mod sink;
mod writer;

pub use self::sink::KafkaSink;
