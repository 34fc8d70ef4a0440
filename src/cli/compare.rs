//! `mfud compare`: runs side by side.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;

use crate::report::Reader;
use crate::report::compare::{Comparison, Metric};
use crate::text;

/// Put runs side by side, with what differs in their settings; each is measured against the first
#[derive(clap::Args)]
pub struct Args {
    /// Journals or training logs, or one folder that holds several runs; a job's nodes go under one folder
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,

    /// Exit with 1 if the last run is this far under the first, as 5% or 0.05
    #[arg(long, value_name = "SHARE", value_parser = text::units::parse_share)]
    fail_below: Option<f64>,

    /// What --fail-below judges [default: MFU where both runs have one, else throughput]
    #[arg(long, requires = "fail_below")]
    metric: Option<Metric>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    reader: Reader,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (mut runs, mut warnings) = (Vec::new(), Vec::new());
    for (path, report) in args.paths.iter().zip(args.reader.read_each(&args.paths)?) {
        let (path, count) = (path.display().to_string(), report.runs.len());
        ensure!(count > 0, "{path}: the journal holds no run");
        ensure!(
            count == 1 || args.paths.len() == 1 || args.fail_below.is_none(),
            "{path} holds {count} runs, and --fail-below needs one of each path: give --run, or that run's own folder"
        );
        runs.extend(report.runs.into_iter().map(|run| (path.clone(), run)));
        warnings.extend(report.warnings);
    }
    ensure!(runs.len() > 1, "there is only one run here: give another journal or log to compare it with");
    warnings.dedup();
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));

    let mut comparison = Comparison::of(&runs, warnings);
    let passed = args.fail_below.map_or(Ok(true), |limit| comparison.check(limit, args.metric))?;
    if args.json {
        println!("{}", serde_json::to_string_pretty(&comparison)?);
    } else {
        print!("{comparison}");
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
