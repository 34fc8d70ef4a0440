//! One rank's account, which lasts through its attempts and connections.

mod booking;

use std::mem;

use serde::Serialize;

use super::devices::{DeviceSample, Placement};
use super::hardware::{HardwareTally, Meter};
use super::interval::Interval;
use super::memory::Identity;
use super::pricing::Pricing;
use super::progress::Progress;
use super::regression::OpenSpan;
use super::stack::Stack;
use super::stall_timer::StallTimer;
use super::strain::{Settling, Strain};
use super::tally::Tally;
use super::tracing::{PROFILE, Slowed};
use super::unavailable::{Assumptions, Unavailable};
use super::view::Occupancy;
use super::waiting::{Queue, RECORDING, Waiting};
use super::window::RankWindow;
use super::{ConnectionId, Node};
use crate::peak::Precision;
use crate::protocol::{Fault, Hello, Measured, Rejection, Report, limits};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case")]
pub enum RankState {
    Training,
    Paused,
    Stalled,
    Lost,
    Finished,
    /// Beyond the world size of a later attempt, or moved by it to another node. Only its counters are still exported.
    Retired,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Connected(ConnectionId),
    Gone(RankState),
}

#[derive(Debug)]
pub struct Rank {
    /// The latest hello, without its models: they were reduced to `pricing`, and can be megabytes.
    pub hello: Hello,
    pub identity: Identity,
    pub pricing: Pricing,
    pub placement: Placement,
    pub link: Link,
    /// The connection that asked for windows. It outlasts `bye`, which closes one more.
    pub listener: Option<ConnectionId>,
    pub counters: Counters,
    pub attempt: Attempt,
}

/// What only grows.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    pub tally: Tally,
    /// This rank's share, warm-up included.
    pub tokens: f64,
    pub samples: Option<f64>,
    pub measured: Measured,
    pub steps: u64,
    pub redone_steps: u64,
    highest_step: u64,
    /// Training seconds of the steps that a rewind undid.
    pub discarded_seconds: f64,
    pub progress: Progress,
}

#[derive(Debug, Default)]
pub struct Attempt {
    /// `None` until the first report, which is only a baseline.
    totals: Option<Report>,
    /// Intervals without steps, which wait for the next interval that has one.
    carried: Option<Interval>,
    waiting: Queue,
    open_window: Tally,
    pub open_span: OpenSpan,
    pub pause: Option<String>,
    pub slowed: Option<Slowed>,
    pub assumed: Assumptions,
    pub stall_timer: StallTimer,
    pub stall_was_announced: bool,
    /// What it answered during the present silence, if it was asked.
    pub stack: Option<Stack>,
    has_failed: bool,
    /// Of a lost rank: how long it had hung. No counter has it, since the rank may yet come back and account for it.
    last_silence: f64,
    /// Why the latest steps could not be priced.
    unpriced: Option<Unavailable>,
    meter: Meter,
    settling: Settling,
    /// Until the baseline arrives: the FLOP/s that stand idle because of a restart.
    restarting: Option<f64>,
}

impl Rank {
    pub fn new(now: f64, connection: ConnectionId, hello: &Hello, identity: Identity, node: &Node) -> Rank {
        Rank {
            identity,
            hello: hello.without_models(),
            pricing: node.pricer.price(hello),
            placement: node.place(hello),
            link: Link::Connected(connection),
            listener: hello.replies.then_some(connection),
            counters: Counters::default(),
            attempt: Attempt { stall_timer: StallTimer::starting_at(now), ..Attempt::default() },
        }
    }

    /// Whether `hello` continues this rank's attempt.
    pub fn is_resumed_by(&self, hello: &Hello) -> bool {
        hello.attempt.is_some() && hello.attempt == self.hello.attempt && self.link != Link::Gone(RankState::Finished)
    }

    /// Takes over the account of the rank that this one replaces.
    pub fn succeed(&mut self, now: f64, mut earlier: Rank) {
        while !earlier.is_resumed_by(&self.hello) && earlier.book_next(true).is_some() {}
        self.counters = mem::take(&mut earlier.counters);
        if earlier.is_resumed_by(&self.hello) {
            self.attempt = earlier.attempt;
            self.book_restart(now - self.attempt.stall_timer.heard);
            (self.attempt.stall_timer.heard, self.attempt.last_silence) = (now, 0.0);
            if let Some(totals) = &mut self.attempt.totals {
                totals.parts.retain(|name, _| self.pricing.has_part(name));
            }
        } else if earlier.link != Link::Gone(RankState::Retired) {
            self.attempt.restarting = earlier.attempt.restarting.or(Some(earlier.counted_peak().unwrap_or(0.0)));
            self.book_restart(now - earlier.attempt.stall_timer.heard);
        }
    }

