//! Runs side by side: what differs in their settings, and how each does against the first.

mod settings;
mod text;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::bail;
use serde::Serialize;
use serde_json::Value;

use super::estimate::Estimate;
use super::{Run, State};
use crate::finding::Finding;
use crate::ledger::{NoGoodput, StepParts};
use crate::text::Printable;

/// A run that is exactly at the limit fails, however the division rounds.
const ROUNDING: f64 = 1e-9;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Mfu,
    /// Tokens per second and device
    Throughput,
}

/// As JSON, this is the answer of `mfud compare`.
#[derive(Serialize)]
pub struct Comparison {
    runs: Vec<Entry>,
    /// Each setting that is not the same in all runs, with its value in each.
    differences: BTreeMap<String, Vec<Value>>,
    check: Option<Check>,
    warnings: Vec<String>,
}

/// A run's steady state, or all of it where it is too short for one. Ratios are to the first run.
#[derive(Serialize)]
struct Entry {
    path: String,
    run: Arc<str>,
    started: Option<f64>,
    state: State,
    windows: usize,
    mfu: Option<f64>,
    mfu_margin: Option<f64>,
    mfu_ratio: Option<f64>,
    mfu_ratio_margin: Option<f64>,
    tokens_per_second_per_device: Option<f64>,
    tokens_per_second_per_device_margin: Option<f64>,
    throughput_ratio: Option<f64>,
    throughput_ratio_margin: Option<f64>,
    step_seconds: Option<f64>,
    /// Of the whole run, like the findings.
    step_parts: Option<StepParts>,
    findings: Vec<Finding>,
    goodput: Option<f64>,
    effective_goodput: Option<f64>,
    goodput_unavailable: Option<NoGoodput>,
    peak_memory_bytes: Option<f64>,
    joules_per_token: Option<f64>,
    regressions: usize,
    notes: Vec<String>,
}

/// The verdict of `--fail-below` on the last run.
#[derive(Serialize)]
struct Check {
    metric: Metric,
    fail_below: f64,
    /// `None` only for a run that died before it had the figure.
    ratio: Option<f64>,
    margin: Option<f64>,
    died: bool,
    passed: bool,
}

impl Comparison {
    /// Takes each run with the path that it came from.
    pub fn of(runs: &[(String, Run)], warnings: Vec<String>) -> Comparison {
        let entries = runs.iter().map(|(path, run)| Entry::of(path, run, &runs[0].1)).collect();
        let differences = settings::differences(&runs.iter().map(|(_, run)| run).collect::<Vec<_>>());
        Comparison { runs: entries, differences, check: None, warnings }
    }

    /// Judges the last run against the first: by `metric`, else by MFU if both have one, else by throughput.
    pub fn check(&mut self, fail_below: f64, metric: Option<Metric>) -> anyhow::Result<bool> {
        let [first, .., last] = &self.runs[..] else { bail!("--fail-below needs two runs") };
        let metric = metric.unwrap_or(if last.mfu_ratio.is_some() { Metric::Mfu } else { Metric::Throughput });
        let (ratio, margin, base) = match metric {
            Metric::Mfu => (last.mfu_ratio, last.mfu_ratio_margin, first.mfu),
            Metric::Throughput => {
                (last.throughput_ratio, last.throughput_ratio_margin, first.tokens_per_second_per_device)
            }
        };
        let died = last.state == State::Lost;
        if ratio.is_none() && !died {
            let path = Printable(if base > Some(0.0) { &last.path } else { &first.path });
            bail!("--fail-below cannot judge: {path} has no {}; `mfud report` on it says why", metric.name());
        }
        let passed = !died && ratio > Some(1.0 - fail_below + ROUNDING);
        self.check = Some(Check { metric, fail_below, ratio, margin, died, passed });
        Ok(passed)
    }
}

impl Metric {
    fn name(self) -> &'static str {
        match self {
            Metric::Mfu => "MFU",
            Metric::Throughput => "throughput",
        }
    }
}

impl Entry {
    fn of(path: &str, run: &Run, first: &Run) -> Entry {
        let ([mfu, throughput], [base_mfu, base_throughput]) = (estimates(run), estimates(first));
        let ratio = |own: Estimate, base| {
            let ratio = own.over(base);
            // The first run is exactly itself, however much it scatters.
            if std::ptr::eq(run, first) { Estimate { margin: ratio.value.map(|_| 0.0), ..ratio } } else { ratio }
        };
        let (mfu_ratio, throughput_ratio) = (ratio(mfu, base_mfu), ratio(throughput, base_throughput));
        Entry {
            path: path.into(),
            run: run.run.clone(),
            started: run.started,
            state: run.state,
            windows: run.steady_state.windows,
            mfu: mfu.value,
            mfu_margin: mfu.margin,
            mfu_ratio: mfu_ratio.value,
            mfu_ratio_margin: mfu_ratio.margin,
            tokens_per_second_per_device: throughput.value,
            tokens_per_second_per_device_margin: throughput.margin,
            throughput_ratio: throughput_ratio.value,
            throughput_ratio_margin: throughput_ratio.margin,
            step_seconds: run.steady_state.step_seconds.or(run.figures.step_seconds),
            step_parts: run.figures.step_parts,
            findings: run.findings.clone(),
            goodput: run.figures.goodput,
            effective_goodput: run.effective_goodput,
            goodput_unavailable: run.figures.goodput_unavailable,
            peak_memory_bytes: run.hardware.peak_memory_bytes,
            joules_per_token: run.hardware.joules_per_token,
            regressions: run.regressions.len(),
            notes: run
                .notes
                .iter()
                .cloned()
                .chain(run.failure.iter().map(|failure| format!("It did not finish: {}.", failure.summary)))
                .chain(run.mfu_unavailable.iter().map(|why| format!("No MFU: {}.", why.detail)))
                .chain(run.figures.goodput_unavailable.map(|why| format!("No goodput: {}.", why.detail())))
                .collect(),
        }
    }
}

/// MFU and throughput.
fn estimates(run: &Run) -> [Estimate; 2] {
    let (steady, whole) = (&run.steady_state, &run.figures);
    [
        Estimate { value: steady.mfu.or(whole.mfu), margin: steady.mfu_margin },
        Estimate {
            value: steady.tokens_per_second_per_device.or(whole.tokens_per_second_per_device),
            margin: steady.tokens_per_second_per_device_margin,
        },
    ]
}
