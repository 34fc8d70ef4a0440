//! The simulated job's GPUs. Their names and UUIDs say that they are not real.

use crate::hardware::{Means, Reading};

const GIB: f64 = (1 << 30) as f64;
const MEMORY_BYTES: f64 = 80.0 * GIB;
const BUSY_HERTZ: f64 = 1755e6;
const THROTTLED_HERTZ: f64 = 1350e6;
/// The clock at which an H100 reaches its peak.
const PEAK_HERTZ: f64 = 1830e6;
const IDLE_WATTS: f64 = 120.0;
/// What a GPU draws beyond that when its matrix units never rest.
const WORK_WATTS: f64 = 1180.0;

/// What one GPU did since it was last read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// The share of the time in which it ran a kernel.
    pub busy: f64,
    pub ofu: f64,
    pub overheated: bool,
}

/// How many times as long its work takes an overheated GPU.
pub const THROTTLED_SLOWNESS: f64 = BUSY_HERTZ / THROTTLED_HERTZ;

pub fn uuid(index: usize) -> String {
    format!("simulated-gpu-{index}")
}

pub fn read(index: usize, load: Load, seconds: f64) -> Reading {
    let hertz = if load.overheated { THROTTLED_HERTZ } else { BUSY_HERTZ };
    // No two GPUs of a node are cooled or loaded quite alike.
    let quirk = (index * 5 % 8) as f64;
    let watts = IDLE_WATTS + WORK_WATTS * load.ofu + quirk;
    let used = (61.0 + quirk / 10.0) * GIB;
    let slowdown = f64::from(u8::from(load.overheated));
    Reading {
        index: index as u32,
        uuid: Some(uuid(index)),
        name: "Simulated H100".into(),
        vendor: "simulated",
        up: true,
        utilization: Some(load.busy),
        idle: Some(1.0 - load.busy),
        processes: Some(1),
        tensor_active: Some(load.ofu * PEAK_HERTZ / hertz),
        ofu: Some(load.ofu),
        memory_used_bytes: Some(used),
        memory_free_bytes: Some(MEMORY_BYTES - used),
        memory_total_bytes: Some(MEMORY_BYTES),
        power_watts: Some(watts),
        power_limit_watts: Some(700.0),
        temperature_celsius: Some(if load.overheated { 88.0 } else { (40.0 + watts / 25.0 + quirk).round() }),
        clock_hertz: Some(hertz),
        throttled: [("sw_thermal", slowdown)].into(),
        means: Means { seconds, power_watts: Some(watts), clock_hertz: Some(hertz), slowdown: Some(slowdown) },
        ..Reading::default()
    }
}
