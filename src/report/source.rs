//! Reads what a path holds: a journal's folder, one of its files, or a training log.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::Serialize;

use super::part::Collector;
use super::run::Run;
use crate::journal::{self, Overrides, Player, Replay, Segment};
use crate::ledger::{Input, Settings};
use crate::logs::{self, JobOptions};
use crate::text::{Printable, closest};
use crate::{model_source, protocol, text};

/// As JSON, this is the answer of `mfud report`.
#[derive(Serialize)]
pub struct Report {
    pub runs: Vec<Run>,
    pub warnings: Vec<String>,
}

/// The flags that `report` and `compare` share.
#[derive(clap::Args)]
#[group(id = "reader")]
pub struct Reader {
    /// The model of a log, and of a journal's ranks that named none: a config file, a folder, a preset or a Hub id
    #[arg(long)]
    model: Option<String>,

    /// The peak of one device, for a log, and for a journal's ranks that declared none
    #[arg(long, value_name = "TFLOPS", value_parser = protocol::limits::parse_tflops)]
    peak_tflops: Option<f64>,

    /// The MFU that runs should have reached, as 40% or 0.4, in place of a learnt baseline
    #[arg(long, value_name = "MFU", value_parser = text::units::parse_share)]
    expect_mfu: Option<f64>,

    #[command(flatten, next_help_heading = "Training logs (--run also picks a run out of a journal)")]
    job: JobOptions,
}

enum Source {
    Segments(Vec<Segment>),
    /// A journal that cannot be opened twice, such as a pipe.
    Journal(Box<dyn BufRead>),
    Log(Box<dyn BufRead>),
}

impl Reader {
    /// One report of all the paths, in which the journals of a job's nodes are merged.
    pub fn read(&self, paths: &[PathBuf]) -> anyhow::Result<Report> {
        let mut report = self.read_group(paths, &self.overrides()?)?;
        report.warnings.extend(self.idle_flags(&report.runs.iter().collect::<Vec<_>>()));
        Ok(report)
    }

    /// A report of each path.
    pub fn read_each(&self, paths: &[PathBuf]) -> anyhow::Result<Vec<Report>> {
        let overrides = self.overrides()?;
        let reports = paths.chunks(1).map(|path| self.read_group(path, &overrides));
        let mut reports = reports.collect::<anyhow::Result<Vec<_>>>()?;
        let idle = self.idle_flags(&reports.iter().flat_map(|report| &report.runs).collect::<Vec<_>>());
        if let Some(last) = reports.last_mut() {
            last.warnings.extend(idle);
        }
        Ok(reports)
    }

    fn overrides(&self) -> anyhow::Result<Overrides> {
        let model = self.model.as_deref().map(model_source::load).transpose().context("--model")?;
        Ok(Overrides { model, peak_tflops: self.peak_tflops, expect_mfu: self.expect_mfu })
    }

    fn read_group(&self, paths: &[PathBuf], overrides: &Overrides) -> anyhow::Result<Report> {
        let mut collector = Collector::only(self.job.run.clone());
        let (mut segments, mut streams, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
        for path in paths {
            let name = path.display().to_string();
            match Source::open(path).with_context(|| name.clone())? {
                Source::Segments(found) => segments.extend(found),
                Source::Journal(stream) => streams.push((stream, name)),
                Source::Log(log) => warnings.extend(self.read_log(log, path, overrides, &mut collector).context(name)?),
            }
        }
        let mut replay = Replay::new(overrides.clone(), &mut collector);
        replay.read_segments(segments)?;
        streams.into_iter().try_for_each(|(stream, name)| replay.read(stream, &name))?;
        warnings.extend(replay.finish());

        if let Some(wanted) = &self.job.run
            && collector.parts.is_empty()
        {
            let known = || collector.passed_over.iter().map(String::as_str);
            let names = closest(wanted, known()).map_or_else(|| known().take(20).collect(), |name| vec![name]);
            bail!("--run: the journal has no run `{}`; try: {}", Printable(wanted), Printable(&names.join(", ")));
        }
        Ok(Report { runs: collector.into_runs(), warnings })
    }

    /// Returns the log's notes, as warnings that name it.
    fn read_log(
        &self,
        log: impl Read,
        path: &Path,
        overrides: &Overrides,
        to: &mut Collector,
    ) -> anyhow::Result<Vec<String>> {
        let name = if is_stdin(path) { "stdin".into() } else { path.file_stem().unwrap_or_default().to_string_lossy() };
        let settings = overrides.apply(Settings::default());
        let mut player = Player::default();
        player.play(0.0, &Input::Settings(Box::new(settings.clone())), to)?;
        let notes = logs::replay(log, &name, &self.job, &settings, &mut |time, input| player.play(time, &input, to))?;
        player.finish(None, to);
        let shown = if is_stdin(path) { name } else { path.to_string_lossy() };
        Ok(notes.iter().map(|note| Printable(&format!("{shown}: {note}")).to_string()).collect())
    }

    /// Flags that changed nothing, which a user would otherwise take to have been applied.
    fn idle_flags(&self, runs: &[&Run]) -> Vec<String> {
        let has_log = runs.iter().any(|run| run.started.is_none());
        let none = |used: fn(&Run) -> bool| !has_log && !runs.iter().copied().any(used);
        let warnings = [
            (self.model.is_some() && none(|run| run.info.flops_source == "daemon"))
                .then_some("--model gave no run its cost: a rank's own model or cost comes first"),
            (self.peak_tflops.is_some() && none(|run| run.info.peak_source == "daemon"))
                .then_some("--peak-tflops gave no run its peak: a peak that a rank declared comes first"),
            (!has_log && self.job != JobOptions { run: self.job.run.clone(), ..JobOptions::default() })
                .then_some("the flags of training logs do not apply to a journal, whose ranks described themselves"),
        ];
        warnings.into_iter().flatten().map(String::from).collect()
    }
}

impl Source {
    fn open(path: &Path) -> anyhow::Result<Source> {
        if !is_stdin(path) && path.is_dir() {
            let segments = Segment::under(path)?;
            ensure!(!segments.is_empty(), "this folder holds no journal; for a training log, name its file");
            return Ok(Source::Segments(segments));
        }
        let file: Box<dyn Read> = if is_stdin(path) { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut rest = BufReader::new(file);
        let first = journal::first_line(&mut rest)?;
        let is_journal = journal::is_header(&first);
        if is_journal && !is_stdin(path) && path.is_file() {
            return Ok(Source::Segments(Segment::open(path)?.into_iter().collect()));
        }
        let whole = Box::new(Cursor::new(first).chain(rest));
        Ok(if is_journal { Source::Journal(whole) } else { Source::Log(whole) })
    }
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}
