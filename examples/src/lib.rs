//! The programs are in `src/bin`. This library has a sink that one of them uses, and compiles the
//! README's example as a test.

pub mod sqlite;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
