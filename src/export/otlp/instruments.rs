//! The catalog as OpenTelemetry instruments, which show the SDK one batch of points at a time.
//!
//! An observable instrument exports only what it has just observed. That ends the series of departed runs, and it lets
//! a large node go out as several requests, none of which meets the SDK's limit on series or a receiver's on size.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::metrics::{AsyncInstrument, Counter, Meter, MeterProvider};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::metrics::{PeriodicReader, SdkMeterProvider, Temporality};
use parking_lot::Mutex;

use super::transport::Transport;
use crate::export::catalog::{Kind, Metric};

/// Half of the SDK's limit of 2,000 series. With the longest labels it is a third of gRPC's usual 4 MiB.
pub const BATCH: usize = 1000;
/// Exports are started by [`Instruments::collect`] alone.
const NEVER: Duration = Duration::from_secs(1 << 32);
/// Totals that are kept for counters that have gone, in case their run comes back.
const MAX_DEPARTED: usize = 100_000;

/// Names keep their unit, so that every receiver arrives at the names of `/metrics`, whether it adds suffixes or not.
/// A rate has no unit here, because translators would append `per_second` once more.
const UNITS: [(&str, &str); 7] = [
    ("_ratio", "1"),
    ("_seconds", "s"),
    ("_bytes", "By"),
    ("_watts", "W"),
    ("_joules", "J"),
    ("_celsius", "Cel"),
    ("_hertz", "Hz"),
];

pub struct Instruments {
    provider: SdkMeterProvider,
    meter: Meter,
    /// Each is made for its metric's first series.
    all: HashMap<&'static str, Instrument>,
    staged: usize,
    /// Only for a receiver that wants deltas.
    totals: Option<Totals>,
}

struct Instrument {
    points: Points,
    /// The SDK's own deltas would take a series that is in another batch for one that has ended.
    deltas: Option<Counter<f64>>,
}

#[derive(Clone, Default)]
struct Points(Arc<Mutex<Vec<Point>>>);

type Point = (f64, Vec<KeyValue>);

impl Instruments {
    pub fn new(transport: Transport, resource: Resource) -> Instruments {
        let totals = (transport.temporality() == Temporality::Delta).then(Totals::default);
        let reader = PeriodicReader::builder(transport).with_interval(NEVER).build();
        let provider = SdkMeterProvider::builder().with_resource(resource).with_reader(reader).build();
        let scope = InstrumentationScope::builder(env!("CARGO_PKG_NAME")).with_version(env!("CARGO_PKG_VERSION"));
        Instruments {
            meter: provider.meter_with_scope(scope.build()),
            provider,
            all: HashMap::new(),
            staged: 0,
            totals,
        }
    }

    /// `began` is when the series' run began, if it has one.
    pub fn stage(&mut self, metric: &'static Metric, labels: &[&str], began: Option<f64>, mut value: f64) {
        let totals = if metric.kind() == Kind::Counter { self.totals.as_mut() } else { None };
        let instrument =
            self.all.entry(metric.name).or_insert_with(|| Instrument::new(&self.meter, metric, totals.is_some()));
        if let Some(totals) = totals {
            value = totals.increase((metric.name, labels, began.map(f64::to_bits)), value);
        }
        // To Prometheus, an empty label is an absent one.
        let present = metric.labels().iter().zip(labels).filter(|(_, text)| !text.is_empty());
        let attributes = present.map(|(&name, &text)| KeyValue::new(name, Arc::<str>::from(text)));
        instrument.points.0.lock().push((value, attributes.collect()));
        self.staged += 1;
    }

    pub fn staged(&self) -> usize {
        self.staged
    }

    /// Hands the staged points to the transport, and returns when it is done with them.
    pub fn collect(&self) {
        for Instrument { points, deltas } in self.all.values() {
            if let Some(counter) = deltas {
                points.0.lock().iter().for_each(|(value, attributes)| counter.add(*value, attributes));
            }
        }
        _ = self.provider.force_flush();
    }

    pub fn clear(&mut self) {
        self.all.values().for_each(|instrument| *instrument.points.0.lock() = Vec::new());
        self.staged = 0;
    }

    pub fn finish_export(&mut self) {
        self.totals.iter_mut().for_each(Totals::finish_export);
    }
}

impl Instrument {
    fn new(meter: &Meter, metric: &'static Metric, as_deltas: bool) -> Instrument {
        let Metric { name, help, .. } = *metric;
        let suffix = UNITS.iter().find(|(suffix, _)| name.trim_end_matches("_total").ends_with(suffix));
        let unit = suffix.map_or("", |(_, unit)| unit);
        let points = Points::default();
        let staged = points.clone();
        let observe = move |observer: &dyn AsyncInstrument<f64>| {
            staged.0.lock().iter().for_each(|(value, attributes)| observer.observe(*value, attributes));
        };
        let mut deltas = None;
        match metric.kind() {
            Kind::Counter if as_deltas => {
                deltas = Some(meter.f64_counter(name).with_description(help).with_unit(unit).build());
            }
            Kind::Counter => {
                meter
                    .f64_observable_counter(name)
                    .with_description(help)
                    .with_unit(unit)
                    .with_callback(observe)
                    .build();
            }
            Kind::Gauge => {
                meter.f64_observable_gauge(name).with_description(help).with_unit(unit).with_callback(observe).build();
            }
        }
        Instrument { points, deltas }
    }
}

/// Each counter's value at its last export, under a hash of its name, its labels and its run's beginning.
#[derive(Default)]
struct Totals {
    hasher: RandomState,
    current: HashMap<u64, f64>,
    earlier: HashMap<u64, f64>,
}

impl Totals {
    fn increase(&mut self, series: impl Hash, total: f64) -> f64 {
        let key = self.hasher.hash_one(series);
        self.current.insert(key, total);
        // A total that falls, as a device's may, has started again from zero.
        total - self.earlier.remove(&key).filter(|earlier| *earlier <= total).unwrap_or(0.0)
    }

    fn finish_export(&mut self) {
        if self.earlier.len() > MAX_DEPARTED {
            self.earlier.clear();
        }
        self.earlier.extend(self.current.drain());
    }
}
