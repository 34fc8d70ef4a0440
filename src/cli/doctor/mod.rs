//! `mfud doctor`: what this node offers, and how to get what is missing. It changes nothing.

mod devices;
mod endpoints;
mod environment;
mod finding;

use std::process::ExitCode;

use environment::Environment;
use finding::{Finding, Verdict};
use serde::Serialize;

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
    #[serde(rename = "setting")]
    environment: Environment,
    findings: Vec<Finding>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.flags.load()?;
    let peaks = PeakTable::with_custom(&config.peaks)?;
    let environment = Environment::detect();
    let mut findings = devices::examine(&Samplers::survey(&config.options.hardware, &peaks)?, &peaks, environment);
    findings.extend(endpoints::examine(&config, environment)?);

    let diagnosis = Diagnosis { version: env!("CARGO_PKG_VERSION"), environment, findings };
    if args.json {
        println!("{}", serde_json::to_string_pretty(&diagnosis)?);
    } else {
        println!("mfud {}, in {environment}\n", diagnosis.version);
        diagnosis.findings.iter().for_each(|finding| println!("{finding}"));
    }
    daemon::exit(diagnosis.findings.iter().any(|finding| finding.status == Verdict::Failed).into())
}
