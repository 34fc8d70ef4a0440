//! `mfud install-client`: the Python client, for an image that has none.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::daemon::client;

/// Write the Python client into a folder, so that PYTHONPATH=DIR instruments an unchanged training script
#[derive(clap::Args)]
pub struct Args {
    /// A folder that the trainer can read, such as a volume that its pod shares; made if missing
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    client::install(&args.folder)?;
    Ok(ExitCode::SUCCESS)
}
