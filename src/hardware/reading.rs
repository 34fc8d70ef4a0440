//! What is known about one device at one time, whoever made it.

use std::collections::BTreeMap;

use serde::Serialize;

/// Figures by the value of a label. The keys are ours, never a driver's, which bounds the number of series.
pub type ByLabel = BTreeMap<&'static str, f64>;

/// A GPU or a logical NeuronCore. What the device does not tell is `None` or empty, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Reading {
    /// NVML's index, an AMD GPU's place by PCI address, or the logical NeuronCore's index.
    pub index: u32,
    /// What a rank knows the device by: NVIDIA's UUID, or an AMD GPU's PCI address.
    pub uuid: Option<String>,
    /// A name that the peak table knows, if it knows the device.
    pub name: String,
    pub vendor: &'static str,
    pub driver: Option<String>,
    /// False for a device that was seen before and no longer answers.
    pub up: bool,
    /// Cut into MIG slices or AMD's partitions, which the whole device's peak does not describe.
    pub partitioned: bool,

    pub utilization: Option<f64>,
    /// The share of the time since the previous reading in which no kernel ran. `utilization` is a single look.
    pub idle: Option<f64>,
    /// Processes with a compute context. In a container the driver may leave out those of other containers.
    pub processes: Option<u32>,
    pub tensor_active: Option<f64>,
    pub sm_active: Option<f64>,
    pub memory_active: Option<f64>,
    pub flops_per_second: Option<f64>,
    pub ofu: Option<f64>,

    pub memory_used_bytes: Option<f64>,
    /// What can still be allocated. Less than total minus used, where the driver or a neighbouring core takes a part.
    pub memory_free_bytes: Option<f64>,
    pub memory_total_bytes: Option<f64>,
    pub memory_category_bytes: ByLabel,
    pub loaded_models: Option<f64>,

    pub power_watts: Option<f64>,
    pub power_limit_watts: Option<f64>,
    pub energy_joules: Option<f64>,
    pub temperature_celsius: Option<f64>,
    pub memory_temperature_celsius: Option<f64>,
    pub clock_hertz: Option<f64>,
    pub max_clock_hertz: Option<f64>,
    pub memory_clock_hertz: Option<f64>,
    /// 1 for each reason that holds the clocks down now, 0 for the others.
    pub throttled: ByLabel,
    pub throttled_seconds: ByLabel,

    pub ecc_errors: ByLabel,
    pub remapped_rows: ByLabel,
    pub row_remap_pending: Option<f64>,
    pub row_remap_failed: Option<f64>,
    /// Xid errors by code since the daemon started, where the driver sends them.
    pub xid_errors: Option<BTreeMap<u64, u64>>,

    pub pcie: Option<Traffic>,
    pub nvlink: Option<Traffic>,

    #[serde(skip)]
    pub means: Means,
}

impl Reading {
    /// How full the memory that this device allocates from is.
    pub fn memory_used_ratio(&self) -> Option<f64> {
        let total = self.memory_total_bytes.filter(|&total| total > 0.0)?;
        Some(1.0 - self.memory_free_bytes? / total)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Traffic {
    pub transmit_bytes_per_second: f64,
    pub receive_bytes_per_second: f64,
}

/// Means over the time since the device's previous reading, for adding up over a window.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Means {
    /// 0 in a first reading.
    pub seconds: f64,
    pub power_watts: Option<f64>,
    pub clock_hertz: Option<f64>,
    /// The share of the time under thermal or hardware slowdown. The power cap is neither.
    pub slowdown: Option<f64>,
}

/// What the Neuron runtimes of a node report by process or by chip, and so cannot be put down to a core.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct NeuronNode {
    /// Since the daemon started, like the two kinds of errors.
    pub executions: ByLabel,
    pub execution_errors: ByLabel,
    pub ecc_errors: BTreeMap<u32, ChipErrors>,
    /// By percentile, of the slowest process in the last period.
    pub total_latency_seconds: ByLabel,
    pub device_latency_seconds: ByLabel,
}

/// ECC events of one chip, `corrected` and `uncorrected`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ChipErrors {
    pub hbm: ByLabel,
    pub sram: ByLabel,
}

/// The file system that holds a watched folder.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Disk {
    pub folder: String,
    /// What a process without privileges can still write.
    pub free_bytes: f64,
    pub size_bytes: f64,
}
