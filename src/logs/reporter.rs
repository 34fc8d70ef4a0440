//! Speaks the protocol for a log, as its job's client would.

use super::facts::LENGTH_TOLERANCE;
use super::interruption::Stretch;
use crate::peak::Precision;
use crate::protocol::{Hello, HiddenPauses, Message, Report, limits};

/// A hello among the messages begins a new connection.
#[derive(Debug)]
pub struct Reporter {
    hello: Hello,
    /// Keeps this reader's attempts apart from those of any other.
    identity: String,
    attempts: u64,
    /// The hello has changed since it was last sent.
    is_outdated: bool,
    /// The totals of the open attempt.
    totals: Option<Report>,
    /// The seconds that the log has accounted for, over all attempts.
    now: f64,
    pub messages: Vec<(f64, Message)>,
}

impl Reporter {
    pub fn new(hello: Hello, identity: String) -> Reporter {
        Reporter { hello, identity, attempts: 0, is_outdated: false, totals: None, now: 0.0, messages: Vec::new() }
    }

    pub fn has_reported(&self) -> bool {
        self.attempts > 0
    }

    pub fn is_open(&self) -> bool {
        self.totals.is_some()
    }

    /// Begins an attempt, `idle` seconds after the last one ended, if the log tells that.
    pub fn open(&mut self, first_step: u64, warming_up: bool, idle: Option<f64>) {
        let hides_restart = self.has_reported() && idle.is_none();
        self.now += idle.unwrap_or(0.0);
        self.attempts += 1;
        self.hello.attempt = Some(format!("{}-{}", self.identity, self.attempts));
        self.hello.first_step = first_step;
        self.greet(warming_up);
        self.totals = Some(Report { step: first_step, tokens: Some(0.0), ..Report::default() });
        self.report(0.0, |_| {});
        self.mark(hides_restart.then_some(HiddenPauses::BetweenSteps));
    }

    /// The sequences of the steps that follow have this length, which their cost depends on.
    pub fn set_length(&mut self, length: Option<f64>) {
        let differs = |new: f64| self.hello.seq_len.is_none_or(|old| (new / old - 1.0).abs() > LENGTH_TOLERANCE);
        if length.is_some_and(differs) {
            (self.hello.seq_len, self.is_outdated) = (length, true);
        }
    }

    /// The precision of the attempt that opens next, if anything tells it.
    pub fn set_precision(&mut self, precision: Option<Precision>) {
        self.hello.precision = precision.unwrap_or_default().to_string();
        self.hello.precision_assumed = precision.is_none();
    }

    /// The steps of `stretch` have ended with `step`.
    pub fn steps(&mut self, step: u64, stretch: &Stretch, warming_up: bool) {
        // Where warm-up ends shows only as the lines come, so the same attempt says hello again at that point.
        if self.is_outdated || !warming_up && self.hello.warmup_steps > 0 {
            self.greet(warming_up);
        }
        self.report(stretch.seconds, |totals| {
            totals.step = step;
            *totals.tokens.get_or_insert(0.0) += stretch.tokens;
            totals.slots = stretch.slots.map(|slots| slots + totals.slots.unwrap_or(0.0)).or(totals.slots);
        });
    }

    /// Marks the latest report as one whose pauses the log does not show, where that is so.
    pub fn mark(&mut self, hidden: Option<HiddenPauses>) {
        if let Some((_, Message::Step(report))) = self.messages.last_mut() {
            report.hidden_pauses = report.hidden_pauses.max(hidden);
        }
    }

    pub fn pausing(&mut self, name: &str) {
        if self.totals.as_ref().is_some_and(|totals| totals.pause.is_none()) {
            self.report(0.0, |totals| totals.pause = Some(name.into()));
        }
    }

    pub fn paused(&mut self, name: &str, seconds: f64) {
        if seconds > 0.0 {
            self.report(seconds, |totals| *totals.paused.entry(name.into()).or_default() += seconds);
        } else if self.totals.as_ref().is_some_and(|totals| totals.pause.is_some()) {
            self.report(0.0, |_| {});
        }
    }

    pub fn bye(&mut self) {
        if self.totals.take().is_some() {
            self.messages.push((self.now, Message::Bye));
        }
    }

    fn greet(&mut self, warming_up: bool) {
        self.is_outdated = false;
        self.hello.warmup_steps = if warming_up { limits::STEP } else { 0 };
        self.messages.push((self.now, Message::Hello(self.hello.clone().into())));
    }

    fn report(&mut self, seconds: f64, change: impl FnOnce(&mut Report)) {
        let Some(totals) = &mut self.totals else { return };
        self.now += seconds;
        totals.t += seconds;
        totals.pause = None;
        change(totals);
        self.messages.push((self.now, Message::Step(totals.clone())));
    }
}
