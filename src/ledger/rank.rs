//! One rank's account, which lasts through its attempts and connections.

use std::mem;

use serde::Serialize;

use super::devices::{DeviceSample, Placement};
use super::hardware::{HardwareTally, Meter};
use super::interval::Interval;
use super::memory::Identity;
use super::pricing::{Flops, Pricing};
use super::progress::Progress;
use super::regression::OpenSpan;
use super::stack::Stack;
use super::stall_timer::StallTimer;
use super::tally::{Fraction, Phases, Tally, either, ratio};
use super::unavailable::{Assumption, Assumptions, Unavailable};
use super::waiting::{Queue, RECORDING, Waiting};
use super::window::RankWindow;
use super::{ConnectionId, Node};
use crate::peak::Precision;
use crate::protocol::{Fault, Hello, HiddenPauses, Measure, Rejection, Report, limits};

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
        match self.link {
            Link::Gone(state) => state,
            _ if self.attempt.stall_timer.is_overdue(now, stall_after, self.is_training()) => RankState::Stalled,
            _ if self.attempt.pause.is_some() => RankState::Paused,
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
        self.attempt.totals.get_or_insert_default().advance_to(report);
        for name in report.paused.keys().chain(&report.pause) {
            if !self.counters.tally.seconds.pauses.contains_key(name) {
                self.counters.tally.seconds.pauses.insert(name.clone(), 0.0);
            }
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

    pub fn sample(&mut self, now: f64, samples: &[DeviceSample]) {
        let mut own = samples.iter().filter(|sample| self.placement.ids.iter().any(|id| sample.is(id))).peekable();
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
        let new = report.paused.keys().chain(beginning).filter(|name| !known.contains_key(*name));
        if known.keys().filter(|name| *name != RECORDING).count() + new.count() > limits::PAUSE_NAMES {
            let message = format!("`paused` and `pause` may use at most {} pause names", limits::PAUSE_NAMES);
            return Err(Fault::Limit.because(message));
        }
        Ok(())
    }

    /// Books the oldest interval unless it is to wait for a recording, and returns its first and last step.
    pub fn book_next(&mut self, is_leaving: bool) -> Option<(u64, u64)> {
        let Waiting { from, interval, .. } = self.attempt.waiting.0.front()?;
        let was_slowed = interval.was_recorded() && *from >= self.warm_from();
        let usual = was_slowed.then(|| self.usual_seconds(interval)).flatten();
        let is_ready = self.pricing.knows(interval) && (usual.is_some() || !was_slowed);
        if !is_ready && !is_leaving && !self.attempt.waiting.has_waited_enough() {
            return None;
        }
        let Waiting { from, mut interval, hidden_pauses } = self.attempt.waiting.0.pop_front()?;
        usual.inspect(|&usual| interval.excuse_recording(usual));
        let to = from + interval.steps;
        self.book(from, interval, hidden_pauses);
        Some((from, to))
    }

    /// How long the work of a recorded interval takes otherwise, going by earlier steps or else by the next ones.
    fn usual_seconds(&self, recorded: &Interval) -> Option<f64> {
        let flops = |interval| self.pricing.flops(interval, &mut Assumptions::new()).ok().map(|flops| flops.model);
        let Tally { flop_rate, step_seconds, .. } = &self.counters.tally;
        let (rate, step_seconds) = if step_seconds.bottom > 0.0 {
            (flop_rate.value().map(|rate| rate * f64::from(self.hello.device.count)), step_seconds.value())
        } else {
            let mut later = self.attempt.waiting.0.iter().map(|waiting| &waiting.interval);
            let next = later.find(|it| it.steps > 0 && !it.was_recorded() && self.pricing.knows(it))?;
            (flops(next).and_then(|flops| ratio(flops, next.train)), ratio(next.train, next.steps as f64))
        };
        let by_work = flops(recorded).zip(rate).and_then(|(flops, rate)| ratio(flops, rate)).filter(|&it| it > 0.0);
        by_work.or(Some(step_seconds? * recorded.steps as f64))
    }

    fn book(&mut self, from: u64, mut interval: Interval, hidden_pauses: Option<HiddenPauses>) {
        let warming_up = from < self.warm_from();
        self.counters.tokens += interval.batch.tokens * self.pricing.share;
        let samples = interval.measured[Measure::Samples].map(|samples| samples * self.pricing.share);
        self.counters.samples = either(self.counters.samples, samples);
        self.counters.steps = self.counters.steps.saturating_add(interval.steps);
        let redone = interval.steps.min(self.counters.highest_step.saturating_sub(from));
        self.counters.redone_steps = self.counters.redone_steps.saturating_add(redone);
        self.counters.highest_step = self.counters.highest_step.max(from + interval.steps);

        let pauses = mem::take(&mut interval.pauses);
        let (train, warmup) = if warming_up { (0.0, interval.train) } else { (interval.train, 0.0) };
        self.counters.progress.advance(from + interval.steps, train);
        let seconds = Phases { train, warmup, restart: 0.0, pauses };
        let mut tally = Tally { seconds, hidden_pauses, measured: interval.measured, ..Tally::default() };

        if let Some(carried) = self.attempt.carried.take() {
            interval.absorb(&carried);
        }
        if interval.steps == 0 {
            self.attempt.carried = (!warming_up).then_some(interval);
        } else if warming_up {
            self.price(&interval);
        } else {
            self.count_steps(&interval, &mut tally);
        }
        if let Some(peak) = self.counted_peak() {
            // The capacity of training time was booked with its steps, so that both FLOP counters move together.
            let with_steps = tally.with_peak.capacity.train;
            tally.with_peak.capacity.add(&tally.seconds, peak);
            tally.with_peak.capacity.train = with_steps;
            tally.with_peak.data_wait = peak * tally.measured[Measure::DataWait].unwrap_or(0.0).min(train);
        }
        self.counters.tally.add(&tally);
        if !warming_up {
            self.attempt.open_window.add(&tally);
            self.attempt.open_span.tally.add(&tally);
        }
    }

    fn price(&mut self, interval: &Interval) -> Option<Flops> {
        // What a recording has once shown to be uncertain stays so.
        self.attempt.assumed.retain(|it| matches!(it, Assumption::ScaledRecording | Assumption::TypicalRecording));
        let peak_is_declared =
            self.placement.peak.as_ref().is_ok_and(|peak| matches!(peak.source, "declared" | "daemon"));
        if self.hello.precision_assumed && self.placement.peak.is_ok() && !peak_is_declared {
            self.attempt.assumed.insert(Assumption::Bf16);
        }
        let priced = self.pricing.flops(interval, &mut self.attempt.assumed);
        self.attempt.unpriced = priced.as_ref().err().cloned();
        priced.ok()
    }

    fn count_steps(&mut self, interval: &Interval, tally: &mut Tally) {
        let (batch, share) = (&interval.batch, self.pricing.share);
        let device_seconds = interval.train * f64::from(self.hello.device.count);
        tally.step_seconds = Fraction { top: interval.train, bottom: interval.steps as f64 };
        if self.attempt.totals.as_ref().is_some_and(Report::has_tokens) {
            let tokens = batch.tokens * share;
            tally.throughput = Fraction { top: tokens, bottom: device_seconds };
            tally.fill = Fraction { top: tokens, bottom: batch.slots.unwrap_or(batch.tokens) * share };
            if let Some(squares) = self.pricing.length_squares(batch) {
                tally.length = Fraction { top: squares * share, bottom: tokens };
            }
        }
        if let Some(samples) = interval.measured[Measure::Samples] {
            tally.sample_rate = Fraction { top: samples * share, bottom: device_seconds };
        }
        let Some(flops) = self.price(interval).filter(|_| self.has_work()) else { return };
        tally.flop_rate = Fraction { top: flops.model, bottom: device_seconds };
        if let Ok(peak) = &self.placement.peak {
            tally.with_peak.flops = flops;
            tally.with_peak.capacity.train = peak.flops * device_seconds;
            tally.with_peak.bf16_capacity = peak.bf16.map(|flops| flops * device_seconds);
        }
    }

    fn book_restart(&mut self, seconds: f64) {
        if let Some(peak) = self.attempt.restarting {
            self.counters.tally.seconds.restart += seconds;
            self.counters.tally.with_peak.capacity.restart += seconds * peak;
        }
    }

    pub fn close_window(&mut self, now: f64, boundary: u64) -> Option<RankWindow> {
        let tally = mem::take(&mut self.attempt.open_window);
        let readings = self.attempt.meter.close_window(now);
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
