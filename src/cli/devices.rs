//! `mfud devices`.

use std::path::Path;
use std::process::ExitCode;

use crate::peak::PeakTable;

/// The built-in devices, with those of the config file.
pub fn peak_table(_config: Option<&Path>) -> anyhow::Result<PeakTable> {
    Ok(PeakTable::builtin())
}

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("not built yet")
}
