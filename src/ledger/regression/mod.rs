//! The regression detector: whether MFU has fallen, since when, and why.
//!
//! Reports are cut into `spans`. A `gauge` holds them against the `baseline` until they prove healthy or show a drop.
//! A drop gets a `cause`, goes on the `record` unless it is `routine`, and is followed as an `episode` until it is over.

mod baseline;
mod cause;
mod conditions;
mod episode;
mod follow;
mod gauge;
mod growth;
mod noise;
mod record;
mod routine;
mod series;
mod spans;
#[cfg(test)]
mod tests;
mod usual;

use std::collections::BTreeMap;

use baseline::{Baseline, Level, SPANS_KEPT};
use cause::{Comparison, Diagnosis};
use conditions::RankConditions;
use episode::Episode;
use gauge::{Gauge, Rate};
use record::Record;
pub use record::Regression;
use routine::{Routine, Spell};
use serde::{Deserialize, Serialize};
use series::{Point, overall};
pub(super) use spans::OpenSpan;
use spans::{Gatherer, Span};
use usual::Usual;

use super::rank::Rank;
use super::window::RankWindow;
use crate::finding::Cause;

/// Spans that the quickest verdict rests on. All but one of them must be low, so that a few slow ones raise no alarm.
const EVIDENCE: usize = 5;
/// A drop must have cost this many seconds, which a few hiccups of the host do not.
const SECONDS_LOST: f64 = 0.5;
/// Stalls that begin within so many spans are usual for the run.
const FIRST_SPANS: usize = 30;

/// A cause, and the rank that it points to.
type Blame = (Cause, Option<u32>);

/// The settings that a verdict depends on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rules {
    pub expect_mfu: Option<f64>,
    /// Seconds of training time after which an open regression is accepted. `None` is never.
    pub accept_after: Option<f64>,
}

/// Journals store it, so every field, here and within, keeps its name and meaning or is dropped.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Detector {
    mfu: Gauge,
    with_padding: Gauge,
    usual: Usual,
    episode: Option<Episode>,
    routine: Routine,
    record: Record,
    /// The expected MFU that is in force, and one that an accepted regression has put out of force.
    expected: Option<f64>,
    overruled: Option<f64>,
    step: u64,
    spans: u64,
    /// The spans of the episode, or else those that may yet turn out to be the start of one.
    #[serde(skip)]
    recent: Vec<Span>,
    #[serde(skip)]
    gatherer: Gatherer,
}

impl Detector {
    /// What the run normally reaches: `expected` if that is given and in force, else what was learnt.
    pub fn baseline(&self, expected: Option<f64>) -> Option<f64> {
        self.in_force(expected).or(self.mfu.baseline.level().map(|level| level.overall))
    }

    pub fn regressions(&self) -> impl Iterator<Item = &Regression> {
        self.record.regressions.iter()
    }

    /// How many regressions have begun, by their cause.
    pub fn totals(&self) -> BTreeMap<Cause, u64> {
        self.record.totals()
    }

    /// The trainer starts again, perhaps from an earlier step. What it normally reaches stays the same.
    pub fn restart(&mut self) {
        self.gatherer = Gatherer::default();
    }

    /// Closes the open regression as accepted, and takes the present level as the baseline.
    pub fn accept(&mut self) -> Option<Regression> {
        self.record.open()?;
        self.adopt();
        self.record.changes.pop()
    }

    /// Takes what a rank has done, after each of its reports.
    pub fn note(&mut self, now: f64, rank: &mut Rank) {
        let span = rank.booked_step().and_then(|step| rank.attempt.open_span.close(now, step, &rank.hello));
        self.gatherer.add(rank.hello.rank, span);
    }

    /// Judges the spans that are due. Returns the regressions that began, changed or ended, in their order.
    pub fn judge(&mut self, now: f64, rules: Rules) -> Vec<Regression> {
        while let Some(span) = self.gatherer.pop_due(now) {
            self.take(span, rules);
        }
        std::mem::take(&mut self.record.changes)
    }

