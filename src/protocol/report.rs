//! `step`: a report of running totals.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::limits::{self, check_label, check_range};
use super::{Fault, Rejection};

/// Phases of the daemon's own, which no pause may be named after.
const RESERVED_PHASES: [&str; 3] = ["train", "warmup", "restart"];

/// Every number but `step` and `t` is a total since the attempt began; one that is left out has not changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub step: u64,
    pub t: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slots: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length_squares: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decoder_tokens: Option<f64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[serde(deserialize_with = "limits::names::<{ limits::PARTS }, _, _>")]
    pub parts: BTreeMap<String, Counts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flops: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_wait: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forward: Option<f64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[serde(deserialize_with = "limits::names::<{ limits::PAUSE_NAMES }, _, _>")]
    pub paused: BTreeMap<String, f64>,
    /// The pause that begins now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hidden_pauses: Option<HiddenPauses>,
}

/// Where the pauses are that a report cannot time. The later kind hides more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HiddenPauses {
    /// `t` leaves them out, so the training time is right and the sum of all time is not.
    BetweenSteps,
    /// They count as training time.
    InSteps,
}

/// The totals that describe what one model was fed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slots: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length_squares: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decoder_tokens: Option<f64>,
}

impl Counts {
    /// These totals after a later report, in which one that is left out has not changed.
    pub fn updated(self, later: Counts) -> Counts {
        Counts {
            tokens: later.tokens.or(self.tokens),
            slots: later.slots.or(self.slots),
            length_squares: later.length_squares.or(self.length_squares),
            decoder_tokens: later.decoder_tokens.or(self.decoder_tokens),
        }
    }

    pub fn named(&self) -> [(&'static str, Option<f64>); 4] {
        [
            ("tokens", self.tokens),
            ("slots", self.slots),
            ("length_squares", self.length_squares),
            ("decoder_tokens", self.decoder_tokens),
        ]
    }
}

impl Report {
    /// The counts of the main model.
    pub fn counts(&self) -> Counts {
        let Report { tokens, slots, length_squares, decoder_tokens, .. } = *self;
        Counts { tokens, slots, length_squares, decoder_tokens }
    }

    /// Checks the ranges and names. A report that did not come through [`super::parse`] must pass this too.
    pub fn check(&self) -> Result<(), Rejection> {
        check_range("step", self.step, 0..=limits::STEP)?;
        let others =
            [("t", Some(self.t)), ("flops", self.flops), ("data_wait", self.data_wait), ("forward", self.forward)];
        for (field, total) in self.counts().named().into_iter().chain(others) {
            check_range(field, total, 0.0..=limits::TOTAL)?;
        }
        for (name, counts) in &self.parts {
            for (field, total) in counts.named() {
                check_range(format_args!("parts.{name}.{field}"), total, 0.0..=limits::TOTAL)?;
            }
        }
        for (name, seconds) in &self.paused {
            check_pause_name("paused", name)?;
            check_range(format_args!("paused.{name}"), *seconds, 0.0..=limits::TOTAL)?;
        }
        self.pause.as_ref().map_or(Ok(()), |name| check_pause_name("pause", name))
    }
}

fn check_pause_name(field: &str, name: &str) -> Result<(), Rejection> {
    if RESERVED_PHASES.contains(&name) {
        return Err(
            Fault::OutOfRange.because(format!("`{field}`: `{name}` is a phase of the daemon's own, not a pause"))
        );
    }
    check_label(field, name)
}
