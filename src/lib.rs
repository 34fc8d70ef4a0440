//! mfud, a per-node sidecar that computes Model FLOPs Utilization.
//!
//! The command is the product: nothing in this library is a public API.

mod cli;
mod config;
mod daemon;
mod demo;
mod export;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
mod finding;
#[doc(hidden)]
pub mod fuzzing;
mod hardware;
mod hub;
mod journal;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
mod json;
mod launch;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
mod ledger;
mod logs;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
mod model;
mod model_source;
mod page;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
mod peak;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
mod protocol;
mod report;
mod socket;
mod text;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
mod trace;
mod web;

#[doc(hidden)]
pub use cli::main;