    /// The share of a window's time lost to slow clocks. Synchronous ranks all wait for the slowest.
    ///
    /// A device at its power cap clocks down when it is fed better, so no more is lost than MFU is under its baseline.
    pub(super) fn clock_loss(&self, ranks: &[RankWindow], mfu: Option<f64>) -> f64 {
        let losses = ranks.iter().map(|window| {
            let now = RankConditions::of(window.stage, &window.tally, &window.readings);
            now.clock_loss(&self.usual.conditions.rank(window.rank))
        });
        let drop = mfu.zip(self.baseline(None)).map_or(0.0, |(mfu, level)| 1.0 - mfu / level);
        losses.fold(0.0, f64::max).min(drop).max(0.0)
    }

    fn take(&mut self, span: Span, rules: Rules) {
        (self.step, self.spans, self.expected) = (span.step, self.spans + 1, self.in_force(rules.expect_mfu));
        if self.episode.is_some() {
            self.follow(span, rules);
        } else if self.level(Rate::Mfu).is_some() {
            self.watch(span);
        } else {
            self.learn(&span);
        }
    }

    fn in_force(&self, expected: Option<f64>) -> Option<f64> {
        expected.filter(|_| expected != self.overruled)
    }

    fn gauge(&self, rate: Rate) -> &Gauge {
        if rate == Rate::Mfu { &self.mfu } else { &self.with_padding }
    }

    fn level(&self, rate: Rate) -> Option<Level> {
        match self.expected {
            Some(expected) => (rate == Rate::Mfu).then_some(Level::flat(expected)),
            None => self.gauge(rate).baseline.level(),
        }
    }

    fn learn(&mut self, span: &Span) {
        self.mfu.baseline.learn(span.point(Rate::Mfu));
        if span.with_padding > span.mfu {
            self.with_padding.baseline.learn(span.point(Rate::WithPadding));
        }
        self.usual.learn(span);
    }

    /// Takes a span of a run that was healthy so far.
    fn watch(&mut self, span: Span) {
        let levels = [Rate::Mfu, Rate::WithPadding].map(|rate| (rate, self.level(rate)));
        for (gauge, (rate, level)) in [&mut self.mfu, &mut self.with_padding].into_iter().zip(levels) {
            level.into_iter().for_each(|level| gauge.note(span.point(rate), level));
        }
        self.recent.push(span);
        if let Some((rate, onset)) = self.find_drop() {
            self.recent.drain(..onset).for_each(|span| self.usual.learn(&span));
            self.begin(rate, None);
            return;
        }
        // Spans under suspicion stay out of the baseline, or stalls would be learnt as usual before they are proved.
        let held = match self.expected {
            _ if self.mfu.behind + self.with_padding.behind == 0.0 => 0,
            Some(_) => SPANS_KEPT,
            None if self.mfu.baseline.seen() < FIRST_SPANS => 0,
            None => SPANS_KEPT.min(self.mfu.baseline.seen() * 3 / 2),
        };
        let cleared: Vec<Span> = self.recent.drain(..self.recent.len().saturating_sub(held.max(EVIDENCE))).collect();
        cleared.iter().for_each(|span| self.learn(span));
    }

