//! Training logs as a source of reports.
//!
//! Bytes become `lines`, one of the `formats` finds entries in them, the `timeline` orders those into attempts, and
//! the `reporter` words them as the protocol's messages. The `reader` joins these pure stages, for `replay` to run over
//! a whole log and `follow` over a growing one.

mod connection;
mod entry;
mod facts;
mod follow;
mod formats;
mod interruption;
mod job;
mod lines;
mod order;
mod reader;
mod replay;
mod reporter;
mod tail;
#[cfg(test)]
mod tests;
mod timeline;

use std::path::PathBuf;

pub use job::JobOptions;
pub use replay::replay;

use crate::hub::{Hub, Service};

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

pub fn start(options: &Options, hub: &Hub) -> anyhow::Result<Option<Service>> {
    options.follow.as_deref().map(|path| follow::start(path, &options.job, hub)).transpose()
}
