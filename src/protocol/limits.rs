//! The protocol's limits, and the checks that name them.

use std::fmt::{Debug, Display};
use std::ops::RangeInclusive;

use super::{Fault, Rejection};

pub const LINE_BYTES: usize = 4 << 20;
pub const NESTING: usize = 64;
/// An object that is read takes some 200 bytes, however short its text.
pub const CONTAINERS: usize = 1 << 16;
pub const CONNECTIONS: usize = 1024;
pub const LIVE_RUNS: usize = 64;
pub const RANKS_OF_A_RUN: usize = 1024;
/// Departed ones included, so twice the connections.
pub const RANKS_OF_LIVE_RUNS: usize = 2048;
/// Each takes two descriptors.
pub const RANKS_WITH_STACKS: usize = 256;
pub const PAUSE_NAMES: usize = 16;
pub const PARTS: usize = 16;
pub const KINDS_OF_CALL: usize = 32;
pub const RECORDINGS_OF_A_KIND: usize = 2;
pub const RECORDED_CALLS: usize = 1024;
pub const UNKNOWN_OPERATORS: usize = 2;
pub const LABEL_BYTES: usize = 256;
/// Of a request, and of each line that the daemon reads during a trace.
pub const REQUEST_BYTES: usize = 16 << 10;
pub const TRACED_STEPS: u64 = 20;
pub const TRACED_RANKS: usize = 64;
/// Of one rank, gzipped.
pub const TRACE_BYTES: usize = 1 << 30;

/// Steps are exported as floats, which hold whole numbers up to here.
pub const STEP: u64 = 1 << 53;
/// Far above any real total, and low enough that products of totals stay finite.
pub const TOTAL: f64 = 1e30;
pub const PEAK_TFLOPS: RangeInclusive<f64> = 1e-9..=1e9;

pub(super) fn check_label(field: &str, label: &str) -> Result<(), Rejection> {
    match label.len() {
        0 => Err(Fault::OutOfRange.because(format!("`{field}` must not be empty"))),
        1..=LABEL_BYTES => Ok(()),
        n => Err(Fault::Limit.because(format!("`{field}` has {n} bytes, and a label may have {LABEL_BYTES}"))),
    }
}

pub(super) fn check_range<T: PartialOrd + Debug>(
    field: impl Display,
    value: impl Into<Option<T>>,
    range: RangeInclusive<T>,
) -> Result<(), Rejection> {
    let Some(value) = value.into().filter(|value| !range.contains(value)) else { return Ok(()) };
    let (low, high) = range.into_inner();
    Err(Fault::OutOfRange.because(format!("`{field}` is {value:?}, and must be from {low:?} to {high:?}")))
}

/// The value of a `--peak-tflops` flag.
pub fn parse_tflops(text: &str) -> Result<f64, String> {
    let tflops = text.parse().ok().filter(|tflops| PEAK_TFLOPS.contains(tflops));
    tflops.ok_or_else(|| "expected a positive number of TFLOP/s, such as 989.4".into())
}
