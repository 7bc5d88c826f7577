//! The programs are in `src/bin`. This library has a sink that one of them uses, and compiles the
//! manual's examples as tests.

pub mod sqlite;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/extending.md")]
struct Extending;
