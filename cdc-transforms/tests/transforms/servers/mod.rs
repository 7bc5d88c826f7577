//! Transforms and views on real servers.

mod config;
mod mirrors;
mod reload;
mod rules;
mod views;
