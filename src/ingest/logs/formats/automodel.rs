//! NeMo Automodel: `step 40 | epoch 0 | loss 2.8200 | … | tps 65536.00(8192.00/gpu) | num_label_tokens 61480`.

use super::fields::{amount, clock, count};
use super::{Format, Numbering};
use crate::ingest::logs::entry::{Entry, Pace, Progress};

pub const FORMAT: Format = Format {
    name: "NeMo Automodel",
    numbering: Numbering::FromZero,
    warmup_steps: 1,
    every_rank_logs: false,
    parser: || Box::new(entry),
};

/// The rate in brackets is left unread: under tensor or pipeline parallelism it is not that of one device.
fn entry(line: &str) -> Option<Entry> {
    let rate = amount(line, "| tps ", "( ").filter(|_| line.contains("| epoch ") && !line.contains("[val]"))?;
    let progress = Progress::of_one_step(count(line, "step ", " ")?, Pace::TokensPerSecond(rate));
    Some(Entry::Progress(Progress { clock: clock(line), ..progress }))
}
