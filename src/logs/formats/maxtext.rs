//! MaxText: `completed step: 3, seconds: 2.000, …, total_weights: 131072, loss: 9.000`.

use super::fields::{amount, clock, count};
use super::last_step::LastStep;
use super::{Format, Numbering, Parser};
use crate::logs::entry::{BatchSize, Entry, Pace, Progress};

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
const AFFECTED_STEPS: u64 = 4;

#[derive(Default)]
struct MaxText {
    last_step: LastStep,
    /// `None` while no step was logged and no checkpoint restored since the start.
    highest_step: Option<u64>,
    /// The job has reached `last_step` or was stopped, so that says nothing about a job that resumes it.
    is_ending: bool,
}

impl Parser for MaxText {
    fn line(&mut self, line: &str, entries: &mut Vec<Entry>) {
        if let Some(progress) = progress(line) {
            self.highest_step = self.highest_step.max(Some(progress.step));
            entries.push(Entry::Progress(progress));
            if let Some(end) = self.last_step.end_after(progress.step) {
                self.is_ending = true;
                entries.push(end);
            }
        } else if PAUSES.iter().any(|sign| line.contains(sign)) {
            entries.push(Entry::Interruption(AFFECTED_STEPS));
        } else if let Some(steps) = count(line, "Config param steps:", " ") {
            *self = MaxText { last_step: LastStep::of(Some(steps)), ..MaxText::default() };
            entries.push(Entry::Start(None));
        } else if line.contains("restoring from this run's directory") {
            let last_step = if self.is_ending { LastStep::default() } else { self.last_step.resumed() };
            *self = MaxText { last_step, highest_step: Some(0), is_ending: false };
            entries.push(Entry::Start(None));
        } else if line.contains("Training stopped:") {
            // The line that lags is still to come.
            (self.last_step, self.is_ending) = (LastStep::at(self.highest_step.map(|step| step + 1)), true);
        }
    }
}

fn progress(line: &str) -> Option<Progress> {
    let step = count(line, "completed step:", ",")?;
    Some(Progress {
        batch: amount(line, "total_weights:", ", ").map(BatchSize::Tokens),
        clock: clock(line),
        ..Progress::of_one_step(step, Pace::StepSeconds(amount(line, " seconds:", ", ")?))
    })
}
