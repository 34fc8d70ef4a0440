//! Every metric, declared once. Prometheus, OTLP, W&B and the metrics reference are all driven from here.
//!
//! A name carries its unit, and ends in `_total` if and only if it is a counter.

mod device;
mod endings;
mod fleet;
mod health;
mod rank;
#[cfg(test)]
mod reference;
mod run;
mod window;

use crate::hardware::{ByLabel, Reading};
use crate::hub::Status;
use crate::ledger::{RankView, RunView, Window};

/// The catalog's sections, under their titles in the reference.
const SECTIONS: [(&str, &[Metric]); 7] = [
    ("The last window", window::METRICS),
    ("Runs", run::METRICS),
    ("Device time", fleet::METRICS),
    ("Ranks", rank::METRICS),
    ("Stalls and failures", endings::METRICS),
    ("Devices", device::METRICS),
    ("The daemon", health::METRICS),
];

pub struct Metric {
    pub name: &'static str,
    pub help: &'static str,
    pub read: Read,
}

/// Where a metric's series come from. A reading of `None` is an absent series.
pub enum Read {
    /// A figure of each run's last window, with its key in W&B's rows.
    Window(&'static str, fn(&Window) -> Option<f64>),
    Run(fn(&RunView) -> Option<f64>),
    Rank(fn(&RankView) -> Option<f64>),
    Device(fn(&Reading) -> Option<f64>),
    /// Several figures of each device. The labels are `device`, `uuid`, and the one that tells the figures apart.
    DeviceByLabel(&'static [&'static str; 3], fn(&Reading) -> &ByLabel),
    /// Any number of series, with these labels.
    Series(&'static [&'static str], fn(&Status, &mut Series)),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Gauge,
    Counter,
}

/// Takes the series of one metric.
pub struct Series<'a>(&'a mut dyn FnMut(&[&str], f64));

impl Series<'_> {
    /// `labels` are the values of the metric's labels, in their order. An unknown value adds nothing.
    pub fn add(&mut self, labels: &[&str], value: impl Into<Option<f64>>) {
        if let Some(value) = value.into().filter(|value| value.is_finite()) {
            self.0(labels, value);
        }
    }

    /// Adds each figure, with its key as the last label.
    fn add_all(&mut self, labels: &[&str], figures: &ByLabel) {
        figures.iter().for_each(|(&key, &figure)| self.add(&[labels, &[key]].concat(), figure));
    }
}

pub fn metrics() -> impl Iterator<Item = &'static Metric> {
    SECTIONS.into_iter().flat_map(|(_, metrics)| metrics)
}

impl Metric {
    pub fn kind(&self) -> Kind {
        if self.name.ends_with("_total") { Kind::Counter } else { Kind::Gauge }
    }

    pub fn labels(&self) -> &'static [&'static str] {
        match self.read {
            Read::Window(..) | Read::Run(_) => &["run"],
            Read::Rank(_) => &["run", "rank"],
            Read::Device(_) => &["device", "uuid"],
            Read::DeviceByLabel(labels, _) => labels,
            Read::Series(labels, _) => labels,
        }
    }

    /// Calls `each` with the label values and the value of every series.
    pub fn collect(&self, status: &Status, mut each: impl FnMut(&[&str], f64)) {
        let series = &mut Series(&mut each);
        let runs = status.runs.iter();
        match self.read {
            Read::Window(_, read) => runs.for_each(|run| series.add(&[&run.run], run.window.as_deref().and_then(read))),
            Read::Run(read) => runs.for_each(|run| series.add(&[&run.run], read(run))),
            Read::Rank(read) => ranks(status).for_each(|(run, number, rank)| series.add(&[run, &number], read(rank))),
            Read::Device(read) => devices(status).for_each(|(index, uuid, it)| series.add(&[&index, uuid], read(it))),
            Read::DeviceByLabel(_, read) => {
                devices(status).for_each(|(index, uuid, it)| series.add_all(&[&index, uuid], read(it)))
            }
            Read::Series(_, read) => read(status, series),
        }
    }
}

/// Every rank, after the values of its labels `run` and `rank`.
fn ranks(status: &Status) -> impl Iterator<Item = (&str, String, &RankView)> {
    status.runs.iter().flat_map(|run| run.ranks.iter().map(|rank| (&*run.run, rank.rank.to_string(), rank)))
}

/// Every device, after the values of its labels `device` and `uuid`.
fn devices(status: &Status) -> impl Iterator<Item = (String, &str, &Reading)> {
    let devices = status.hardware.devices.iter();
    devices.map(|device| (device.index.to_string(), device.uuid.as_deref().unwrap_or_default(), device))
}

/// A number as a label's value, which is empty where there is none.
fn label(number: Option<u32>) -> String {
    number.map(|number| number.to_string()).unwrap_or_default()
}
