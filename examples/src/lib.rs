//! The programs are in `src/bin`. This library has the sinks that two of them use, and compiles the
//! manual's examples as tests.

pub mod sqlite;
pub mod sqlite_mirror;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/extending.md")]
struct Extending;

#[cfg(doctest)]
#[doc = include_str!("../../docs/applications.md")]
struct Applications;

#[cfg(doctest)]
#[doc = include_str!("../../docs/credentials.md")]
struct Credentials;

#[cfg(doctest)]
#[doc = include_str!("../../docs/outbox.md")]
struct Outbox;

#[cfg(doctest)]
#[doc = include_str!("../../docs/sources-and-transforms.md")]
struct SourcesAndTransforms;
