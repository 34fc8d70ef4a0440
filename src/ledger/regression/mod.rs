//! The regression detector: whether MFU has fallen, since when, and why.

mod baseline;
mod cause;
mod conditions;
mod spans;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};

use baseline::Baseline;
pub use cause::Cause;
use cause::Comparison;
use conditions::{Conditions, RankConditions};
use serde::{Deserialize, Serialize};
pub(super) use spans::OpenSpan;
use spans::{Gatherer, Span};
use strum::IntoEnumIterator;

use super::rank::Rank;
use super::statistics::{mean, median};
use super::window::{RankWindow, Window};
use crate::text::{grouped, percent};

/// Windows that a verdict rests on. All but one of them must be low, so that a few slow windows raise no alarm.
const EVIDENCE: usize = 5;
/// The usual circumstances are a running mean over about this many healthy windows.
const USUAL_WINDOWS: usize = 200;
const REGRESSIONS_KEPT: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Regression {
    /// The step that closed the first slow window, and when it did.
    pub step: u64,
    pub time: f64,
    pub cause: Cause,
    /// The rank to blame, if there is one.
    pub rank: Option<u32>,
    pub baseline: f64,
    pub mfu: f64,
    /// All of it in a sentence.
    pub summary: String,
    pub ended_step: Option<u64>,
    /// It ended because its level was taken as the new baseline, not because the run recovered.
    #[serde(default)]
    pub accepted: bool,
}

/// The settings that a verdict depends on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rules {
    pub expect_mfu: Option<f64>,
    /// Seconds of training time after which an open regression is accepted. `None` is never.
    pub accept_after: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Detector {
    baseline: Baseline,
    usual: Conditions,
    healthy_windows: usize,
    /// Windows that are not yet judged. They join the baseline only once it is clear that no regression began with them.
    #[serde(skip)]
    recent: VecDeque<Span>,
    #[serde(skip)]
    gatherer: Gatherer,
    step: u64,
    open_seconds: f64,
    /// The first window after a start still holds compilation and cold caches.
    past_first_window: bool,
    regressions: VecDeque<Regression>,
    /// The MFU that the open regression has sunk to.
    depth: f64,
    totals: BTreeMap<Cause, u64>,
}

impl Detector {
    /// What the run normally reaches: `expected` if that is given, else what was learnt.
    pub fn baseline(&self, expected: Option<f64>) -> Option<f64> {
        expected.or(self.baseline.level())
    }

    pub fn regressions(&self) -> impl Iterator<Item = &Regression> {
        self.regressions.iter()
    }

    /// How many regressions have begun, with a zero for each cause that has had none.
    pub fn totals(&self) -> BTreeMap<Cause, u64> {
        Cause::iter().map(|cause| (cause, self.totals.get(&cause).copied().unwrap_or(0))).collect()
    }

    /// The trainer starts again. What it normally reaches stays the same.
    pub fn restart(&mut self) {
        self.past_first_window = false;
        self.gatherer = Gatherer::default();
    }

    /// Closes the open regression as accepted, and takes the present level as the baseline.
    pub fn accept(&mut self) -> Option<Regression> {
        self.open()?.accepted = true;
        (self.baseline, self.healthy_windows) = (Baseline::at(self.depth), 0);
        self.end(self.step)
    }

    /// Takes what a rank has done, after each of its reports.
    #[allow(dead_code, reason = "a run feeds either reports or windows")]
    pub fn note(&mut self, now: f64, rank: &mut Rank) {
        let span = rank.step().and_then(|step| rank.attempt.open_span.close(now, step, &rank.hello));
        self.gatherer.add(rank.hello.rank, span);
    }

    /// Judges the spans that are due. Returns the regressions that began or ended, in their order.
    #[allow(dead_code, reason = "a run feeds either reports or windows")]
    pub fn judge(&mut self, now: f64, rules: Rules) -> Vec<Regression> {
        let mut changes = Vec::new();
        while let Some(span) = self.gatherer.pop_due(now) {
            self.open_seconds += span.seconds;
            changes.extend(self.take(span, rules.expect_mfu));
            if rules.accept_after.is_some_and(|after| self.open_seconds >= after) {
                changes.extend(self.accept());
            }
        }
        changes
    }

    /// The share of a window's time lost to slow clocks. Synchronous ranks all wait for the slowest.
    ///
    /// A device at its power cap clocks down when it is fed better, so no more is lost than MFU is under its baseline.
    pub(super) fn clock_loss(&self, ranks: &[RankWindow], mfu: Option<f64>) -> f64 {
        let losses = ranks.iter().map(|window| {
            RankConditions::of(window.stage, &window.tally, &window.readings).clock_loss(&self.usual.rank(window.rank))
        });
        let drop = mfu.zip(self.baseline.level()).map_or(0.0, |(mfu, level)| 1.0 - mfu / level);
        losses.fold(0.0, f64::max).min(drop).max(0.0)
    }

