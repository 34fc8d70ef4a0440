//! Hardware counters, gathered over the time that a rank trains, and checked against MFU.

use serde::Serialize;

use super::devices::DeviceSample;
use super::tally::{Fraction, Tally, either};

/// Means over a rank's devices, weighted by the seconds that each sample covers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Readings {
    pub ofu: Fraction,
    pub power_watts: Fraction,
    pub clock_hertz: Fraction,
    pub slowdown: Fraction,
    pub idle: Fraction,
    /// Those that are no ranks of the run.
    pub other_processes: Fraction,
    pub peak_memory_bytes: Option<f64>,
    seconds: f64,
}

impl Readings {
    fn add(&mut self, sample: &DeviceSample, own_ranks: u32) {
        self.ofu.weigh(sample.ofu, sample.interval);
        self.power_watts.weigh(sample.power_watts, sample.interval);
        self.clock_hertz.weigh(sample.clock_hertz, sample.interval);
        self.slowdown.weigh(sample.slowdown, sample.interval);
        self.idle.weigh(sample.idle, sample.interval);
        self.other_processes.weigh(sample.processes.map(|all| all.saturating_sub(own_ranks).into()), sample.interval);
        self.seconds += sample.interval;
    }
}

/// Collects the samples of one rank's devices for its open window.
#[derive(Clone, Debug, Default)]
pub struct Meter {
    /// Since when the rank has trained without a pause, on the daemon's clock.
    training_since: Option<f64>,
    open: Readings,
    /// The latest samples and when they expire. They stand in for a window shorter than the sampling period.
    latest: (Readings, f64),
}

impl Meter {
    pub fn set_training(&mut self, now: f64, training: bool) {
        self.training_since = training.then(|| self.training_since.unwrap_or(now));
    }

    /// Forgets the samples of a time that turned out to hold a pause.
    pub fn discard(&mut self) {
        let open = Readings { peak_memory_bytes: self.open.peak_memory_bytes, ..Readings::default() };
        *self = Meter { open, ..Meter::default() };
    }

    /// Takes each sample with the number of the run's ranks on its device.
    pub fn record<'a>(&mut self, now: f64, samples: impl Iterator<Item = (&'a DeviceSample, u32)>) {
        let mut latest = Readings::default();
        for (sample, own_ranks) in samples {
            latest.peak_memory_bytes = larger(latest.peak_memory_bytes, sample.memory_used_bytes);
            self.latest.1 = now + 2.0 * sample.interval;
            if self.training_since.is_some_and(|since| since <= now - sample.interval) {
                self.open.add(sample, own_ranks);
                latest.add(sample, own_ranks);
            }
        }
        self.open.peak_memory_bytes = larger(self.open.peak_memory_bytes, latest.peak_memory_bytes);
        self.latest.0 = latest;
    }

    pub fn close_window(&mut self, now: f64) -> Readings {
        let open = std::mem::take(&mut self.open);
        let (latest, expires) = self.latest;
        if open.seconds > 0.0 || now > expires {
            return open;
        }
        Readings { peak_memory_bytes: larger(open.peak_memory_bytes, latest.peak_memory_bytes), ..latest }
    }
}

/// Sums of readings over ranks and windows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HardwareTally {
    /// Over device-seconds.
    ofu: Fraction,
    /// MFU of the same device-seconds, where OFU can vouch for it.
    checked_mfu: Fraction,
    checked_ofu: Fraction,
    joules: Option<f64>,
    joules_per_token: Fraction,
    throttled_device_seconds: Option<f64>,
    peak_memory_bytes: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct HardwareFigures {
    pub ofu: Option<f64>,
    /// Energy of the training time.
    pub joules: Option<f64>,
    pub joules_per_token: Option<f64>,
    /// The most that any one device held.
    pub peak_memory_bytes: Option<f64>,
    /// Under thermal or hardware slowdown, summed over devices.
    pub throttled_seconds: Option<f64>,
}

impl HardwareTally {
    /// One rank's window. `on_matrix_units` is false for fp32, which OFU does not see.
    pub fn of(readings: &Readings, tally: &Tally, devices: u32, on_matrix_units: bool) -> HardwareTally {
        let device_seconds = tally.step_seconds.top * f64::from(devices);
        let mut sum = HardwareTally {
            joules: readings.power_watts.value().map(|watts| watts * device_seconds),
            throttled_device_seconds: readings.slowdown.value().map(|share| share * device_seconds),
            peak_memory_bytes: readings.peak_memory_bytes,
            ..HardwareTally::default()
        };
        sum.ofu.weigh(readings.ofu.value(), device_seconds);
        if let Some((mfu, ofu)) = tally.mfu().zip(readings.ofu.value()).filter(|_| on_matrix_units) {
            sum.checked_mfu.weigh(Some(mfu), device_seconds);
            sum.checked_ofu.weigh(Some(ofu), device_seconds);
        }
        if let Some(joules) = sum.joules.filter(|_| tally.throughput.bottom > 0.0) {
            sum.joules_per_token = Fraction { top: joules, bottom: tally.throughput.top };
        }
        sum
    }

    pub fn add(&mut self, other: &HardwareTally) {
        self.ofu.add(other.ofu);
        self.checked_mfu.add(other.checked_mfu);
        self.checked_ofu.add(other.checked_ofu);
        self.joules = either(self.joules, other.joules);
        self.joules_per_token.add(other.joules_per_token);
        self.throttled_device_seconds = either(self.throttled_device_seconds, other.throttled_device_seconds);
        self.peak_memory_bytes = larger(self.peak_memory_bytes, other.peak_memory_bytes);
    }

    pub fn figures(&self) -> HardwareFigures {
        HardwareFigures {
            ofu: self.ofu.value(),
            joules: self.joules,
            joules_per_token: self.joules_per_token.value(),
            peak_memory_bytes: self.peak_memory_bytes,
            throttled_seconds: self.throttled_device_seconds,
        }
    }
}

/// Judges whether MFU claims more than the matrix units did.
#[derive(Clone, Debug, Default)]
pub struct CrossCheck {
    gathered: HardwareTally,
    seconds: f64,
    verdict: Option<bool>,
}

impl CrossCheck {
    /// Samples and windows do not share their edges, so a verdict needs several sampling periods.
    const SECONDS: f64 = 10.0;
    /// The counters' error: OFU has been reported within 2 points of MFU on plain matrix products.
    const POINTS: f64 = 0.02;
    const FACTOR: f64 = 1.05;

    /// Takes a window of `seconds`, and returns the verdict that holds now.
    pub fn exceeds_ofu(&mut self, window: &HardwareTally, seconds: f64) -> Option<bool> {
        self.gathered.add(window);
        self.seconds += seconds;
        if self.seconds >= Self::SECONDS {
            let pair = self.gathered.checked_mfu.value().zip(self.gathered.checked_ofu.value());
            let verdict = pair.map(|(mfu, ofu)| mfu > ofu * Self::FACTOR + Self::POINTS);
            *self = CrossCheck { verdict, ..CrossCheck::default() };
        }
        self.verdict
    }
}

fn larger(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    a.into_iter().chain(b).reduce(f64::max)
}
