//! Sums over intervals and ranks. Every figure is one of these sums over another, never a mean of rates.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::pricing::Flops;
use super::strain::Strain;
use crate::protocol::{HiddenPauses, Measure, Measured};

/// `top / bottom`, where that is a number.
pub fn ratio(top: f64, bottom: f64) -> Option<f64> {
    Some(top / bottom).filter(|ratio| ratio.is_finite())
}

/// The sum of those that are there.
pub fn either(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    a.into_iter().chain(b).reduce(|a, b| a + b)
}

/// A ratio whose two sides are summed apart.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fraction {
    pub top: f64,
    pub bottom: f64,
}

impl Fraction {
    pub fn add(&mut self, other: Fraction) {
        self.top += other.top;
        self.bottom += other.bottom;
    }

    pub fn sum(fractions: impl IntoIterator<Item = Fraction>) -> Fraction {
        let mut sum = Fraction::default();
        fractions.into_iter().for_each(|fraction| sum.add(fraction));
        sum
    }

    /// Adds to a weighted mean, if there is a value.
    pub fn weigh(&mut self, value: Option<f64>, weight: f64) {
        if let Some(value) = value {
            self.add(Fraction { top: value * weight, bottom: weight });
        }
    }

    pub fn value(self) -> Option<f64> {
        ratio(self.top, self.bottom)
    }
}

/// An amount for each phase of a run's time.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Phases {
    pub train: f64,
    pub warmup: f64,
    pub restart: f64,
    /// A rank has a dozen of these maps, which share its names.
    #[serde(flatten)]
    pub pauses: BTreeMap<Arc<str>, f64>,
}

impl Phases {
    pub fn add(&mut self, other: &Phases, weight: f64) {
        self.train += other.train * weight;
        self.warmup += other.warmup * weight;
        self.restart += other.restart * weight;
        for (name, amount) in &other.pauses {
            *self.pauses.entry(name.clone()).or_default() += amount * weight;
        }
    }

    /// This map's own copy of a pause's name. A new name is entered with an amount of 0.
    pub fn shared_name(&mut self, name: &str) -> Arc<str> {
        let name = self.pauses.get_key_value(name).map_or_else(|| name.into(), |(known, _)| known.clone());
        self.pauses.entry(name.clone()).or_default();
        name
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        let own = [("train", self.train), ("warmup", self.warmup), ("restart", self.restart)];
        own.into_iter().chain(self.pauses.iter().map(|(name, amount)| (&**name, *amount)))
    }

    pub fn sum(&self) -> f64 {
        self.iter().map(|(_, amount)| amount).sum()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    pub seconds: Phases,
    pub hidden_pauses: Option<HiddenPauses>,
    /// Training seconds over steps.
    pub step_seconds: Fraction,
    /// Real tokens over device-seconds, of ranks that report tokens.
    pub throughput: Fraction,
    /// Samples over device-seconds, of ranks that report samples.
    pub sample_rate: Fraction,
    /// Model FLOPs over device-seconds, of ranks that have a cost.
    pub flop_rate: Fraction,
    /// The FLOPs of those ranks' padding.
    pub padding_flops: f64,
    /// Real tokens over slots.
    pub fill: Fraction,
    /// Squared document lengths over real tokens.
    pub length: Fraction,
    /// Of the time after warm-up.
    pub measured: Measured,
    pub strain: Strain,
    pub with_peak: WithPeak,
}

/// The part of a tally that comes from ranks with both a cost and a peak, all in FLOPs.
#[derive(Clone, Debug, PartialEq)]
pub struct WithPeak {
    pub flops: Flops,
    /// What the devices could have done in each phase.
    pub capacity: Phases,
    /// The training capacity at the bf16 peak.
    pub bf16_capacity: Option<f64>,
    /// The capacity of the time spent waiting for data.
    pub data_wait: f64,
    /// The capacity lost to clocks under their usual.
    pub throttling: f64,
}

impl Default for WithPeak {
    fn default() -> Self {
        WithPeak {
            flops: Flops::default(),
            capacity: Phases::default(),
            bf16_capacity: Some(0.0),
            data_wait: 0.0,
            throttling: 0.0,
        }
    }
}

impl Tally {
    pub fn add(&mut self, other: &Tally) {
        self.seconds.add(&other.seconds, 1.0);
        self.hidden_pauses = self.hidden_pauses.max(other.hidden_pauses);
        self.step_seconds.add(other.step_seconds);
        self.throughput.add(other.throughput);
        self.sample_rate.add(other.sample_rate);
        self.flop_rate.add(other.flop_rate);
        self.padding_flops += other.padding_flops;
        self.fill.add(other.fill);
        self.length.add(other.length);
        self.measured.add(&other.measured);
        self.strain.add(&other.strain);
        let (sum, other) = (&mut self.with_peak, &other.with_peak);
        sum.flops.add(&other.flops, 1.0);
        sum.capacity.add(&other.capacity, 1.0);
        sum.bf16_capacity = sum.bf16_capacity.zip(other.bf16_capacity).map(|(a, b)| a + b);
        sum.data_wait += other.data_wait;
        sum.throttling += other.throttling;
    }

    pub fn steps(&self) -> f64 {
        self.step_seconds.bottom
    }

    pub fn mfu(&self) -> Option<f64> {
        ratio(self.with_peak.flops.model, self.with_peak.capacity.train)
    }

    /// The share of training time that the host waited for batches.
    pub fn data_wait_share(&self) -> Option<f64> {
        ratio(self.measured[Measure::DataWait]?, self.seconds.train).map(|share| share.min(1.0))
    }

    /// The share of training time that the client itself took.
    pub fn client_overhead(&self) -> Option<f64> {
        ratio(self.measured[Measure::Overhead]?, self.seconds.train).map(|share| share.min(1.0))
    }

    pub fn forward_seconds_per_step(&self) -> Option<f64> {
        ratio(self.measured[Measure::Forward]?, self.steps())
    }
}
