//! What the daemon itself works out about a rank's training time, beside the totals that the rank measures.

use super::hardware::Readings;
use super::interval::Interval;
use super::tally::Fraction;
use crate::protocol::Measure;

/// A new shape or two are compiled in any run. From this many steps with compilations on, they keep coming.
const STEPS_OF_RECOMPILATION: f64 = 5.0;
/// The allocator's cache fills during this many of the reports that show calls.
const REPORTS_TO_FILL_THE_CACHE: u32 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Strain {
    /// Compilations, and calls of the allocator, beyond those that any run has at its start.
    pub recompilations: f64,
    pub reallocations: f64,
    /// Seconds lost to peers whose batches were more work.
    pub imbalance: f64,
    /// Means of the devices' readings over training time.
    pub idle: Fraction,
    pub other_processes: Fraction,
    pub slowdown: Fraction,
    pub ofu: Fraction,
}

impl Strain {
    pub fn of_devices(readings: &Readings, seconds: f64) -> Strain {
        let mut strain = Strain::default();
        strain.idle.weigh(readings.idle.value(), seconds);
        strain.other_processes.weigh(readings.other_processes.value(), seconds);
        strain.slowdown.weigh(readings.slowdown.value(), seconds);
        strain.ofu.weigh(readings.ofu.value(), seconds);
        strain
    }

    pub fn add(&mut self, other: &Strain) {
        self.recompilations += other.recompilations;
        self.reallocations += other.reallocations;
        self.imbalance += other.imbalance;
        self.idle.add(other.idle);
        self.other_processes.add(other.other_processes);
        self.slowdown.add(other.slowdown);
        self.ofu.add(other.ofu);
    }
}

/// Tells what an attempt does while it settles from what it keeps doing.
#[derive(Debug, Default)]
pub struct Settling {
    compiling_steps: f64,
    allocating_reports: u32,
}

impl Settling {
    /// Takes an interval after warm-up.
    pub fn note(&mut self, interval: &Interval) -> Strain {
        let [compilations, calls] =
            [Measure::Compilations, Measure::AllocatorCalls].map(|it| interval.measured[it].unwrap_or(0.0));
        // One step compiles once for each break in its graph.
        self.compiling_steps += compilations.min(interval.steps as f64);
        self.allocating_reports = self.allocating_reports.saturating_add(u32::from(calls > 0.0));
        Strain {
            recompilations: if self.compiling_steps >= STEPS_OF_RECOMPILATION { compilations } else { 0.0 },
            reallocations: if self.allocating_reports > REPORTS_TO_FILL_THE_CACHE { calls } else { 0.0 },
            ..Strain::default()
        }
    }
}
