//! Summaries of finished runs.

pub mod text;
