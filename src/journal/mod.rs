//! The accepted input, on disk.

use std::path::PathBuf;

use crate::daemon::{Context, Service};

#[derive(clap::Args, Clone, Debug, PartialEq)]
#[group(id = "journal_options")]
#[command(next_help_heading = "Journal")]
pub struct Options {
    /// Keep the accepted input in this folder, for `mfud report` and for baselines that outlast the daemon
    #[arg(long, value_name = "DIR")]
    pub journal: Option<PathBuf>,
}

pub fn start(_: &Context) -> anyhow::Result<Option<Service>> {
    Ok(None)
}
