//! Windows to Weights & Biases.

use crate::daemon::{Context, Service};

#[derive(clap::Args, Clone, Debug, PartialEq)]
#[group(id = "wandb")]
#[command(next_help_heading = "Weights & Biases")]
pub struct Options {}

pub fn start(_: &Context) -> anyhow::Result<Option<Service>> {
    Ok(None)
}
