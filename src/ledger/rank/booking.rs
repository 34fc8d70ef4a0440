//! Enters the intervals between a rank's reports into its counters and its open window.

use std::mem;

use super::Rank;
use crate::ledger::interval::Interval;
use crate::ledger::pricing::Flops;
use crate::ledger::tally::{Fraction, Phases, Tally, either, ratio};
use crate::ledger::unavailable::{Assumption, Assumptions};
use crate::ledger::waiting::Waiting;
use crate::protocol::{HiddenPauses, Measure, Report};

impl Rank {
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

    /// Books seconds of training time in which it waited for ranks with more work.
    pub fn book_imbalance(&mut self, seconds: f64) {
        for tally in [&mut self.counters.tally, &mut self.attempt.open_window, &mut self.attempt.open_span.tally] {
            tally.strain.imbalance += seconds;
        }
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

        let pauses = mem::take(&mut interval.pauses).into_iter();
        let pauses = pauses.map(|(name, seconds)| (self.counters.tally.seconds.shared_name(&name), seconds)).collect();
        let (train, warmup) = if warming_up { (0.0, interval.train) } else { (interval.train, 0.0) };
        self.counters.progress.advance(from + interval.steps, train);
        let seconds = Phases { train, warmup, restart: 0.0, pauses };
        let mut tally = Tally { seconds, hidden_pauses, ..Tally::default() };
        self.counters.measured.add(&interval.measured);
        if !warming_up {
            (tally.measured, tally.strain) = (interval.measured, self.attempt.settling.note(&interval));
        }

        if let Some(carried) = self.attempt.carried.take() {
            interval.absorb(&carried);
        }
        if interval.is_traced {
            // Its work has no training time to go with.
        } else if interval.steps == 0 {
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
        tally.padding_flops = flops.padding;
        if let Ok(peak) = &self.placement.peak {
            tally.with_peak.flops = flops;
            tally.with_peak.capacity.train = peak.flops * device_seconds;
            tally.with_peak.bf16_capacity = peak.bf16.map(|flops| flops * device_seconds);
        }
    }
}
