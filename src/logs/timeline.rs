//! Puts a log's entries in order: which lines repeat another, where an attempt begins, and what is warm-up.
//!
//! In here a line's `step` counts completed steps, also for trainers that number them from zero.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use super::entry::{Entry, Note, Pace, Progress, UNTIMED, is_out_of_turn};
use super::facts::Facts;
use super::formats::{Format, Numbering};
use super::interruption::{Interruptions, Stretch};
use super::job::{GLOBAL_BATCH_SIZE, JobOptions, Step};
use super::order::{MIXED, NEWEST_FIRST, Order};
use super::reporter::Reporter;

/// How far apart the ranks of a job may stamp the same step.
const CLOCK_SKEW_SECONDS: f64 = 5.0;
/// A gap this many times the widest so far is a piece missing from the log, for which no line can stand.
const LEAP: u64 = 10;
/// A rate in whole numbers below this may be off by over a quarter of a percent.
const COARSE_RATE: f64 = 200.0;
/// A step with a smaller share of real tokens may be one of fine-tuning, whose log leaves out the prompts.
const USUAL_FILL: f64 = 0.9;

const ROUNDED: &str = "this log's rate is rounded to a small whole number, and MFU is only as exact as that: \
    timestamps refine it where they agree with --global-batch-size and --seq-len";
const SPARSE: &str = "total_weights is well below a step's slots, and the rest counts as padding; if the job has a \
    loss on its answers alone, MFU is too low: keep its `Config param` lines in the log";
const AFRESH: &str = "training begins afresh in mid-log, and the flags are applied to both parts: if they differ, split \
    the log there";
const BY_TIMESTAMPS: &str = "this log gives rates, which settle MFU; step times and token totals come from its \
    timestamps, and are only as exact as those: give --global-batch-size and --seq-len to have them from the rates";

pub struct Timeline {
    job: JobOptions,
    pub reporter: Reporter,
    /// The flags that were not given, so that lines had to be left out.
    pub missing: BTreeSet<&'static str>,
    pub notes: Vec<Note>,
    /// Why the latest step was left out, if it was.
    pub objection: Option<String>,
    /// The first sign that the log holds more than one job.
    pub first_objection: Option<String>,
    pub order: Order,
    pub facts: Facts,
    attempt: Attempt,
    /// The timestamp at which the log last accounted for time.
    accounted_until: Option<f64>,
}

#[derive(Default)]
struct Attempt {
    origin: Origin,
    phase: Phase,
    latest: Option<Progress>,
    /// The step of the line before the latest.
    earlier_step: u64,
    /// Between lines outside warm-up.
    widest_gap: u64,
    has_copies: bool,
    /// Seconds of pauses since the latest line.
    paused: f64,
    unreported_pauses: BTreeMap<&'static str, f64>,
    /// The tokens of a step, as its timestamps and its rate last gave them.
    clocked_tokens: Option<f64>,
    interruptions: Interruptions,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Origin {
    /// The log joins a job that may have been running for long.
    #[default]
    Unseen,
    Start(Option<u64>),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Awaited,
    /// The first line waits for the second, which tells how many steps a line covers.
    Held,
    Running {
        warm_until: u64,
    },
    Ended {
        is_certain: bool,
    },
}

impl Timeline {
    pub fn new(job: JobOptions, reporter: Reporter) -> Timeline {
        Timeline {
            job,
            reporter,
            missing: BTreeSet::new(),
            notes: Vec::new(),
            objection: None,
            first_objection: None,
            order: Order::default(),
            facts: Facts::default(),
            attempt: Attempt::default(),
            accounted_until: None,
        }
    }

    pub fn take(&mut self, format: &Format, entry: Entry) {
        let running = matches!(self.attempt.phase, Phase::Running { .. });
        match entry {
            Entry::Start(done) => self.restart(format, Origin::Start(done)),
            Entry::Progress(line) => {
                let line =
                    self.facts.apply(Progress { step: line.step + offset(format), ..line }, &self.job, &mut self.notes);
                let is_behind = |latest: Progress| line.step <= latest.step && self.is_copy(format, &line, &latest);
                if self.admits(line.step, self.attempt.latest.is_some_and(is_behind)) {
                    self.progress(format, line);
                }
            }
            Entry::Seen(step) => {
                let step = step + offset(format);
                let is_copy = self.attempt.latest.is_some_and(|latest| format.every_rank_logs && step <= latest.step);
                self.admits(step, is_copy);
            }
            Entry::Stated(fact, value) => self.facts.state(fact, value),
            Entry::Precision(precision) => self.facts.stated_precision = precision,
            Entry::Pausing(name) if running => self.reporter.pausing(name),
            Entry::Pausing(_) => {}
            Entry::Paused(name, seconds) => {
                self.attempt.paused += seconds;
                *self.attempt.unreported_pauses.entry(name).or_default() += seconds;
                if running {
                    self.report_pauses();
                }
            }
            Entry::Interruption(steps) => self.interrupt(steps),
            Entry::End | Entry::LikelyEnd if self.attempt.phase == Phase::Awaited => {}
            Entry::End | Entry::LikelyEnd => {
                self.flush(format);
                self.reporter.bye();
                self.attempt.phase = Phase::Ended { is_certain: entry == Entry::End };
            }
            Entry::Note(note) => self.notes.push(note),
            Entry::Hint(_) => {}
        }
    }

