//! Where training ends, in logs that tell only how many steps there will be.

use crate::logs::entry::Entry;

#[derive(Clone, Copy, Default)]
pub struct LastStep {
    step: Option<u64>,
    /// No step was logged yet, and no checkpoint restored.
    is_fresh: bool,
}

impl LastStep {
    /// For a job that starts now, and announces so many steps.
    pub fn of(steps: Option<u64>) -> LastStep {
        LastStep { step: steps.and_then(|steps| steps.checked_sub(1)), is_fresh: true }
    }

    pub fn at(step: Option<u64>) -> LastStep {
        LastStep { step, is_fresh: false }
    }

    pub fn resumed(self) -> LastStep {
        LastStep::at(self.step)
    }

    /// Takes each logged step. Some trainers count from one: that shows at a fresh start, but once it has resumed,
    /// such a trainer looks like any other, and goes a step further.
    pub fn end_after(&mut self, step: u64) -> Option<Entry> {
        let counts_from_one = self.is_fresh && step == 1;
        *self = LastStep::at(self.step.map(|last| last + u64::from(counts_from_one)));
        matches!(step.checked_sub(self.step?), Some(0 | 1)).then_some(Entry::LikelyEnd)
    }
}
