//! The circumstances of a span, which are compared with the run's usual ones to find a cause.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::ledger::figures::Figures;
use crate::ledger::hardware::Readings;
use crate::ledger::tally::{Tally, ratio};
use crate::ledger::usage::{Usages, blend};
use crate::protocol::Measure;

/// A rank that reports none of these has nothing to show in its usage that its other conditions do not.
const TELLING: [Measure; 7] = [
    Measure::BetweenSteps,
    Measure::GarbageCollection,
    Measure::CpuWait,
    Measure::AllocatorCalls,
    Measure::Compiling,
    Measure::RecomputedSteps,
    Measure::PrecisionBits,
];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Conditions {
    pub step_seconds: Option<f64>,
    /// Real tokens over slots.
    pub fill: Option<f64>,
    /// Real tokens of one device in one step.
    pub tokens_per_step: Option<f64>,
    /// Of the document that the average token is in.
    pub length: Option<f64>,
    pub flops_per_token: Option<f64>,
    pub peak: Option<f64>,
    pub ranks: BTreeMap<u32, RankConditions>,
    pub usages: Usages,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RankConditions {
    pub stage: u32,
    pub data_wait_share: Option<f64>,
    pub forward_seconds_per_step: Option<f64>,
    pub clock_hertz: Option<f64>,
    pub slowdown: Option<f64>,
}

impl Conditions {
    pub fn of<'a>(ranks: impl Iterator<Item = (u32, u32, &'a Tally, &'a Readings)> + Clone) -> Conditions {
        let telling = ranks.clone().filter(|rank| TELLING.iter().any(|&measure| rank.2.measured[measure].is_some()));
        let usages = Usages::of(telling.map(|(rank, stage, tally, _)| (rank, stage, tally)));
        let mut tally = Tally::default();
        let ranks = ranks.inspect(|rank| tally.add(rank.2));
        let ranks =
            ranks.map(|(rank, stage, tally, readings)| (rank, RankConditions::of(stage, tally, readings))).collect();
        let figures = Figures::of(&tally);
        let over = |top: Option<f64>, bottom: Option<f64>| ratio(top?, bottom?);
        Conditions {
            step_seconds: figures.step_seconds,
            fill: tally.fill.value(),
            tokens_per_step: figures.tokens_per_second_per_device.zip(figures.step_seconds).map(|(rate, s)| rate * s),
            length: tally.length.value(),
            flops_per_token: over(figures.flops_per_second_per_device, figures.tokens_per_second_per_device),
            peak: over(figures.flops_per_second_per_device, figures.mfu),
            ranks,
            usages,
        }
    }

    /// What the run is asked to do, each with its name in a sentence. Stored state goes by this order.
    pub fn workload(&self) -> [(&'static str, Option<f64>); 4] {
        [
            ("the sequence length", self.length),
            ("the number of tokens per step and device", self.tokens_per_step),
            ("the number of FLOPs per token", self.flops_per_token),
            ("the peak in TFLOP/s", self.peak.map(|peak| peak / 1e12)),
        ]
    }

    /// Moves a running mean towards `other`, by `weight` of the way, and what is switched on or off by `switch_weight`.
    pub fn blend(&mut self, other: &Conditions, weight: f64, switch_weight: f64) {
        self.usages.blend(&other.usages, weight, switch_weight);
        let blend = |mean: &mut Option<f64>, value: Option<f64>| blend(mean, value, weight);
        blend(&mut self.step_seconds, other.step_seconds);
        blend(&mut self.fill, other.fill);
        blend(&mut self.tokens_per_step, other.tokens_per_step);
        blend(&mut self.length, other.length);
        blend(&mut self.flops_per_token, other.flops_per_token);
        blend(&mut self.peak, other.peak);
        for (number, other) in &other.ranks {
            let rank = self.ranks.entry(*number).or_default();
            rank.stage = other.stage;
            blend(&mut rank.data_wait_share, other.data_wait_share);
            blend(&mut rank.forward_seconds_per_step, other.forward_seconds_per_step);
            blend(&mut rank.clock_hertz, other.clock_hertz);
            blend(&mut rank.slowdown, other.slowdown);
        }
    }

    pub fn rank(&self, number: u32) -> RankConditions {
        self.ranks.get(&number).copied().unwrap_or_default()
    }
}

impl RankConditions {
    /// Clocks wander by a step or two at the power cap.
    const CLOCK_TOLERANCE: f64 = 0.03;

    pub fn of(stage: u32, tally: &Tally, readings: &Readings) -> RankConditions {
        RankConditions {
            stage,
            data_wait_share: tally.data_wait_share(),
            forward_seconds_per_step: tally.forward_seconds_per_step(),
            clock_hertz: readings.clock_hertz.value(),
            slowdown: readings.slowdown.value(),
        }
    }

    /// By what share the clock is under its usual.
    pub fn clock_loss(&self, usual: &RankConditions) -> f64 {
        let kept = self.clock_hertz.zip(usual.clock_hertz).and_then(|(now, usual)| ratio(now, usual));
        kept.map(|kept| 1.0 - kept).filter(|loss| *loss > Self::CLOCK_TOLERANCE).unwrap_or(0.0)
    }
}
