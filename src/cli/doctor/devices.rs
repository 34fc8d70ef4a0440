//! Findings about drivers, devices and disks, from one survey by the daemon's own samplers.

use super::environment::Environment;
use super::finding::{Finding, Verdict};
use crate::cli::devices::Detected;
use crate::hardware::{Health, Reading, Snapshot, Source};
use crate::peak::{PeakTable, Precision};

/// The share of a disk that must be free for it to pass.
const ROOMY: f64 = 0.05;

pub fn examine(survey: &Snapshot, peaks: &PeakTable, environment: Environment) -> Vec<Finding> {
    let mut findings: Vec<_> = survey.sources.iter().filter_map(|health| source(health, survey, environment)).collect();
    if survey.sources.iter().all(|health| health.source != Source::Neuron) {
        let finding = Finding::new("neuron", Verdict::None, "there is no /dev/neuron* here");
        findings
            .push(finding.advise(format!("If this node has Trainium or Inferentia: {}", environment.to_see_neuron())));
    }
    for kind in Detected::among(&survey.devices, peaks) {
        let alike: Vec<_> = survey.devices.iter().filter(|device| device.up && device.name == kind.name).collect();
        findings.push(Finding::new("devices", Verdict::Ok, format!("{} x {}", kind.count, kind.name)));
        findings.push(peak(&kind, &alike));
        findings.push(ofu(&alike));
    }
    findings.extend(survey.devices.iter().filter_map(memory_faults));
    for disk in &survey.disks {
        let found = format!("{}: {:.1} of {:.1} GB free", disk.folder, disk.free_bytes / 1e9, disk.size_bytes / 1e9);
        findings.push(if disk.free_bytes >= ROOMY * disk.size_bytes {
            Finding::new("disk", Verdict::Ok, found)
        } else {
            Finding::new("disk", Verdict::Warning, found).advise("Compilation and checkpoints fail on a full disk.")
        });
    }
    findings
}

fn source(health: &Health, survey: &Snapshot, environment: Environment) -> Option<Finding> {
    let finding = |status, found: String| Finding::new(health.source.into(), status, found);
    if let Some(problem) = &health.problem {
        let status = if health.is_absent() { Verdict::None } else { Verdict::Failed };
        return Some(finding(status, problem.to_string()).advise(environment.advice(health.source, problem)));
    }
    let driver = |vendor| {
        let mut own = survey.devices.iter().filter(|device| device.vendor == vendor);
        own.find_map(|device| device.driver.as_deref()).unwrap_or("of unknown version")
    };
    match health.source {
        Source::Nvml => Some(finding(Verdict::Ok, format!("NVIDIA driver {}", driver("nvidia")))),
        Source::Amdgpu => Some(finding(Verdict::Ok, format!("AMD driver {}", driver("amd")))),
        Source::Neuron if survey.devices.iter().any(|device| device.vendor == "aws") => {
            Some(finding(Verdict::Ok, "neuron-monitor reports".into()))
        }
        Source::Neuron => Some(
            finding(Verdict::Warning, "neuron-monitor reports, but sees no device".into())
                .advise(format!("It must be able to open /dev/neuron*: {}", environment.to_see_neuron())),
        ),
        Source::Disk | Source::Simulated => None,
    }
}

fn peak(kind: &Detected, alike: &[&Reading]) -> Finding {
    if let Some((name, peaks)) = kind.known_as.zip(kind.peak_tflops.filter(|peaks| !peaks.is_empty())) {
        let figure = |(precision, tflops): (&Precision, &f64)| format!("{precision} {tflops}");
        let figures: Vec<_> = peaks.iter().map(figure).collect();
        return Finding::new("peak", Verdict::Ok, format!("{name}, dense TFLOP/s: {}", figures.join(", ")));
    }
    let finding =
        Finding::new("peak", Verdict::Warning, format!("none is known for {}, so there is no MFU", kind.name));
    finding.advise(if alike.iter().any(|device| device.partitioned && device.vendor == "amd") {
        "A partition has the GPU's peak times its share of the compute units. Give that with --peak-tflops."
    } else if alike.iter().any(|device| device.partitioned) {
        "A MIG slice has no published peak. Give the slice's with --peak-tflops."
    } else {
        "Give --peak-tflops, or add a [[peaks]] entry of that name to the config file."
    })
}

fn ofu(alike: &[&Reading]) -> Finding {
    let all = |test: fn(&Reading) -> bool| alike.iter().all(|device| test(device));
    let missing = |found, advice| Finding::new("ofu", Verdict::None, found).advise(advice);
    if all(|device| device.vendor == "aws") {
        if alike.iter().any(|core| core.ofu.is_some()) {
            return Finding::new("ofu", Verdict::Ok, "from neuron-monitor's FLOP/s");
        }
        missing("no FLOP/s, or no peak to divide them by", "neuron-monitor gives FLOP/s from Neuron 2.7 on.")
    } else if all(|device| device.vendor == "amd") {
        missing("AMD gives the matrix cores' activity only to a profiler", "MFU does not need it.")
    } else if all(|device| device.ofu.is_some()) {
        Finding::new("ofu", Verdict::Ok, "GPM gives tensor activity")
    } else if all(|device| device.partitioned) {
        missing("GPM is not read under MIG", "MFU does not need it.")
    } else if all(|device| device.tensor_active.is_some()) {
        missing(
            "GPM gives tensor activity, but the clock behind this GPU's peak is not known",
            "Set ofu_clock_mhz in a [[peaks]] entry of the config file.",
        )
    } else {
        missing(
            "GPM gives no tensor activity",
            "It exists on Hopper and newer, where some containers need more privileges for it. MFU does not need it.",
        )
    }
}

fn memory_faults(device: &Reading) -> Option<Finding> {
    let set = |figure: Option<f64>| figure.is_some_and(|figure| figure > 0.0);
    let (found, advice) = if set(device.row_remap_failed) {
        ("failed to remap a row of its memory", "The GPU needs to be replaced.")
    } else if set(device.row_remap_pending) {
        ("has a row of memory waiting to be remapped", "Reset the GPU before the next run.")
    } else if set(device.ecc_errors.get("uncorrected").copied()) {
        ("has had uncorrected ECC errors since its driver was loaded", "Reset the GPU before the next run.")
    } else {
        return None;
    };
    Some(Finding::new("memory", Verdict::Warning, format!("GPU {} {found}", device.index)).advise(advice))
}
