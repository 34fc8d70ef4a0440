//! How long a rank may stay silent before it counts as stalled.

use std::collections::VecDeque;

const GAPS_KEPT: usize = 7;
const USUAL_GAPS_ALLOWED: f64 = 5.0;
/// Compiling, evaluating and saving send nothing while they last: half an hour at the default `--stall-after`.
const PATIENCE_OUTSIDE_TRAINING: f64 = 30.0;

#[derive(Clone, Debug, Default)]
pub struct StallTimer {
    /// When the last line arrived, on the daemon's clock.
    pub heard: f64,
    gaps: VecDeque<f64>,
    /// Stands in until training has shown its own gaps, so that a slow first step is no stall.
    warmup_gap: f64,
    /// How many reports in a row have each ended one step.
    single_steps: usize,
}

impl StallTimer {
    pub fn starting_at(now: f64) -> StallTimer {
        StallTimer { heard: now, ..StallTimer::default() }
    }

    /// A report arrives that ends steps of undisturbed training.
    pub fn note_training(&mut self, now: f64) {
        if self.gaps.len() == GAPS_KEPT {
            self.gaps.pop_front();
        }
        self.gaps.push_back(now - self.heard);
    }

    pub fn note_warmup(&mut self, now: f64) {
        self.warmup_gap = now - self.heard;
    }

    pub fn note_steps(&mut self, steps: u64) {
        self.single_steps = if steps > 1 { 0 } else { self.single_steps.saturating_add(steps as usize) };
    }

    pub fn hears_every_step(&self) -> bool {
        self.single_steps >= GAPS_KEPT
    }

    pub fn is_overdue(&self, now: f64, stall_after: f64, training: bool) -> bool {
        let silence = now - self.heard;
        let allowance = if training { stall_after } else { stall_after * PATIENCE_OUTSIDE_TRAINING };
        silence > allowance && silence > USUAL_GAPS_ALLOWED * self.usual_gap()
    }

    fn usual_gap(&self) -> f64 {
        super::statistics::median(self.gaps.iter().copied()).unwrap_or(self.warmup_gap)
    }
}
