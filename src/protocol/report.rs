//! `step`: a report of running totals.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::limits::{self, check_label, check_range};
use super::{CallCounts, Failure, Fault, Measured, Rejection};

/// Phases of the daemon's own, which no pause may be named after.
const RESERVED_PHASES: [&str; 3] = ["train", "warmup", "restart"];

/// A rank's totals: as it sends them, and as the ledger and the journal keep the latest.
///
/// Every number but `step` and `t` is a total since the attempt began; one that is left out has not changed.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub step: u64,
    pub t: f64,
    pub tokens: Option<f64>,
    pub slots: Option<f64>,
    pub length_squares: Option<f64>,
    pub decoder_tokens: Option<f64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parts: BTreeMap<String, Counts>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub calls: BTreeMap<String, CallCounts>,
    pub flops: Option<f64>,
    #[serde(flatten)]
    pub measured: Measured,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub paused: BTreeMap<String, f64>,
    /// The pause that begins now.
    pub pause: Option<String>,
    pub hidden_pauses: Option<HiddenPauses>,
    /// In the last report of a rank that will not finish.
    pub failure: Option<Box<Failure>>,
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
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub tokens: Option<f64>,
    pub slots: Option<f64>,
    pub length_squares: Option<f64>,
    pub decoder_tokens: Option<f64>,
}

impl Counts {
    /// These totals after a later report, in which one that is left out has not changed.
    fn updated(self, later: Counts) -> Counts {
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

    /// Brings these totals up to a `later` report.
    pub fn advance_to(&mut self, later: &Report) {
        (self.step, self.t, self.flops) = (later.step, later.t, later.flops.or(self.flops));
        let Counts { tokens, slots, length_squares, decoder_tokens } = self.counts().updated(later.counts());
        (self.tokens, self.slots) = (tokens, slots);
        (self.length_squares, self.decoder_tokens) = (length_squares, decoder_tokens);
        for (name, &counts) in &later.parts {
            let part = self.parts.entry(name.clone()).or_default();
            *part = part.updated(counts);
        }
        self.calls.extend(later.calls.clone());
        later.measured.iter().for_each(|(measure, total)| self.measured[measure] = Some(total));
        self.paused.extend(later.paused.clone());
        self.pause.clone_from(&later.pause);
        self.hidden_pauses = self.hidden_pauses.max(later.hidden_pauses);
    }

    pub fn has_tokens(&self) -> bool {
        self.tokens > Some(0.0) || self.parts.values().any(|part| part.tokens > Some(0.0))
    }

    pub fn has_flops(&self) -> bool {
        self.flops > Some(0.0)
    }

    /// Checks the ranges and names. A report that did not come through [`super::parse`] must pass this too.
    pub fn check(&self) -> Result<(), Rejection> {
        check_range("step", self.step, 0..=limits::STEP)?;
        let measured = self.measured.iter().map(|(measure, total)| (measure.into(), Some(total)));
        let others = [("t", Some(self.t)), ("flops", self.flops)].into_iter().chain(measured);
        for (field, total) in self.counts().named().into_iter().chain(others) {
            check_range(field, total, 0.0..=limits::TOTAL)?;
        }
        for (name, counts) in &self.parts {
            for (field, total) in counts.named() {
                check_range(format_args!("parts.{name}.{field}"), total, 0.0..=limits::TOTAL)?;
            }
        }
        self.calls.iter().try_for_each(|(kind, counts)| counts.check(kind))?;
        for (name, seconds) in &self.paused {
            check_pause_name("paused", name)?;
            check_range(format_args!("paused.{name}"), *seconds, 0.0..=limits::TOTAL)?;
        }
        self.failure.as_deref().map_or(Ok(()), Failure::check)?;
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
