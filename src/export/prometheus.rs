//! The catalog in Prometheus' text format.
//!
//! The text is written directly. The `prometheus` crate wants its own copy of every label of a family, which at the
//! limits on ranks and names takes more memory than the text itself.

use super::catalog::{self, Kind};
use crate::hub::Status;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The text is written anew from each status, so a series that has ended is simply absent.
pub fn render(status: &Status) -> String {
    let mut text = String::new();
    for metric in catalog::metrics() {
        let kind = if metric.kind() == Kind::Counter { "counter" } else { "gauge" };
        // A family without series has no header.
        let mut header = Some(format!("# HELP {0} {1}\n# TYPE {0} {kind}\n", metric.name, escaped(metric.help)));
        metric.collect(status, |values, number| {
            let labels = metric.labels().iter().zip(values).map(|(name, value)| label(name, value));
            let labels = labels.collect::<Vec<_>>().join(",");
            let (open, close) = if labels.is_empty() { ("", "") } else { ("{", "}") };
            text.extend(header.take());
            text.extend([metric.name, open, &labels, close, " ", &number.to_string(), "\n"]);
        });
    }
    text
}

pub fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", escaped(value).replace('"', "\\\""))
}

fn escaped(text: &str) -> String {
    text.replace('\\', r"\\").replace('\n', r"\n")
}