    pub fn leave(&mut self, now: f64, state: RankState, stall_after: f64) {
        let timer = &self.attempt.stall_timer;
        if state == RankState::Lost && (self.attempt.has_failed || timer.is_overdue(now, stall_after, true)) {
            self.attempt.last_silence = now - timer.heard;
        }
        (self.link, self.identity.finished) = (Link::Gone(state), Some(state == RankState::Finished));
    }

    /// Counts the hang before its loss as the time of restart that it becomes when another attempt follows.
    pub fn add_last_silence(&self, tally: &mut Tally) {
        tally.seconds.restart += self.attempt.last_silence;
        tally.with_peak.capacity.restart += self.attempt.last_silence * self.counted_peak().unwrap_or(0.0);
    }

    /// Whether it may be part of a stall. Ranks that stop together are not all found stalled at once.
    pub fn is_silent(&self, now: f64, stall_after: f64) -> bool {
        self.connection().is_some() && now - self.attempt.stall_timer.heard > stall_after / 2.0
    }

    /// Whether it would have reported by the time it reached `step`. Between windows, a rank reports when it likes.
    pub fn is_behind(&self, step: u64) -> bool {
        let every = if self.attempt.stall_timer.hears_every_step() { 1 } else { self.hello.log_every };
        self.step().is_some_and(|own| own / every < step / every)
    }

    pub fn reconfigure(&mut self, node: &Node) {
        self.pricing.use_daemon_model(&node.pricer);
        self.placement = node.place(&self.hello);
    }

    pub fn connection(&self) -> Option<ConnectionId> {
        match self.link {
            Link::Connected(connection) => Some(connection),
            Link::Gone(_) => None,
        }
    }

    /// The step of the latest report.
    pub fn step(&self) -> Option<u64> {
        self.attempt.totals.as_ref().map(|totals| totals.step)
    }

    /// The step up to which its reports are booked. Later ones wait for a recording.
    pub fn booked_step(&self) -> Option<u64> {
        self.attempt.waiting.0.front().map(|waiting| waiting.from).or(self.step())
    }

    pub fn state(&self, now: f64, stall_after: f64) -> RankState {
        let is_training = self.is_training() && !self.awaits_trace();
        match self.link {
            Link::Gone(state) => state,
            _ if self.attempt.stall_timer.is_overdue(now, stall_after, is_training) => RankState::Stalled,
            _ if self.pause().is_some() => RankState::Paused,
            _ => RankState::Training,
        }
    }

    /// What keeps this rank out of MFU.
    pub fn reasons(&self) -> Vec<Unavailable> {
        let totals = self.attempt.totals.as_ref();
        let cost = self
            .pricing
            .failure()
            .or(self.attempt.unpriced.as_ref())
            .filter(|_| !totals.is_some_and(Report::has_flops));
        let idle = self.step() > Some(self.hello.first_step) && !self.has_work();
        let no_tokens = idle.then(|| self.pricing.without_work());
        let cost = cost.filter(|why| no_tokens.as_ref() != Some(why));
        [cost.cloned(), no_tokens, self.placement.peak.clone().err()].into_iter().flatten().collect()
    }

