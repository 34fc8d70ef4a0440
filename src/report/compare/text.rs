//! A comparison, for a terminal.

use std::fmt;

use serde_json::Value;

use super::{Check, Comparison, Entry};
use crate::ledger::StepPart;
use crate::text::units::{brief, date, duration, memory, significant};
use crate::text::{Printable, grouped, percent, table};

const ABSENT: &str = "-";

type Cell = fn(&Entry) -> Option<String>;

const PACE: [(&str, Cell); 5] = [
    ("MFU", |it| Some(format!("{:.1}%{}", 100.0 * it.mfu?, margin(it.mfu_margin, |m| format!("{:.2}", 100.0 * m))))),
    ("  to the first", |it| Some(ratio(it.mfu_ratio?, it.mfu_ratio_margin))),
    ("Tokens/s per device", |it| {
        let rate = it.tokens_per_second_per_device?;
        Some(significant(rate) + &margin(it.tokens_per_second_per_device_margin, |m| significant(rounded(m, rate))))
    }),
    ("  to the first", |it| Some(ratio(it.throughput_ratio?, it.throughput_ratio_margin))),
    ("Step", |it| it.step_seconds.map(duration)),
];

const OTHER_FIGURES: [(&str, Cell); 5] = [
    ("Goodput", |it| it.goodput.map(percent)),
    ("Peak memory", |it| it.peak_memory_bytes.map(memory)),
    ("Joules a token", |it| it.joules_per_token.map(significant)),
    ("Steady windows", |it| Some(grouped(it.windows as u64))),
    ("Regressions", |it| Some(it.regressions.to_string())),
];

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels: Vec<_> = (1..=self.runs.len()).map(|number| format!("#{number}")).collect();
        for (label, entry) in labels.iter().zip(&self.runs) {
            let started = entry.started.and_then(date).map(|date| format!(", started {date}")).unwrap_or_default();
            writeln!(f, "{label}  {} in {}{started}", Printable(&entry.run), Printable(&entry.path))?;
            entry.notes.iter().try_for_each(|note| writeln!(f, "    {}", Printable(note)))?;
            for finding in &entry.findings {
                writeln!(f, "    {}: {}", finding.kind.title(), Printable(&finding.summary))?;
            }
        }
        let figure = |(name, cell): &(&str, Cell)| row(name, self.runs.iter().map(cell).collect());
        let parts = StepPart::all().filter_map(|part| self.part(part));
        let figures = PACE.iter().filter_map(figure).chain(parts).chain(OTHER_FIGURES.iter().filter_map(figure));
        let settings =
            self.differences.iter().filter_map(|(name, values)| row(name, values.iter().map(setting).collect()));
        let heading = if self.differences.is_empty() { "No setting differs" } else { "What differs" };
        let rows = figures.chain([vec![String::new()], vec![heading.into()]]).chain(settings);
        let header: Vec<_> = [""].into_iter().chain(labels.iter().map(String::as_str)).collect();
        writeln!(f, "\n{}\n", table(&header, rows))?;
        writeln!(f, "± is a 95% interval from the scatter within each run; that between runs may be larger.")?;
        self.check.iter().try_for_each(|check| writeln!(f, "{check}"))
    }
}

impl Comparison {
    /// As time, since a part's share also changes when only the others do.
    fn part(&self, part: StepPart) -> Option<Vec<String>> {
        let seconds = |it: &Entry| Some(it.step_parts?.get(part)? * it.step_seconds?);
        self.runs.iter().any(|it| seconds(it) > Some(0.0)).then_some(())?;
        row(&format!("  {}", part.name()), self.runs.iter().map(|it| seconds(it).map(brief)).collect())
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(ratio) = self.ratio.filter(|_| !self.died) else {
            return write!(f, "Failed: the last run ended without finishing.");
        };
        let verdict = if self.passed { "Passed" } else { "Failed" };
        let (change, side) = (percent((ratio - 1.0).abs()), if ratio < 1.0 { "under" } else { "over" });
        let (metric, limit) = (self.metric.name(), percent(self.fail_below));
        write!(f, "{verdict}: the last run's {metric} is {change} {side} the first's, and {limit} under fails.")?;
        if self.margin.is_some_and(|margin| margin > (ratio - (1.0 - self.fail_below)).abs()) {
            write!(f, " The limit lies within the interval, so longer runs may decide otherwise.")?;
        }
        Ok(())
    }
}

/// `None` where no run has a value.
fn row(name: &str, cells: Vec<Option<String>>) -> Option<Vec<String>> {
    let texts = cells.iter().map(|cell| cell.as_deref().unwrap_or(ABSENT));
    let printed = [name].into_iter().chain(texts).map(|text| Printable(text).to_string());
    cells.iter().any(Option::is_some).then(|| printed.collect())
}

fn setting(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.as_u64().map_or_else(|| other.to_string().trim_end_matches(".0").into(), grouped)),
    }
}

fn ratio(ratio: f64, half_width: Option<f64>) -> String {
    format!("{ratio:.3}{}", margin(half_width.filter(|width| *width > 0.0), |width| format!("{width:.3}")))
}

fn margin(margin: Option<f64>, show: impl Fn(f64) -> String) -> String {
    margin.map(|margin| format!(" ± {}", show(margin))).unwrap_or_default()
}

/// A margin has no more decimals than its figure shows.
fn rounded(margin: f64, figure: f64) -> f64 {
    if figure >= 100.0 { margin.round() } else { (margin * 1e3).round() / 1e3 }
}
