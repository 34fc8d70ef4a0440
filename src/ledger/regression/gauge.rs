//! The two rates that are watched, and the two tests that find a drop in one.

use serde::{Deserialize, Serialize};

use super::EVIDENCE;
use super::baseline::{Baseline, Level, SMALLEST_DROP};
use super::series::{Loss, Point, best_tail, overall};
use crate::ledger::statistics::{mean, median};

/// A loss that comes and goes, or is smaller than the noise, is judged over at least this many spans.
const LONG_EVIDENCE: usize = 20;
/// It must take this share of their time,
const SMALLEST_LONG_LOSS: f64 = 0.05;
/// and in all the time of this many spans,
const SPANS_LOST: f64 = 4.0;
/// where this many of the worst count no more than the next. So a few stalls are no regression, however long.
pub const STALLS_FORGIVEN: usize = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rate {
    #[default]
    Mfu,
    /// MFU if padding were work. It does not scatter with the lengths in a batch, so it shows smaller drops.
    WithPadding,
}

/// The watch over one rate.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Gauge {
    pub baseline: Baseline,
    /// Seconds lost lately, less an allowance for noise: a one-sided cumulative sum (Page's CUSUM).
    #[serde(skip)]
    pub behind: f64,
}

impl Gauge {
    pub fn note(&mut self, point: Point, level: Level) {
        self.behind = (self.behind + point.lost(level.overall) - self.allowance() * point.seconds()).max(0.0);
    }

    /// The span with which a drop began, if the latest ones are clearly under `level`.
    pub fn sudden_drop(&self, points: &[Point], level: f64) -> Option<usize> {
        let latest = &points[points.len().checked_sub(EVIDENCE)?..];
        let threshold = self.baseline.threshold();
        let low = level * (1.0 - (threshold / 2.0).max(SMALLEST_DROP));
        let rate = mean(latest.iter().map(|point| point.rate()))?;
        if rate >= level * (1.0 - threshold) || latest.iter().filter(|point| point.rate() < low).count() < EVIDENCE - 1
        {
            return None;
        }
        // It reaches back for as long as over a third of the spans are nearer to the new rate than to the old.
        let slow = low.min(median(latest.iter().map(|point| point.rate()))?.midpoint(level));
        // Noise that comes just before a deep drop is no part of it.
        let slow = slow.min(level - (level - rate) / 3.0);
        let earlier = best_tail(points.iter().map(|point| if point.rate() < slow { 2.0 } else { -1.0 }));
        let first_low = latest.iter().position(|point| point.rate() < slow)?;
        Some(earlier.min(points.len() - EVIDENCE + first_low))
    }

    /// The span since which time has been lost, if that is more than chance and the latest span is part of it.
    pub fn lasting_loss(&self, points: &[Point], level: f64) -> Option<usize> {
        let is_slow = points.last()?.rate() < level * (1.0 - SMALLEST_LONG_LOSS);
        if !is_slow || self.behind == 0.0 || points.len() < LONG_EVIDENCE {
            return None;
        }
        let all = Loss::of(points, level, STALLS_FORGIVEN)?;
        let allowance = self.allowance().max(all.share / 2.0) * all.span_seconds;
        let onset = best_tail(all.seconds.iter().map(|lost| lost - allowance));
        let points = Some(&points[onset..]).filter(|points| points.len() >= LONG_EVIDENCE)?;
        let loss = Loss::of(points, level, STALLS_FORGIVEN)?;
        let spans_lost = loss.seconds.iter().sum::<f64>() / loss.span_seconds;
        let is_clear = spans_lost / points.len() as f64 > self.baseline.long_threshold(points.len());
        let is_large = loss.share > SMALLEST_LONG_LOSS && spans_lost > SPANS_LOST;
        (is_clear && is_large && overall(points)? < level).then_some(onset)
    }

    /// The share of its time that a span may lose without raising suspicion.
    fn allowance(&self) -> f64 {
        (self.baseline.noise().long_error / 3.0).clamp(SMALLEST_LONG_LOSS / 2.0, 0.15)
    }
}
