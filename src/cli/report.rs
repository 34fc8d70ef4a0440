//! `mfud report`: journals and training logs, summarised.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};

use crate::page;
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

    /// Write the report as one HTML file that needs nothing else, or print that for -
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten)]
    reader: Reader,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let html_is_printed = args.html.as_deref() == Some(Path::new("-"));
    ensure!(!(html_is_printed && args.json), "--json and `--html -` would both print: give --html a file");
    let report = args.reader.read(&args.paths)?;
    report.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    if let Some(path) = &args.html
        && !html_is_printed
    {
        write_page(path, &page::document(&report.runs))
            .with_context(|| format!("--html: cannot write {}", path.display()))?;
    }
    let mut out = BufWriter::new(std::io::stdout().lock());
    if html_is_printed {
        write!(out, "{}", page::document(&report.runs))?;
    } else if args.json {
        serde_json::to_writer_pretty(&mut out, &report)?;
        writeln!(out)?;
    } else if report.runs.is_empty() {
        writeln!(out, "The journal holds no run.")?;
    } else {
        write!(out, "{}", report.runs.iter().map(text::describe).collect::<Vec<_>>().join("\n\n"))?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// `mfud report --html *.log` names a log as the page, which must not cost the user that log.
pub fn write_page(path: &Path, page: &str) -> anyhow::Result<()> {
    let is_page = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("html") || it.eq_ignore_ascii_case("htm"));
    let holds_data = path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
    ensure!(is_page || !holds_data, "it exists, and only a file whose name ends in .html is replaced");
    Ok(std::fs::write(path, page)?)
}