    /// Takes a window. Returns the regression that ends with it, then the one that begins.
    #[allow(dead_code, reason = "a run feeds either reports or windows")]
    pub fn observe(&mut self, window: &Window, expected: Option<f64>) -> Vec<Regression> {
        let past_first_window = std::mem::replace(&mut self.past_first_window, true);
        let Some(mfu) = window.figures.mfu.filter(|_| past_first_window && !window.implausible) else {
            return Vec::new();
        };
        let conditions = Conditions::of(window.ranks.iter().map(|w| (w.rank, w.stage, &w.tally, &w.readings)));
        self.take(Span { step: window.step, time: window.time, seconds: 0.0, mfu, conditions }, expected)
    }

    fn take(&mut self, observation: Span, expected: Option<f64>) -> Vec<Regression> {
        self.step = observation.step;
        let was_open = self.open().is_some();
        let Some(change) = self.verdict(observation, expected) else { return Vec::new() };
        let replaced = self.regressions.iter().nth_back(1).filter(|_| was_open && change.ended_step.is_none());
        replaced.cloned().into_iter().chain([change]).collect()
    }

    fn verdict(&mut self, observation: Span, expected: Option<f64>) -> Option<Regression> {
        let step = observation.step;
        let Some(level) = self.baseline(expected) else {
            // A regression is open here only after a change of workload, and lasts until its new baseline is known.
            self.learn(&observation);
            return self.baseline.level().and_then(|_| self.end(step));
        };
        self.recent.push_back(observation);
        if self.recent.len() > EVIDENCE
            && let Some(oldest) = self.recent.pop_front()
            && self.open().is_none()
        {
            self.learn(&oldest);
        }
        if self.recent.len() < EVIDENCE {
            return None;
        }
        let Some(blame) = self.open().map(|open| (open.cause, open.rank)) else {
            let regression = self.diagnose(level, level, expected)?;
            return Some(self.begin(regression, expected));
        };
        if median(self.drops_from(level))? < self.baseline.threshold() / 2.0 {
            return self.end(step);
        }
        // One regression must not hide the next: a further drop with a cause of its own takes its place.
        let further = self.diagnose(self.depth, level, expected)?;
        self.depth = further.mfu;
        (further.cause != Cause::Unknown && (further.cause, further.rank) != blame).then(|| {
            self.open().into_iter().for_each(|open| open.ended_step = Some(further.step));
            self.begin(further, expected)
        })
    }

    fn drops_from(&self, level: f64) -> impl Iterator<Item = f64> {
        self.recent.iter().map(move |observation| 1.0 - observation.mfu / level)
    }

    fn learn(&mut self, observation: &Span) {
        self.baseline.learn(observation.mfu);
        self.healthy_windows = USUAL_WINDOWS.min(self.healthy_windows + 1);
        self.usual.blend(&observation.conditions, 1.0 / self.healthy_windows as f64);
    }

    fn open(&mut self) -> Option<&mut Regression> {
        self.regressions.back_mut().filter(|regression| regression.ended_step.is_none())
    }

    /// The regression from the baseline `level` that the recent windows show, if they are clearly under `bar`.
    fn diagnose(&self, bar: f64, level: f64, expected: Option<f64>) -> Option<Regression> {
        let threshold = self.baseline.threshold();
        let low = bar * (1.0 - (threshold / 2.0).max(baseline::SMALLEST_DROP));
        let slow_windows = || self.recent.iter().filter(|observation| observation.mfu < low);
        if slow_windows().count() < EVIDENCE - 1 || mean(self.drops_from(bar))? <= threshold {
            return None;
        }
        let mut slow = Conditions::default();
        for (i, observation) in slow_windows().enumerate() {
            slow.blend(&observation.conditions, 1.0 / (i + 1) as f64);
        }
        let onset = slow_windows().next()?;
        let mfu = median(slow_windows().map(|observation| observation.mfu))?;
        let finding = Comparison { usual: &self.usual, slow: &slow, drop: 1.0 - mfu / level }.diagnose();
        let (from, to, at) = (percent(level), percent(mfu), grouped(onset.step));
        Some(Regression {
            step: onset.step,
            time: onset.time,
            cause: finding.cause,
            rank: finding.rank,
            baseline: level,
            mfu,
            summary: match expected {
                Some(_) => format!("MFU is {to} since step {at}, under the expected {from}: {}", finding.evidence),
                None => format!("MFU fell from {from} to {to} at step {at}: {}", finding.evidence),
            },
            ended_step: None,
            accepted: false,
        })
    }

    fn begin(&mut self, regression: Regression, expected: Option<f64>) -> Regression {
        (self.depth, self.open_seconds) = (regression.mfu, 0.0);
        *self.totals.entry(regression.cause).or_default() += 1;
        if self.regressions.len() == REGRESSIONS_KEPT {
            self.regressions.pop_front();
        }
        self.regressions.push_back(regression.clone());
        if regression.cause == Cause::WorkloadChange && expected.is_none() {
            (self.baseline, self.healthy_windows) = (Baseline::default(), 0);
            self.recent.clear();
        }
        regression
    }

    fn end(&mut self, step: u64) -> Option<Regression> {
        let regression = self.open()?;
        regression.ended_step = Some(step.max(regression.step));
        let ended = regression.clone();
        // Some of these are still slow, and must neither join the baseline nor start the next regression.
        self.recent.clear();
        Some(ended)
    }
}
