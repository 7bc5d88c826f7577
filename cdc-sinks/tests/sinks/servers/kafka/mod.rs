//! The Kafka sink.

mod exactly_once;
mod sink;
