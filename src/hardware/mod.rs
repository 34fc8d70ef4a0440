//! Device counters.

use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args, Clone, Debug, PartialEq)]
#[group(id = "hardware")]
#[command(next_help_heading = "Hardware")]
pub struct Options {
    /// How often to read the devices' counters
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = humantime::parse_duration)]
    pub sample_every: Duration,

    /// Run this program as neuron-monitor [default: neuron-monitor itself, where a Neuron device exists]
    #[arg(long, value_name = "PROGRAM")]
    pub neuron_monitor: Option<PathBuf>,

    /// Export the free space of this folder; may be repeated [default: the Neuron compile cache, where it exists]
    #[arg(long, value_name = "FOLDER")]
    pub watch_disk: Vec<PathBuf>,
}

/// The latest readings and the health of their sources, shared with the sampler threads.
#[derive(Clone, Default)]
pub struct Board {}

impl Board {
    /// Never waits for a driver.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::default()
    }
}

#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Snapshot {}
