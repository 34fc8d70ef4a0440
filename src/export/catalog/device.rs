//! Accelerators and disks. `device` is the index of a GPU or of a logical NeuronCore. `uuid` is NVIDIA's UUID, an AMD
//! GPU's PCI address, and empty for a NeuronCore.

use super::{Metric, Read, devices};

pub const METRICS: &[Metric] = &[
    Metric {
        name: "mfud_device_info",
        help: "What a GPU or logical NeuronCore is. Always 1.",
        read: Read::Series(&["device", "uuid", "device_name", "vendor", "driver"], |status, series| {
            for (index, uuid, device) in devices(status) {
                let driver = device.driver.as_deref().unwrap_or_default();
                series.add(&[&index, uuid, &device.name, device.vendor, driver], 1.0);
            }
        }),
    },
    Metric {
        name: "mfud_device_up",
        help: "1 while the device answers, 0 once it is lost.",
        read: Read::Device(|device| Some(f64::from(device.up))),
    },
    Metric {
        name: "mfud_device_utilization_ratio",
        help: "The share of time in which the device ran anything. It says nothing about FLOPs.",
        read: Read::Device(|device| device.utilization),
    },
    Metric {
        name: "mfud_device_idle_ratio",
        help: "The share of the last sampling period in which an NVIDIA GPU ran no kernel.",
        read: Read::Device(|device| device.idle),
    },
    Metric {
        name: "mfud_device_processes",
        help: "Compute processes on an NVIDIA GPU. The driver may leave out those of other containers.",
        read: Read::Device(|device| device.processes.map(f64::from)),
    },
    Metric {
        name: "mfud_device_ofu_ratio",
        help: "How busy the matrix units are against their peak, from the hardware's counters alone.",
        read: Read::Device(|device| device.ofu),
    },
    Metric {
        name: "mfud_device_tensor_active_ratio",
        help: "The share of cycles in which the tensor cores worked (Hopper and newer).",
        read: Read::Device(|device| device.tensor_active),
    },
    Metric {
        name: "mfud_device_sm_active_ratio",
        help: "The share of streaming multiprocessors that were busy (Hopper and newer).",
        read: Read::Device(|device| device.sm_active),
    },
    Metric {
        name: "mfud_device_memory_active_ratio",
        help: "The share of the memory's bandwidth in use (Hopper and newer).",
        read: Read::Device(|device| device.memory_active),
    },
    Metric {
        name: "mfud_device_flops_per_second",
        help: "FLOP/s that a NeuronCore executed, whether the model needs them or not.",
        read: Read::Device(|device| device.flops_per_second),
    },
    Metric {
        name: "mfud_device_memory_used_bytes",
        help: "Device memory that processes hold.",
        read: Read::Device(|device| device.memory_used_bytes),
    },
    Metric {
        name: "mfud_device_memory_free_bytes",
        help: "Device memory that can still be allocated; for a NeuronCore, in its bank.",
        read: Read::Device(|device| device.memory_free_bytes),
    },
    Metric {
        name: "mfud_device_memory_total_bytes",
        help: "All memory of a GPU, or of a NeuronCore's bank, which two cores may share.",
        read: Read::Device(|device| device.memory_total_bytes),
    },
    Metric {
        name: "mfud_device_memory_used_ratio",
        help: "How full that memory is, counting the driver's reserve and the bank's other core.",
        read: Read::Device(|device| device.memory_used_ratio()),
    },
    Metric {
        name: "mfud_device_memory_category_bytes",
        help: "A NeuronCore's memory by what it holds.",
        read: Read::DeviceByLabel(&["device", "uuid", "category"], |device| &device.memory_category_bytes),
    },
    Metric {
        name: "mfud_device_loaded_models",
        help: "NEFFs that are loaded on a NeuronCore.",
        read: Read::Device(|device| device.loaded_models),
    },
    Metric {
        name: "mfud_device_power_watts",
        help: "The power that the device draws.",
        read: Read::Device(|device| device.power_watts),
    },
    Metric {
        name: "mfud_device_power_limit_watts",
        help: "The power cap in force. A well-fed GPU runs close to it.",
        read: Read::Device(|device| device.power_limit_watts),
    },
    Metric {
        name: "mfud_device_energy_joules_total",
        help: "Energy since the driver was loaded.",
        read: Read::Device(|device| device.energy_joules),
    },
    Metric {
        name: "mfud_device_temperature_celsius",
        help: "The chip's temperature.",
        read: Read::Device(|device| device.temperature_celsius),
    },
    Metric {
        name: "mfud_device_memory_temperature_celsius",
        help: "The memory's temperature.",
        read: Read::Device(|device| device.memory_temperature_celsius),
    },
    Metric {
        name: "mfud_device_clock_hertz",
        help: "The clock of the streaming multiprocessors.",
        read: Read::Device(|device| device.clock_hertz),
    },
    Metric {
        name: "mfud_device_max_clock_hertz",
        help: "The highest that this clock can be.",
        read: Read::Device(|device| device.max_clock_hertz),
    },
    Metric {
        name: "mfud_device_memory_clock_hertz",
        help: "The memory's clock.",
        read: Read::Device(|device| device.memory_clock_hertz),
    },
    Metric {
        name: "mfud_device_throttled",
        help: "1 for each reason that holds the clocks down now. The power cap is normal; heat, hardware slowdown and the power brake are faults.",
        read: Read::DeviceByLabel(&["device", "uuid", "reason"], |device| &device.throttled),
    },
    Metric {
        name: "mfud_device_throttled_seconds_total",
        help: "Time with the clocks held down, since the driver was loaded. Reasons can overlap.",
        read: Read::DeviceByLabel(&["device", "uuid", "reason"], |device| &device.throttled_seconds),
    },
    Metric {
        name: "mfud_device_ecc_errors_total",
        help: "A GPU's ECC errors since the driver was loaded.",
        read: Read::DeviceByLabel(&["device", "uuid", "kind"], |device| &device.ecc_errors),
    },
    Metric {
        name: "mfud_device_remapped_rows",
        help: "Rows of memory that were replaced by spare ones, by the kind of error that they had.",
        read: Read::DeviceByLabel(&["device", "uuid", "kind"], |device| &device.remapped_rows),
    },
    Metric {
        name: "mfud_device_row_remap_pending",
        help: "1 where a row waits for a reset of the GPU to be replaced.",
        read: Read::Device(|device| device.row_remap_pending),
    },
    Metric {
        name: "mfud_device_row_remap_failed",
        help: "1 where a row could not be replaced.",
        read: Read::Device(|device| device.row_remap_failed),
    },
    Metric {
        name: "mfud_device_xid_events_total",
        help: "Xid errors of any code since the daemon started. It starts at 0, so alert on this one.",
        read: Read::Device(|device| Some(device.xid_errors.as_ref()?.values().sum::<u64>() as f64)),
    },
    Metric {
        name: "mfud_device_xid_errors_total",
        help: "Xid errors since the daemon started, by code.",
        read: Read::Series(&["device", "uuid", "xid"], |status, series| {
            for (index, uuid, device) in devices(status) {
                for (xid, &count) in device.xid_errors.iter().flatten() {
                    series.add(&[&index, uuid, &xid.to_string()], count as f64);
                }
            }
        }),
    },
    Metric {
        name: "mfud_device_link_bytes_per_second",
        help: "Traffic over PCIe and over all NVLinks, as the GPU transmits and receives it.",
        read: Read::Series(&["device", "uuid", "link", "direction"], |status, series| {
            for (index, uuid, device) in devices(status) {
                for (link, traffic) in [("pcie", device.pcie), ("nvlink", device.nvlink)] {
                    let Some(traffic) = traffic else { continue };
                    series.add(&[&index, uuid, link, "transmit"], traffic.transmit_bytes_per_second);
                    series.add(&[&index, uuid, link, "receive"], traffic.receive_bytes_per_second);
                }
            }
        }),
    },
    Metric {
        name: "mfud_neuron_executions_total",
        help: "Executions of NEFFs on this node since the daemon started.",
        read: Read::Series(&["outcome"], |status, series| {
            status.hardware.neuron.iter().for_each(|node| series.add_all(&[], &node.executions));
        }),
    },
    Metric {
        name: "mfud_neuron_execution_errors_total",
        help: "Errors in those executions.",
        read: Read::Series(&["kind"], |status, series| {
            status.hardware.neuron.iter().for_each(|node| series.add_all(&[], &node.execution_errors));
        }),
    },
    Metric {
        name: "mfud_neuron_execution_latency_seconds",
        help: "How long an execution took in the slowest process, in total and on the device.",
        read: Read::Series(&["scope", "percentile"], |status, series| {
            for node in status.hardware.neuron.iter() {
                series.add_all(&["total"], &node.total_latency_seconds);
                series.add_all(&["device"], &node.device_latency_seconds);
            }
        }),
    },
    Metric {
        name: "mfud_neuron_ecc_errors_total",
        help: "A Neuron chip's ECC events since the daemon started.",
        read: Read::Series(&["chip", "memory", "kind"], |status, series| {
            for (chip, errors) in status.hardware.neuron.iter().flat_map(|node| &node.ecc_errors) {
                series.add_all(&[&chip.to_string(), "hbm"], &errors.hbm);
                series.add_all(&[&chip.to_string(), "sram"], &errors.sram);
            }
        }),
    },
    Metric {
        name: "mfud_disk_free_bytes",
        help: "What can still be written to the file system of a watched folder.",
        read: Read::Series(&["folder"], |status, series| {
            status.hardware.disks.iter().for_each(|disk| series.add(&[&disk.folder], disk.free_bytes));
        }),
    },
    Metric {
        name: "mfud_disk_size_bytes",
        help: "The size of that file system.",
        read: Read::Series(&["folder"], |status, series| {
            status.hardware.disks.iter().for_each(|disk| series.add(&[&disk.folder], disk.size_bytes));
        }),
    },
    Metric {
        name: "mfud_source_absent",
        help: "1 where a sampler is down only because the node has no such driver.",
        read: Read::Series(&["source"], |status, series| {
            for health in &status.hardware.sources {
                series.add(&[health.source.into()], f64::from(health.is_absent()));
            }
        }),
    },
    Metric {
        name: "mfud_source_age_seconds",
        help: "Time since a sampler last answered.",
        read: Read::Series(&["source"], |status, series| {
            status.hardware.sources.iter().for_each(|health| series.add(&[health.source.into()], health.age_seconds));
        }),
    },
];
