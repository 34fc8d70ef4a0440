//! What a run normally reaches, and how much its windows scatter.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::EVIDENCE;
use crate::ledger::statistics::{mean, median};

/// Healthy windows before there is a baseline.
pub const WINDOWS_NEEDED: usize = 10;
/// Healthy windows after which the level no longer follows them down, so that it cannot absorb a slow slide.
const WINDOWS_TO_SETTLE: usize = 100;
const WINDOWS_KEPT: usize = 300;
/// A settled baseline is looked at again after this many windows, and rises if they were clearly better.
const WINDOWS_TO_REVIEW: usize = 30;
/// No smaller drop is called a regression, however quiet the run.
pub const SMALLEST_DROP: f64 = 0.03;
/// Standard errors of the mean of [`EVIDENCE`] windows that a drop must exceed.
const SIGNIFICANCE: f64 = 5.2;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Baseline {
    healthy: VecDeque<f64>,
    seen: usize,
    level: Option<f64>,
    /// Standard error of the mean of [`EVIDENCE`] windows, relative to their level.
    error: f64,
}

impl Baseline {
    /// A baseline that starts anew from `level`.
    pub fn at(level: f64) -> Baseline {
        Baseline { level: Some(level), ..Baseline::default() }
    }

    pub fn level(&self) -> Option<f64> {
        self.level
    }

    /// The relative drop that noise does not explain.
    pub fn threshold(&self) -> f64 {
        threshold(self.error, self.healthy.len())
    }

    pub fn learn(&mut self, mfu: f64) {
        if self.healthy.len() == WINDOWS_KEPT {
            self.healthy.pop_front();
        }
        self.healthy.push_back(mfu);
        self.seen += 1;
        if (WINDOWS_NEEDED..=WINDOWS_TO_SETTLE).contains(&self.seen) {
            self.level = median(self.healthy.iter().copied());
        } else if self.seen > WINDOWS_TO_SETTLE && (self.seen - WINDOWS_TO_SETTLE).is_multiple_of(WINDOWS_TO_REVIEW) {
            self.rise_if_better();
        } else {
            return;
        }
        self.error = standard_error(self.healthy.make_contiguous()).unwrap_or(0.0);
    }

    fn rise_if_better(&mut self) {
        let healthy = self.healthy.make_contiguous();
        let recent = &healthy[healthy.len() - WINDOWS_TO_REVIEW..];
        // Over the older windows too, the rise itself would look like noise.
        let margin = threshold(standard_error(recent).unwrap_or(0.0), recent.len()) / 2.0;
        let bar = self.level.map(|level| level * (1.0 + margin));
        if recent.chunks(WINDOWS_TO_REVIEW / 3).all(|third| median(third.iter().copied()) > bar) {
            self.level = median(recent.iter().copied());
            self.healthy.drain(..self.healthy.len() - WINDOWS_TO_REVIEW);
        }
    }
}

fn threshold(error: f64, windows: usize) -> f64 {
    // An estimate of the noise from few windows may be far too low.
    let caution = 1.0 + 10.0 / windows.max(1) as f64;
    (SIGNIFICANCE * caution * error).max(SMALLEST_DROP)
}

/// The relative standard error of the mean of [`EVIDENCE`] windows in a row.
///
/// Neither a trend nor single slow windows count as noise. Neighbouring windows of real runs are correlated, which
/// makes a mean of them scatter more, and is taken as a first-order autoregression.
fn standard_error(values: &[f64]) -> Option<f64> {
    let centre = median(values.iter().copied())?;
    let half = values.len() / 2;
    let rise = median(values[half..].iter().copied())? - median(values[..half].iter().copied())?;
    let slope = rise / half as f64;
    let detrended = values.iter().enumerate().map(|(i, value)| value - centre - slope * (i as f64 - half as f64 + 0.5));
    let residuals: Vec<f64> = detrended.collect();

    // 1.4826 turns a median absolute deviation into a Gaussian's standard deviation.
    let bound = 3.0 * 1.4826 * median(residuals.iter().map(|residual| residual.abs()))?;
    let clipped: Vec<f64> = residuals.iter().map(|residual| residual.clamp(-bound, bound)).collect();
    let variance = mean(clipped.iter().map(|x| x * x)).filter(|variance| *variance > 0.0)?;
    let correlation = (mean(clipped.windows(2).map(|pair| pair[0] * pair[1]))? / variance).clamp(0.0, 0.95);

    let n = EVIDENCE as f64;
    let lags: f64 = (1..EVIDENCE as i32).map(|lag| (1.0 - f64::from(lag) / n) * correlation.powi(lag)).sum();
    Some((variance * (1.0 + 2.0 * lags) / n).sqrt() / centre).filter(|error| error.is_finite())
}
