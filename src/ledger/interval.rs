//! An interval: the difference between two reports of an attempt.

use std::collections::BTreeMap;
use std::fmt::Display;

use strum::IntoEnumIterator;

use super::tally::either;
use crate::protocol::{CallCounts, Counts, Fault, Measure, Measured, Rejection, Report};

/// How far an interval's pauses may exceed its time: senders round both.
const ROUNDING_SECONDS: f64 = 1e-3;

#[derive(Clone, Debug, Default)]
pub struct Interval {
    pub steps: u64,
    /// Seconds outside pauses.
    pub train: f64,
    pub pauses: BTreeMap<String, f64>,
    pub batch: Fed,
    /// The parts that have totals of their own. The others were fed `batch`.
    pub parts: BTreeMap<String, Fed>,
    /// The kinds of call that were made.
    pub calls: BTreeMap<String, CallCounts>,
    pub flops: Option<f64>,
    pub measured: Measured,
    /// A trace slowed it, so all its time is a pause.
    pub is_traced: bool,
}

/// What one model was fed in an interval. `None` stands for a total that was not kept up, so that a default applies.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fed {
    pub tokens: f64,
    pub slots: Option<f64>,
    pub length_squares: Option<f64>,
    pub decoder_tokens: Option<f64>,
}

impl Interval {
    /// The interval from the `totals` so far to `report`, unless the report contradicts them.
    pub fn between(totals: &Report, report: &Report) -> Result<Interval, Rejection> {
        if report.step < totals.step {
            return Err(backwards("step", totals.step, report.step));
        }
        let seconds = growth("t", Some(totals.t), Some(report.t))?.unwrap_or(0.0);
        let mut pauses = BTreeMap::new();
        for (name, &total) in &report.paused {
            let grown = growth(format_args!("paused.{name}"), totals.paused.get(name).copied(), Some(total))?;
            pauses.extend(grown.filter(|&grown| grown > 0.0).map(|grown| (name.clone(), grown)));
        }
        let paused: f64 = pauses.values().sum();
        if paused > seconds + ROUNDING_SECONDS {
            return Err(Fault::OutOfRange.because(format!("`paused` grew by {paused} s while `t` grew by {seconds} s")));
        }
        // A total that appears late also covers earlier intervals, which were counted without it.
        let late = totals.has_tokens();
        let flops = growth("flops", totals.flops, report.flops)?.filter(|_| totals.has_flops() || !late);
        let mut parts = BTreeMap::new();
        parts.extend(totals.parts.keys().map(|name| (name.clone(), Fed::default())));
        for (name, counts) in &report.parts {
            let before = totals.parts.get(name);
            let batch = Fed::between(format_args!("parts.{name}."), before.unwrap_or(&Counts::default()), counts)?;
            if before.is_some() || !late {
                parts.insert(name.clone(), batch);
            }
        }
        let mut calls = BTreeMap::new();
        for (kind, after) in &report.calls {
            let before = totals.calls.get(kind).copied().unwrap_or_default();
            for ((field, before), (_, after)) in before.named().into_iter().zip(after.named()) {
                growth(format_args!("calls.{kind}.{field}"), Some(before), Some(after))?;
            }
            calls.extend((after.calls > before.calls).then(|| (kind.clone(), after.plus(&before, -1.0))));
        }
        let mut measured = Measured::default();
        for measure in Measure::iter() {
            measured[measure] = growth(measure, totals.measured[measure], report.measured[measure])?;
        }
        Ok(Interval {
            steps: report.step - totals.step,
            train: (seconds - paused).max(0.0),
            pauses,
            batch: Fed::between("", &totals.counts(), &report.counts())?,
            parts,
            calls,
            flops: flops.filter(|&flops| flops > 0.0 || totals.has_flops()),
            measured,
            is_traced: false,
        })
    }

    /// Takes over the training time and the work of an interval without steps that came before.
    pub fn absorb(&mut self, earlier: &Interval) {
        self.train += earlier.train;
        self.batch.absorb(&earlier.batch);
        for (name, batch) in &earlier.parts {
            self.parts.entry(name.clone()).or_default().absorb(batch);
        }
        for (kind, earlier) in &earlier.calls {
            let counts = self.calls.entry(kind.clone()).or_default();
            *counts = counts.plus(earlier, 1.0);
        }
        self.measured[Measure::Samples] = either(self.measured[Measure::Samples], earlier.measured[Measure::Samples]);
        self.flops = self.flops.map(|flops| flops + earlier.flops.unwrap_or(0.0));
    }
}

impl Fed {
    fn between(prefix: impl Display, before: &Counts, after: &Counts) -> Result<Fed, Rejection> {
        let tokens = growth(format_args!("{prefix}tokens"), before.tokens, after.tokens)?.unwrap_or(0.0);
        let slots = growth(format_args!("{prefix}slots"), before.slots, after.slots)?;
        let squares = growth(format_args!("{prefix}length_squares"), before.length_squares, after.length_squares)?;
        let decoded = growth(format_args!("{prefix}decoder_tokens"), before.decoder_tokens, after.decoder_tokens)?;
        let kept_from_the_start = |total: Option<f64>| total > Some(0.0) || before.tokens <= Some(0.0);
        // A token takes a slot and adds at least 1 to the squares, so less growth means that batches were left out.
        let whole = |grown: &f64| *grown >= tokens;
        Ok(Fed {
            tokens,
            slots: slots.filter(|_| kept_from_the_start(before.slots)).filter(whole),
            length_squares: squares.filter(|_| kept_from_the_start(before.length_squares)).filter(whole),
            decoder_tokens: decoded.filter(|&grown| grown > 0.0 && kept_from_the_start(before.decoder_tokens)),
        })
    }

    fn absorb(&mut self, other: &Fed) {
        if other.tokens > 0.0 {
            let sum = |a: Option<f64>, b: Option<f64>| if self.tokens > 0.0 { Some(a? + b?) } else { b };
            *self = Fed {
                tokens: self.tokens + other.tokens,
                slots: sum(self.slots, other.slots),
                length_squares: sum(self.length_squares, other.length_squares),
                decoder_tokens: sum(self.decoder_tokens, other.decoder_tokens),
            };
        }
    }
}

/// How much a total grew, or `None` if it was never reported.
fn growth(field: impl Display, before: Option<f64>, after: Option<f64>) -> Result<Option<f64>, Rejection> {
    let Some(after) = after.or(before) else { return Ok(None) };
    let before = before.unwrap_or(0.0);
    if after < before { Err(backwards(field, before, after)) } else { Ok(Some(after - before)) }
}

fn backwards<T: Display>(field: impl Display, before: T, after: T) -> Rejection {
    Fault::Backwards.because(format!(
        "`{field}` ran backwards, from {before} to {after}: send running totals, and a new `attempt` after a restart"
    ))
}
