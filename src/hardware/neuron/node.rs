//! Executions, errors and latency of the whole node. Reports count per period, so totals are kept here.

use super::cores::MAX_CORES;
use super::report::{Figures, Report};
use crate::hardware::reading::{ByLabel, NeuronNode};

/// Pairs of a label's value and the report's key for it.
type Keys = [(&'static str, &'static str)];

const OUTCOMES: &Keys = &[
    ("completed", "completed"),
    ("completed_with_error", "completed_with_err"),
    ("completed_with_numerical_error", "completed_with_num_err"),
    ("timed_out", "timed_out"),
    ("incorrect_input", "incorrect_input"),
    ("failed_to_queue", "failed_to_queue"),
];
/// `generic` is left out: it grows by thousands a second in healthy runs.
const ERRORS: &Keys = &[
    ("numerical", "numerical"),
    ("transient", "transient"),
    ("model", "model"),
    ("runtime", "runtime"),
    ("hardware", "hardware"),
];
const PERCENTILES: &Keys = &[("50", "p50"), ("99", "p99"), ("100", "p100")];
const HBM_ECC: &Keys = &[("corrected", "mem_ecc_corrected"), ("uncorrected", "mem_ecc_uncorrected")];
const SRAM_ECC: &Keys = &[("corrected", "sram_ecc_corrected"), ("uncorrected", "sram_ecc_uncorrected")];

pub fn add(node: &mut NeuronNode, report: &Report) {
    let sum = |a, b| a + b;
    if node.executions.is_empty() {
        // Counters that are there before the first process let `increase()` see that process's first error.
        let zeros = |keys: &Keys| keys.iter().map(|(label, _)| (*label, 0.0)).collect();
        (node.executions, node.execution_errors) = (zeros(OUTCOMES), zeros(ERRORS));
    }
    node.total_latency_seconds.clear();
    node.device_latency_seconds.clear();
    for executions in report.processes.iter().filter_map(|process| process.executions.as_ref()) {
        merge(&mut node.executions, &executions.execution_summary, OUTCOMES, sum);
        merge(&mut node.execution_errors, &executions.error_summary, ERRORS, sum);
        if let Some(latency) = &executions.latency_stats.total_latency {
            merge(&mut node.total_latency_seconds, latency, PERCENTILES, f64::max);
        }
        if let Some(latency) = &executions.latency_stats.device_latency {
            merge(&mut node.device_latency_seconds, latency, PERCENTILES, f64::max);
        }
    }
    for chip in report.chips.iter().filter(|chip| chip.neuron_device_index < MAX_CORES) {
        let errors = node.ecc_errors.entry(chip.neuron_device_index).or_default();
        merge(&mut errors.hbm, &chip.events, HBM_ECC, sum);
        merge(&mut errors.sram, &chip.events, SRAM_ECC, sum);
    }
}

fn merge(kept: &mut ByLabel, reported: &Figures, keys: &Keys, combine: fn(f64, f64) -> f64) {
    for (label, key) in keys {
        if let Some(figure) = reported.get(*key).and_then(|figure| figure.0) {
            let kept = kept.entry(label).or_default();
            *kept = combine(*kept, figure);
        }
    }
}
