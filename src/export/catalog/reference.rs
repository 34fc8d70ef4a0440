//! Keeps docs/metrics.md equal to the catalog. `MFUD_TEST_UPDATE=1 cargo test reference` writes it anew.

use std::collections::BTreeSet;

use super::{Kind, SECTIONS, metrics};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/metrics.md");
const INTRODUCTION: &str = "# Metrics

<!-- Written from src/export/catalog by `MFUD_TEST_UPDATE=1 cargo test reference`. -->

`/metrics` serves these in Prometheus' text format, and OTLP carries the same ones. A value that is not known has no
series: it is never zero. [Method](method.md) defines the figures, the reasons and the assumptions.
";

fn reference() -> String {
    let mut text = INTRODUCTION.to_owned();
    for (title, metrics) in SECTIONS {
        text += &format!("\n## {title}\n\n| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n");
        for metric in metrics {
            let kind = if metric.kind() == Kind::Counter { "counter" } else { "gauge" };
            let labels: Vec<_> = metric.labels().iter().map(|label| format!("`{label}`")).collect();
            text += &format!("| `{}` | {kind} | {} | {} |\n", metric.name, labels.join(", "), metric.help);
        }
    }
    text
}

#[test]
fn the_reference_is_current() {
    if std::env::var_os("MFUD_TEST_UPDATE").is_some() {
        std::fs::write(PATH, reference()).unwrap();
    }
    assert!(std::fs::read_to_string(PATH).unwrap() == reference(), "run `MFUD_TEST_UPDATE=1 cargo test reference`");
}

#[test]
fn names_are_unique_and_no_label_is_one_that_prometheus_adds() {
    assert_eq!(metrics().map(|metric| metric.name).collect::<BTreeSet<_>>().len(), metrics().count());
    for label in metrics().flat_map(|metric| metric.labels()) {
        assert!(!["job", "instance", "pod", "namespace", "container"].contains(label));
    }
}
