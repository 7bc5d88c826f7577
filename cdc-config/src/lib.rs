//! The config as serde types, and the registry that turns them into a pipeline.
//!
//! ```no_run
//! # async fn run() -> cdc_core::Result<()> {
//! let text = r#"
//!     name = "shop"
//!     source.url = "mysql://cdc:${MYSQL_PASSWORD}@127.0.0.1:3306/shop"
//!     sinks = [{ type = "jsonl", path = "changes.jsonl" }]
//! "#;
//! cdc_config::Config::parse(text, "/var/lib/cdc")?.pipeline()?.spawn().join().await
//! # }
//! ```
//!
//! The keys are those of the `cdc` executable, whose manual has their defaults. An error names
//! its line and its key, and neither an error nor `Debug` shows a password.
//!
//! A [`Registry`] adds your own sources, sinks and transforms.
//!
//! For a format other than TOML, deserialize a [`Config`]. Deserialize its sections only as parts
//! of it, since it is what fills in `${NAME}`, reads `type` and refuses unknown keys.

mod config;
pub mod credentials;
mod de;
mod document;
mod error;
mod folder;
pub mod format;
mod metrics;
pub mod offsets;
mod pipeline;
mod registry;
mod reload;
mod schema;
pub mod sink;
pub mod source;
pub mod transform;
pub mod value;
mod variables;
pub mod view;

pub use crate::{
    config::Config,
    metrics::{ListenAddress, MetricsConfig},
    registry::{Context, CustomConfig, Registry},
};
