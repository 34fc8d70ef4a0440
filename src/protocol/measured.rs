//! The totals that a rank measures, and that the daemon only has to add up.

use std::fmt;
use std::ops::{Index, IndexMut};

use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use strum::{EnumCount, EnumIter, EnumString, IntoEnumIterator, IntoStaticStr};

/// In snake case, each is a field of `step`. One that is added here is checked, summed and journalled like the others.
#[derive(Clone, Copy, Debug, PartialEq, EnumCount, EnumIter, EnumString, IntoStaticStr, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Measure {
    /// Seconds of waiting for batches that queued work did not hide.
    DataWait,
    /// Seconds in calls of models, and in the loss.
    Forward,
    /// Seconds in backward passes.
    Backward,
    /// Seconds in updates of the weights.
    Optimizer,
    /// Seconds of generation within training time.
    Generation,
    /// The seconds of a step that are in no other part. A rank that reports it reports all of its parts.
    BetweenSteps,
    /// Seconds of the host in Python's collector.
    GarbageCollection,
    /// Seconds in which the training thread was runnable and had no CPU.
    CpuWait,
    /// Seconds in which the rank's cgroup was throttled, summed over CPUs.
    CpuThrottled,
    /// Calls of `cudaMalloc` and `cudaFree` by PyTorch's caching allocator.
    AllocatorCalls,
    /// Allocations that succeeded or failed only after the cache was emptied.
    AllocatorRetries,
    /// Compilations by `torch.compile`.
    Compilations,
    /// The seconds that they took.
    Compiling,
    /// Steps in which activation checkpointing ran the forward pass again.
    RecomputedSteps,
    /// The sum over steps of the width of the main model's products, as seen from outside its call.
    PrecisionBits,
    /// Seconds that the client itself took.
    Overhead,
    /// Rows of batches: sequences, images or clips.
    Samples,
    /// Steps during which operators were recorded, which slows them.
    RecordedSteps,
    /// Messages other than reports that the client gave up sending.
    DroppedMessages,
}

impl Measure {
    /// Its key in each rank of the API and of `mfud report`, if it is shown there.
    fn public_key(self) -> Option<&'static str> {
        match self {
            Measure::DataWait => Some("data_wait_seconds"),
            Measure::Forward => Some("forward_seconds"),
            _ => None,
        }
    }
}

/// An amount of each measure, or `None` where it was never reported.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Measured([Option<f64>; Measure::COUNT]);

impl Measured {
    /// Those that were reported.
    pub fn iter(&self) -> impl Iterator<Item = (Measure, f64)> {
        Measure::iter().filter_map(|measure| Some((measure, self[measure]?)))
    }

    pub fn add(&mut self, other: &Measured) {
        other.iter().for_each(|(measure, amount)| *self[measure].get_or_insert(0.0) += amount);
    }

    pub fn scaled(&self, factor: f64) -> Measured {
        Measured(self.0.map(|amount| Some(amount? * factor)))
    }

    /// For `serialize_with`, in the API and in reports.
    pub fn by_public_keys<S: Serializer>(&self, writer: S) -> Result<S::Ok, S::Error> {
        writer.collect_map(Measure::iter().filter_map(|measure| Some((measure.public_key()?, self[measure]))))
    }
}

impl Index<Measure> for Measured {
    type Output = Option<f64>;

    fn index(&self, measure: Measure) -> &Option<f64> {
        &self.0[measure as usize]
    }
}

impl IndexMut<Measure> for Measured {
    fn index_mut(&mut self, measure: Measure) -> &mut Option<f64> {
        &mut self.0[measure as usize]
    }
}

impl Serialize for Measured {
    fn serialize<S: Serializer>(&self, writer: S) -> Result<S::Ok, S::Error> {
        writer.collect_map(self.iter().map(|(measure, amount)| (<&str>::from(measure), amount)))
    }
}

impl<'de> Deserialize<'de> for Measured {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Measured, D::Error> {
        reader.deserialize_map(Measured::default())
    }
}

/// Picks the measures out of a report's fields.
impl<'de> Visitor<'de> for Measured {
    type Value = Measured;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Measured, A::Error> {
        while let Some(key) = fields.next_key::<String>()? {
            let named = |error| A::Error::custom(format!("`{key}`: {error}"));
            match key.parse() {
                Ok(measure) => self[measure] = fields.next_value().map_err(named)?,
                Err(_) => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        Ok(self)
    }
}
