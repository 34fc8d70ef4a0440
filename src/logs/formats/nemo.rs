//! NeMo and BioNeMo: `Training epoch 0, iteration 40/499 | global_step: 40 | train_step_timing in s: 2 | …`.

use super::fields::{amount, count};
use super::{Format, Numbering, Parser, lightning};
use crate::logs::entry::{BatchSize, Entry, Pace, Progress, UNTIMED};
use crate::protocol::HiddenPauses;

pub const FORMAT: Format =
    Format { name: "NeMo", numbering: Numbering::FromZero, warmup_steps: 1, every_rank_logs: false };

pub fn parser() -> Box<dyn Parser> {
    Box::new(Nemo)
}

/// NeMo 1 has the same values in its progress bar, and their time is a mean over five steps.
pub const BAR_FORMAT: Format = Format { warmup_steps: 5, ..FORMAT };

pub fn bar_parser() -> Box<dyn Parser> {
    Box::new(|line: &str| bar_progress(line).map(Entry::Progress).or_else(|| lightning::start_or_end(line)))
}

struct Nemo;

impl Parser for Nemo {
    fn line(&mut self, line: &str, entries: &mut Vec<Entry>) {
        if let Some(progress) = progress(line) {
            entries.push(Entry::Progress(progress));
            entries.extend(line.contains(&format!("iteration {0}/{0} ", progress.step)).then_some(Entry::End));
        } else if line.contains("Validation: iteration") {
            entries.push(Entry::Pausing(UNTIMED));
        } else {
            entries.extend(lightning::start_or_end(line));
        }
    }
}

fn progress(line: &str) -> Option<Progress> {
    let seconds = amount(line, "train_step_timing in s:", " ")?;
    Some(Progress {
        batch: amount(line, "global_batch_size:", " ").map(BatchSize::Sequences),
        // A launcher's timestamps would not tell either: these lines are not flushed, so they may come in bursts.
        hidden: Some(HiddenPauses::BetweenSteps),
        ..Progress::of_one_step(count(line, "global_step:", " ")?, Pace::StepSeconds(seconds))
    })
}

/// `Epoch 0: :  4%|▍  | 2/50 [00:34<01:36, global_step=1.000, train_step_timing in s=2.000]`.
fn bar_progress(line: &str) -> Option<Progress> {
    let seconds = amount(line, "train_step_timing in s=", ",]")?;
    let mut step = count(line, " global_step=", ",]")?;
    // tqdm rounds to three digits where that is shorter, as in `2e+3`.
    if line.split_once(" global_step=")?.1.split([',', ']']).next()?.contains('e') {
        step = lightning::step_of_bar(line).filter(|counted| counted.abs_diff(step) <= step / 100)?;
    }
    let progress = Progress::of_one_step(step, Pace::StepSeconds(seconds));
    Some(Progress { hidden: Some(HiddenPauses::BetweenSteps), ..progress })
}
