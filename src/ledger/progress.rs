//! How much training time went into the steps that a rank has kept, so that a rewind can say what it undid.

use std::sync::Arc;

/// Beyond this many, every second mark of the older half is dropped: a rewind seldom goes far.
const MARKS: usize = 128;

/// Steps in ascending order, each with the training seconds up to it. Views share them with the rank.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<Vec<(u64, f64)>>);

impl Progress {
    /// Notes that `seconds` of training have brought the rank to `step`.
    pub fn advance(&mut self, step: u64, seconds: f64) {
        let marks = Arc::make_mut(&mut self.0);
        match marks.last_mut() {
            Some((last, total)) if *last >= step => *total += seconds,
            last => {
                let total = last.map_or(0.0, |(_, total)| *total) + seconds;
                marks.push((step, total));
            }
        }
        if marks.len() > MARKS {
            let mut at = 0..;
            marks.retain(|_| at.next().is_some_and(|at| at % 2 == 0 || at > MARKS / 2));
        }
    }

    /// Goes on from `step`. Returns the training seconds of the steps after it, which no longer count.
    pub fn resume_at(&mut self, step: u64) -> f64 {
        let undone = self.seconds_after(step);
        let kept = self.0.last().map_or(0.0, |(_, total)| total - undone);
        let marks = Arc::make_mut(&mut self.0);
        marks.retain(|(marked, _)| *marked < step);
        marks.push((step, kept));
        undone
    }

    /// Between two marks the steps are taken to be even.
    pub fn seconds_after(&self, step: u64) -> f64 {
        let at = self.0.partition_point(|(marked, _)| *marked <= step);
        let (Some(&(to, later)), Some(&(_, total))) = (self.0.get(at), self.0.last()) else { return 0.0 };
        let Some(&(from, earlier)) = at.checked_sub(1).map(|before| &self.0[before]) else { return total - later };
        total - earlier - (later - earlier) * (step - from) as f64 / (to - from) as f64
    }

    pub fn first_step(&self) -> Option<u64> {
        self.0.first().map(|(step, _)| *step)
    }
}
