//! The parts of a step, as shares of training time.

use serde::{Serialize, Serializer};
use strum::{EnumCount, EnumIter, IntoEnumIterator, IntoStaticStr};

use super::tally::{Tally, ratio};
use crate::finding::Cause;
use crate::protocol::Measure;

/// The parts go by the device's clock and by samples, so their sum is only near the training time.
const LEAST_COVERED: f64 = 2.0 / 3.0;

/// In snake case, each is a key of `step_parts`.
#[derive(Clone, Copy, Debug, PartialEq, EnumCount, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum StepPart {
    Data,
    Forward,
    Backward,
    Optimizer,
    Generation,
    BetweenSteps,
}

impl StepPart {
    pub fn all() -> impl Iterator<Item = StepPart> {
        StepPart::iter()
    }

    pub fn measure(self) -> Measure {
        match self {
            StepPart::Data => Measure::DataWait,
            StepPart::Forward => Measure::Forward,
            StepPart::Backward => Measure::Backward,
            StepPart::Optimizer => Measure::Optimizer,
            StepPart::Generation => Measure::Generation,
            StepPart::BetweenSteps => Measure::BetweenSteps,
        }
    }

    /// The kind of a cost that is known only to lie in this part.
    pub fn cause(self) -> Cause {
        match self {
            StepPart::Data => Cause::DataWait,
            StepPart::Forward => Cause::Forward,
            StepPart::Backward => Cause::Backward,
            StepPart::Optimizer => Cause::Optimizer,
            StepPart::Generation => Cause::Generation,
            StepPart::BetweenSteps => Cause::BetweenSteps,
        }
    }

    /// For people, in a table.
    pub fn name(self) -> String {
        <&str>::from(self).replace('_', " ")
    }

    /// For people, in a sentence.
    pub fn subject(self) -> &'static str {
        match self {
            StepPart::Data => "the wait for data",
            StepPart::Forward => "the forward pass",
            StepPart::Backward => "the backward pass",
            StepPart::Optimizer => "the optimizer",
            StepPart::Generation => "generation",
            StepPart::BetweenSteps => "the work between steps",
        }
    }
}

/// All parts, which then add up to 1, or only those that are known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepParts([Option<f64>; StepPart::COUNT]);

impl StepParts {
    pub fn of(tally: &Tally) -> Option<StepParts> {
        let seconds = |part: StepPart| tally.measured[part.measure()];
        let sum: f64 = StepPart::all().filter_map(seconds).sum();
        let claims_all = seconds(StepPart::BetweenSteps).is_some();
        let is_whole = claims_all && sum >= LEAST_COVERED * tally.seconds.train;
        let all = if is_whole { sum } else { tally.seconds.train };
        let mut shares = [None; StepPart::COUNT];
        // Steps that have gone out of sight, as into a CUDA graph, still show their wait for data.
        for part in StepPart::all().filter(|&part| is_whole || !claims_all || part == StepPart::Data) {
            let seconds = seconds(part).or(is_whole.then_some(0.0));
            shares[part as usize] = seconds.and_then(|seconds| ratio(seconds, all)).map(|share| share.min(1.0));
        }
        shares.iter().any(Option::is_some).then_some(StepParts(shares))
    }

    pub fn get(&self, part: StepPart) -> Option<f64> {
        self.0[part as usize]
    }

    /// Those that are known.
    pub fn iter(&self) -> impl Iterator<Item = (StepPart, f64)> {
        StepPart::all().filter_map(|part| Some((part, self.get(part)?)))
    }
}

impl Serialize for StepParts {
    fn serialize<S: Serializer>(&self, writer: S) -> Result<S::Ok, S::Error> {
        writer.collect_map(self.iter().map(|(part, share)| (<&str>::from(part), share)))
    }
}
