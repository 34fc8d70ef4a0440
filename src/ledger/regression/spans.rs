//! Spans: the stretches of training that the detector judges. They are cut from the reports, not from the windows.

use std::collections::{BTreeMap, VecDeque};

use super::conditions::Conditions;
use super::gauge::Rate;
use super::series::Point;
use crate::ledger::hardware::{Meter, Readings};
use crate::ledger::pricing::Flops;
use crate::ledger::strain::Strain;
use crate::ledger::tally::{Fraction, Tally};
use crate::ledger::window::PATIENCE_SECONDS;
use crate::protocol::Hello;

/// A span ends with a window, or after this many steps of a longer one.
const MOST_STEPS: u64 = 20;
/// A span goes on until it has this much training time, since a shorter one shows mostly the host's scheduler.
const LEAST_SECONDS: f64 = 0.45;
/// Ranks' spans of one run that may wait at once. Beyond it the oldest closes without those missing.
const MAX_WAITING: usize = 8192;

/// What the node's ranks did in a span.
#[derive(Clone, Debug, Default)]
pub struct Span {
    /// Its last step, and when that was reported.
    pub step: u64,
    pub time: f64,
    /// Of training time.
    pub seconds: f64,
    pub mfu: f64,
    /// What MFU would be if padding were work.
    pub with_padding: f64,
    pub conditions: Conditions,
}

impl Span {
    pub fn point(&self, rate: Rate) -> Point {
        Point(if rate == Rate::Mfu { self.mfu } else { self.with_padding }, self.seconds)
    }
}

#[derive(Clone, Debug)]
pub struct RankSpan {
    pub rank: u32,
    pub stage: u32,
    step: u64,
    time: f64,
    pub tally: Tally,
    pub readings: Readings,
}

/// What one rank has done since its last span.
#[derive(Debug, Default)]
pub struct OpenSpan {
    pub tally: Tally,
    pub meter: Meter,
}

impl OpenSpan {
    /// Closes the span if it is long enough at `step`. The first after warm-up still holds cold caches, and is dropped.
    pub fn close(&mut self, now: f64, step: u64, hello: &Hello) -> Option<RankSpan> {
        let every = hello.log_every.min(MOST_STEPS);
        let from = step.saturating_sub(self.tally.steps() as u64);
        if step / every == from / every || self.tally.step_seconds.top < LEAST_SECONDS {
            return None;
        }
        let (mut tally, readings) = (std::mem::take(&mut self.tally), self.meter.close_window(now));
        tally.strain.add(&Strain::of_devices(&readings, tally.seconds.train));
        let span = RankSpan { rank: hello.rank, stage: hello.parallel.stage, step, time: now, tally, readings };
        (from > hello.first_step + hello.warmup_steps).then_some(span)
    }
}

/// Joins the spans of a node's ranks, whose reports may be read ahead of one another.
#[derive(Clone, Debug, Default)]
pub struct Gatherer {
    /// Has a queue for each rank that is waited for.
    queues: BTreeMap<u32, VecDeque<RankSpan>>,
    waiting: usize,
    /// How many of the queues hold a span.
    ready: usize,
    /// When the oldest span has waited long enough.
    deadline: Option<f64>,
    closed_through: u64,
}

impl Gatherer {
    /// Takes note that `rank` reports, and of the span that it has closed.
    pub fn add(&mut self, rank: u32, span: Option<RankSpan>) {
        let queue = self.queues.entry(rank).or_default();
        if let Some(span) = span.filter(|span| span.step > self.closed_through) {
            self.deadline.get_or_insert(span.time + PATIENCE_SECONDS);
            self.ready += usize::from(queue.is_empty());
            self.waiting += 1;
            queue.push_back(span);
        }
    }

    /// The next span that is complete or has waited long enough, and that has a plausible MFU.
    pub fn pop_due(&mut self, now: f64) -> Option<Span> {
        while self.deadline? <= now || self.ready == self.queues.len() || self.waiting > MAX_WAITING {
            if let Some(span) = join(&self.take_oldest()) {
                return Some(span);
            }
        }
        None
    }

    /// Ranks cut their spans by their own clocks, so one may have two where another has one.
    fn take_oldest(&mut self) -> Vec<RankSpan> {
        self.queues.retain(|_, queue| !queue.is_empty());
        self.closed_through = self.oldest().map(|span| span.step).max().unwrap_or(0);
        let mut ranks = Vec::new();
        for queue in self.queues.values_mut() {
            let count = queue.partition_point(|span| span.step <= self.closed_through);
            self.waiting -= count;
            ranks.extend(queue.drain(..count).reduce(|earlier, mut later| {
                later.tally.add(&earlier.tally);
                later
            }));
        }
        self.ready = self.oldest().count();
        self.deadline = self.oldest().map(|span| span.time + PATIENCE_SECONDS).reduce(f64::min);
        ranks
    }

    fn oldest(&self) -> impl Iterator<Item = &RankSpan> {
        self.queues.values().filter_map(VecDeque::front)
    }
}

fn join(ranks: &[RankSpan]) -> Option<Span> {
    // Per second, so that a rank whose span is longer does not count for more.
    let share_of_peak = |flops: fn(&Flops) -> f64| {
        let rates = ranks.iter().map(|RankSpan { tally, .. }| Fraction {
            top: flops(&tally.with_peak.flops) / tally.step_seconds.top,
            bottom: tally.with_peak.capacity.train / tally.step_seconds.top,
        });
        Fraction::sum(rates).value()
    };
    Some(Span {
        mfu: share_of_peak(|flops| flops.model).filter(|mfu| *mfu <= 1.0)?,
        with_padding: share_of_peak(|flops| flops.model + flops.padding)?,
        step: ranks.iter().map(|span| span.step).max()?,
        time: ranks.iter().map(|span| span.time).reduce(f64::max)?,
        seconds: ranks.iter().map(|span| span.tally.step_seconds.top).sum::<f64>() / ranks.len() as f64,
        conditions: Conditions::of(ranks.iter().map(|span| (span.rank, span.stage, &span.tally, &span.readings))),
    })
}
