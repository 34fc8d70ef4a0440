//! Peak FLOP/s by device name and precision.
//!
//! The figures are dense, and stand in `peaks.csv` with their sources. Names are matched whole: a substring match
//! prices an `RTX A4000` as an A40, and a MIG slice as the GPU that it is cut from.

mod precision;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

pub use precision::Precision;

use crate::text::{self, Printable};

/// Far above any device, and far below a figure given in FLOP/s by mistake.
const MAX_TFLOPS: f64 = 1e6;

/// A kind of accelerator: a GPU, or one logical NeuronCore.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Device {
    pub name: String,
    pub vendor: String,
    /// What drivers call it, and short names for the command line.
    pub aliases: Vec<String>,
    pub peak_tflops: BTreeMap<Precision, f64>,
    /// The clock at which the tensor cores reach the peak. It is often below the highest clock that the driver reports.
    pub ofu_clock_mhz: Option<f64>,
    pub confidence: String,
    pub source: String,
    pub notes: String,
}

impl Device {
    /// Dense FLOP/s, if a figure is published for this precision.
    pub fn flops(&self, precision: Precision) -> Option<f64> {
        self.peak_tflops.get(&precision).map(|tflops| tflops * 1e12)
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name).chain(&self.aliases).map(String::as_str)
    }

    fn is_called(&self, name: &str) -> bool {
        self.names().any(|own| spelling(own).eq(spelling(name)))
    }
}

/// A name without what people write in several ways: case, and whether a space, `-` or `_` parts its words.
fn spelling(name: &str) -> impl Iterator<Item = char> {
    name.trim().chars().map(|c| if matches!(c, ' ' | '_') { '-' } else { c.to_ascii_lowercase() })
}

/// One `[[peaks]]` entry of the config file. Under a built-in device's name it amends that device.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct CustomDevice {
    name: String,
    #[serde(default)]
    aliases: Vec<String>,
    #[serde(default)]
    peak_tflops: BTreeMap<Precision, f64>,
    ofu_clock_mhz: Option<f64>,
    source: Option<String>,
}

impl CustomDevice {
    fn check(&self) -> Result<(), Problem> {
        if self.aliases.iter().chain([&self.name]).any(|name| name.trim().is_empty()) {
            return Err(Problem::EmptyName);
        }
        if let Some((&precision, &tflops)) = self.peak_tflops.iter().find(|(_, t)| !(1e-6..=MAX_TFLOPS).contains(*t)) {
            return Err(Problem::Peak(precision, tflops));
        }
        match self.ofu_clock_mhz {
            Some(mhz) if !(100.0..=10_000.0).contains(&mhz) => Err(Problem::Clock(mhz)),
            _ => Ok(()),
        }
    }

    /// The built-in device with this entry's changes, or a new one.
    fn applied_to(&self, builtin: Option<&Device>) -> Result<Device, Problem> {
        let mut device = match builtin {
            Some(device) => device.clone(),
            None if self.peak_tflops.is_empty() => return Err(Problem::NoPeak),
            None => Device {
                name: self.name.clone(),
                vendor: "custom".into(),
                aliases: Vec::new(),
                peak_tflops: BTreeMap::new(),
                ofu_clock_mhz: None,
                confidence: String::new(),
                source: String::new(),
                notes: String::new(),
            },
        };
        device.aliases.extend_from_slice(&self.aliases);
        device.ofu_clock_mhz = self.ofu_clock_mhz.or(device.ofu_clock_mhz);
        if !self.peak_tflops.is_empty() {
            device.peak_tflops.extend(&self.peak_tflops);
            device.confidence = "user".into();
            device.source = self.source.clone().unwrap_or_else(|| "the config file".into());
            device.notes.clear();
        }
        Ok(device)
    }
}

/// A `[[peaks]]` entry that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("[[peaks]] entry \"{}\": {problem}", Printable(name))]
pub struct PeakError {
    name: String,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("a name or alias is empty")]
    EmptyName,
    #[error("a new device needs a peak, as in peak_tflops = {{ bf16 = 312 }}")]
    NoPeak,
    #[error("peak_tflops.{0} is {1}; give dense TFLOP/s, above 0 and at most {MAX_TFLOPS}")]
    Peak(Precision, f64),
    #[error("ofu_clock_mhz is {0}; give MHz, from 100 to 10000")]
    Clock(f64),
    #[error("the alias \"{}\" already names {}", Printable(.0), Printable(.1))]
    AliasTaken(String, String),
    #[error("an earlier entry describes the same device; merge the two")]
    Repeated,
}

/// The known devices. Cheap to clone.
#[derive(Clone, Debug)]
pub struct PeakTable {
    devices: Arc<[Device]>,
}

impl Default for PeakTable {
    fn default() -> Self {
        Self::builtin()
    }
}

