//! The Kafka source, on a real broker.

mod canal;
mod cascades;
mod continuity;
mod library;
mod order;
mod round_trip;
mod scale_out;
mod shapes;
mod source;

cdc_testkit::pipeline_process!();
