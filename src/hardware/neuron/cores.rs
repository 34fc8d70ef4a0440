//! From a report, which is ordered by process, to a reading for each logical core.
//!
//! Every process lists every core, with zeros for those that it does not use, so figures are summed over processes.

use std::collections::{BTreeMap, BTreeSet};

use super::chip::{Bank, Chip};
use super::report::{Counters, Memory, Model, Process, Report};
use crate::hardware::Reading;
use crate::peak::{PeakTable, Precision};

pub const MAX_CORES: u32 = 1024;
const CATEGORIES: [&str; 5] = ["constants", "model_code", "model_shared_scratchpad", "runtime_memory", "tensors"];
/// A process's first report can cover a few milliseconds, in which a rate of FLOPs is noise.
const MIN_RATE_SECONDS: f64 = 0.1;

type Cores = BTreeMap<u32, Reading>;

pub fn read(report: &Report, peaks: &PeakTable) -> Vec<Reading> {
    let chip = Chip::of(report);
    let core = |index| Reading { index, name: chip.core_name.clone(), vendor: "aws", up: true, ..Reading::default() };
    let mut cores: Cores = indices(report, &chip).into_iter().map(|index| (index, core(index))).collect();
    add_activity(&mut cores, &report.processes);
    add_memory(&mut cores, &report.processes, &chip);
    if let Some(bank) = chip.bank {
        add_headroom(&mut cores, bank);
    }
    let peak = peaks.find(&chip.core_name).and_then(|device| device.flops(Precision::Bf16));
    let with_ofu =
        |core: Reading| Reading { ofu: core.flops_per_second.zip(peak).map(|(done, peak)| done / peak), ..core };
    cores.into_values().map(with_ofu).collect()
}

/// The cores that the node is said to have, and any more that a process lists.
fn indices(report: &Report, chip: &Chip) -> BTreeSet<u32> {
    let count = report.hardware.neuron_device_count.zip(chip.logical_cores);
    let count = count.map_or(0, |(chips, cores)| chips.saturating_mul(cores).min(MAX_CORES));
    let counters = report.processes.iter().filter_map(|process| process.counters.as_ref());
    let listed = counters.flat_map(|counters| counters.neuroncores_in_use.keys().copied());
    (0..count).chain(listed.filter(|&index| index < MAX_CORES)).collect()
}

/// A sum over processes, of which some may not have said. A core runs one process at a time, so work that is seen is
/// all of it; but where none is seen, it may be the silent process's.
fn total(parts: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    let (sum, complete) =
        parts.fold((0.0, true), |(sum, all), part| (sum + part.unwrap_or(0.0), all && part.is_some()));
    (complete || sum > 0.0).then_some(sum)
}

fn add_activity(cores: &mut Cores, processes: &[Process]) {
    for (index, core) in cores {
        let percent = |counters: &Counters| match counters.neuroncores_in_use.get(index) {
            Some(core) => core.neuroncore_utilization.0,
            None => Some(0.0),
        };
        let flops = |counters: &Counters| match counters.neuroncores_in_use.get(index) {
            Some(_) if counters.period.0.is_some_and(|seconds| seconds < MIN_RATE_SECONDS) => None,
            Some(core) => core.effective_flops.0.or(core.flops.0),
            None => Some(0.0),
        };
        let counters = processes.iter().map(|process| process.counters.as_ref());
        core.utilization = total(counters.clone().map(|counters| percent(counters?))).map(|percent| percent / 100.0);
        core.flops_per_second = total(counters.map(|counters| flops(counters?)));
    }
}

fn add_memory(cores: &mut Cores, processes: &[Process], chip: &Chip) {
    for core in cores.values_mut() {
        core.memory_category_bytes = CATEGORIES.into_iter().chain(["other"]).map(|category| (category, 0.0)).collect();
        core.loaded_models = chip.logical_cores.map(|_| 0.0);
    }
    for memory in processes.iter().filter_map(|process| process.memory.as_ref()) {
        add_categories(cores, memory);
        for index in memory.loaded_models.iter().flat_map(|model| cores_of(model, chip)) {
            if let Some(count) = cores.get_mut(&index).and_then(|core| core.loaded_models.as_mut()) {
                *count += 1.0;
            }
        }
    }
    let complete = processes.iter().all(|process| process.memory.is_some());
    for core in cores.values_mut() {
        let used: f64 = core.memory_category_bytes.values().sum();
        if complete || used > 0.0 {
            core.memory_used_bytes = Some(used);
        } else {
            core.memory_category_bytes.clear();
            core.loaded_models = None;
        }
    }
}

/// A process's total can exceed its categories. The rest takes room too, and is shared out among its cores as `other`.
fn add_categories(cores: &mut Cores, memory: &Memory) {
    let used = &memory.neuron_runtime_used_bytes;
    let mut add = |index: u32, category, bytes| {
        if let Some(core) = cores.get_mut(&index) {
            *core.memory_category_bytes.entry(category).or_default() += bytes;
        }
    };
    let (mut listed, mut own_cores) = (0.0, BTreeSet::new());
    for (&index, categories) in &used.usage_breakdown.neuroncore_memory_usage {
        for (name, bytes) in categories {
            if let Some(bytes) = bytes.0.filter(|&bytes| bytes > 0.0) {
                add(index, CATEGORIES.into_iter().find(|known| known == name).unwrap_or("other"), bytes);
                listed += bytes;
                own_cores.insert(index);
            }
        }
    }
    let rest = used.neuron_device.0.map_or(0.0, |all| (all - listed).max(0.0));
    for &index in &own_cores {
        add(index, "other", (rest / own_cores.len() as f64).round());
    }
}

fn cores_of(model: &Model, chip: &Chip) -> BTreeSet<u32> {
    let cores = model.subgraphs.values().filter_map(|subgraph| {
        let (per_chip, within) = (chip.logical_cores?, subgraph.neuroncore_index?);
        subgraph.neuron_device_index?.checked_mul(per_chip)?.checked_add(within % per_chip)
    });
    cores.collect()
}

fn add_headroom(cores: &mut Cores, bank: Bank) {
    let mut banks: BTreeMap<u32, Option<f64>> = BTreeMap::new();
    for (index, core) in &*cores {
        let used = banks.entry(index / bank.logical_cores).or_insert(Some(0.0));
        *used = used.zip(core.memory_used_bytes).map(|(others, own)| others + own);
    }
    for (index, core) in cores {
        core.memory_total_bytes = Some(bank.bytes);
        core.memory_free_bytes = banks[&(index / bank.logical_cores)].map(|used| (bank.bytes - used).max(0.0));
    }
}
