//! Gets the client into a training job that knows nothing of it.

pub mod client;
pub mod companion;
pub mod supervisor;
pub mod witness;

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;

#[derive(clap::Args, Clone, Debug, PartialEq)]
#[group(id = "launch_options")]
#[command(next_help_heading = "Unchanged training images")]
pub struct Options {
    /// Write the Python client into this folder first, so that PYTHONPATH=DIR instruments a training script
    #[arg(long, value_name = "DIR")]
    pub install_client: Option<PathBuf>,
}

/// Call it before the socket is bound: a pod's trainer may take the socket as the sign that the client is there.
pub fn start(options: &Options) -> anyhow::Result<()> {
    options.install_client.as_deref().map_or(Ok(()), client::install)
}

/// A line on the standard error that mfud shares with the command. Unlike `eprintln!`, it survives a closed pipe.
pub fn say(message: impl Display) {
    _ = std::io::stderr().write_all(format!("mfud: {message}\n").as_bytes());
}
