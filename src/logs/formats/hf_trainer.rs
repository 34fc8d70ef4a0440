//! Hugging Face Trainer: `{'loss': '8.5', …, 'num_input_tokens_seen': 1310720, 'train_runtime': '20'}`.
//!
//! A loss line has no step. The progress bar has, and tqdm draws it again after each line that it lets through.

use std::mem;

use super::bar::Bar;
use super::fields::{amount, stated};
use super::{FEWEST_TICKS, Format, Numbering, Parser};
use crate::logs::entry::{BatchSize, Entry, Fact, Pace, Progress};

pub const FORMAT: Format =
    Format { name: "Hugging Face Trainer", numbering: Numbering::FromOne, warmup_steps: 1, every_rank_logs: false };

pub fn parser() -> Box<dyn Parser> {
    Box::<Trainer>::default()
}

const SETTINGS: [(&str, Fact); 1] =
    [("Total train batch size (w. parallel, distributed & accumulation) =", Fact::Batch)];
/// tqdm skips steps when they are fast, so a bar that first shows a step below this has not resumed.
const FRESH_BELOW: u64 = 10;
const TRACKS_KEPT: usize = 256;

const NO_BAR: &str = "these are Hugging Face Trainer's loss lines, but their steps are in its progress bar, which goes \
    to standard error: log both streams (2>&1), and leave disable_tqdm off";
const BUFFERED: &str = "Trainer's loss lines come in bursts, apart from their progress bar, so only the bar is read: \
    set PYTHONUNBUFFERED=1 for a window per line";
const MERGED: &str = "Trainer's clock is too coarse for so few steps, so several loss lines make one window";

#[derive(Default)]
struct Trainer {
    /// The bars drawn since the last loss line, oldest first.
    tracks: Vec<Track>,
    /// The loss line that waits for its bar.
    pending: Option<Totals>,
    /// Standard output is buffered, so its lines say nothing about the present.
    buffered: bool,
    /// Seconds of evaluation since the last window.
    evaluated: f64,
}

/// One progress bar through time.
struct Track {
    from_zero: bool,
    /// Its first drawing that shows progress.
    first: Option<Bar>,
    last: Bar,
    /// Where its last window ended. Only the training bar has one.
    mark: Option<Mark>,
}

/// What a loss line tells under `include_num_input_tokens_seen`.
#[derive(Clone, Copy, Default)]
struct Totals {
    tokens: Option<f64>,
    runtime: Option<f64>,
}

#[derive(Clone, Copy)]
struct Mark {
    bar: Bar,
    totals: Totals,
}

impl Parser for Trainer {
    fn line(&mut self, line: &str, entries: &mut Vec<Entry>) {
        let value = |key| amount(line, key, "',}");
        if let Some(bar) = Bar::find(line).filter(|bar| !bar.described) {
            self.bar(bar, entries);
        } else if line.contains("'loss':") && line.contains("'epoch':") {
            self.buffered |= self.pending.is_some() && !self.tracks.is_empty();
            entries.extend(self.tracks.is_empty().then_some(Entry::Hint(NO_BAR.into())));
            self.pending =
                Some(Totals { tokens: value("'num_input_tokens_seen':"), runtime: value("'train_runtime':") });
        } else if line.contains("'train_loss':") {
            self.buffered |= self.pending.is_some();
            self.flush(entries);
            entries.push(Entry::End);
            *self = Trainer::default();
        } else if let Some(seconds) = evaluation_seconds(line) {
            self.evaluated += seconds;
            entries.extend(self.is_training().then_some(Entry::Paused("eval", 0.0)));
        } else {
            entries.extend(stated(line, &SETTINGS));
        }
    }

    fn flush(&mut self, entries: &mut Vec<Entry>) {
        self.place(None, entries);
        if self.is_training() && !self.buffered && self.evaluated > 0.0 {
            entries.push(Entry::Paused("eval", mem::take(&mut self.evaluated)));
        }
    }
}

impl Trainer {
    fn is_training(&self) -> bool {
        self.tracks.iter().any(|track| track.mark.is_some())
    }

    fn bar(&mut self, bar: Bar, entries: &mut Vec<Entry>) {
        let continues = |Track { last, .. }: &Track| {
            last.total == bar.total && last.count <= bar.count && last.seconds <= bar.seconds
        };
        if let Some(index) = self.tracks.iter().rposition(continues) {
            // A bar that first moves after another has begun is the training bar, after an evaluation at the start.
            // That evaluation lies within warm-up.
            if self.tracks[index].first.is_none() && index + 1 < self.tracks.len() {
                self.evaluated = 0.0;
            }
            let track = &mut self.tracks[index];
            (track.first, track.last) = (track.first.or((bar.count > 0).then_some(bar)), bar);
            return self.place(Some(index), entries);
        }
        self.place(None, entries);
        let is_evaluation = self.tracks.iter().any(|track| track.mark.is_some() && track.last.total != bar.total);
        entries.extend((is_evaluation && !self.buffered).then_some(Entry::Pausing("eval")));
        if self.tracks.len() == TRACKS_KEPT {
            self.tracks.remove(TRACKS_KEPT / 2);
        }
        let first = (bar.count > 0).then_some(bar);
        self.tracks.push(Track { from_zero: first.is_none(), first, last: bar, mark: None });
    }

