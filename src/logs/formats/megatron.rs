//! Megatron-LM and its descendants: `iteration 20/500 | elapsed time per iteration (ms): 2000.0 | …`.
//!
//! Bridge's `Step Time` line repeats the same window, and is left unread.

use std::mem;

use super::fields::{amount, clock, count, stated};
use super::{Format, Numbering, Parser};
use crate::logs::entry::{BatchSize, Entry, Fact, Pace, Progress, UNTIMED, is_out_of_turn};
use crate::peak::Precision;
use crate::protocol::HiddenPauses;

pub const FORMAT: Format = Format {
    name: "Megatron",
    numbering: Numbering::FromOne,
    // The timer is not reset after the first iteration's own line, so the second line holds start-up too.
    warmup_steps: 2,
    every_rank_logs: false,
};

pub fn parser() -> Box<dyn Parser> {
    Box::<Megatron>::default()
}

/// Timestamps may be in whole seconds, so a smaller difference from the timer is no pause.
const SHORTEST_PAUSE: f64 = 2.0;
/// A pasted line may be wrapped over several. Its fields lie within this many bytes.
const WRAPPED_BYTES: usize = 512;
const SETTINGS: [(&str, Fact); 4] = [
    ("using world size:", Fact::Devices),
    (" seq_length .", Fact::SeqLen),
    (" num_layers .", Fact::Layers),
    (" hidden_size .", Fact::Width),
];

const TWICE: &str = "an iteration is logged twice in a row with different times; the first counts: if two jobs write \
    to this log, give each its own";

#[derive(Default)]
struct Megatron {
    /// An evaluation or a save came after the previous line.
    has_paused: bool,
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
    tokens: Option<u64>,
    length: Option<f64>,
    clock: Option<f64>,
    /// Versions that stamp their lines also stop the timer for an evaluation.
    stamps_itself: bool,
}

impl Parser for Megatron {
    fn line(&mut self, line: &str, entries: &mut Vec<Entry>) {
        let wrapped = self.wrapped.take().filter(|_| count(line, "iteration ", "/").is_none());
        if line.contains("[before the start of training step]") {
            self.start(None, entries);
        } else if let Some(done) = count(line, "Starting training loop at iteration", " ") {
            self.start(Some(done), entries);
        } else if line.contains(" loss at iteration ") {
            self.has_paused = true;
        } else if line.contains("[after training is done]") {
            entries.push(Entry::End);
        } else if line.contains("saving checkpoint at iteration") || line.contains("Evaluating on") {
            self.has_paused = true;
            entries.push(Entry::Pausing(UNTIMED));
        } else if wrapped.is_some() || count(line, "iteration ", "/").is_some() {
            // Without the space of the line's end, which may have come in the middle of a word.
            let text = wrapped.unwrap_or_default() + line.strip_suffix(' ').unwrap_or(line);
            match Logged::find(&text) {
                Some(logged) => self.note(logged, entries),
                None => self.wrapped = (text.len() < WRAPPED_BYTES).then_some(text),
            }
        } else {
            entries.extend(stated(line, &SETTINGS).chain(precision(line)));
        }
    }
}

impl Megatron {
    fn start(&mut self, done: Option<u64>, entries: &mut Vec<Entry>) {
        (self.previous, self.gap) = (None, None);
        entries.push(Entry::Start(done));
    }

