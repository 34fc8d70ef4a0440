//! MaxText: `completed step: 3, seconds: 2.000, …, total_weights: 131072, loss: 9.000`.

use super::fields::{amount, clock, count};
use super::{Format, Numbering, Parser};
use crate::ingest::logs::entry::{Batch, Entry, Pace, Progress};

pub const FORMAT: Format = Format {
    name: "MaxText",
    numbering: Numbering::FromZero,
    // Dispatch is asynchronous, so the host takes this long to fall into step with the devices.
    warmup_steps: 3,
    every_rank_logs: true,
    parser: || Box::<MaxText>::default(),
};

/// What its versions log about evaluation and saving.
const PAUSES: [&str; 7] = [
    "Starting eval after",
    "Completed eval",
    "average loss after",
    "to finish before checkpoint",
    "Started an asynchronous checkpoint save",
    "Saved a checkpoint",
    "saved a checkpoint",
];
/// Lines lag a step, so a pause after step N may be logged before step N − 1 is. The host waits for the devices there:
/// step N + 1 is timed as the pause and two steps, and step N + 2 as none.
const UPSET_STEPS: u64 = 4;

#[derive(Default)]
struct MaxText {
    /// The step whose line ends training. No other line tells of that.
    last_step: Option<u64>,
    /// `None` while no step was logged and no checkpoint restored since the start.
    highest_step: Option<u64>,
    /// The job has reached `last_step` or was stopped, so that says nothing about a job that resumes it.
    is_ending: bool,
}

impl Parser for MaxText {
    fn line(&mut self, line: &str, entries: &mut Vec<Entry>) {
        if let Some(progress) = progress(line) {
            // The trainers for post-training count from one.
            if self.highest_step.is_none() && progress.step == 1 {
                self.last_step = self.last_step.map(|step| step + 1);
            }
            self.highest_step = self.highest_step.max(Some(progress.step));
            entries.push(Entry::Progress(progress));
            // Once it has resumed, a trainer that counts from one looks like any other, and goes a step further.
            if self.last_step.is_some_and(|last| (last..=last + 1).contains(&progress.step)) {
                self.is_ending = true;
                entries.push(Entry::End);
            }
        } else if PAUSES.iter().any(|sign| line.contains(sign)) {
            entries.push(Entry::Interruption(UPSET_STEPS));
        } else if let Some(steps) = count(line, "Config param steps:", " ") {
            *self = MaxText { last_step: steps.checked_sub(1), ..MaxText::default() };
            entries.push(Entry::Start(None));
        } else if line.contains("restoring from this run's directory") {
            let last_step = self.last_step.filter(|_| !self.is_ending);
            *self = MaxText { last_step, highest_step: Some(0), is_ending: false };
            entries.push(Entry::Start(None));
        } else if line.contains("Training stopped:") {
            // The line that lags is still to come.
            (self.last_step, self.is_ending) = (self.highest_step.map(|step| step + 1), true);
        }
    }
}

fn progress(line: &str) -> Option<Progress> {
    let step = count(line, "completed step:", ",")?;
    Some(Progress {
        batch: amount(line, "total_weights:", ", ").map(Batch::Tokens),
        clock: clock(line),
        ..Progress::of_one_step(step, Pace::StepSeconds(amount(line, " seconds:", ", ")?))
    })
}
