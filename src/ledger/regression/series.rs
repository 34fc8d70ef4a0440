//! Arithmetic over a series of spans. A slow span lasts longer, so rates are weighted by time, never averaged.

use serde::{Deserialize, Serialize};

use crate::ledger::tally::Fraction;

/// A share of the peak, and for how many seconds it held. A pair, since hundreds of them are stored.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Point(pub f64, pub f64);

impl Point {
    pub fn rate(self) -> f64 {
        self.0
    }

    pub fn seconds(self) -> f64 {
        self.1
    }

    /// The seconds that its work would have taken at `level`.
    pub fn needed(self, level: f64) -> f64 {
        self.1 * self.0 / level
    }

    /// The seconds that it took beyond those.
    pub fn lost(self, level: f64) -> f64 {
        self.1 - self.needed(level)
    }
}

/// Work over time.
pub fn overall(points: &[Point]) -> Option<f64> {
    let mut mean = Fraction::default();
    points.iter().for_each(|point| mean.weigh(Some(point.rate()), point.seconds()));
    mean.value()
}

/// The largest value after `skipped` larger ones.
pub fn largest(values: impl IntoIterator<Item = f64>, skipped: usize) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    let index = values.len().checked_sub(skipped + 1)?;
    Some(*values.select_nth_unstable_by(index, f64::total_cmp).1)
}

/// The time that spans lost against a level, where the worst few count no more than the next worst.
pub struct Loss {
    /// Of each span.
    pub seconds: Vec<f64>,
    /// Of all their time.
    pub share: f64,
    /// What one span would take at the level.
    pub span_seconds: f64,
}

impl Loss {
    pub fn of(points: &[Point], level: f64, capped: usize) -> Option<Loss> {
        let cap = largest(points.iter().map(|point| point.lost(level)), capped)?;
        let seconds: Vec<f64> = points.iter().map(|point| point.lost(level).min(cap)).collect();
        let needed: f64 = points.iter().map(|point| point.needed(level)).sum();
        let lost: f64 = seconds.iter().sum();
        let share = Fraction { top: lost, bottom: lost + needed }.value()?;
        Some(Loss { seconds, share, span_seconds: needed / points.len() as f64 })
    }
}

/// Where the tail of `scores` with the largest sum begins. Of equal tails it is the shortest.
pub fn best_tail(scores: impl DoubleEndedIterator<Item = f64> + ExactSizeIterator) -> usize {
    let (mut sum, mut best) = (0.0, (f64::NEG_INFINITY, 0));
    for (index, score) in scores.enumerate().rev() {
        sum += score;
        if sum > best.0 {
            best = (sum, index);
        }
    }
    best.1
}
