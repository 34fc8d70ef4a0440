//! `mfud doctor`: what this node offers, and how to get what is missing. It changes nothing.

mod devices;
mod endpoints;
mod finding;
mod setting;

use std::process::ExitCode;

use finding::{Finding, Status};
use serde::Serialize;
use setting::Setting;

use crate::config::Flags;
use crate::daemon;
use crate::hardware::Samplers;
use crate::peak::PeakTable;

/// Check drivers, devices, peaks, the socket and the sinks, as `serve` would find them with the same flags
///
/// Exits with 1 if something that is there does not work.
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    flags: Flags,
}

#[derive(Serialize)]
struct Diagnosis {
    version: &'static str,
    setting: Setting,
    findings: Vec<Finding>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.flags.load()?;
    let peaks = PeakTable::with_custom(&config.peaks)?;
    let setting = Setting::detect();
    let mut findings = devices::examine(&Samplers::survey(&config.options.hardware, &peaks)?, &peaks, setting);
    findings.extend(endpoints::examine(&config, setting)?);

    let diagnosis = Diagnosis { version: env!("CARGO_PKG_VERSION"), setting, findings };
    if args.json {
        println!("{}", serde_json::to_string_pretty(&diagnosis)?);
    } else {
        println!("mfud {}, in {setting}\n", diagnosis.version);
        diagnosis.findings.iter().for_each(|finding| println!("{finding}"));
    }
    daemon::exit(diagnosis.findings.iter().any(|finding| finding.status == Status::Failed).into())
}
