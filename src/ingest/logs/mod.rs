//! Training logs as a source of reports.

mod job;

use std::io::Read;
use std::path::PathBuf;

pub use job::JobOptions;

use crate::daemon::{Context, Service};
use crate::ledger::{Input, Settings};
use crate::protocol::Rejection;

#[derive(clap::Args, Clone, Debug, PartialEq)]
#[group(id = "logs")]
#[command(next_help_heading = "Training logs")]
pub struct Options {
    /// Follow this training log, which describes a whole job
    #[arg(long, value_name = "LOG")]
    pub follow: Option<PathBuf>,

    #[command(flatten)]
    pub job: JobOptions,
}

pub fn start(_: &Context) -> anyhow::Result<Option<Service>> {
    Ok(None)
}

/// Reads a whole log, passing each ledger input with its time to `each`.
pub fn replay(
    _log: impl Read,
    _name: &str,
    _job: &JobOptions,
    _settings: &Settings,
    _each: &mut dyn FnMut(f64, Input) -> Result<(), Rejection>,
) -> anyhow::Result<()> {
    anyhow::bail!("the log has no line of a known format")
}
