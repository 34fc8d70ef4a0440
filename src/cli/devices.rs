//! `mfud devices`: the known peaks, and which of them this node has.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use crate::hardware::{self, Reading, Samplers};
use crate::peak::{Device, PeakTable, Precision};
use crate::text::Printable;
use crate::{config, daemon};

/// Show the known peak FLOP/s by device and precision, and the devices of this node
#[derive(clap::Args)]
pub struct Args {
    /// Show this device alone, with its other names and its sources; a whole name or alias, such as h100-sxm
    name: Option<String>,

    /// A config file whose [[peaks]] entries add or amend devices
    #[arg(long, env = "MFUD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// Run this program as neuron-monitor [default: neuron-monitor itself, where a Neuron device exists]
    #[arg(long, env = "MFUD_NEURON_MONITOR", value_name = "PROGRAM")]
    neuron_monitor: Option<PathBuf>,

    /// Where the node's sysfs is mounted, from which AMD's GPUs are read
    #[arg(long, env = "MFUD_SYSFS", value_name = "FOLDER", default_value = hardware::SYSFS)]
    sysfs: PathBuf,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The built-in devices, with those of the config file.
pub fn peak_table(file: Option<&Path>) -> anyhow::Result<PeakTable> {
    let custom = file.map(config::custom_devices).transpose()?;
    Ok(PeakTable::with_custom(&custom.unwrap_or_default())?)
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let table = peak_table(args.config.as_deref())?;
    let listing = match &args.name {
        Some(name) => Listing { devices: std::slice::from_ref(table.require(name)?), detected: None },
        None => {
            let options = hardware::Options::for_survey(args.neuron_monitor, args.sysfs);
            let detected = Detected::among(&Samplers::survey(&options, &table)?.devices, &table);
            Listing { devices: table.devices(), detected: Some(detected) }
        }
    };
    let text = match (&listing.detected, listing.devices) {
        _ if args.json => serde_json::to_string_pretty(&listing)?,
        (None, [device]) => details(device),
        (detected, devices) => overview(devices, detected.as_deref().unwrap_or_default()),
    };
    println!("{text}");
    daemon::exit(0)
}

#[derive(Serialize)]
struct Listing<'a> {
    devices: &'a [Device],
    #[serde(skip_serializing_if = "Option::is_none")]
    detected: Option<Vec<Detected<'a>>>,
}

/// This node's devices of one kind.
#[derive(Serialize)]
pub struct Detected<'a> {
    /// As the driver gives it.
    pub name: String,
    pub count: usize,
    pub known_as: Option<&'a str>,
    pub peak_tflops: Option<&'a BTreeMap<Precision, f64>>,
}

impl<'a> Detected<'a> {
    pub fn among(readings: &[Reading], table: &'a PeakTable) -> Vec<Self> {
        let mut counts = BTreeMap::<&str, usize>::new();
        for reading in readings.iter().filter(|reading| reading.up) {
            *counts.entry(&reading.name).or_default() += 1;
        }
        let kinds = counts.into_iter().map(|(name, count)| {
            let known = table.find(name);
            let (known_as, peak_tflops) = known.map(|device| (device.name.as_str(), &device.peak_tflops)).unzip();
            Self { name: name.into(), count, known_as, peak_tflops }
        });
        kinds.collect()
    }
}

fn overview(devices: &[Device], detected: &[Detected]) -> String {
    let mut table = Table::new();
    let precisions = Precision::ALL.map(Precision::as_str);
    table
        .load_style(presets::NOTHING)
        .set_header(["Device", "Vendor"].iter().chain(&precisions).chain(&["Confidence"]));
    for device in devices {
        let peaks =
            Precision::ALL.map(|precision| device.peak_tflops.get(&precision).map_or("-".into(), f64::to_string));
        let names = [Printable(&device.name).to_string(), device.vendor.clone()];
        table.add_row(names.iter().chain(&peaks).chain([&device.confidence]));
    }
    for column in table.column_iter_mut().skip(2).take(precisions.len()) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    let mut text = format!(
        "Dense TFLOP/s. `mfud devices NAME` shows a device's sources and other names.\n\n{}\n",
        table.trim_fmt()
    );
    if detected.is_empty() {
        text += "\nDetected here: none. `mfud doctor` says why.";
    }
    for Detected { name, count, known_as, .. } in detected {
        let peak = known_as.map_or("which has no known peak".into(), |known| format!("listed as {}", Printable(known)));
        text += &format!("\nDetected here: {count} x {}, {peak}", Printable(name));
    }
    text
}

fn details(device: &Device) -> String {
    let mut lines = vec![Printable(&device.name).to_string()];
    let mut line = |key: &str, value: &str| {
        if !value.is_empty() {
            lines.push(format!("  {key:<12}{}", Printable(value)));
        }
    };
    for precision in Precision::ALL {
        let peak = device.peak_tflops.get(&precision);
        line(
            precision.as_str(),
            &peak.map_or("no published figure".into(), |tflops| format!("{tflops} TFLOP/s, dense")),
        );
    }
    line("OFU clock", &device.ofu_clock_mhz.map(|mhz| format!("{mhz} MHz")).unwrap_or_default());
    line("Also named", &device.aliases.join(", "));
    line("Confidence", &device.confidence);
    line("Source", &device.source);
    line("Notes", &device.notes);
    lines.join("\n")
}