    /// The rate that has dropped, and the first of the recent spans in which it did.
    fn find_drop(&self) -> Option<(Rate, usize)> {
        let onset = |rate: Rate| {
            let (gauge, level) = (self.gauge(rate), self.level(rate)?);
            let points = points(&self.recent, rate);
            let lost = |onset: usize| points[onset..].iter().map(|point| point.lost(level.typical)).sum::<f64>();
            let sudden = gauge.sudden_drop(&points, level.typical).filter(|&onset| lost(onset) >= SECONDS_LOST);
            sudden.or_else(|| gauge.lasting_loss(&points, level.overall))
        };
        let drop = |rate: Rate, onset: usize| self.drop_of(&self.recent[onset..], rate).unwrap_or(0.0);
        // With less padding a device may well be less busy, and yet do more.
        let padded =
            onset(Rate::WithPadding).filter(|&onset| 2.0 * drop(Rate::Mfu, onset) > drop(Rate::WithPadding, onset));
        match (onset(Rate::Mfu), padded) {
            (Some(onset), Some(other)) if 2.0 * drop(Rate::WithPadding, other) < drop(Rate::Mfu, onset) => {
                Some((Rate::Mfu, onset))
            }
            (_, Some(onset)) => Some((Rate::WithPadding, onset)),
            (onset, None) => Some((Rate::Mfu, onset?)),
        }
    }

    fn drop_of(&self, spans: &[Span], rate: Rate) -> Option<f64> {
        Some(1.0 - overall(&points(spans, rate))? / self.level(rate)?.overall)
    }

    fn compare<'a>(&'a self, spans: &'a [Span], rate: Rate) -> Option<Comparison<'a>> {
        Some(Comparison::of(&self.usual, spans, rate, self.drop_of(spans, rate)?))
    }

    /// Makes the recent spans an episode, in the place of the one that is under way.
    fn begin(&mut self, rate: Rate, known: Option<(Diagnosis, u64, f64)>) -> Option<()> {
        let first = self.recent.first()?;
        let (diagnosis, step, time) =
            known.or_else(|| Some((self.compare(&self.recent, rate)?.diagnose(), first.step, first.time)))?;
        let (level, mfu) = (self.level(Rate::Mfu)?.overall, overall(&points(&self.recent, Rate::Mfu))?);
        let regression = Regression::new((step, time), level, self.expected.is_some(), mfu, diagnosis);
        let mut episode = Episode::begin(rate, &self.recent, self.level(rate)?.overall, &self.gauge(rate).baseline);
        let replaces = self.record.open().is_some();
        self.end(step, false);
        match self.routine.grace(regression.cause, episode.loss(), self.spans).filter(|_| !replaces) {
            Some(spans) => episode.untold = Some((regression, spans)),
            None => self.record.begin(regression),
        }
        self.episode = Some(episode);
        Some(())
    }

    fn recover(&mut self) {
        let cause = self.current().map(|regression| regression.cause);
        let episode = self.end(self.step, false).unwrap_or_default();
        if let Some(cause) = cause {
            let began = self.spans.saturating_sub(episode.spans as u64);
            self.routine.note(Spell { cause, loss: episode.loss(), spans: episode.spans - episode.recovering, began });
        }
        // If the next spans are still under the baseline, they begin a smaller regression.
        self.recent.clear();
    }

    /// Ends the open regression, and starts the baseline anew from its spans.
    fn adopt(&mut self) {
        let episode = self.end(self.step, true).unwrap_or_default();
        let present = episode.present(Rate::Mfu);
        self.mfu.baseline = Baseline::of(&present);
        self.with_padding.baseline = match self.with_padding.baseline.level() {
            Some(_) => Baseline::of(&episode.present(Rate::WithPadding)),
            None => Baseline::default(),
        };
        self.usual = Usual::default();
        let older = self.recent.len().saturating_sub(present.len());
        self.recent.drain(..).skip(older).for_each(|span| self.usual.learn(&span));
        self.overruled = self.expected.take().or(self.overruled);
    }

    fn end(&mut self, step: u64, accepted: bool) -> Option<Episode> {
        let episode = self.episode.take();
        self.record.end(step, episode.as_ref().map_or(0, |episode| episode.highest_step), accepted);
        (self.mfu.behind, self.with_padding.behind) = (0.0, 0.0);
        episode
    }
}

fn points(spans: &[Span], rate: Rate) -> Vec<Point> {
    spans.iter().map(|span| span.point(rate)).collect()
}
