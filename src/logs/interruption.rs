//! Takes a pause out of the steps whose timer ran on through it.
//!
//! The log says that there was a pause, but not how long. The steps around it are taken to have had the pace of those
//! nearby, and the rest of their time is the pause.

use std::collections::VecDeque;

use super::entry::{Pace, Progress};
use super::job::Step;
use crate::ledger::median;
use crate::protocol::HiddenPauses;

/// Their median is the usual pace, which one odd line therefore does not set.
const PACES_KEPT: usize = 5;
/// Pauses that follow each other closely are reported after this many steps at the latest.
const LONGEST: u64 = 16;
/// With more affected lines in a row the job may have slowed down unseen, so its usual pace is no longer known.
const MOST_AFFECTED_LINES: u64 = 8;

/// Steps in a row. `from` and `to` count completed steps.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub from: u64,
    pub to: u64,
    pub seconds: f64,
    pub tokens: f64,
    pub slots: Option<f64>,
    /// What their time is proportional to: tokens where a log gives rates, else steps, whose time ignores padding.
    work: f64,
    /// A line stands for steps that it did not measure.
    skips_steps: bool,
}

impl Stretch {
    pub fn of(from: u64, line: &Progress, each: Step) -> Stretch {
        let (to, count) = (line.step, (line.step - from) as f64);
        let (seconds, tokens) = (each.seconds * count, each.tokens * count);
        let work = if matches!(line.pace, Pace::StepSeconds(_)) { count } else { tokens };
        let skips_steps = line.measured.is_some_and(|steps| steps < to - from);
        Stretch { from, to, seconds, tokens, slots: each.slots.map(|slots| slots * count), work, skips_steps }
    }
}

#[derive(Default)]
pub struct Interruptions {
    /// The last step whose time may include some of a pause.
    until: u64,
    held: Option<Stretch>,
    /// Seconds per unit of work of the latest lines that were not affected.
    paces: VecDeque<f64>,
    affected_lines: u64,
}

impl Interruptions {
    pub fn affect_until(&mut self, step: u64) {
        self.until = step;
    }

    /// Keeps a line's steps if they are affected, and returns whether it did.
    pub fn hold(&mut self, line: Stretch) -> bool {
        let is_affected = line.from < self.until;
        self.affected_lines = if is_affected { self.affected_lines + 1 } else { 0 };
        if self.affected_lines > MOST_AFFECTED_LINES {
            self.paces.clear();
        }
        if is_affected {
            self.held = Some(self.held.map_or(line, |held| Stretch {
                to: line.to,
                seconds: held.seconds + line.seconds,
                tokens: held.tokens + line.tokens,
                slots: held.slots.zip(line.slots).map(|(held, more)| held + more),
                work: held.work + line.work,
                skips_steps: held.skips_steps || line.skips_steps,
                ..held
            }));
        }
        is_affected
    }

    /// Whether the held steps can be reported. If no usual pace is known yet, they wait for the next line to give one.
    pub fn is_due(&self) -> bool {
        let is_over = |held: Stretch| held.to >= self.until && !self.paces.is_empty();
        self.held.is_some_and(|held| is_over(held) || held.to - held.from >= LONGEST)
    }

    pub fn learn(&mut self, line: Stretch) {
        if self.paces.len() == PACES_KEPT {
            self.paces.pop_front();
        }
        self.paces.push_back(line.seconds / line.work);
    }

    /// The steps that are held, and the seconds of pause that were taken out of them, or else where that pause is.
    pub fn release(&mut self) -> Option<(Stretch, Result<f64, HiddenPauses>)> {
        let held = self.held.take()?;
        let (seconds, paused) = match median(self.paces.iter().copied()).map(|pace| pace * held.work) {
            None => (held.seconds, Err(HiddenPauses::InSteps)),
            // The pause may have fallen into a step that has no line.
            Some(usual) if held.skips_steps => (usual, Err(HiddenPauses::BetweenSteps)),
            Some(usual) => (held.seconds.min(usual), Ok((held.seconds - usual).max(0.0))),
        };
        Some((Stretch { seconds, ..held }, paused))
    }
}
