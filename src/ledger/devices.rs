//! The node's devices: which belong to a rank, and what their peak is.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::unavailable::{Reason, Unavailable};
use crate::peak::{PeakTable, Precision};
use crate::protocol::Device;

const MAX_DEVICES: usize = 1024;

/// What the ledger needs from a device's counters, whoever made the device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceSample {
    pub index: u32,
    /// `None` for a device that is known by its index alone, such as a Neuron core.
    pub uuid: Option<String>,
    pub name: String,
    /// The seconds that this sample covers, up to its arrival.
    pub interval: f64,
    pub ofu: Option<f64>,
    pub power_watts: Option<f64>,
    pub memory_used_bytes: Option<f64>,
    pub clock_hertz: Option<f64>,
    /// The share of the interval under thermal or hardware slowdown. The power cap is not one.
    pub slowdown: Option<f64>,
    /// The share of the interval in which no kernel ran.
    pub idle: Option<f64>,
    /// Those with a compute context. Only their number is known, since their ids may be of another namespace.
    pub processes: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceId {
    Uuid(String),
    Index(u32),
}

impl DeviceSample {
    pub(super) fn id(&self) -> DeviceId {
        self.uuid.clone().map_or(DeviceId::Index(self.index), DeviceId::Uuid)
    }

    pub fn is(&self, id: &DeviceId) -> bool {
        match id {
            DeviceId::Uuid(uuid) => self.uuid.as_ref() == Some(uuid),
            DeviceId::Index(index) => self.uuid.is_none() && self.index == *index,
        }
    }
}

/// The index and name of every device that was sampled. They outlast a driver that is lost, and so does a rank's peak.
#[derive(Debug, Default)]
pub struct Inventory(BTreeMap<DeviceId, (u32, String)>);

/// A rank's devices, as far as they could be identified.
#[derive(Clone, Debug)]
pub struct Placement {
    /// All the devices of the rank, or none.
    pub ids: Vec<DeviceId>,
    /// The index of the first one, as its own series are labelled.
    pub index: Option<u32>,
    pub name: Option<String>,
    pub peak: Result<Peak, Unavailable>,
}

/// FLOP/s of one device.
#[derive(Clone, Copy, Debug)]
pub struct Peak {
    pub flops: f64,
    pub bf16: Option<f64>,
    /// `declared`, `daemon`, `name`, `sampled` or `node`.
    pub source: &'static str,
}

/// What the daemon knows about peaks.
pub struct Peaks<'a> {
    pub table: &'a PeakTable,
    pub daemon_tflops: Option<f64>,
}

impl Inventory {
    /// Returns whether anything was new.
    pub fn note(&mut self, samples: &[DeviceSample]) -> bool {
        let mut changed = false;
        for sample in samples {
            let (id, entry) = (sample.id(), (sample.index, sample.name.clone()));
            if self.0.get(&id).map_or(self.0.len() < MAX_DEVICES, |known| *known != entry) {
                self.0.insert(id, entry);
                changed = true;
            }
        }
        changed
    }

    pub fn place(&self, device: &Device, precision: &str, peaks: &Peaks) -> Placement {
        let first = device.uuid.clone().map(DeviceId::Uuid).or(device.index.map(DeviceId::Index));
        let sampled = first.as_ref().and_then(|id| self.0.get(id));
        let named = (device.name.as_deref().map(|name| (name, "name")))
            .or(sampled.map(|(_, name)| (name.as_str(), "sampled")))
            .or_else(|| self.common_name().map(|name| (name, "node")));
        let ids = match first.filter(|_| sampled.is_some()) {
            Some(id) if device.count == 1 => vec![id],
            Some(DeviceId::Index(first)) => {
                let ids = (first..first.saturating_add(device.count)).map(DeviceId::Index);
                ids.map(|id| self.0.contains_key(&id).then_some(id)).collect::<Option<_>>().unwrap_or_default()
            }
            _ => self.whole_node(device),
        };
        Placement {
            ids,
            index: sampled.map(|(index, _)| *index),
            name: named.map(|(name, _)| name.to_owned()),
            peak: peaks.of(device, named, precision),
        }
    }

    /// One process that drives as many devices as the node has, as under JAX, has all of them.
    fn whole_node(&self, device: &Device) -> Vec<DeviceId> {
        let fits = device.count > 1 && device.count as usize == self.0.len();
        let alike = device.name.as_deref().is_none_or(|name| Some(name) == self.common_name());
        self.0.keys().filter(|_| fits && alike).cloned().collect()
    }

    fn common_name(&self) -> Option<&str> {
        let mut names = self.0.values().map(|(_, name)| name.as_str());
        let first = names.next()?;
        names.all(|name| name == first).then_some(first)
    }
}

impl Peaks<'_> {
    fn of(&self, device: &Device, named: Option<(&str, &'static str)>, precision: &str) -> Result<Peak, Unavailable> {
        const REMEDY: &str = "send `device.peak_tflops`, or give the daemon --peak-tflops";
        let parsed = precision.parse::<Precision>().ok();
        let known = named.and_then(|(name, _)| self.table.find(name));
        let table_bf16 = known.and_then(|device| device.flops(Precision::Bf16));
        let given = device.peak_tflops.map(|t| (t, "declared")).or(self.daemon_tflops.map(|t| (t, "daemon")));
        if let Some((tflops, source)) = given {
            let flops = tflops * 1e12;
            return Ok(Peak {
                flops,
                bf16: if parsed == Some(Precision::Bf16) { Some(flops) } else { table_bf16 },
                source,
            });
        }
        let Some((name, source)) = named else {
            return Err(
                Reason::UnknownDevice.because(format!("the rank names no device, and none was detected: {REMEDY}"))
            );
        };
        let known =
            known.ok_or_else(|| Reason::UnknownDevice.because(format!("no peak is known for `{name}`: {REMEDY}")))?;
        let flops = parsed.and_then(|precision| known.flops(precision)).ok_or_else(|| {
            Reason::UnknownPrecision.because(format!("no `{precision}` peak is known for `{name}`: {REMEDY}"))
        })?;
        Ok(Peak { flops, bf16: table_bf16, source })
    }
}