    /// Gives the pending loss line to the bar that was `redrawn` after it, or else to the one that ran longest.
    fn place(&mut self, redrawn: Option<usize>, entries: &mut Vec<Entry>) {
        let Some(mut totals) = self.pending.take() else { return };
        let unread = |track: &Track| track.last.seconds - track.mark.map_or(0.0, |mark| mark.bar.seconds);
        let longest = self.tracks.iter().enumerate().rev().max_by(|a, b| unread(a.1).total_cmp(&unread(b.1)));
        let Some(index) = redrawn.filter(|_| !self.buffered).or(longest.map(|(index, _)| index)) else { return };
        let mut tracks = mem::take(&mut self.tracks).into_iter().skip(index);
        let Some(mut track) = tracks.next() else { return };
        if self.buffered {
            entries.push(Entry::Note(BUFFERED.into()));
            let evaluations = tracks.take_while(|other| other.last.total != track.last.total);
            (totals, self.evaluated) = (Totals::default(), evaluations.map(|other| other.last.seconds).sum());
        }
        if track.advance(totals, self.evaluated, entries) {
            self.evaluated = 0.0;
        }
        self.tracks.push(track);
    }
}

impl Track {
    /// Reports the steps up to the latest drawing. Returns false if they have to wait for more.
    fn advance(&mut self, totals: Totals, evaluated: f64, entries: &mut Vec<Entry>) -> bool {
        let now = Mark { bar: self.last, totals };
        match (self.mark, self.first) {
            (Some(mark), _) => {
                let tokens = now.totals.tokens.zip(mark.totals.tokens).map(|(now, before)| now - before);
                let Some(seconds) = now.seconds_since(&mark, evaluated) else {
                    entries.push(Entry::Note(MERGED.into()));
                    return false;
                };
                let steps = now.bar.count - mark.bar.count;
                let tokens = tokens.filter(|&tokens| tokens > 0.0).map(|tokens| tokens / steps as f64);
                entries.extend([Entry::Paused("eval", evaluated), progress(now.bar.count, steps, seconds, tokens)]);
            }
            (None, Some(first)) => self.begin(first, &now, evaluated, entries),
            (None, None) => return false,
        }
        self.mark = Some(now);
        true
    }

    /// The first loss line. Its steps after the bar's first make a window if they can be timed and their tokens told.
    fn begin(&self, first: Bar, now: &Mark, evaluated: f64, entries: &mut Vec<Entry>) {
        let start = if self.from_zero && first.count < FRESH_BELOW { 0 } else { first.count - 1 };
        // The count goes on from earlier attempts, so after a resume this is only their mean.
        let tokens = now.totals.tokens.map(|tokens| tokens / now.bar.count as f64);
        let seconds = now.seconds_since(&Mark { bar: first, totals: Totals::default() }, evaluated);
        let window = if start == 0 || tokens.is_none() { seconds } else { None };
        if self.from_zero {
            let (step, seconds) = match window {
                Some(_) => (first.count, first.seconds),
                None => (now.bar.count, (now.totals.runtime.unwrap_or(now.bar.seconds) - evaluated).max(0.0)),
            };
            entries.extend([Entry::Start(Some(start)), progress(step, step - start, seconds, tokens)]);
        }
        entries.push(Entry::Paused("eval", evaluated));
        entries.extend(window.map(|seconds| progress(now.bar.count, now.bar.count - first.count, seconds, tokens)));
    }
}

impl Mark {
    /// The training time since `earlier` by the finer of the two clocks, unless it is too short for that clock.
    fn seconds_since(&self, earlier: &Mark, evaluated: f64) -> Option<f64> {
        let by_bar = (self.bar.seconds - earlier.bar.seconds, 1.0);
        // `train_runtime` may be cut to four significant digits.
        let by_runtime = (self.totals.runtime.zip(earlier.totals.runtime))
            .map(|(now, before)| (now - before, 10_f64.powf(now.log10().floor() - 3.0)));
        let (elapsed, tick) = by_runtime.filter(|&(_, tick)| tick < 1.0).unwrap_or(by_bar);
        Some(elapsed - evaluated)
            .filter(|&seconds| seconds >= FEWEST_TICKS * tick && self.bar.count > earlier.bar.count)
    }
}

fn progress(step: u64, steps: u64, seconds: f64, tokens_per_step: Option<f64>) -> Entry {
    let (pace, batch) = (Pace::StepSeconds(seconds / steps as f64), tokens_per_step.map(BatchSize::Tokens));
    Entry::Progress(Progress { measured: Some(steps), batch, ..Progress::of_one_step(step, pace) })
}

/// `eval_runtime`, or `eval_NAME_runtime` for one of several datasets.
fn evaluation_seconds(line: &str) -> Option<f64> {
    let key = line.split_once("_runtime':")?.0.rsplit_once('\'')?.1;
    if key.starts_with("eval") { amount(line, "_runtime':", "',}") } else { None }
}
