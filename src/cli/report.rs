//! `mfud report`: journals and training logs, summarised.

use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use crate::report::{Reader, text};

/// Summarise journals or training logs: MFU, where the rest of the peak went, and regressions
#[derive(clap::Args)]
pub struct Args {
    /// A journal's folder or one of its files, a training log, or - for standard input; a job's nodes are merged
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,

    /// Print JSON, with every window
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    reader: Reader,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut out = BufWriter::new(std::io::stdout().lock());
    for report in args.reader.read([&args.paths[..]])? {
        report.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        if args.json {
            serde_json::to_writer_pretty(&mut out, &report)?;
            writeln!(out)?;
        } else if report.runs.is_empty() {
            writeln!(out, "The journal holds no run.")?;
        } else {
            write!(out, "{}", report.runs.iter().map(text::describe).collect::<Vec<_>>().join("\n\n"))?;
        }
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}
