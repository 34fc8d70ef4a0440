//! Summaries of finished runs.
