//! NxD Training: `Epoch 0:  20%|██  | 101/500 [06:42<26:28, 0.25it/s, global_step=100.0, throughput=16.00, …]`.

use super::fields::{amount, count};
use super::{Format, Numbering, Parser, lightning};
use crate::logs::entry::{Entry, Pace, Progress};
use crate::protocol::HiddenPauses;

pub const FORMAT: Format = Format {
    name: "NxD Training",
    numbering: Numbering::FromZero,
    // `throughput` is a moving average over this many steps, and the first of them compiles.
    warmup_steps: 10,
    every_rank_logs: false,
};

pub fn parser() -> Box<dyn Parser> {
    Box::new(|line: &str| lightning::start_or_end(line).or_else(|| progress(line)))
}

/// The bar shows values to three significant digits.
const EXACT_BELOW: u64 = 1000;

fn progress(line: &str) -> Option<Entry> {
    let rate = amount(line, " throughput=", ",]")?;
    let mut step = count(line, " global_step=", ",]")?;
    if step >= EXACT_BELOW {
        step = lightning::step_of_bar(line)?;
    }
    let progress = Progress::of_one_step(step, Pace::SequencesPerSecond(rate));
    Some(Entry::Progress(Progress { hidden: Some(HiddenPauses::InSteps), ..progress }))
}
