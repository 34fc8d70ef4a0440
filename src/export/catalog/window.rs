//! Gauges of each run's last window, over this node's ranks.

use super::{Metric, Read};

pub const METRICS: &[Metric] = &[
    Metric {
        name: "mfud_mfu_ratio",
        help: "Model FLOPs over the devices' peak in training time. Attention counts the pairs that masks leave visible.",
        read: Read::Window("mfu", |window| window.figures.mfu),
    },
    Metric {
        name: "mfud_mfu_full_attention_ratio",
        help: "MFU with each document's whole attention square.",
        read: Read::Window("mfu_full_attention", |window| window.figures.mfu_full_attention),
    },
    Metric {
        name: "mfud_mfu_bf16_ratio",
        help: "MFU over the bf16 peak, whatever the run's precision.",
        read: Read::Window("mfu_bf16", |window| window.figures.mfu_bf16),
    },
    Metric {
        name: "mfud_hfu_ratio",
        help: "MFU with padding and recomputation counted as work.",
        read: Read::Window("hfu", |window| window.figures.hfu),
    },
    Metric {
        name: "mfud_ofu_ratio",
        help: "How busy the matrix units of the run's devices were in training time, by their own counters.",
        read: Read::Window("ofu", |window| window.hardware.ofu),
    },
    Metric {
        name: "mfud_flops_per_second_per_device",
        help: "Model FLOPs per training second and device.",
        read: Read::Window("flops_per_second_per_device", |window| window.figures.flops_per_second_per_device),
    },
    Metric {
        name: "mfud_tokens_per_second_per_device",
        help: "Real tokens per training second and device.",
        read: Read::Window("tokens_per_second_per_device", |window| window.figures.tokens_per_second_per_device),
    },
    Metric {
        name: "mfud_samples_per_second_per_device",
        help: "Rows of batches (sequences, images or clips) per second of training time and device.",
        read: Read::Window("samples_per_second_per_device", |window| window.figures.samples_per_second_per_device),
    },
    Metric {
        name: "mfud_step_duration_seconds",
        help: "Training seconds per optimizer step.",
        read: Read::Window("step_seconds", |window| window.figures.step_seconds),
    },
    Metric {
        name: "mfud_goodput_ratio",
        help: "Training time over all the time of the window, pauses included.",
        read: Read::Window("goodput", |window| window.figures.goodput),
    },
    Metric {
        name: "mfud_energy_per_token_joules",
        help: "The devices' energy in training time, per real token.",
        read: Read::Window("joules_per_token", |window| window.hardware.joules_per_token),
    },
    Metric {
        name: "mfud_peak_memory_bytes",
        help: "The most memory that any of the run's devices held.",
        read: Read::Window("peak_memory_bytes", |window| window.hardware.peak_memory_bytes),
    },
    Metric {
        name: "mfud_throttled_duration_seconds",
        help: "Training seconds under thermal or hardware slowdown, summed over the run's devices.",
        read: Read::Window("throttled_seconds", |window| window.hardware.throttled_seconds),
    },
    Metric {
        name: "mfud_mfu_implausible",
        help: "1 where MFU is above 100%, so that the FLOP count, the token count or the peak is wrong.",
        read: Read::Window("mfu_implausible", |window| window.figures.mfu.map(|_| window.implausible.into())),
    },
    Metric {
        name: "mfud_mfu_exceeds_ofu",
        help: "1 where MFU is above OFU by more than the counters' error, so that the FLOP count is suspect.",
        read: Read::Window("mfu_exceeds_ofu", |window| window.mfu_exceeds_ofu.map(f64::from)),
    },
    Metric {
        name: "mfud_window_missing_ranks",
        help: "Connected ranks that the window closed without.",
        read: Read::Window("missing_ranks", |window| Some(window.missing_ranks.len() as f64)),
    },
];
