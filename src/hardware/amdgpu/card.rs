//! One GPU's folder in sysfs. The units are those of the kernel's `Documentation/gpu/amdgpu/thermal.rst`.
//!
//! The error counts under `ras/` are left alone: on some models, reading them resets the hardware's error status.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::model::Model;
use crate::hardware::{Means, Reading};

/// A text file of sysfs holds one page at most.
const MAX_FILE_BYTES: u64 = 4096;
/// A whole GPU that is given to a virtual machine has 192 GiB or more, and half of the largest has 144.
const LEAST_WHOLE_BYTES: f64 = (160_u64 << 30) as f64;

pub struct Card {
    /// As in `0000:83:00.0`. A rank under HIP sends the same as its device's `uuid`.
    pub address: String,
    pub folder: PathBuf,
    model: Model,
    /// Kept while the GPU is lost, and so is its name.
    partitioned: bool,
    read_at: Option<Instant>,
}

impl Card {
    /// `None` for another driver's device, a connector, and the extra cards of partitions, which are no PCI devices.
    pub fn at(folder: PathBuf) -> Option<Self> {
        let uevent = text(&folder.join("uevent"))?;
        value(&uevent, "DRIVER=").filter(|driver| *driver == "amdgpu")?;
        let model = Model(u16::from_str_radix(value(&uevent, "PCI_ID=1002:")?, 16).ok()?);
        let address = value(&uevent, "PCI_SLOT_NAME=")?.to_owned();
        Some(Self { address, folder, model, partitioned: false, read_at: None })
    }

    pub fn is_instinct(&self) -> bool {
        self.model.instinct().is_some()
    }

    /// The graphics of a processor have no memory clock.
    pub fn is_discrete(&self) -> bool {
        self.hwmon().is_some_and(|hwmon| hwmon.join("freq2_input").exists())
    }

    /// A file that is missing or cannot be read leaves out its own figure.
    pub fn read(&mut self, index: u32, driver: Option<String>, max_gap: Duration) -> Reading {
        let up = Self::at(self.folder.clone()).is_some_and(|now| now.address == self.address);
        let mut reading =
            Reading { index, uuid: Some(self.address.clone()), vendor: "amd", driver, up, ..Reading::default() };
        let gap = self.read_at.take().map(|at| at.elapsed()).filter(|gap| *gap <= max_gap);
        if up {
            self.read_at = Some(Instant::now());
            self.read_memory(&mut reading);
            // Asking a sensor would wake a GPU that has been powered down for want of work.
            if text(&self.folder.join("power/runtime_status")).is_none_or(|status| status != "suspended") {
                self.read_sensors(&mut reading);
            }
            self.partitioned = self.is_partitioned(reading.memory_total_bytes);
        }
        // Under this name no rank takes the whole GPU's peak for that of its partition.
        reading.name = self.model.name() + if self.partitioned { " partitioned" } else { "" };
        reading.partitioned = self.partitioned;
        if let Some(gap) = gap {
            let power_watts = reading.power_watts.filter(|_| !self.model.shares_power_sensor());
            let (seconds, clock_hertz) = (gap.as_secs_f64(), reading.clock_hertz);
            reading.means = Means { seconds, power_watts, clock_hertz, ..Means::default() };
        }
        reading
    }

    fn is_partitioned(&self, memory_bytes: Option<f64>) -> bool {
        let path = self.folder.join("current_compute_partition");
        let by_mode = match text(&path) {
            Some(mode) => ["DPX", "TPX", "QPX", "CPX"].contains(&mode.as_str()),
            // The file cannot be read during a reset.
            None => self.partitioned && path.exists(),
        };
        by_mode || (self.model.is_virtual_function() && memory_bytes.is_none_or(|bytes| bytes < LEAST_WHOLE_BYTES))
    }

    fn read_memory(&self, reading: &mut Reading) {
        let used = number(&self.folder.join("mem_info_vram_used"));
        let total = number(&self.folder.join("mem_info_vram_total"));
        (reading.memory_used_bytes, reading.memory_total_bytes) = (used, total);
        reading.memory_free_bytes = total.zip(used).map(|(total, used)| (total - used).max(0.0));
    }

    fn read_sensors(&self, reading: &mut Reading) {
        let busy = number(&self.folder.join("gpu_busy_percent"));
        reading.utilization = busy.filter(|percent| *percent <= 100.0).map(|percent| percent / 100.0);
        let Some(hwmon) = self.hwmon() else { return };
        // A sensor that is not wired reads 0.
        let sensor = |file: &str| number(&hwmon.join(file)).filter(|figure| *figure > 0.0);
        let celsius = |label: &str| {
            let has_label = |n: &u8| text(&hwmon.join(format!("temp{n}_label"))).is_some_and(|own| own == label);
            Some(sensor(&format!("temp{}_input", (1..=3).find(has_label)?))? / 1e3)
        };
        reading.power_watts = sensor("power1_average").or_else(|| sensor("power1_input")).map(|micro| micro / 1e6);
        reading.power_limit_watts = sensor("power1_cap").map(|micro| micro / 1e6);
        reading.temperature_celsius = celsius("junction").or_else(|| celsius("edge"));
        reading.memory_temperature_celsius = celsius("mem");
        (reading.clock_hertz, reading.memory_clock_hertz) = (sensor("freq1_input"), sensor("freq2_input"));
    }

    fn hwmon(&self) -> Option<PathBuf> {
        Some(fs::read_dir(self.folder.join("hwmon")).ok()?.next()?.ok()?.path())
    }
}

pub fn text(path: &Path) -> Option<String> {
    Some(io::read_to_string(File::open(path).ok()?.take(MAX_FILE_BYTES)).ok()?.trim().to_owned())
}

fn number(path: &Path) -> Option<f64> {
    Some(text(path)?.parse::<u64>().ok()? as f64)
}

/// The rest of the line that begins with `key`.
fn value<'a>(lines: &'a str, key: &str) -> Option<&'a str> {
    lines.lines().find_map(|line| line.strip_prefix(key))
}
