//! Readings of devices and disks.

use super::Metric;

pub const METRICS: &[Metric] = &[];

/// Whether each sampler works.
pub fn sources(_: &crate::daemon::Status) -> impl Iterator<Item = (&str, bool)> {
    std::iter::empty()
}
