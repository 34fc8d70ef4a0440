//! Megatron-LM and Megatron-Bridge: `iteration 20/500 | elapsed time per iteration (ms): 2000.0 | …`.
//!
//! Bridge's `Step Time` line repeats the same window, and is left unread.

use super::fields::{amount, clock, count};
use super::{Format, Numbering, Parser};
use crate::logs::entry::{BatchSize, Entry, Pace, Progress, UNTIMED, is_out_of_turn};
use crate::protocol::HiddenPauses;

pub const FORMAT: Format = Format {
    name: "Megatron",
    numbering: Numbering::FromOne,
    // The timer is not reset after the first iteration's own line, so the second line holds start-up too.
    warmup_steps: 2,
    every_rank_logs: false,
    parser: || Box::<Megatron>::default(),
};

/// Timestamps may be in whole seconds, so a smaller difference from the timer is no pause.
const SHORTEST_PAUSE: f64 = 2.0;
/// A pasted line may be wrapped over several. Its fields lie within this many bytes.
const WRAPPED_BYTES: usize = 512;

#[derive(Default)]
struct Megatron {
    /// The beginning of a line that lacks fields so far.
    wrapped: Option<String>,
    previous: Option<Logged>,
    /// The steps between the last two lines of this attempt.
    gap: Option<u64>,
}

#[derive(Clone, Copy)]
struct Logged {
    step: u64,
    total: Option<u64>,
    /// The mean since the timer was reset.
    seconds: f64,
    batch: Option<f64>,
    samples: Option<u64>,
    clock: Option<f64>,
}

impl Parser for Megatron {
    fn line(&mut self, line: &str, entries: &mut Vec<Entry>) {
        let wrapped = self.wrapped.take().filter(|_| count(line, "iteration ", "/").is_none());
        if line.contains("[before the start of training step]") {
            self.start(entries);
        } else if line.contains("[after training is done]") {
            entries.push(Entry::End);
        } else if line.contains("saving checkpoint at iteration") || line.contains("Evaluating on") {
            entries.push(Entry::Pausing(UNTIMED));
        } else if wrapped.is_some() || count(line, "iteration ", "/").is_some() {
            // Without the space of the line's end, which may have come in the middle of a word.
            let text = wrapped.unwrap_or_default() + line.strip_suffix(' ').unwrap_or(line);
            match Logged::find(&text) {
                Some(logged) => self.note(logged, entries),
                None => self.wrapped = (text.len() < WRAPPED_BYTES).then_some(text),
            }
        }
    }
}

impl Megatron {
    fn start(&mut self, entries: &mut Vec<Entry>) {
        (self.previous, self.gap) = (None, None);
        entries.push(Entry::Start(None));
    }

    fn note(&mut self, logged: Logged, entries: &mut Vec<Entry>) {
        match self.previous.map(|previous| logged.step.checked_sub(previous.step)) {
            Some(Some(0)) => return,
            Some(None) => self.start(entries),
            // Only the first iteration after a resume is logged out of turn.
            Some(Some(1)) if self.gap > Some(1) => self.start(entries),
            _ => {}
        }
        let (mut seconds, mut batch) = (logged.seconds, logged.batch);
        if let Some(previous) = self.previous {
            let gap = logged.step - previous.step;
            let steps = gap as f64;
            if self.gap.is_none() && is_out_of_turn(previous.step, logged.step) {
                let rest = logged.seconds * (steps + 1.0) - previous.seconds;
                seconds = if rest > 0.0 { rest / steps } else { seconds };
            }
            // While the batch ramps up, the one printed is only that of the last step.
            let samples = logged.samples.zip(previous.samples).filter(|(now, before)| now > before);
            batch = samples.map(|(now, before)| (now - before) as f64 / steps).or(batch);
            let untimed = logged.clock.zip(previous.clock).map(|(now, before)| now - before - seconds * steps);
            entries.extend(untimed.filter(|&pause| pause > SHORTEST_PAUSE).map(|pause| Entry::Paused(UNTIMED, pause)));
            self.gap = Some(gap);
        }
        self.previous = Some(logged);
        let (pace, batch) = (Pace::StepSeconds(seconds), batch.map(BatchSize::Sequences));
        let (step, clock) = (logged.step, logged.clock);
        let hidden = clock.is_none().then_some(HiddenPauses::BetweenSteps);
        entries.push(Entry::Progress(Progress { step, measured: None, pace, batch, clock, hidden }));
        entries.extend((Some(logged.step) == logged.total).then_some(Entry::End));
    }
}

impl Logged {
    fn find(line: &str) -> Option<Logged> {
        let milliseconds = amount(line, "elapsed time per iteration (ms):", " |")?;
        let (samples, batch) = (count(line, "consumed samples:", " |"), amount(line, "global batch size:", " |"));
        // Versions that count samples also print the batch, so such a line is not whole yet.
        if samples.is_some() && batch.is_none() {
            return None;
        }
        Some(Logged {
            step: count(line, "iteration ", "/")?,
            total: count(line.split_once("iteration ")?.1, "/", " |"),
            seconds: milliseconds / 1000.0,
            batch,
            samples,
            clock: clock(line),
        })
    }
}
