//! What Lightning itself logs, under NeMo and NxD Training.

use crate::logs::entry::Entry;

pub fn start_or_end(line: &str) -> Option<Entry> {
    let start = line.contains("Restored all states from the checkpoint").then_some(Entry::Start(None));
    start.or_else(|| line.contains("`Trainer.fit` stopped").then_some(Entry::End))
}
