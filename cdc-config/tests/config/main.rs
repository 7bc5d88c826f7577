//! The config reader, as a library.

mod errors;
mod library;
mod manual;
mod registry;
