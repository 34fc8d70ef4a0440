//! NeMo Automodel: `step 40 | epoch 0 | loss 2.8200 | … | tps 65536.00(8192.00/gpu) | num_label_tokens 61480`.

use super::fields::{amount, clock, count};
use super::last_step::LastStep;
use super::{Format, Numbering, Parser};
use crate::logs::entry::{Entry, Pace, Progress};

pub const FORMAT: Format =
    Format { name: "NeMo Automodel", numbering: Numbering::FromZero, warmup_steps: 1, every_rank_logs: false };

pub fn parser() -> Box<dyn Parser> {
    Box::<Automodel>::default()
}

const STEPS: &str = "- Max train steps:";

#[derive(Default)]
struct Automodel {
    last_step: LastStep,
}

impl Parser for Automodel {
    fn line(&mut self, line: &str, entries: &mut Vec<Entry>) {
        if line.contains("[val]") || line.contains("Saving checkpoint to") {
            // The timer runs from the end of one step to the end of the next.
            entries.push(Entry::Interruption(1));
        } else if let Some(progress) = progress(line) {
            entries.push(Entry::Progress(progress));
            entries.extend(self.last_step.end_after(progress.step));
        } else if line.contains(STEPS) {
            self.last_step = LastStep::of(count(line, STEPS, " "));
            entries.push(Entry::Start(None));
        }
    }
}

/// The rate in brackets is left unread: under tensor or pipeline parallelism it is not that of one device.
fn progress(line: &str) -> Option<Progress> {
    let rate = amount(line, "| tps ", "( ").filter(|_| line.contains("| epoch "))?;
    let progress = Progress::of_one_step(count(line, "step ", " ")?, Pace::TokensPerSecond(rate));
    Some(Progress { clock: clock(line), ..progress })
}
