//! mfud, a per-node sidecar that computes Model FLOPs Utilization.
//!
//! The command is the product: nothing in this library is a public API.

mod cli;
mod config;
mod daemon;
mod demo;
mod export;
#[doc(hidden)]
pub mod fuzzing;
mod hardware;
mod hub;
mod journal;
mod json;
mod launch;
mod ledger;
mod logs;
mod model;
mod model_source;
mod page;
mod peak;
mod protocol;
mod report;
mod socket;
mod text;
mod web;

#[doc(hidden)]
pub use cli::main;
