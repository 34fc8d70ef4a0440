//! A simulated job.
