//! Reads a log by a [`Row`].

use std::mem;
use std::sync::Arc;

use super::fields::{LARGEST, stamp};
use super::objects::Objects;
use super::pattern::{Field, Pattern, Values};
use super::quantity::Quantity;
use super::row::Row;
use super::{FEWEST_TICKS, Parser};
use crate::logs::entry::{BatchSize, Entry, Fact, Pace, Progress, UNTIMED};

const NO_TIME: &str = "lines fit --log-format, but neither a field nor a timestamp tells their time: add a field such \
    as {step_seconds}, {step_ms}, {tokens_per_second} or {elapsed}";

pub struct RowParser {
    row: Arc<Row>,
    objects: Objects,
    /// What the `setup` lines said.
    setup: Values,
    record: Option<Record>,
    /// The step that the last window ended with.
    mark: Option<Logged>,
    /// The steps that were done by the latest record.
    latest: u64,
    /// `mark` is the first record of its attempt, and the time up to it is not reported.
    is_opening: bool,
    /// Seconds of timed pauses since `mark`.
    paused: f64,
}

/// What is known so far of a step, which may take several lines.
struct Record {
    values: Values,
    /// Indices into the row's `line`.
    lacking: Vec<usize>,
    stamp: Option<Quantity>,
}

#[derive(Clone)]
struct Logged {
    /// Completed steps.
    done: u64,
    values: Values,
    stamp: Option<Quantity>,
}

impl Parser for RowParser {
    fn line(&mut self, line: &str, entries: &mut Vec<Entry>) {
        if self.row.json {
            self.objects.closed_by(line).iter().for_each(|object| self.read(object, entries));
        } else {
            self.read(line, entries);
        }
        let hint = self.row.hint.as_ref().filter(|hint| hint.on.find(line).is_some());
        entries.extend(hint.map(|hint| Entry::Hint(hint.say.clone().into())));
    }
}

impl RowParser {
    pub fn new(row: Arc<Row>) -> RowParser {
        let (objects, setup) = Default::default();
        RowParser { row, objects, setup, record: None, mark: None, latest: 0, is_opening: false, paused: 0.0 }
    }

    fn read(&mut self, line: &str, entries: &mut Vec<Entry>) {
        let row = self.row.clone();
        let find = |patterns: &[Pattern]| patterns.iter().find_map(|pattern| row.find(pattern, line));
        if find(&row.start).is_some() {
            self.mark = None;
            entries.push(Entry::Start(None));
        }
        for values in row.setup.iter().filter_map(|pattern| row.find(pattern, line)) {
            entries.extend(values.get(&Field::SeqLen).map(|length| Entry::Stated(Fact::SeqLen, length.value as u64)));
            self.setup.extend(values);
        }
        if let Some(logged) = self.gather(line) {
            self.step(logged, entries);
        }
        match find(&row.pause).map(|values| values.get(&Field::PauseSeconds).copied()) {
            Some(Some(seconds)) => self.paused += seconds.value,
            Some(None) => entries.push(Entry::Interruption(1)),
            None => {}
        }
        if find(&row.end).is_some() {
            self.record = None;
            entries.push(Entry::End);
        }
    }

    /// The row's first pattern opens a record. It is whole once the others have fitted, in that line or later ones.
    fn gather(&mut self, line: &str) -> Option<Logged> {
        let (row, patterns) = (&self.row, &self.row.line);
        if let Some(values) = row.find(patterns.first()?, line) {
            self.record = Some(Record { values, lacking: (1..patterns.len()).collect(), stamp: stamp(line) });
        }
        let Record { values, lacking, .. } = self.record.as_mut()?;
        lacking.retain(|&index| row.find(&patterns[index], line).map(|found| values.extend(found)).is_none());
        values.extend(row.optional.iter().filter_map(|pattern| row.find(pattern, line)).flatten());
        let Record { values, stamp, .. } = self.record.take_if(|record| record.lacking.is_empty())?;
        let step = values.get(&Field::Step).filter(|step| step.value.fract() == 0.0)?.value as u64;
        Some(Logged { done: step + self.offset(), values, stamp })
    }

    fn offset(&self) -> u64 {
        self.row.counts_from_zero.into()
    }

    fn step(&mut self, logged: Logged, entries: &mut Vec<Entry>) {
        if self.mark.is_some() && logged.done == self.latest {
            return;
        }
        let goes_back = mem::replace(&mut self.latest, logged.done) > logged.done;
        let is_last = logged.get(Field::LastStep) == Some(logged.done as f64);
        let seen = Entry::Seen(logged.done - self.offset());
        let earlier = self.mark.take().filter(|_| !goes_back);
        if let Some(pace) = logged.pace() {
            self.paced(earlier, logged, pace, entries);
        } else if logged.time().is_none() {
            self.mark = earlier;
            return entries.push(Entry::Hint(NO_TIME.into()));
        } else {
            entries.extend(goes_back.then_some(Entry::Start(None)));
            self.clocked(earlier, logged, entries);
        }
        entries.push(seen);
        entries.extend(self.row.note.clone().map(|note| Entry::Note(note.into())));
        entries.extend(is_last.then_some(Entry::End));
    }

