//! The formats. Only the tests in `servers` need any.

mod reading;
mod servers;
mod writing;