impl PeakTable {
    pub fn builtin() -> Self {
        static TABLE: LazyLock<PeakTable> = LazyLock::new(|| {
            let rows = csv::Reader::from_reader(&include_bytes!("peaks.csv")[..]).into_deserialize::<Row>();
            PeakTable { devices: rows.map(|row| row.expect("peaks.csv is checked by the tests").into()).collect() }
        });
        TABLE.clone()
    }

    /// The built-in devices, amended and followed by the user's.
    pub fn with_custom(custom: &[CustomDevice]) -> Result<Self, PeakError> {
        let mut devices = Self::builtin().devices.to_vec();
        let mut described = BTreeSet::new();
        for entry in custom {
            add(&mut devices, &mut described, entry)
                .map_err(|problem| PeakError { name: entry.name.clone(), problem })?;
        }
        Ok(Self { devices: devices.into() })
    }

    /// The device with this whole name or alias.
    pub fn find(&self, name: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.is_called(name))
    }

    /// The FLOP/s of a device in a precision, both by name.
    pub fn flops(&self, device: &str, precision: &str) -> Option<f64> {
        self.find(device)?.flops(precision.parse().ok()?)
    }

    /// As [`Self::find`], for a name that a user typed: the error says what they may have meant.
    pub fn require(&self, name: &str) -> Result<&Device, UnknownDevice> {
        self.find(name).ok_or_else(|| UnknownDevice { name: text::shortened(name, 256), similar: self.similar(name) })
    }

    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// Devices that have all of `name`'s words in one of their names, or else the one with the closest spelling.
    fn similar(&self, name: &str) -> Vec<String> {
        let spelt = |name: &str| spelling(name).take(256).collect::<String>();
        let wanted = spelt(name);
        let has_words = |own: String| wanted.split('-').all(|word| own.split('-').any(|other| other == word));
        let related = self.devices.iter().filter(|device| device.names().map(spelt).any(has_words));
        let related: Vec<_> = related.take(6).map(|device| device.name.clone()).collect();
        if !related.is_empty() {
            return related;
        }
        let all: Vec<_> = self.devices.iter().flat_map(Device::names).map(spelt).collect();
        let closest = text::closest(&wanted, all.iter().map(String::as_str)).and_then(|name| self.find(name));
        closest.map(|device| device.name.clone()).into_iter().collect()
    }
}

fn add(devices: &mut Vec<Device>, described: &mut BTreeSet<usize>, entry: &CustomDevice) -> Result<(), Problem> {
    entry.check()?;
    let position = |name: &str| devices.iter().position(|device| device.is_called(name));
    let at = position(&entry.name).unwrap_or(devices.len());
    if !described.insert(at) {
        return Err(Problem::Repeated);
    }
    for alias in &entry.aliases {
        if let Some(other) = position(alias).filter(|&other| other != at) {
            return Err(Problem::AliasTaken(alias.clone(), devices[other].name.clone()));
        }
    }
    let device = entry.applied_to(devices.get(at))?;
    match devices.get_mut(at) {
        Some(builtin) => *builtin = device,
        None => devices.push(device),
    }
    Ok(())
}

/// A name that is not in the table.
#[derive(Debug, thiserror::Error)]
pub struct UnknownDevice {
    name: String,
    similar: Vec<String>,
}

impl std::fmt::Display for UnknownDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "unknown device \"{}\"", Printable(&self.name))?;
        if self.name.split(' ').any(|word| word == "MIG") {
            write!(f, ": a MIG slice has no published peak")?;
        } else if self.name.contains(" partition") {
            write!(f, ": a partition has only its share of the GPU's peak")?;
        } else if !self.similar.is_empty() {
            write!(f, " (similar: {})", Printable(&self.similar.join(", ")))?;
        }
        write!(f, ". `mfud devices` lists the known ones; a [[peaks]] entry in the config file adds another")
    }
}

#[derive(Deserialize)]
struct Row {
    name: String,
    vendor: String,
    aliases: String,
    fp32: Option<f64>,
    tf32: Option<f64>,
    bf16: Option<f64>,
    fp16: Option<f64>,
    fp8: Option<f64>,
    fp4: Option<f64>,
    ofu_clock_mhz: Option<f64>,
    confidence: String,
    source: String,
    notes: String,
}

impl From<Row> for Device {
    fn from(row: Row) -> Self {
        let peaks = Precision::ALL.into_iter().zip([row.fp32, row.tf32, row.bf16, row.fp16, row.fp8, row.fp4]);
        Self {
            name: row.name,
            vendor: row.vendor,
            aliases: row.aliases.split_terminator('|').map(str::to_owned).collect(),
            peak_tflops: peaks.filter_map(|(precision, tflops)| Some((precision, tflops?))).collect(),
            ofu_clock_mhz: row.ofu_clock_mhz,
            confidence: row.confidence,
            source: row.source,
            notes: row.notes,
        }
    }
}
