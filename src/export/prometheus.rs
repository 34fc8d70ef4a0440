//! The catalog in Prometheus' text format.

use std::mem;

use prometheus::proto::{self, MetricFamily, MetricType};
use prometheus::{Encoder, TextEncoder};

use super::catalog::{self, Kind, Metric};
use crate::hub::Status;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
/// The encoder wants its own copy of every label, so it is given no more series than these at once.
const SERIES_AT_ONCE: usize = 256;

/// Families are built anew from each status, so a series that has ended is simply absent.
pub fn render(status: &Status) -> prometheus::Result<Vec<u8>> {
    let mut text = Vec::new();
    for metric in catalog::metrics() {
        let (start, mut batch, mut outcome) = (text.len(), Vec::new(), Ok(()));
        metric.collect(status, |labels, value| {
            batch.push(series(metric, labels, value));
            if batch.len() == SERIES_AT_ONCE && outcome.is_ok() {
                outcome = append(metric, mem::take(&mut batch), start, &mut text);
            }
        });
        outcome?;
        if !batch.is_empty() {
            append(metric, batch, start, &mut text)?;
        }
    }
    Ok(text)
}

/// Adds series to the family that begins at `start`. Only the first batch keeps its lines of HELP and TYPE.
fn append(metric: &Metric, batch: Vec<proto::Metric>, start: usize, text: &mut Vec<u8>) -> prometheus::Result<()> {
    let mut family = MetricFamily::default();
    family.set_name(metric.name.into());
    family.set_help(metric.help.into());
    family.set_field_type(match metric.kind() {
        Kind::Gauge => MetricType::GAUGE,
        Kind::Counter => MetricType::COUNTER,
    });
    family.set_metric(batch);
    let end = text.len();
    TextEncoder::new().encode(&[family], text)?;
    if end > start {
        let comments = text[end..].split_inclusive(|&byte| byte == b'\n').take_while(|line| line[0] == b'#');
        let length: usize = comments.map(<[u8]>::len).sum();
        text.drain(end..end + length);
    }
    Ok(())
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
