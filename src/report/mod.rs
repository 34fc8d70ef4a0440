//! Summaries of runs, from journals and training logs, through the same ledger as the daemon's.
//!
//! Each ledger of a replay gives a [`part::Part`] of every run that it saw. Parts are grouped into a [`job::Job`], and
//! that adds up to a [`Run`].

pub mod compare;
mod endings;
mod estimate;
mod job;
mod part;
pub mod profile;
pub mod profiled;
mod regressions;
mod run;
mod setup;
mod source;
#[cfg(test)]
mod tests;
pub mod text;
mod windows;

pub use part::Collector;
pub use run::{Run, State};
pub use setup::{Detail, setup};
pub use source::Reader;
pub use windows::WindowSums;
