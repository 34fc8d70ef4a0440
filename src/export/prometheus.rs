//! The catalog in Prometheus' text format.
//!
//! Series go straight into the text: a client library would first copy every label's name and value to the heap.

use std::fmt::{self, Write};

use super::catalog::{self, Kind, Metric};
use crate::daemon::Status;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The text is made anew from each status, so a series that has ended is simply absent.
pub fn render(status: &Status) -> Result<Vec<u8>, fmt::Error> {
    let mut text = String::new();
    for metric in catalog::metrics() {
        let (start, mut outcome) = (text.len(), Ok(()));
        metric.collect(status, |labels, value| {
            if text.len() == start {
                push_heading(&mut text, metric);
            }
            push_name(&mut text, metric, labels);
            outcome = outcome.and(writeln!(text, " {value}"));
        });
        outcome?;
    }
    Ok(text.into_bytes())
}

fn push_heading(text: &mut String, metric: &Metric) {
    let kind = match metric.kind() {
        Kind::Gauge => "gauge",
        Kind::Counter => "counter",
    };
    let help = metric.help.replace('\\', r"\\").replace('\n', r"\n");
    text.extend(["# HELP ", metric.name, " ", &help, "\n# TYPE ", metric.name, " ", kind, "\n"]);
}

fn push_name(text: &mut String, metric: &Metric, labels: &[&str]) {
    text.push_str(metric.name);
    for (i, (name, value)) in metric.labels().iter().zip(labels).enumerate() {
        text.extend([if i == 0 { "{" } else { "," }, name, "=\""]);
        push_escaped(text, value);
        text.push('"');
    }
    if !labels.is_empty() {
        text.push('}');
    }
}

fn push_escaped(text: &mut String, label: &str) {
    let mut copied = 0;
    for at in memchr::memchr3_iter(b'\\', b'"', b'\n', label.as_bytes()) {
        text.push_str(&label[copied..at]);
        text.extend(char::from(label.as_bytes()[at]).escape_default());
        copied = at + 1;
    }
    text.push_str(&label[copied..]);
}

#[cfg(test)]
mod tests {
    use super::push_escaped;

    #[test]
    fn only_backslashes_quotes_and_newlines_are_escaped() {
        let mut text = String::new();
        push_escaped(&mut text, "\"é\\\n\t'\"z");
        assert_eq!(text, "\\\"é\\\\\\n\t'\\\"z");
    }
}
