//! The catalog in Prometheus' text format.

use prometheus::proto::{self, MetricFamily, MetricType};
use prometheus::{Encoder, TextEncoder};

use super::catalog::{self, Kind, Metric};
use crate::daemon::Status;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Families are built anew from each status, so a series that has ended is simply absent.
pub fn render(status: &Status) -> prometheus::Result<Vec<u8>> {
    let mut text = Vec::new();
    for family in catalog::metrics().filter_map(|metric| family(metric, status)) {
        TextEncoder::new().encode(&[family], &mut text)?;
    }
    Ok(text)
}

fn family(metric: &Metric, status: &Status) -> Option<MetricFamily> {
    let mut all = Vec::new();
    metric.collect(status, |labels, value| all.push(series(metric, labels, value)));
    (!all.is_empty()).then(|| {
        let mut family = MetricFamily::default();
        family.set_name(metric.name.into());
        family.set_help(metric.help.into());
        family.set_field_type(match metric.kind() {
            Kind::Gauge => MetricType::GAUGE,
            Kind::Counter => MetricType::COUNTER,
        });
        family.set_metric(all);
        family
    })
}

fn series(metric: &Metric, labels: &[&str], value: f64) -> proto::Metric {
    let pairs = metric.labels().iter().zip(labels).map(|(name, text)| {
        let mut pair = proto::LabelPair::default();
        pair.set_name((*name).into());
        pair.set_value((*text).into());
        pair
    });
    let mut series = proto::Metric::from_label(pairs.collect());
    match metric.kind() {
        Kind::Gauge => {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value);
            series.set_gauge(gauge);
        }
        Kind::Counter => {
            let mut counter = proto::Counter::default();
            counter.set_value(value);
            series.set_counter(counter);
        }
    }
    series
}