    /// A record that tells the pace of its own step.
    fn paced(&mut self, earlier: Option<Logged>, logged: Logged, pace: Pace, entries: &mut Vec<Entry>) {
        if let (Some(cycle), Pace::StepSeconds(seconds)) = (logged.get(Field::CycleSeconds), pace) {
            let steps = earlier.as_ref().map_or(1, |earlier| logged.done - earlier.done);
            entries.push(Entry::Paused(UNTIMED, ((cycle - seconds) * steps as f64).clamp(0.0, LARGEST)));
        }
        self.report_pause(entries);
        entries.push(self.progress(earlier.as_ref(), &logged, pace, 1));
        self.mark = Some(logged);
    }

    /// A record that tells only the time, so that it takes two to make a window.
    fn clocked(&mut self, earlier: Option<Logged>, logged: Logged, entries: &mut Vec<Entry>) {
        let Some(((before, now), earlier)) = earlier.and_then(|it| Some((it.time().zip(logged.time())?, it))) else {
            (self.mark, self.is_opening, self.paused) = (Some(logged), true, 0.0);
            return;
        };
        let steps = logged.done - earlier.done;
        let counts_from_start = logged.values.contains_key(&Field::Elapsed);
        // A first record within one logging interval of step 0 is that of a job that has not resumed.
        if mem::take(&mut self.is_opening) && counts_from_start && (1..=steps).contains(&earlier.done) {
            let pace = Pace::StepSeconds(before.value / earlier.done as f64);
            entries.extend([Entry::Start(Some(0)), self.progress(None, &earlier, pace, earlier.done)]);
        }
        let mut seconds = now.value - before.value - self.paused;
        if now.value < before.value {
            if !counts_from_start {
                entries.push(Entry::Start(None));
                return self.clocked(None, logged, entries);
            }
            // The clock began again: with a resume, or because the trainer leaves its warm-up out.
            let resumed = earlier.done > self.row.warmup_steps.into();
            entries.extend(resumed.then_some(Entry::Start(Some(earlier.done))));
            (seconds, self.paused) = (now.value, 0.0);
        } else if seconds < FEWEST_TICKS * now.tick.min(before.tick) {
            self.mark = Some(earlier);
            return;
        }
        self.report_pause(entries);
        entries.push(self.progress(Some(&earlier), &logged, Pace::StepSeconds(seconds / steps as f64), steps));
        self.mark = Some(logged);
    }

    fn report_pause(&mut self, entries: &mut Vec<Entry>) {
        let seconds = mem::take(&mut self.paused);
        entries.extend((seconds > 0.0).then_some(Entry::Paused("eval", seconds)));
    }

    fn progress(&self, earlier: Option<&Logged>, logged: &Logged, pace: Pace, measured: u64) -> Entry {
        let size = |of_step, total| {
            let set_up = self.setup.get(&of_step).map(|size| size.value);
            let grown = || logged.growth(earlier?, total);
            // The total may go on from earlier attempts, so this is only their mean.
            let mean = || Some(logged.get(total)? / logged.done.max(1) as f64);
            logged.get(of_step).or_else(grown).or(set_up).or_else(mean).filter(|&size| size >= 1.0)
        };
        let by_rate = match (pace, logged.get(Field::TokensPerSecond)) {
            (Pace::StepSeconds(seconds), Some(rate)) => Some(seconds * rate).filter(|&tokens| tokens < LARGEST),
            _ => None,
        };
        let tokens = by_rate.or_else(|| size(Field::Tokens, Field::TotalTokens)).map(BatchSize::Tokens);
        Entry::Progress(Progress {
            measured: Some(measured),
            batch: tokens.or_else(|| size(Field::Sequences, Field::TotalSequences).map(BatchSize::Sequences)),
            length: logged.get(Field::SeqLen),
            clock: logged.stamp.map(|stamp| stamp.value),
            hidden: self.row.hidden_pauses(),
            ..Progress::of_one_step(logged.done - self.offset(), pace)
        })
    }
}

impl Logged {
    /// A time, a rate or a size, which tells nothing unless it is above zero.
    fn get(&self, field: Field) -> Option<f64> {
        self.values.get(&field).map(|number| number.value).filter(|&value| value > 1.0 / LARGEST)
    }

    fn pace(&self) -> Option<Pace> {
        let seconds = (self.get(Field::StepSeconds))
            .or(self.get(Field::StepMs).map(|milliseconds| milliseconds / 1000.0))
            .or(self.get(Field::StepsPerSecond).map(f64::recip));
        (seconds.map(Pace::StepSeconds))
            .or(self.get(Field::TokensPerSecond).map(Pace::TokensPerSecond))
            .or(self.get(Field::TokensPerSecondPerDevice).map(Pace::TokensPerSecondPerDevice))
            .or(self.get(Field::SequencesPerSecond).map(Pace::SequencesPerSecond))
    }

    fn time(&self) -> Option<Quantity> {
        self.values.get(&Field::Elapsed).copied().or(self.stamp)
    }

    /// What a total grew by in each step since `earlier`, unless it is rounded too much to tell.
    fn growth(&self, earlier: &Logged, total: Field) -> Option<f64> {
        let (now, before) = (self.values.get(&total)?, earlier.values.get(&total)?);
        let grown = now.value - before.value;
        (now.tick <= 1.0 || grown >= 100.0 * now.tick).then(|| grown / (self.done - earlier.done) as f64)
    }
}
