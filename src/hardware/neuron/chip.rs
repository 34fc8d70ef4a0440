//! Which chip a node has, and how its logical cores share it.

use super::report::Report;
use crate::text;

const GIB: u64 = 1 << 30;

struct Family {
    name: &'static str,
    /// Values of `neuron_device_type`.
    types: &'static [&'static str],
    /// For releases before 2.19, which name only the instance.
    instance_prefix: &'static str,
    physical_cores: u32,
    /// Whether physical cores can be paired into logical ones (LNC=2).
    pairs_cores: bool,
    banks: u32,
    memory_bytes: u64,
}

#[rustfmt::skip]
const FAMILIES: [Family; 4] = [
    Family { name: "Trainium1", types: &["trainium", "trainium1"], instance_prefix: "trn1", physical_cores: 2, pairs_cores: false, banks: 2, memory_bytes: 32 * GIB },
    Family { name: "Inferentia2", types: &["inferentia2"], instance_prefix: "inf2", physical_cores: 2, pairs_cores: false, banks: 2, memory_bytes: 32 * GIB },
    Family { name: "Trainium2", types: &["trainium2"], instance_prefix: "trn2", physical_cores: 8, pairs_cores: true, banks: 4, memory_bytes: 96 * GIB },
    Family { name: "Trainium3", types: &["trainium3"], instance_prefix: "trn3", physical_cores: 8, pairs_cores: true, banks: 4, memory_bytes: 144 * GIB },
];

pub struct Chip {
    /// What the peak table calls one of its logical cores.
    pub core_name: String,
    pub logical_cores: Option<u32>,
    pub bank: Option<Bank>,
}

/// A core allocates from one bank of HBM only, and runs out when that is full, whatever the rest of the chip holds.
#[derive(Clone, Copy)]
pub struct Bank {
    pub bytes: f64,
    pub logical_cores: u32,
}

impl Chip {
    pub fn of(report: &Report) -> Self {
        let hardware = &report.hardware;
        let device_type = hardware.neuron_device_type.as_deref().filter(|name| !name.is_empty());
        let reported_cores = hardware.neuroncore_per_device_count.filter(|&cores| cores > 0);
        let by_type = |family: &&Family| device_type.is_some_and(|name| family.types.contains(&&*name.to_lowercase()));
        let by_instance = |family: &&Family| {
            report.instance_type.as_ref().is_some_and(|name| name.starts_with(family.instance_prefix))
        };
        let Some(family) = FAMILIES.iter().find(by_type).or_else(|| FAMILIES.iter().find(by_instance)) else {
            let core_name = format!("{} core", text::shortened(device_type.unwrap_or("Neuron"), 64));
            return Self { core_name, logical_cores: reported_cores, bank: None };
        };

        let (core_name, logical_cores) = if family.pairs_cores {
            let stated = hardware.logical_neuroncore_config.filter(|&lnc| lnc > 0);
            match stated.or(reported_cores.map(|cores| family.physical_cores / cores)) {
                Some(lnc @ (1 | 2)) => (format!("{} core LNC={lnc}", family.name), family.physical_cores / lnc),
                // The two settings differ twofold in their peak, so neither is assumed.
                _ => {
                    return Self {
                        core_name: format!("{} core", family.name),
                        logical_cores: reported_cores,
                        bank: None,
                    };
                }
            }
        } else {
            (format!("{} core", family.name), family.physical_cores)
        };
        let memory = hardware.neuron_device_memory_size.filter(|&bytes| bytes > 0).unwrap_or(family.memory_bytes);
        let bank = Bank { bytes: memory as f64 / f64::from(family.banks), logical_cores: logical_cores / family.banks };
        Self { core_name, logical_cores: Some(logical_cores), bank: Some(bank) }
    }
}
