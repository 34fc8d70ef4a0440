//! GPU Performance Monitoring (GPM), on Hopper and newer: how busy the parts of a GPU were between two samples.

use std::time::{Duration, Instant};

use nvml_wrapper::Device;
use nvml_wrapper::enums::gpm::GpmMetricId::{self, *};
use nvml_wrapper::gpm::{GpmSample, gpm_metrics_get};

use crate::hardware::Reading;
use crate::hardware::reading::Traffic;

const METRICS: [GpmMetricId; 7] =
    [AnyTensorUtil, SmUtil, DramBwUtil, PcieTxPerSec, PcieRxPerSec, NvlinkTotalTxPerSec, NvlinkTotalRxPerSec];
/// NVML wants two samples to be further apart than this.
const MIN_GAP: Duration = Duration::from_millis(100);
const MIB: f64 = 1024.0 * 1024.0;

/// Each sample ends one interval and begins the next, so the means have no gaps.
#[derive(Default)]
pub struct Activity<'a> {
    previous: Option<(Instant, GpmSample<'a>)>,
    figures: [Option<f64>; METRICS.len()],
}

impl<'a> Activity<'a> {
    pub fn read(&mut self, device: &Device<'a>, reading: &mut Reading) {
        if self.previous.as_ref().is_none_or(|(at, _)| at.elapsed() > MIN_GAP) {
            self.figures = self.advance(device).unwrap_or_default();
        }
        let [tensor, sm, memory, pcie_out, pcie_in, nvlink_out, nvlink_in] = self.figures;
        // Rounding can pass 100 by a little; by much, and the counter is broken.
        let ratio = |percent: Option<f64>| percent.filter(|percent| *percent < 105.0).map(|percent| percent / 100.0);
        let traffic = |sent: Option<f64>, received: Option<f64>| {
            Some(Traffic { transmit_bytes_per_second: sent? * MIB, receive_bytes_per_second: received? * MIB })
        };
        (reading.tensor_active, reading.sm_active, reading.memory_active) = (ratio(tensor), ratio(sm), ratio(memory));
        (reading.pcie, reading.nvlink) = (traffic(pcie_out, pcie_in), traffic(nvlink_out, nvlink_in));
    }

    /// Support is asked for anew each time: GPM is known to stop in the middle of a run.
    fn advance(&mut self, device: &Device<'a>) -> Option<[Option<f64>; METRICS.len()]> {
        let previous = self.previous.take();
        if !device.gpm_support().ok()? {
            return None;
        }
        let sample = device.gpm_sample().ok()?;
        let (_, sample) = self.previous.insert((Instant::now(), sample));
        let mut results = gpm_metrics_get(device.nvml(), &previous?.1, sample, &METRICS).ok()?.into_iter();
        Some(METRICS.map(|_| Some(results.next()?.ok()?.value).filter(|value| value.is_finite() && *value >= 0.0)))
    }
}
