//! A line of neuron-monitor's output. Every field is optional, since each release has added or renamed some.
//!
//! Instance ids, pids, tags and the paths of NEFFs are not read at all, so they cannot reach a label.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

const MAX_PROCESSES: usize = 4096;

pub struct Report {
    /// A process that could not be read has no groups.
    pub processes: Vec<Process>,
    pub hardware: Hardware,
    pub instance_type: Option<String>,
    pub chips: Vec<ChipCounters>,
}

/// `None` for anything that is not a report.
pub fn parse(line: &[u8]) -> Option<Report> {
    // Serde would also fill a struct from an array.
    if !line.trim_ascii_start().starts_with(b"{") {
        return None;
    }
    let parts: Parts = serde_json::from_slice(line).ok()?;
    if parts.neuron_runtime_data.is_none() && parts.system_data.is_none() && parts.neuron_hardware_info.is_none() {
        return None;
    }
    let process = |runtime| sound::<Runtime>(Some(runtime)).and_then(|runtime| runtime.report).map(Process::from);
    let runtimes = parts.neuron_runtime_data.into_iter().flatten().take(MAX_PROCESSES);
    let counters = sound::<System>(parts.system_data).and_then(|system| sound(system.neuron_hw_counters));
    Some(Report {
        processes: runtimes.map(|runtime| process(runtime).unwrap_or_default()).collect(),
        hardware: sound(parts.neuron_hardware_info).unwrap_or_default(),
        instance_type: read::<Instance>(parts.instance_info).and_then(|instance| instance.instance_type),
        chips: counters.and_then(|counters: HardwareCounters| counters.neuron_devices).unwrap_or_default(),
    })
}

/// Blocks are read one by one, so that a surprise in one costs only that one.
fn read<'a, T: Deserialize<'a>>(block: Option<&'a RawValue>) -> Option<T> {
    serde_json::from_str(block?.get()).ok()
}

/// A block that reports no error. One that does may still hold zeros, which are not measurements.
fn sound<'a, T: Deserialize<'a>>(block: Option<&'a RawValue>) -> Option<T> {
    #[derive(Deserialize)]
    struct ErrorField {
        error: Option<String>,
    }
    let failed = read::<ErrorField>(block)?.error.is_some_and(|error| !error.is_empty());
    if failed { None } else { read(block) }
}

#[derive(Deserialize)]
struct Parts<'a> {
    #[serde(borrow)]
    neuron_runtime_data: Option<Vec<&'a RawValue>>,
    system_data: Option<&'a RawValue>,
    instance_info: Option<&'a RawValue>,
    neuron_hardware_info: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Runtime<'a> {
    #[serde(borrow)]
    report: Option<Groups<'a>>,
}

#[derive(Deserialize)]
struct Groups<'a> {
    #[serde(borrow)]
    neuroncore_counters: Option<&'a RawValue>,
    memory_used: Option<&'a RawValue>,
    #[serde(alias = "inference_stats")]
    execution_stats: Option<&'a RawValue>,
}

/// The groups of one process that hold measurements.
#[derive(Default)]
pub struct Process {
    pub counters: Option<Counters>,
    pub memory: Option<Memory>,
    pub executions: Option<Executions>,
}

impl From<Groups<'_>> for Process {
    fn from(groups: Groups) -> Self {
        Self {
            counters: sound(groups.neuroncore_counters),
            memory: sound(groups.memory_used),
            executions: sound(groups.execution_stats),
        }
    }
}

/// A number that is a measurement: anything negative, absurd or of another type reads as unknown.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(from = "serde_json::Value")]
pub struct Figure(pub Option<f64>);

impl From<serde_json::Value> for Figure {
    fn from(value: serde_json::Value) -> Self {
        Self(value.as_f64().filter(|number| (0.0..1e18).contains(number)))
    }
}

/// Go writes an empty map or list as `null`.
fn or_empty<'de, D: serde::Deserializer<'de>, T: DeserializeOwned + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

pub type Figures = BTreeMap<String, Figure>;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub period: Figure,
    #[serde(deserialize_with = "or_empty")]
    pub neuroncores_in_use: BTreeMap<u32, CoreCounters>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CoreCounters {
    pub neuroncore_utilization: Figure,
    pub effective_flops: Figure,
    pub flops: Figure,
}

#[derive(Deserialize)]
pub struct Memory {
    pub neuron_runtime_used_bytes: UsedBytes,
    #[serde(default, deserialize_with = "or_empty")]
    pub loaded_models: Vec<Model>,
}

#[derive(Deserialize)]
pub struct UsedBytes {
    #[serde(default)]
    pub neuron_device: Figure,
    pub usage_breakdown: Breakdown,
}

#[derive(Deserialize)]
pub struct Breakdown {
    #[serde(default, deserialize_with = "or_empty")]
    pub neuroncore_memory_usage: BTreeMap<u32, Figures>,
}

#[derive(Deserialize)]
pub struct Model {
    #[serde(default, deserialize_with = "or_empty")]
    pub subgraphs: BTreeMap<String, Subgraph>,
}

#[derive(Deserialize)]
pub struct Subgraph {
    pub neuron_device_index: Option<u32>,
    /// Counted within the chip.
    pub neuroncore_index: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Executions {
    #[serde(alias = "inference_summary", deserialize_with = "or_empty")]
    pub execution_summary: Figures,
    #[serde(deserialize_with = "or_empty")]
    pub error_summary: Figures,
    #[serde(deserialize_with = "or_empty")]
    pub latency_stats: Latencies,
}

#[derive(Default, Deserialize)]
pub struct Latencies {
    pub total_latency: Option<Figures>,
    pub device_latency: Option<Figures>,
}

#[derive(Default, Deserialize)]
pub struct Hardware {
    pub neuron_device_type: Option<String>,
    pub neuron_device_count: Option<u32>,
    pub neuron_device_memory_size: Option<u64>,
    pub neuroncore_per_device_count: Option<u32>,
    pub logical_neuroncore_config: Option<u32>,
}

#[derive(Deserialize)]
struct Instance {
    instance_type: Option<String>,
}

#[derive(Deserialize)]
struct System<'a> {
    #[serde(borrow)]
    neuron_hw_counters: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct HardwareCounters {
    neuron_devices: Option<Vec<ChipCounters>>,
}

#[derive(Deserialize)]
pub struct ChipCounters {
    pub neuron_device_index: u32,
    #[serde(flatten)]
    pub events: Figures,
}
