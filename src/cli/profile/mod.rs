//! `mfud profile`: where a device's time went, from traces of PyTorch's profiler.

mod files;
mod gather;
mod live;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow, ensure};
use serde::Serialize;

use super::devices::peak_table;
use super::report::write_page;
use crate::trace::kernels::{Changes, Options, Profile};
use crate::{page, report};

/// Say where a GPU's time goes and what to fix, from a trace of a live run or from files of PyTorch's profiler
#[derive(clap::Args)]
pub struct Args {
    /// A trace, plain or gzipped, a folder with one for each rank, or - for standard input [default: trace a live run]
    #[arg(value_name = "FILE")]
    paths: Vec<PathBuf>,

    /// The time of a step without the profiler, such as 0.09 or 90ms; without it, idle time is overstated
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    step_seconds: Option<f64>,

    /// How many steps a trace holds [default: as its annotations say; of a live run 3, or fewer if they are long]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    steps: Option<u32>,

    /// An earlier trace, or a folder of them, to say what changed since
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,

    /// The same as --step-seconds, for the baseline
    #[arg(long, value_name = "SECONDS", value_parser = seconds, requires = "baseline")]
    baseline_step_seconds: Option<f64>,

    /// The device whose peak the products are held against, such as h100-sxm [default: as the trace names it]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,

    /// A config file whose [[peaks]] entries add or amend devices
    #[arg(long, env = "MFUD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Write one HTML file with a picture of the step, or print that for -
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten)]
    live: live::Live,
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = text.parse().ok().or_else(|| Some(humantime::parse_duration(text).ok()?.as_secs_f64()));
    seconds.filter(|seconds| (1e-6..=1e6).contains(seconds)).ok_or("expected a step's time, such as 0.09 or 90ms")
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    ensure!(!(args.prints_html() && args.json), "--json and `--html -` would both print: give --html a file");
    if args.paths.is_empty() {
        live::run(&args)?;
    } else {
        args.show(&args.read(&args.paths, args.step_seconds)?)?;
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(Serialize)]
struct Output<'a> {
    #[serde(flatten)]
    profile: &'a Profile,
    #[serde(skip_serializing_if = "Option::is_none")]
    changes: Option<&'a Changes>,
}

impl Args {
    fn prints_html(&self) -> bool {
        self.html.as_deref() == Some(Path::new("-"))
    }

    fn read(&self, paths: &[PathBuf], step_seconds: Option<f64>) -> anyhow::Result<Profile> {
        let peaks = peak_table(self.config.as_deref())?;
        let device = self.device.as_deref().map(|name| peaks.require(name)).transpose()?;
        let (device, peak) = (device.map(|it| it.name.as_str()), &|name: &str, it: &str| peaks.flops(name, it));
        files::profile(paths, &Options { step_seconds, steps: self.steps, device, peak })
    }

    /// Prints and writes a profile as the flags ask, beside the baseline if there is one.
    fn show(&self, profile: &Profile) -> anyhow::Result<()> {
        let compare = |path: &PathBuf| {
            let baseline = self.read(std::slice::from_ref(path), self.baseline_step_seconds)?;
            Changes::between(&baseline, profile).map_err(|reason| anyhow!(reason))
        };
        let changes = self.baseline.as_ref().map(compare).transpose().context("--baseline")?;
        let changes = changes.as_ref();
        if let Some(path) = self.html.as_ref().filter(|_| !self.prints_html()) {
            write_page(path, &page::profile::document(profile, changes))
                .with_context(|| format!("--html: cannot write {}", path.display()))?;
        }
        let text = match self.json {
            _ if self.prints_html() => page::profile::document(profile, changes),
            true => serde_json::to_string_pretty(&Output { profile, changes })? + "\n",
            false => report::profile::describe(profile, changes),
        };
        Ok(std::io::stdout().write_all(text.as_bytes())?)
    }
}
