//! What a run normally reaches.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::noise::Noise;
use super::series::{Loss, Point};
use crate::ledger::statistics::median;

/// Healthy spans before there is a baseline.
const SPANS_NEEDED: usize = 10;
/// Healthy spans after which the level no longer follows them down, so that it cannot absorb a slow slide.
const SPANS_TO_SETTLE: usize = 100;
pub const SPANS_KEPT: usize = 300;
/// A settled baseline looks for a gain in blocks of this many spans, and at its noise after three of them.
const BLOCK: usize = 10;
/// A gain becomes the baseline when it has lasted a quarter of the time before it, or if it is large, this many spans.
const SPANS_OF_A_LARGE_GAIN: usize = 80;
const LARGE_GAIN: f64 = 0.075;
/// No smaller drop is called a regression, however quiet the run.
pub const SMALLEST_DROP: f64 = 0.03;
/// Standard errors that a drop must exceed.
const SIGNIFICANCE: f64 = 5.2;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Level {
    /// That of the median span.
    pub typical: f64,
    /// Work over time. It differs from `typical` only where stalls or uneven batches are usual.
    pub overall: f64,
}

impl Level {
    pub fn flat(rate: f64) -> Level {
        Level { typical: rate, overall: rate }
    }

    fn of(points: &[Point]) -> Option<Level> {
        let typical = median(points.iter().map(|point| point.rate())).filter(|typical| *typical > 0.0)?;
        let loss = Loss::of(points, typical, 1).map(|loss| loss.share).filter(|loss| loss.abs() > SMALLEST_DROP);
        Some(Level { typical, overall: typical * (1.0 - loss.unwrap_or(0.0)) })
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Baseline {
    points: VecDeque<Point>,
    seen: usize,
    reached: Option<Level>,
    noise: Noise,
    /// How many of the latest spans were better than the level.
    better: usize,
}

impl Baseline {
    /// A baseline that starts anew from these spans, however few.
    pub fn of(points: &[Point]) -> Baseline {
        let (reached, noise) = (Level::of(points), Noise::of(points).unwrap_or_default());
        Baseline { points: points.iter().copied().collect(), seen: points.len(), reached, noise, better: 0 }
    }

    pub fn level(&self) -> Option<Level> {
        self.reached
    }

    pub fn seen(&self) -> usize {
        self.seen
    }

    /// The relative drop of a few spans in a row that noise does not explain.
    pub fn threshold(&self) -> f64 {
        (self.significance() * self.noise.error + self.noise.skew).max(SMALLEST_DROP)
    }

    /// The share of the time of many spans whose loss noise does not explain. The level has an error of its own.
    pub fn long_threshold(&self, spans: usize) -> f64 {
        let known = self.points.len().clamp(1, SPANS_TO_SETTLE);
        self.significance() * self.noise.long_error * (1.0 / spans as f64 + 1.0 / known as f64).sqrt()
    }

    pub fn noise(&self) -> Noise {
        self.noise
    }

    /// The share of healthy spans that are under `rate`.
    pub fn share_under(&self, rate: f64) -> f64 {
        self.points.iter().filter(|point| point.rate() < rate).count() as f64 / self.points.len().max(1) as f64
    }

    pub fn learn(&mut self, point: Point) {
        if self.points.len() >= SPANS_KEPT {
            self.points.pop_front();
        }
        self.points.push_back(point);
        self.seen += 1;
        let settling = (SPANS_NEEDED..=SPANS_TO_SETTLE).contains(&self.seen);
        let ends_block = self.seen.is_multiple_of(BLOCK);
        let mut changed = settling && (ends_block || self.seen < 3 * BLOCK);
        if changed {
            self.reached = Level::of(self.points.make_contiguous());
        } else if ends_block {
            changed = self.rise_if_better().is_some() || self.seen.is_multiple_of(3 * BLOCK);
        }
        if changed {
            self.noise = Noise::of(self.points.make_contiguous()).unwrap_or_default();
        }
    }

    /// An estimate of the noise from few spans may be far too low.
    fn significance(&self) -> f64 {
        SIGNIFICANCE * (1.0 + 10.0 / self.points.len().max(1) as f64)
    }

    /// `Some` if the level has risen.
    fn rise_if_better(&mut self) -> Option<()> {
        let so_far = std::mem::take(&mut self.better);
        let points = self.points.make_contiguous();
        let block = &points[points.len().checked_sub(BLOCK)?..];
        let (new, old) = (Level::of(block)?, self.reached.unwrap_or_default());
        let beats = |margin: f64| new.overall > old.overall * (1.0 + margin);
        // Over the older spans too, the rise itself would look like noise.
        if !beats(SMALLEST_DROP / 2.0) || !beats(2.0 * Noise::of(block)?.error) {
            return None;
        }
        self.better = so_far + BLOCK;
        let quarter = (self.seen.saturating_sub(self.better) / 4).max(3 * BLOCK);
        let needed = match new.typical / old.typical - 1.0 {
            LARGE_GAIN.. => quarter.min(SPANS_OF_A_LARGE_GAIN),
            gain if gain > SMALLEST_DROP / 2.0 => quarter,
            // Only the stalls are missing, which may be chance.
            _ => quarter.max(SPANS_KEPT),
        };
        (self.better >= needed).then(|| {
            self.points.drain(..self.points.len().saturating_sub(self.better));
            (self.reached, self.better) = (Level::of(self.points.make_contiguous()), 0);
        })
    }
}
