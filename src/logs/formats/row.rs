//! A format as data: a row of `table.toml`, or the user's own in the same form.

use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use serde::Deserialize;

use super::pattern::{Field, Pattern, Values};
use super::{Format, Numbering};
use crate::protocol::HiddenPauses;

const MAX_BYTES: usize = 4096;

pub static TABLE: LazyLock<Vec<Arc<Row>>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct Table {
        format: Vec<Arc<Row>>,
    }
    toml::from_str::<Table>(include_str!("table.toml")).expect("a valid table").format
});

/// docs/logs.md describes the keys.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Row {
    pub name: String,
    pub line: Vec<Pattern>,
    pub optional: Vec<Pattern>,
    pub setup: Vec<Pattern>,
    pub start: Vec<Pattern>,
    pub pause: Vec<Pattern>,
    pub end: Vec<Pattern>,
    pub json: bool,
    pub counts_from_zero: bool,
    pub warmup_steps: u16,
    pub every_rank_logs: bool,
    pub hidden_pauses: Option<HiddenPauses>,
    pub note: Option<String>,
    /// Shown if the log has a line like `on`, but no steps.
    pub hint: Option<Hint>,
    /// For a library whose lines also stand in the logs of trainers, which tell more: the signs of such a trainer.
    pub gives_way_to: Vec<Pattern>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hint {
    pub on: Pattern,
    pub say: String,
}

impl Default for Row {
    fn default() -> Row {
        Row {
            name: String::new(),
            line: Vec::new(),
            optional: Vec::new(),
            setup: Vec::new(),
            start: Vec::new(),
            pause: Vec::new(),
            end: Vec::new(),
            json: false,
            counts_from_zero: false,
            warmup_steps: 1,
            every_rank_logs: false,
            hidden_pauses: None,
            note: None,
            hint: None,
            gives_way_to: Vec::new(),
        }
    }
}

impl Row {
    pub fn format(&self, name: &'static str) -> Format {
        let numbering = if self.counts_from_zero { Numbering::FromZero } else { Numbering::FromOne };
        Format { name, numbering, warmup_steps: self.warmup_steps.into(), every_rank_logs: self.every_rank_logs }
    }

    /// The values of one of this row's patterns in `text`, which is a line or, under `json`, an object.
    pub fn find(&self, pattern: &Pattern, text: &str) -> Option<Values> {
        if self.json { pattern.find_in_object(text) } else { pattern.find(text) }
    }

    /// Whether every logged step gives `field`.
    pub fn needs(&self, field: Field) -> bool {
        self.line.iter().any(|pattern| pattern.has(field))
    }

    /// A row that knows no sign of a pause cannot tell one from the steps.
    pub fn hidden_pauses(&self) -> Option<HiddenPauses> {
        let shows_pauses = !self.pause.is_empty() || self.needs(Field::CycleSeconds);
        self.hidden_pauses.or((!shows_pauses).then_some(HiddenPauses::InSteps))
    }
}

/// The value of `--log-format`: a pattern, or a whole row in TOML.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnFormat(pub(super) Arc<Row>);

impl FromStr for OwnFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<OwnFormat, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("a format may have at most {MAX_BYTES} bytes"));
        }
        let is_row = text
            .lines()
            .filter_map(|line| line.split_once('='))
            .any(|(key, value)| key.trim() == "line" && value.trim_start().starts_with(['[', '"', '\'']));
        let row = if is_row {
            toml::from_str(text).map_err(|error| error.to_string())?
        } else {
            Row { line: vec![text.to_owned().try_into()?], ..Row::default() }
        };
        if !row.needs(Field::Step) {
            return Err("the pattern needs {step}, as in 'iter {step}: * time {step_ms}ms'".into());
        }
        Ok(OwnFormat(row.into()))
    }
}
