//! The daemon's own health.

use super::{Metric, Read};

pub const METRICS: &[Metric] = &[
    Metric {
        name: "mfud_build_info",
        help: "The daemon's version. Always 1.",
        read: Read::Series(&["version"], |_, series| series.add(&[env!("CARGO_PKG_VERSION")], 1.0)),
    },
    Metric {
        name: "mfud_source_up",
        help: "1 while a source of readings works, 0 while it does not.",
        read: Read::Series(&["source"], |status, series| {
            let others = status.health.sources.iter().map(|(source, up)| (*source, *up));
            status.hardware.sources().chain(others).for_each(|(source, up)| series.add(&[source], f64::from(up)));
        }),
    },
    Metric {
        name: "mfud_sink_up",
        help: "1 if the latest attempt to export to a sink succeeded, 0 if it failed.",
        read: Read::Series(&["sink"], |status, series| {
            status.health.sinks.iter().for_each(|(sink, health)| series.add(&[sink], health.up.map(f64::from)));
        }),
    },
    Metric {
        name: "mfud_export_failures_total",
        help: "Attempts to export that failed.",
        read: Read::Series(&["sink"], |status, series| {
            status.health.sinks.iter().for_each(|(sink, health)| series.add(&[sink], health.failures as f64));
        }),
    },
    Metric {
        name: "mfud_export_dropped_total",
        help: "Items that a sink gave up for good.",
        read: Read::Series(&["sink"], |status, series| {
            status.health.sinks.iter().for_each(|(sink, health)| series.add(&[sink], health.dropped as f64));
        }),
    },
    Metric {
        name: "mfud_rejected_messages_total",
        help: "Lines and connections that were refused.",
        read: Read::Series(&["reason"], |status, series| {
            status.health.rejected.iter().for_each(|(&reason, &count)| series.add(&[reason.into()], count as f64));
        }),
    },
];
