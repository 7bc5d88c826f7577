//! Lines of JSON, to a file or to standard output.

mod file;
mod lines;
mod stdout;

pub use self::{file::JsonlSink, stdout::StdoutSink};
