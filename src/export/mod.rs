//! Where figures go. The catalog declares each metric once, and every exporter reads it.

pub mod catalog;
mod destination;
pub mod otlp;
pub mod prometheus;
pub mod wandb;