    /// Whether `step` belongs to the job that the flags describe.
    fn admits(&mut self, step: u64, is_copy: bool) -> bool {
        self.order.watch_direction(step);
        if !is_copy {
            self.order.watch_count(step);
        }
        let found = self.order.is_mixed.then(|| (MIXED.to_owned(), false)).or(self.facts.other_job(&self.job));
        self.first_objection = self.first_objection.take().or(found.clone().map(|(why, _)| why));
        self.objection = found.filter(|(_, fits_flags)| !fits_flags).map(|(why, _)| why);
        self.objection = self.objection.take().or(self.order.is_reversed.then(|| NEWEST_FIRST.into()));
        self.objection.is_none()
    }

    /// Reports what was waiting for more lines.
    pub fn flush(&mut self, format: &Format) {
        self.release(format, None);
        self.report_interruption(format);
    }

    /// Opens the attempt with the line that is held, if one is. `next` is the line after it.
    fn release(&mut self, format: &Format, next: Option<&Progress>) {
        let (Phase::Held, Some(line)) = (self.attempt.phase, self.attempt.latest) else { return };
        let tokens = next.and_then(|next| self.clock_tokens(&line, next));
        let Some(step) = self.job.step(&line, tokens) else {
            self.missing.insert(GLOBAL_BATCH_SIZE);
            return;
        };
        let (from, is_start) = self.beginning(format, &line, next);
        let warm_until = format.warmup_steps + if is_start { from } else { 0 };
        let began = line.clock.map(|clock| clock - step.seconds * (line.step - from) as f64);
        let idle = began.zip(self.accounted_until).map(|(began, ended)| (began - ended).max(0.0));
        // A piece that is missing from the log is left out, and is no restart.
        let idle = if self.attempt.origin == Origin::Unseen { Some(0.0) } else { idle };
        if self.reporter.has_reported() && from == 0 {
            self.notes.push(AFRESH.into());
        }
        self.reporter.set_length(line.length);
        self.reporter.set_precision(self.facts.precision);
        self.reporter.open(from.saturating_sub(offset(format)), from < warm_until, idle);
        self.attempt.phase = Phase::Running { warm_until };
        self.book(format, from, &line, step);
        self.report_pauses();
    }

    fn restart(&mut self, format: &Format, origin: Origin) {
        self.flush(format);
        self.attempt = Attempt { origin, ..Attempt::default() };
    }

    fn progress(&mut self, format: &Format, line: Progress) {
        let missing = self.job.missing_for(&line);
        if !missing.is_empty() || line.step == 0 {
            return self.missing.extend(missing);
        }
        let Some(latest) = self.attempt.latest else { return self.hold(format, line) };
        let gap = line.step.saturating_sub(latest.step);
        let widest = self.attempt.widest_gap;
        if gap == 0 && self.is_copy(format, &line, &latest) {
            self.attempt.has_copies = true;
        } else if gap == 0 || matches!(self.attempt.phase, Phase::Ended { .. }) {
            let goes_on = gap == 1 && self.attempt.phase == Phase::Ended { is_certain: false };
            self.restart(format, if goes_on { Origin::Unseen } else { Origin::Start(None) });
            self.hold(format, line);
        } else if widest > 0 && gap / LEAP > widest && line.measured != Some(gap) {
            self.restart(format, Origin::Unseen);
            self.hold(format, line);
        } else {
            self.follow_on(format, &latest, line);
        }
    }

    /// Whether a line that is no further than the latest comes from another rank, and not from a restart.
    fn is_copy(&self, format: &Format, line: &Progress, latest: &Progress) -> bool {
        let later_by = line.clock.zip(latest.clock).map(|(clock, latest)| clock - latest);
        let may_lag = line.step >= self.attempt.earlier_step || self.attempt.has_copies && later_by.is_some();
        line.step == latest.step || format.every_rank_logs && may_lag && later_by < Some(CLOCK_SKEW_SECONDS)
    }

    fn hold(&mut self, format: &Format, line: Progress) {
        (self.attempt.phase, self.attempt.latest, self.attempt.paused) = (Phase::Held, Some(line), 0.0);
        let knows_its_steps =
            line.measured.is_some() || line.step == 1 || matches!(self.attempt.origin, Origin::Start(Some(_)));
        if knows_its_steps && self.job.tokens_per_step(&line).is_some() {
            self.release(format, None);
        }
    }

