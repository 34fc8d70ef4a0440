//! The course of a regression while it lasts, and when it is over.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::baseline::{Baseline, SMALLEST_DROP, SPANS_KEPT};
use super::gauge::{Rate, STALLS_FORGIVEN};
use super::series::{Loss, Point, largest, overall};
use super::spans::Span;
use super::{Blame, EVIDENCE, Regression};

/// The natural logarithm of the odds, recovered against still slow, at which a regression is over.
const RECOVERED: f64 = 12.0;
/// However rare its stalls were, it is over after this many spans without.
const LONGEST_RECOVERY: usize = 200;
/// So many slow spans in a row are no chance cluster of stalls, and three fast ones end them.
const CLEARLY_UNBROKEN: usize = 8;
/// The spans that show the present level of a steady regression.
const PRESENT: usize = 30;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Episode {
    /// The rate that showed the drop, and that has to recover.
    pub rate: Rate,
    /// MFU, MFU with padding, and seconds of the latest spans.
    history: VecDeque<[f64; 3]>,
    /// Since it began.
    pub spans: usize,
    pub seconds: f64,
    pub highest_step: u64,
    /// A regression that looks like a routine spell, and after how many spans it is told all the same.
    pub untold: Option<(Regression, usize)>,
    /// The latest spans that speak for a recovery, and how strongly.
    pub recovering: usize,
    odds: f64,
    pattern: Pattern,
    /// Slow spans since its cause was last checked, and all spans since then.
    pub unchecked: (usize, usize),
    /// Another cause that the last check found, and the step and time from which it did.
    pub doubt: Option<(Blame, u64, f64)>,
}

/// How the regression shows, which says what a recovery has to look like.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Pattern {
    /// How many spans the episode had when this was worked out.
    at: usize,
    loss: f64,
    /// Half way between the baseline and the regression. A span under it is slow.
    bar: f64,
    /// Half way between the baseline and the slow spans. Noise reaches it less often, where they are deep and rare.
    deep_bar: f64,
    /// Nearly all spans are slow.
    steady: bool,
    /// What a span adds to the odds of a recovery.
    if_fast: f64,
    if_slow: f64,
}

impl Episode {
    pub fn begin(rate: Rate, spans: &[Span], level: f64, healthy: &Baseline) -> Episode {
        let mut episode = Episode { rate, ..Episode::default() };
        spans.iter().for_each(|span| episode.record(span));
        episode.study(level, healthy);
        episode
    }

    pub fn points(&self, rate: Rate) -> Vec<Point> {
        let index = usize::from(rate == Rate::WithPadding);
        self.history.iter().map(|values| Point(values[index], values[2])).collect()
    }

    /// The spans that show where the run is now.
    pub fn present(&self, rate: Rate) -> Vec<Point> {
        let mut points = self.points(rate);
        if self.is_steady() {
            points.drain(..points.len().saturating_sub(PRESENT));
        }
        points
    }

    pub fn loss(&self) -> f64 {
        self.pattern.loss
    }

    pub fn is_steady(&self) -> bool {
        self.pattern.steady
    }

    /// The rate of its slowest spans, before the latest few. Only what lies under that is a further drop.
    pub fn floor(&self, rate: Rate) -> Option<f64> {
        let points = self.points(rate);
        let earlier = points.len().checked_sub(EVIDENCE).filter(|earlier| *earlier >= 2)?;
        Some(-largest(points[..earlier].iter().map(|point| -point.rate()), outliers(earlier))?)
    }

    /// Takes the next span, and returns whether the run has recovered with it.
    pub fn follow(&mut self, span: &Span, level: f64, healthy: &Baseline) -> bool {
        self.record(span);
        let rate = span.point(self.rate).rate();
        let is_slow = rate < self.pattern.deep_bar;
        self.unchecked = (self.unchecked.0 + usize::from(rate < self.pattern.bar), self.unchecked.1 + 1);
        self.odds = (self.odds + if is_slow { self.pattern.if_slow } else { self.pattern.if_fast }).max(0.0);
        self.recovering = if self.odds > 0.0 { self.recovering + 1 } else { 0 };
        if self.recovering == 0 && self.spans > self.pattern.at + self.history.len() / 10 {
            self.study(level, healthy);
        }
        if is_slow || (self.odds < RECOVERED && self.recovering < LONGEST_RECOVERY) {
            return false;
        }
        let points = self.points(self.rate);
        overall(&points[points.len().saturating_sub(self.recovering.min(LONGEST_RECOVERY))..]) > Some(self.pattern.bar)
    }

    fn record(&mut self, span: &Span) {
        if self.history.len() >= SPANS_KEPT {
            self.history.pop_front();
        }
        self.history.push_back([span.mfu, span.with_padding, span.seconds]);
        self.spans += 1;
        self.seconds += span.seconds;
        self.highest_step = self.highest_step.max(span.step);
    }

    /// The rarer the slow spans of a regression, the more fast ones it takes to end it.
    fn study(&mut self, level: f64, healthy: &Baseline) {
        let points = self.points(self.rate);
        let loss_of = |points: &[Point]| Loss::of(points, level, outliers(points.len())).map_or(0.0, |loss| loss.share);
        let loss = loss_of(&points);
        let bar = level * (1.0 - loss.max(SMALLEST_DROP) / 2.0);
        let under = |bar: f64| points.iter().copied().filter(|point| point.rate() < bar).collect::<Vec<_>>();
        let deep_bar = bar.min(level * (1.0 - loss_of(&under(bar)) / 2.0));
        let slow = under(deep_bar).len();
        let when_healthy = healthy.share_under(deep_bar).clamp(0.002, 0.9);
        // Few spans may have been slow more often by chance. And the two shares must differ, or nothing would end it.
        let least = (2.0 * when_healthy).min(when_healthy.midpoint(1.0));
        let now = (slow as f64 / (points.len() + 6) as f64).max(least);
        let mut if_fast = ((1.0 - when_healthy) / (1.0 - now)).ln();
        // The first spans may hold only the beginning of a drop, or the noise that came before it.
        let in_a_row = points.iter().rev().take_while(|point| point.rate() < bar).count();
        let before = &points[..points.len() - in_a_row];
        let is_unbroken =
            before.len() <= 1 || (in_a_row >= CLEARLY_UNBROKEN && before.iter().all(|it| it.rate() >= bar));
        if is_unbroken {
            let enough = if points.len() >= CLEARLY_UNBROKEN { 3.0 } else { EVIDENCE as f64 };
            if_fast = if_fast.max(RECOVERED / (enough - 0.5));
        }
        let steady = is_unbroken || 10 * slow >= 9 * points.len();
        self.pattern =
            Pattern { at: self.spans, loss, bar, deep_bar, steady, if_fast, if_slow: (when_healthy / now).ln() };
    }
}

/// How many of so many spans may be exceptions.
fn outliers(spans: usize) -> usize {
    (spans / 10).min(STALLS_FORGIVEN)
}
