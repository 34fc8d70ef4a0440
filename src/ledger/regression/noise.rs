//! How much a run's healthy spans scatter.

use serde::{Deserialize, Serialize};

use super::EVIDENCE;
use super::series::{Loss, Point, largest, overall};
use crate::ledger::statistics::{mean, median};
use crate::ledger::tally::ratio;

/// Slow spans are part of a run's noise once more than one in this many is slow.
const RARE: usize = 16;

/// All relative to the run's level.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Noise {
    /// The standard error of the mean of [`EVIDENCE`] spans in a row.
    pub error: f64,
    /// How far such a mean usually lies under the median, in a run whose stalls are frequent.
    pub skew: f64,
    /// The standard error of the work over time of many spans, times the root of their number.
    pub long_error: f64,
}

impl Noise {
    /// A trend does not count as noise. Neighbouring spans of real runs are correlated, which makes a mean of them
    /// scatter more, and is taken as a first-order autoregression.
    pub fn of(points: &[Point]) -> Option<Noise> {
        let middle = |points: &[Point]| median(points.iter().map(|point| point.rate()));
        let (centre, half) = (middle(points)?, points.len() / 2);
        let slope = (middle(&points[half..])? - middle(&points[..half])?) / half as f64;
        let trend = |i: usize| centre + slope * (i as f64 - half as f64 + 0.5);
        let residuals: Vec<f64> = points.iter().enumerate().map(|(i, point)| point.rate() - trend(i)).collect();

        let sizes = || residuals.iter().map(|residual| residual.abs());
        // 1.4826 turns a median absolute deviation into a Gaussian's standard deviation.
        let bound = (3.0 * 1.4826 * median(sizes())?).max(largest(sizes(), 1 + points.len() / RARE)?);
        let mut clipped: Vec<f64> = residuals.iter().map(|residual| residual.clamp(-bound, bound)).collect();
        let offset = mean(clipped.iter().copied())?;
        clipped.iter_mut().for_each(|residual| *residual -= offset);
        let variance = mean(clipped.iter().map(|x| x * x))?;
        let covariance = mean(clipped.windows(2).map(|pair| pair[0] * pair[1]))?;
        let correlation = ratio(covariance, variance).unwrap_or(0.0).clamp(0.0, 0.95);

        let n = EVIDENCE as f64;
        let lags: f64 = (1..EVIDENCE as i32).map(|lag| (1.0 - f64::from(lag) / n) * correlation.powi(lag)).sum();
        let long_variance = variance_of_loss(points)? * (1.0 + correlation) / (1.0 - correlation);
        Some(Noise {
            error: ratio((variance * (1.0 + 2.0 * lags) / n).sqrt(), centre)?,
            skew: ratio(-offset, centre)?.max(0.0),
            long_error: long_variance.sqrt(),
        })
    }
}

/// Of the time that a span loses, in spans. Here rare stalls count too, but for the single worst.
fn variance_of_loss(points: &[Point]) -> Option<f64> {
    let loss = Loss::of(points, overall(points)?, 1)?;
    let usual = mean(loss.seconds.iter().copied())?;
    mean(loss.seconds.iter().map(|lost| ((lost - usual) / loss.span_seconds).powi(2)))
}
