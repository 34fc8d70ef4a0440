//! A window as a row, and the lines of a run's history.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::export::catalog::{self, Read};
use crate::finding::Finding;
use crate::json::without_non_finite;
use crate::ledger::{StepPart, Window, mean};

pub const STEP: &str = "mfud/step";
const ATTEMPT: &str = "mfud/attempt";
/// In the summary, from which a restarted daemon learns whether the trainer has restarted too.
const ATTEMPT_ID: &str = "mfud/attempt_id";
/// In the summary: the latest findings, a line for each.
const FINDINGS: &str = "mfud/findings";
const LOG_PLACE: &str = "mfud/log_place";

type Column = (&'static str, fn(&Window) -> Option<f64>);

/// Prometheus has these by run, rank or device, which a row cannot join.
const SUMMED_UP: [Column; 11] = [
    ("mfu_baseline", |window| window.mfu_baseline),
    ("ranks", |window| Some(window.ranks.len() as f64)),
    ("power_watts", |window| mean(window.ranks.iter().filter_map(|rank| rank.readings.power_watts.value()))),
    ("clock_hertz", |window| mean(window.ranks.iter().filter_map(|rank| rank.readings.clock_hertz.value()))),
    ("client_overhead", |window| window.figures.client_overhead),
    ("step_parts/data", |window| window.figures.step_parts?.get(StepPart::Data)),
    ("step_parts/forward", |window| window.figures.step_parts?.get(StepPart::Forward)),
    ("step_parts/backward", |window| window.figures.step_parts?.get(StepPart::Backward)),
    ("step_parts/optimizer", |window| window.figures.step_parts?.get(StepPart::Optimizer)),
    ("step_parts/generation", |window| window.figures.step_parts?.get(StepPart::Generation)),
    ("step_parts/between_steps", |window| window.figures.step_parts?.get(StepPart::BetweenSteps)),
];

/// A window's values in W&B's columns, while it waits to be sent. It is a fraction of the size of its JSON.
pub struct HistoryRow {
    step: u64,
    time: f64,
    attempt: Arc<str>,
    place: Option<LogPlace>,
    /// One for each column, and NaN where it is unknown.
    values: Box<[f64]>,
    findings: Arc<[Finding]>,
}

/// Which window of a followed log a row is. A restarted daemon reads the log again, and must not repeat its rows.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct LogPlace {
    /// The step and the microseconds per step of the log's first window, which tell it from another of the same name.
    first: (u64, u64),
    number: u64,
}

impl LogPlace {
    pub fn after(before: Option<LogPlace>, window: &Window) -> LogPlace {
        let first = (window.step, (window.figures.step_seconds.unwrap_or(0.0) * 1e6) as u64);
        before.map_or(LogPlace { first, number: 0 }, |before| LogPlace { number: before.number + 1, ..before })
    }
}

impl HistoryRow {
    pub fn of(window: &Window, attempt: Arc<str>, place: Option<LogPlace>) -> HistoryRow {
        let values = columns().map(|(_, read)| read(window).unwrap_or(f64::NAN)).collect();
        HistoryRow { step: window.step, time: window.time, attempt, place, values, findings: window.findings.clone() }
    }
}

/// The keys that are plotted over the training step.
pub fn keys() -> impl Iterator<Item = String> {
    columns().map(|(name, _)| format!("mfud/{name}")).chain([ATTEMPT.into()])
}

fn columns() -> impl Iterator<Item = Column> {
    let declared = catalog::metrics().filter_map(|metric| match metric.read {
        Read::Window(key, read) => Some((key, read)),
        _ => None,
    });
    declared.chain(SUMMED_UP)
}

/// Where a run's history ends.
///
/// `_step` counts lines, so it never goes back; W&B would drop the rows of a trainer that rewinds if it did.
pub struct HistoryEnd {
    pub lines: u64,
    runtime: f64,
    /// The time at which `_runtime` would have been 0.
    origin: Option<f64>,
    attempts: u64,
    attempt_id: String,
    place: Option<LogPlace>,
}

impl HistoryEnd {
    /// Goes on from what the server has of a run. Its count may lag behind the `known_lines` that were just written.
    pub fn resume(found: &Value, known_lines: u64) -> HistoryEnd {
        let tail = unwrapped(&found["historyTail"]);
        let last = tail.as_array().and_then(|rows| rows.last()).map(unwrapped).unwrap_or_default();
        let summary = unwrapped(&found["summaryMetrics"]);
        HistoryEnd {
            lines: found["historyLineCount"].as_u64().unwrap_or(0).max(known_lines),
            runtime: last["_runtime"].as_f64().unwrap_or(0.0),
            origin: None,
            attempts: last[ATTEMPT].as_u64().unwrap_or(0),
            attempt_id: summary[ATTEMPT_ID].as_str().unwrap_or_default().into(),
            place: LogPlace::deserialize(&summary[LOG_PLACE]).ok(),
        }
    }

    /// The `files` of a request that adds these rows, if there are any.
    pub fn append(&mut self, rows: &[HistoryRow]) -> Option<Value> {
        let offset = self.lines;
        let (mut content, mut summary) = (Vec::new(), None);
        for row in rows {
            if self.has(row) {
                self.attempt_id = row.attempt.to_string();
            } else {
                content.push(summary.insert(self.next_line(row)).to_string());
            }
        }
        let mut summary = summary?;
        summary["_wandb"] = json!({"runtime": self.runtime});
        summary[ATTEMPT_ID] = self.attempt_id.as_str().into();
        let findings = rows.last().map_or(&[][..], |row| &row.findings);
        if !findings.is_empty() {
            let lines: Vec<_> = findings.iter().map(|it| format!("{} {}", it.summary, it.advice)).collect();
            summary[FINDINGS] = lines.join("\n").into();
        }
        if let Some(place) = self.place {
            summary[LOG_PLACE] = json!(place);
        }
        let mut files = json!({
            "wandb-history.jsonl": {"offset": offset},
            "wandb-summary.json": {"offset": 0, "content": [summary.to_string()]},
        });
        files["wandb-history.jsonl"]["content"] = content.into();
        Some(files)
    }

    fn has(&self, row: &HistoryRow) -> bool {
        row.place.zip(self.place).is_some_and(|(new, last)| new.first == last.first && new.number <= last.number)
    }

    fn next_line(&mut self, row: &HistoryRow) -> Value {
        self.place = row.place;
        if *row.attempt != self.attempt_id {
            (self.attempts, self.attempt_id) = (self.attempts.saturating_add(1), row.attempt.to_string());
        }
        self.runtime = self.runtime.max(row.time - *self.origin.get_or_insert(row.time - self.runtime));
        let known = keys().zip(&row.values).filter(|(_, value)| value.is_finite());
        let mut line = Value::from(known.map(|(key, &value)| (key, value.into())).collect::<Map<_, _>>());
        line["_step"] = self.lines.into();
        line["_runtime"] = self.runtime.into();
        line["_timestamp"] = row.time.into();
        line[STEP] = row.step.into();
        line[ATTEMPT] = self.attempts.into();
        self.lines = self.lines.saturating_add(1);
        line
    }
}

/// The API wraps JSON in strings.
pub fn unwrapped(text: &Value) -> Value {
    serde_json::from_slice(&without_non_finite(text.as_str().unwrap_or_default().as_bytes())).unwrap_or_default()
}
