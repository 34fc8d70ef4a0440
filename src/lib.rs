//! mfud, a per-node sidecar that computes Model FLOPs Utilization.
//!
//! The command is the product: nothing in this library is a public API.
#![allow(dead_code)]

mod cli;
mod hardware;
mod json;
mod model;
mod model_source;
mod peak;
mod text;

#[doc(hidden)]
pub use cli::main;
