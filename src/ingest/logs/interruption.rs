//! Takes a pause out of the steps whose timer ran on through it.
//!
//! The log says that there was a pause, but not how long. The steps around it are taken to have had the pace of those
//! nearby, and the rest of their time is the pause.

use std::collections::VecDeque;

use super::job::Step;
use crate::ledger::median;

/// Their median is the usual pace, which one odd line therefore does not set.
const PACES_KEPT: usize = 5;
/// Pauses that follow each other closely are reported after this many steps at the latest.
const LONGEST: u64 = 16;
/// With more upset lines in a row the job may have slowed down unseen, so its usual pace is no longer known.
const MOST_UPSET_LINES: u64 = 8;

/// Steps in a row. `from` and `to` count completed steps.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub from: u64,
    pub to: u64,
    pub seconds: f64,
    pub tokens: f64,
}

impl Stretch {
    pub fn of(from: u64, to: u64, each: Step) -> Stretch {
        let count = (to - from) as f64;
        Stretch { from, to, seconds: each.seconds * count, tokens: each.tokens * count }
    }
}

#[derive(Default)]
pub struct Interruptions {
    /// The last step whose time is upset.
    until: u64,
    held: Option<Stretch>,
    /// Seconds per token of the latest lines that were not upset.
    paces: VecDeque<f64>,
    upset_lines: u64,
}

impl Interruptions {
    pub fn upset_until(&mut self, step: u64) {
        self.until = step;
    }

    /// Keeps a line's steps if they are upset, and returns whether it did.
    pub fn hold(&mut self, line: Stretch) -> bool {
        let is_upset = line.from < self.until;
        self.upset_lines = if is_upset { self.upset_lines + 1 } else { 0 };
        if self.upset_lines > MOST_UPSET_LINES {
            self.paces.clear();
        }
        if is_upset {
            self.held = Some(self.held.map_or(line, |held| Stretch {
                to: line.to,
                seconds: held.seconds + line.seconds,
                tokens: held.tokens + line.tokens,
                ..held
            }));
        }
        is_upset
    }

    /// Without a pace from before, they wait for that of the next line.
    pub fn is_due(&self) -> bool {
        let is_over = |held: Stretch| held.to >= self.until && !self.paces.is_empty();
        self.held.is_some_and(|held| is_over(held) || held.to - held.from >= LONGEST)
    }

    pub fn learn(&mut self, line: Stretch) {
        if self.paces.len() == PACES_KEPT {
            self.paces.pop_front();
        }
        self.paces.push_back(line.seconds / line.tokens);
    }

    /// The steps that are held, and the seconds of pause that were taken out of them if their pace is known.
    pub fn release(&mut self) -> Option<(Stretch, Option<f64>)> {
        let held = self.held.take()?;
        let paused = median(self.paces.iter().copied()).map(|pace| (held.seconds - pace * held.tokens).max(0.0));
        Some((Stretch { seconds: held.seconds - paused.unwrap_or(0.0), ..held }, paused))
    }
}
