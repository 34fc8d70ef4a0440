//! The circumstances of a run's healthy spans.

use serde::{Deserialize, Serialize};

use super::conditions::Conditions;
use super::spans::Span;
use crate::ledger::statistics::mean;

/// The usual circumstances are a running mean over about this many healthy spans.
const USUAL_SPANS: f64 = 200.0;
/// A workload that changed at no cost is soon the usual one.
const WORKLOAD_SPANS: f64 = 30.0;
/// So is, even sooner, a precision, a recomputation or another process on the device.
const SWITCH_SPANS: f64 = 5.0;
/// Batch, length, cost or peak count as changed beyond this share,
const WORKLOAD_TOLERANCE: f64 = 0.1;
/// and beyond this many standard errors of their sampling noise.
const SIGNIFICANCE: f64 = 5.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usual {
    pub conditions: Conditions,
    spans: f64,
    span_seconds: f64,
    /// In the order of [`Conditions::workload`].
    pub workload: Vec<Sampled>,
    pub fill: Sampled,
}

impl Usual {
    pub fn learn(&mut self, span: &Span) {
        self.spans = USUAL_SPANS.min(self.spans + 1.0);
        self.span_seconds += (span.seconds - self.span_seconds) / self.spans;
        // By time, yet one very long stall must not become all that is usual.
        let weight = (span.seconds / (self.span_seconds * self.spans)).min(0.1_f64.max(1.0 / self.spans));
        self.conditions.blend(&span.conditions, weight, weight.max(1.0 / SWITCH_SPANS));
        self.fill.learn(span.conditions.fill);
        self.learn_workload(span);
    }

    pub fn learn_workload(&mut self, span: &Span) {
        let workload = span.conditions.workload();
        self.workload.resize(workload.len(), Sampled::default());
        self.workload.iter_mut().zip(workload).for_each(|(usual, (_, value))| usual.learn(value));
    }
}

/// A positive quantity that differs from batch to batch. Its statistics are those of its logarithm.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampled {
    mean: f64,
    /// The spans in the mean, which begins anew after a jump.
    spans: f64,
    /// From the differences between neighbours, to which a lasting change adds only once.
    variance: f64,
    differences: f64,
    last: Option<f64>,
}

impl Sampled {
    fn learn(&mut self, value: Option<f64>) {
        let Some(value) = logarithm(value) else { return };
        let has_jumped = self.differences >= 10.0 && self.is_far(value, 1.0);
        self.spans = if has_jumped { 1.0 } else { WORKLOAD_SPANS.min(self.spans + 1.0) };
        self.mean += (value - self.mean) / self.spans;
        if let Some(last) = self.last.replace(value) {
            self.differences = USUAL_SPANS.min(self.differences + 1.0);
            self.variance += ((value - last).powi(2) / 2.0 - self.variance) / self.differences;
        }
    }

    /// The usual value and that of `values`, if they differ by more than a tolerance and than chance.
    pub fn change(&self, values: impl Iterator<Item = Option<f64>>) -> Option<(f64, f64)> {
        let values: Vec<f64> = values.filter_map(logarithm).collect();
        let now = mean(values.iter().copied())?;
        self.is_far(now, values.len() as f64).then(|| (self.mean.exp(), now.exp()))
    }

    /// By what share the mean of so many spans may be off by chance.
    pub fn chance(&self, spans: f64) -> f64 {
        SIGNIFICANCE * (self.variance / spans).sqrt()
    }

    fn is_far(&self, value: f64, spans: f64) -> bool {
        let chance = self.chance(spans).hypot(self.chance(self.spans));
        self.spans > 0.0 && (value - self.mean).abs() > chance.max(WORKLOAD_TOLERANCE.ln_1p())
    }
}

fn logarithm(value: Option<f64>) -> Option<f64> {
    value.map(f64::ln).filter(|logarithm| logarithm.is_finite())
}
