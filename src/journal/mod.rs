//! The accepted input, on disk.

use crate::daemon::{Context, Service};

#[derive(clap::Args, Clone, Debug, PartialEq)]
#[group(id = "journal_options")]
#[command(next_help_heading = "Journal")]
pub struct Options {}
 
pub fn start(_: &Context) -> anyhow::Result<Option<Service>> {
    Ok(None)
}
