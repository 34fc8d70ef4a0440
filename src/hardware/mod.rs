//! Counters of accelerators and disks.
//!
//! Each source runs on a thread of its own, because any of them can hang, and posts what it reads on the [`Board`].
//! The accelerators' sources fill in the same [`Reading`], so the ledger treats all vendors alike. Only
//! `mfud doctor` and the metrics of a vendor's own counters tell them apart.

mod amdgpu;
mod board;
mod disk;
mod neuron;
mod nvml;
mod problem;
mod reading;
mod sampler;

use std::path::PathBuf;
use std::time::Duration;

pub use board::{Board, Health, Snapshot, Source};
pub use problem::Problem;
pub use reading::{ByLabel, Means, Reading};
pub use sampler::Samplers;

pub const SYSFS: &str = "/sys";

#[derive(clap::Args, Clone, Debug, PartialEq)]
#[group(id = "hardware")]
#[command(next_help_heading = "Hardware")]
pub struct Options {
    /// How often to read the devices' counters
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_period)]
    pub sample_every: Duration,

    /// Run this program as neuron-monitor [default: neuron-monitor itself, where a Neuron device exists]
    #[arg(long, value_name = "PROGRAM")]
    pub neuron_monitor: Option<PathBuf>,

    /// Export the free space of this folder; may be repeated [default: the Neuron compile cache, where it exists]
    #[arg(long, value_name = "FOLDER")]
    pub watch_disk: Vec<PathBuf>,

    /// Where the node's sysfs is mounted, from which AMD's GPUs are read
    #[arg(long, value_name = "FOLDER", default_value = SYSFS)]
    pub sysfs: PathBuf,

    /// The demo posts readings of its own, so no real device is read.
    #[arg(skip)]
    pub simulated: bool,
}

impl Options {
    /// For a command that looks at the devices once.
    pub fn for_survey(neuron_monitor: Option<PathBuf>, sysfs: PathBuf) -> Self {
        Self { sample_every: Duration::from_secs(1), neuron_monitor, watch_disk: Vec::new(), sysfs, simulated: false }
    }
}

fn parse_period(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
    let period = humantime::parse_duration(text).ok().filter(|period| allowed.contains(period));
    period.ok_or_else(|| "give a duration from 10ms to 1h, as in 2s".into())
}
