//! Intervals that wait for a recording: to learn what their calls cost, or how much it slowed them.

use std::collections::VecDeque;

use super::interval::Interval;
use crate::protocol::{HiddenPauses, Measure};

/// The name of the pause that takes the time by which recording slowed a step.
pub const RECORDING: &str = "recording";
const MOST_INTERVALS: usize = 256;
/// An answer to a recording takes seconds. The first of the steps that wait is not counted in this, however long it is.
const MOST_SECONDS: f64 = 120.0;
const SLOWED_BY_RECORDING: [Measure; 8] = [
    Measure::Forward,
    Measure::Backward,
    Measure::Optimizer,
    Measure::Generation,
    Measure::BetweenSteps,
    Measure::GarbageCollection,
    Measure::CpuWait,
    Measure::Overhead,
];

#[derive(Debug)]
pub struct Waiting {
    /// The step at which it began.
    pub from: u64,
    pub interval: Interval,
    pub hidden_pauses: Option<HiddenPauses>,
}

#[derive(Debug, Default)]
pub struct Queue(pub VecDeque<Waiting>);

impl Queue {
    pub fn has_waited_enough(&self) -> bool {
        let seconds: f64 = self.0.iter().skip(1).map(|waiting| waiting.interval.train).sum();
        self.0.len() >= MOST_INTERVALS || seconds > MOST_SECONDS
    }
}

impl Interval {
    pub fn was_recorded(&self) -> bool {
        self.measured[Measure::RecordedSteps] > Some(0.0)
    }

    /// Leaves the interval only the `usual` seconds of training, and makes the rest a pause.
    pub fn excuse_recording(&mut self, usual: f64) {
        let excess = self.train - usual;
        if excess > 0.0 {
            // All but the loader was slowed, and would make this rank look like a straggler.
            let data = self.measured[Measure::DataWait].unwrap_or(0.0).min(usual);
            for measure in SLOWED_BY_RECORDING {
                self.measured[measure].iter_mut().for_each(|seconds| *seconds *= (usual - data) / (self.train - data));
            }
            *self.pauses.entry(RECORDING.into()).or_default() += excess;
            self.train = usual;
        }
    }
}
