//! MaxText: `completed step: 3, seconds: 2.000, …, total_weights: 131072, loss: 9.000`.

use super::fields::{amount, clock, count};
use super::{Format, Numbering};
use crate::ingest::logs::entry::{Batch, Entry, Pace, Progress};

pub const FORMAT: Format = Format {
    name: "MaxText",
    numbering: Numbering::FromZero,
    // Dispatch is asynchronous, so the host takes this long to fall into step with the devices.
    warmup_steps: 3,
    every_rank_logs: true,
    parser: || Box::new(entry),
};

fn entry(line: &str) -> Option<Entry> {
    let Some(step) = count(line, "completed step:", ",") else {
        return line.contains("restoring from this run's directory").then_some(Entry::Start(None));
    };
    Some(Entry::Progress(Progress {
        batch: amount(line, "total_weights:", ", ").map(Batch::Tokens),
        clock: clock(line),
        ..Progress::of_one_step(step, Pace::StepSeconds(amount(line, " seconds:", ", ")?))
    }))
}
