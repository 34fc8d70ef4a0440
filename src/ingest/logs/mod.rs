//! Training logs as a source of reports.

use crate::daemon::{Context, Service};

#[derive(clap::Args, Clone, Debug, PartialEq)]
#[group(id = "logs")]
#[command(next_help_heading = "Training logs")]
pub struct Options {}

pub fn start(_: &Context) -> anyhow::Result<Option<Service>> {
    Ok(None)
}