    fn follow_on(&mut self, format: &Format, latest: &Progress, line: Progress) {
        let tokens = self.clock_tokens(latest, &line);
        // Within one tick of the timestamps: the next line stands for this one too.
        if tokens.is_none() && line.clock == latest.clock && self.job.tokens_per_step(&line).is_none() {
            return;
        }
        self.release(format, Some(&line));
        self.attempt.clocked_tokens = tokens.or(self.attempt.clocked_tokens);
        if let Some(step) = self.job.step(&line, self.attempt.clocked_tokens) {
            let step = self.refined(latest, &line, step);
            self.book(format, latest.step, &line, step);
        }
        (self.attempt.earlier_step, self.attempt.latest, self.attempt.paused) = (latest.step, Some(line), 0.0);
    }

    /// `step` timed by the timestamps, where the rate of `line` is coarse and they give one that rounds to it.
    fn refined(&mut self, before: &Progress, line: &Progress, step: Step) -> Step {
        let Pace::TokensPerSecondPerDevice(rate) = line.pace else { return step };
        if rate >= COARSE_RATE || rate.fract() != 0.0 {
            return step;
        }
        let elapsed = line.clock.zip(before.clock).filter(|_| self.job.tokens_per_step(line).is_some());
        let seconds = elapsed.map(|(now, then)| (now - then - self.attempt.paused) / (line.step - before.step) as f64);
        let seconds = seconds.filter(|seconds| (rate * step.seconds / seconds - rate).abs() <= 0.51);
        self.notes.extend(seconds.is_none().then_some(ROUNDED.into()));
        Step { seconds: seconds.unwrap_or(step.seconds), ..step }
    }

    /// The tokens of a step by the rate of `line` and the time since `before`, where nothing else tells them.
    fn clock_tokens(&mut self, before: &Progress, line: &Progress) -> Option<f64> {
        let rate = self.job.tokens_per_second(line).filter(|_| self.job.tokens_per_step(line).is_none())?;
        let seconds = Some(line.clock? - before.clock? - self.attempt.paused).filter(|&seconds| seconds > 0.0)?;
        self.notes.push(BY_TIMESTAMPS.into());
        Some(rate * seconds / (line.step - before.step) as f64)
    }

    /// The steps done before those of an attempt's first line, and whether the job started there.
    fn beginning(&self, format: &Format, line: &Progress, next: Option<&Progress>) -> (u64, bool) {
        let is_start = self.attempt.origin != Origin::Unseen;
        match (self.attempt.origin, line.measured, next) {
            (Origin::Start(Some(done)), ..) if done < line.step => (done, true),
            (_, Some(steps), _) => (line.step.saturating_sub(steps), is_start),
            (_, None, Some(next)) if is_out_of_turn(line.step, next.step) => (line.step - 1, true),
            (_, None, Some(next)) => {
                let earliest = u64::from(format.numbering == Numbering::AlwaysLogsStepOne && !is_start);
                (line.step.saturating_sub(next.step - line.step).max(earliest), is_start)
            }
            (_, None, None) => (line.step - 1, is_start),
        }
    }

    fn book(&mut self, format: &Format, from: u64, line: &Progress, step: Step) {
        let Phase::Running { warm_until } = self.attempt.phase else { return };
        let (stretch, warming_up) = (Stretch::of(from, line, step), from < warm_until);
        self.accounted_until = line.clock;
        self.reporter.set_length(line.length);
        self.notes.extend(step.slots.filter(|slots| step.tokens < USUAL_FILL * slots).map(|_| SPARSE.into()));
        if !warming_up {
            self.attempt.widest_gap = self.attempt.widest_gap.max(line.step - from);
            if self.attempt.interruptions.hold(stretch) {
                if self.attempt.interruptions.is_due() {
                    self.report_interruption(format);
                }
                return;
            }
            self.attempt.interruptions.learn(stretch);
            self.report_interruption(format);
        }
        self.reporter.steps(line.step - offset(format), &stretch, warming_up);
        self.reporter.mark(line.hidden);
    }

    /// A pause that the timer runs through. What of it falls into warm-up counts as warm-up.
    fn interrupt(&mut self, steps: u64) {
        if let (Phase::Running { warm_until }, Some(latest)) = (self.attempt.phase, self.attempt.latest) {
            self.attempt.interruptions.affect_until(latest.step + steps);
            if latest.step >= warm_until {
                self.reporter.pausing(UNTIMED);
            }
        }
    }

    fn report_interruption(&mut self, format: &Format) {
        let Some((stretch, paused)) = self.attempt.interruptions.release() else { return };
        self.reporter.paused(UNTIMED, paused.unwrap_or(0.0));
        self.reporter.steps(stretch.to - offset(format), &stretch, false);
        self.reporter.mark(paused.err());
    }

    fn report_pauses(&mut self) {
        for (name, seconds) in mem::take(&mut self.attempt.unreported_pauses) {
            self.reporter.paused(name, seconds);
            self.accounted_until = self.accounted_until.map(|clock| clock + seconds);
        }
    }
}

/// From a trainer's number of a step to the count of completed steps.
fn offset(format: &Format) -> u64 {
    u64::from(format.numbering == Numbering::FromZero)
}