    /// `reported` where reports carry `flops`, else where the cost came from.
    pub fn flops_source(&self) -> &'static str {
        if self.attempt.totals.as_ref().is_some_and(Report::has_flops) { "reported" } else { self.pricing.source() }
    }

    /// FLOP/s of all this rank's devices, if it takes part in MFU.
    pub fn counted_peak(&self) -> Option<f64> {
        let peak = self.placement.peak.as_ref().ok().filter(|_| self.has_work() && self.attempt.unpriced.is_none())?;
        Some(peak.flops * f64::from(self.hello.device.count))
    }

    /// Takes a report, or changes nothing. [`Rank::book_next`] books what it tells.
    pub fn report(&mut self, now: f64, report: &Report) -> Result<(), Rejection> {
        self.check(report)?;
        let interval = self.attempt.totals.as_ref().map(|totals| Interval::between(totals, report)).transpose()?;
        let from = self.step().unwrap_or(report.step);
        let interval = interval.map(|interval| self.excuse_tracing(from, interval));
        self.attempt.totals.get_or_insert_default().advance_to(report);
        for name in report.paused.keys().chain(&report.pause) {
            self.counters.tally.seconds.shared_name(name);
        }
        let hidden_pauses = report.hidden_pauses;
        let covered = interval.as_ref().map_or(0.0, |interval| interval.train + interval.pauses.values().sum::<f64>());
        match interval {
            Some(interval) => {
                if interval.steps > 0 && from < self.warm_from() {
                    self.attempt.stall_timer.note_warmup(now);
                } else if interval.steps > 0 && interval.pauses.is_empty() {
                    self.attempt.stall_timer.note_training(now);
                }
                // The readings of a pause that was not announced cannot be told from those of training.
                if !interval.pauses.is_empty() && self.attempt.pause.is_none() {
                    self.attempt.meter.discard();
                    self.attempt.open_span.meter.discard();
                }
                self.attempt.waiting.0.push_back(Waiting { from, interval, hidden_pauses });
            }
            None => {
                self.counters.tally.add(&Tally { hidden_pauses, ..Tally::default() });
                self.book_restart(now - self.attempt.stall_timer.heard);
                self.attempt.restarting = None;
                self.counters.discarded_seconds += self.counters.progress.resume_at(report.step);
                self.counters.highest_step = self.counters.highest_step.max(report.step);
            }
        }
        self.attempt.pause.clone_from(&report.pause);
        // The report of a failure ends at the last step, and the time since then is still unaccounted for.
        self.attempt.has_failed |= report.failure.is_some();
        let heard = &mut self.attempt.stall_timer.heard;
        *heard = if self.attempt.has_failed { now.min(*heard + covered) } else { now };
        self.attempt.stall_timer.note_steps(report.step - from);
        self.attempt.stack = None;
        self.attempt.meter.set_training(now, self.is_training());
        self.attempt.open_span.meter.set_training(now, self.is_training());
        Ok(())
    }

    /// The unfinished window that `bye` closes.
    pub fn last_window(&mut self, now: f64) -> Option<RankWindow> {
        self.close_window(now, self.step()?.next_multiple_of(self.hello.log_every))
    }

    pub fn sample(&mut self, now: f64, samples: &[DeviceSample], of_its_run: &Occupancy) {
        let own = samples.iter().filter(|sample| self.placement.ids.iter().any(|id| sample.is(id)));
        let mut own = own.map(|sample| (sample, of_its_run.users(&sample.id()))).peekable();
        if own.peek().is_some() {
            self.attempt.open_span.meter.record(now, own.clone());
            self.attempt.meter.record(now, own);
        }
    }

    fn check(&self, report: &Report) -> Result<(), Rejection> {
        if report.step < self.hello.first_step {
            let message = format!("`step` is {}, which is before `first_step`, {}", report.step, self.hello.first_step);
            return Err(Fault::OutOfRange.because(message));
        }
        if let Some(name) = report.parts.keys().find(|name| !self.pricing.has_part(name)) {
            return Err(Fault::OutOfRange.because(format!("`parts` holds `{name}`, which the hello did not name")));
        }
        let called = self.attempt.totals.iter().flat_map(|totals| totals.calls.keys());
        if report.calls.len() + called.filter(|kind| !report.calls.contains_key(*kind)).count() > limits::KINDS_OF_CALL
        {
            return Err(Fault::Limit.because(format!("`calls` may have at most {} entries", limits::KINDS_OF_CALL)));
        }
        let known = &self.counters.tally.seconds.pauses;
        let beginning = report.pause.iter().filter(|name| !report.paused.contains_key(*name));
        let new = report.paused.keys().chain(beginning).filter(|name| !known.contains_key(name.as_str()));
        if known.keys().filter(|name| ![RECORDING, PROFILE].contains(&name.as_ref())).count() + new.count()
            > limits::PAUSE_NAMES
        {
            let message = format!("`paused` and `pause` may use at most {} pause names", limits::PAUSE_NAMES);
            return Err(Fault::Limit.because(message));
        }
        Ok(())
    }

    fn book_restart(&mut self, seconds: f64) {
        if let Some(peak) = self.attempt.restarting {
            self.counters.tally.seconds.restart += seconds;
            self.counters.tally.with_peak.capacity.restart += seconds * peak;
        }
    }

    pub fn close_window(&mut self, now: f64, boundary: u64) -> Option<RankWindow> {
        let readings = self.attempt.meter.close_window(now);
        let of_devices = Strain::of_devices(&readings, self.attempt.open_window.seconds.train);
        self.counters.tally.strain.add(&of_devices);
        let mut tally = mem::take(&mut self.attempt.open_window);
        tally.strain.add(&of_devices);
        let on_matrix_units = self.hello.precision.parse().ok() != Some(Precision::Fp32);
        (tally.steps() > 0.0).then(|| RankWindow {
            rank: self.hello.rank,
            stage: self.hello.parallel.stage,
            boundary,
            step: self.booked_step().unwrap_or(boundary),
            time: now,
            hardware: HardwareTally::of(&readings, &tally, self.hello.device.count, on_matrix_units),
            readings,
            tally,
        })
    }

    /// A rank on a CPU names no device by its UUID or index.
    pub fn has_accelerator(&self) -> bool {
        let device = &self.hello.device;
        device.uuid.is_some() || device.index.is_some() || !self.placement.ids.is_empty()
    }

    fn has_work(&self) -> bool {
        self.attempt.totals.as_ref().is_some_and(|totals| {
            totals.has_tokens() || totals.has_flops() || (self.pricing.calls.is_some() && !totals.calls.is_empty())
        })
    }

    pub fn warm_from(&self) -> u64 {
        self.hello.first_step + self.hello.warmup_steps
    }

    /// Past warm-up, and in no pause.
    fn is_training(&self) -> bool {
        self.attempt.pause.is_none() && self.step() >= Some(self.warm_from())
    }
}
