//! PCIe and NVLink traffic from byte counters, for GPUs without GPM.

use std::time::{Duration, Instant};

use nvml_wrapper::Device;
use nvml_wrapper_sys::bindings::field_id::*;

use super::fields;
use crate::hardware::Reading;
use crate::hardware::reading::Traffic;

/// The PCIe counters have 32 bits, which a busy link fills many times in a round, so they are read twice this far
/// apart. NVML's own rate is taken in the same way, but blocks for 40 ms on each GPU.
pub const PCIE_GLANCE: Duration = Duration::from_millis(50);
/// The time in which sixteen lanes of PCIe 4, the fastest link of a GPU without GPM, can fill 32 bits.
const PCIE_WRAPS_AFTER: Duration = Duration::from_millis(130);
const PCIE_RANGE: f64 = (1_u64 << 32) as f64;

/// Bytes sent and received up to some time.
#[derive(Clone, Copy)]
struct Count {
    at: Instant,
    bytes: [f64; 2],
}

impl Count {
    fn now([sent, received]: [Option<f64>; 2], unit: f64) -> Option<Self> {
        Some(Self { at: Instant::now(), bytes: [sent? * unit, received? * unit] })
    }

    /// `wrap` is added to a counter that fell. If it is still behind, it was reset.
    fn traffic_since(self, earlier: Self, wrap: f64) -> Option<Traffic> {
        let rate = |direction: usize| {
            let grown = self.bytes[direction] - earlier.bytes[direction];
            let bytes = if grown < 0.0 { grown + wrap } else { grown };
            (bytes >= 0.0).then(|| bytes / (self.at - earlier.at).as_secs_f64())
        };
        Some(Traffic { transmit_bytes_per_second: rate(0)?, receive_bytes_per_second: rate(1)? })
    }
}

#[derive(Default)]
pub struct LinkCounters {
    glance_start: Option<Count>,
    pcie: Option<Traffic>,
    nvlink: Option<Count>,
}

impl LinkCounters {
    pub fn begin_pcie_glance(&mut self, device: &Device) {
        self.glance_start = pcie_count(device);
    }

    pub fn end_pcie_glance(&mut self, device: &Device) {
        self.pcie = self.glance_start.take().and_then(|start| {
            let plausible = Duration::from_millis(1)..PCIE_WRAPS_AFTER;
            let end = pcie_count(device).filter(|end| plausible.contains(&(end.at - start.at)))?;
            end.traffic_since(start, PCIE_RANGE)
        });
    }

    /// Gives the reading the traffic that it does not have from GPM.
    pub fn fill_in(&mut self, device: &Device, reading: &mut Reading) {
        reading.pcie = reading.pcie.or(self.pcie.take());
        let earlier = self.nvlink.take();
        if reading.nvlink.is_none() {
            let ids = [NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX];
            self.nvlink = Count::now(fields::values_of_all_links(device, ids), 1024.0);
            reading.nvlink = self.nvlink.zip(earlier).and_then(|(now, earlier)| now.traffic_since(earlier, 0.0));
        }
    }
}

fn pcie_count(device: &Device) -> Option<Count> {
    Count::now(fields::values(device, [NVML_FI_DEV_PCIE_COUNT_TX_BYTES, NVML_FI_DEV_PCIE_COUNT_RX_BYTES]), 1.0)
}