    fn note(&mut self, logged: Logged, entries: &mut Vec<Entry>) {
        match self.previous.map(|previous| logged.step.checked_sub(previous.step)) {
            Some(Some(0)) => {
                let differs = self.previous.is_some_and(|previous| previous.seconds != logged.seconds);
                return entries.extend(differs.then_some(Entry::Note(TWICE.into())));
            }
            Some(None) => self.start(None, entries),
            // Only the first iteration after a resume is logged out of turn.
            Some(Some(1)) if self.gap > Some(1) => self.start(None, entries),
            _ => {}
        }
        let (mut seconds, mut batch) = (logged.seconds, logged.batch);
        let mut length = logged.length.or(ratio(logged.tokens, logged.samples));
        let has_paused = mem::take(&mut self.has_paused);
        if let Some(previous) = self.previous {
            let gap = logged.step - previous.step;
            let steps = gap as f64;
            if self.gap.is_none() && is_out_of_turn(previous.step, logged.step) {
                let rest = logged.seconds * (steps + 1.0) - previous.seconds;
                seconds = if rest > 0.0 { rest / steps } else { seconds };
            }
            // While the batch ramps up, the one printed is only that of the last step.
            let samples = growth(previous.samples, logged.samples);
            batch = ratio(samples, Some(gap)).or(batch);
            length = ratio(growth(previous.tokens, logged.tokens), samples).or(length);
            let untimed = logged.clock.zip(previous.clock).map(|(now, before)| now - before - seconds * steps);
            match untimed.filter(|&pause| pause > SHORTEST_PAUSE) {
                Some(pause) => entries.push(Entry::Paused(UNTIMED, pause)),
                None if has_paused && !logged.stamps_itself => entries.push(Entry::Interruption(1)),
                None => {}
            }
            self.gap = Some(gap);
        }
        self.previous = Some(logged);
        let (pace, batch) = (Pace::StepSeconds(seconds), batch.map(BatchSize::Sequences));
        let (step, clock) = (logged.step, logged.clock);
        let hidden = clock.is_none().then_some(HiddenPauses::BetweenSteps);
        let progress = Progress::of_one_step(step, pace);
        entries.push(Entry::Progress(Progress { measured: None, batch, length, clock, hidden, ..progress }));
        entries.extend((Some(logged.step) == logged.total).then_some(Entry::End));
    }
}

impl Logged {
    fn find(line: &str) -> Option<Logged> {
        let milliseconds = amount(line, "elapsed time per iteration (ms):", " |");
        let seconds = milliseconds.map(|it| it / 1000.0).or(amount(line, "elapsed time per iteration (s):", " |"))?;
        let (samples, batch) = (count(line, "consumed samples:", " |"), amount(line, "global batch size:", " |"));
        // Versions that count samples also print the batch, so such a line is not whole yet.
        if samples.is_some() && batch.is_none() {
            return None;
        }
        Some(Logged {
            step: count(line, "iteration ", "/")?,
            total: count(line.split_once("iteration ")?.1, "/", " |"),
            seconds,
            batch,
            samples,
            tokens: count(line, "consumed tokens:", " |"),
            length: amount(line, "actual seqlen:", " |").or(amount(line, "curriculum seqlen:", " |")),
            clock: clock(line),
            stamps_itself: line.split_once("] iteration ").is_some_and(|(stamp, _)| clock(stamp).is_some()),
        })
    }
}

/// The arguments come in alphabetical order, so `bf16` is the first of these, and the narrower formats follow it.
fn precision(line: &str) -> Option<Entry> {
    let (name, value) = line.split_once(" ...")?;
    let value = value.trim_start_matches('.').split_whitespace().next()?;
    let is_set = !matches!(value, "False" | "None");
    let precision = match name.rsplit(' ').next()? {
        "bf16" => is_set.then_some(Precision::Bf16),
        "fp16" if is_set => Some(Precision::Fp16),
        "fp4" if is_set => Some(Precision::Fp4),
        "fp8" | "fp8_e4m3" | "fp8_hybrid" if is_set => Some(Precision::Fp8),
        _ => return None,
    };
    Some(Entry::Precision(precision))
}

fn growth(before: Option<u64>, now: Option<u64>) -> Option<u64> {
    now?.checked_sub(before?)
}

fn ratio(top: Option<u64>, bottom: Option<u64>) -> Option<f64> {
    top.zip(bottom).filter(|&(top, bottom)| top > 0 && bottom > 0).map(|(top, bottom)| top as f64 / bottom as f64)
}
