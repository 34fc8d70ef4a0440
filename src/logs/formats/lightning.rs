//! What Lightning itself logs, under NeMo and NxD Training.

use super::bar::Bar;
use super::fields::count;
use crate::logs::entry::Entry;

pub fn start_or_end(line: &str) -> Option<Entry> {
    let start = line.contains("Restored all states from the checkpoint").then_some(Entry::Start(None));
    start.or_else(|| line.contains("`Trainer.fit` stopped").then_some(Entry::End))
}

/// The step by the count of the progress bar, for when its `global_step` is rounded.
pub fn step_of_bar(line: &str) -> Option<u64> {
    // What is left of a validation's bar may follow it.
    let bar = line.split_inclusive(']').find_map(Bar::find)?;
    let earlier_epochs = count(line, "Epoch ", ":")?.checked_mul(bar.total)?;
    earlier_epochs.checked_add(bar.count)?.checked_sub(1)
}
