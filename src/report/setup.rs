//! The line that says what a run is: the inputs of its MFU.

use crate::ledger::RunInfo;
use crate::text::units::{counted, precise, significant};

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// The model, the length, the device and its peak.
    Brief,
    /// Also the ranks and their layout, and where the cost and the peak come from.
    Full,
}

pub fn setup(info: &RunInfo, detail: Detail) -> Vec<String> {
    let length = info.seq_len.map(|length| format!("sequences of {}", significant(length))).unwrap_or_default();
    let device = info.device_name.clone().unwrap_or_default();
    let peak = |digits: fn(f64) -> String, source: &str| match info.peak_flops_per_device {
        Some(peak) => format!("{} peak {} TFLOP/s{source}", info.precision, digits(peak / 1e12)),
        None => String::new(),
    };
    let mut parts = match detail {
        Detail::Brief => vec![info.model_type.clone(), length, device, peak(significant, "")],
        Detail::Full => {
            let ranks = counted(info.world_size.into(), "rank");
            vec![cost(info), length, ranks, layout(info), device, peak(precise, peak_source(info))]
        }
    };
    parts.retain(|part| !part.is_empty());
    parts
}

fn cost(info: &RunInfo) -> String {
    match info.flops_source {
        "" => String::new(),
        "declared" | "measured" | "reported" => format!("{} FLOPs", info.flops_source),
        "recorded" if info.model_type.is_empty() => "recorded FLOPs".into(),
        "daemon" => format!("{} (from --model)", info.model_type),
        source => format!("{} ({source})", info.model_type),
    }
}

fn layout(RunInfo { parallel, .. }: &RunInfo) -> String {
    let sizes = [("tp", parallel.tp), ("pp", parallel.pp), ("cp", parallel.cp), ("ep", parallel.ep)];
    let sizes = sizes.iter().filter(|(_, size)| *size > 1).map(|(name, size)| format!("{name} {size}"));
    sizes.collect::<Vec<_>>().join(", ")
}

fn peak_source(info: &RunInfo) -> &'static str {
    match info.peak_source {
        "declared" => " (declared)",
        "daemon" => " (from --peak-tflops)",
        _ => "",
    }
}
