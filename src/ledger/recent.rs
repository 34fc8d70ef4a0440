//! The latest stretch of a run, which its live parts and findings describe.

use std::collections::{BTreeMap, VecDeque};

use super::tally::Tally;
use super::window::Window;

/// The stretch is the open block and those before it, so it covers two to three blocks' time.
const BLOCKS: usize = 3;
/// A block is closed by the first window that gives it both of these.
const BLOCK_SECONDS: f64 = 10.0;
const BLOCK_STEPS: u64 = 10;

#[derive(Debug, Default)]
struct Block {
    seconds: f64,
    steps: u64,
    ranks: BTreeMap<u32, Box<Tally>>,
}

impl Block {
    fn is_full(&self) -> bool {
        self.seconds >= BLOCK_SECONDS && self.steps >= BLOCK_STEPS
    }
}

#[derive(Debug, Default)]
pub struct Recent(VecDeque<Block>);

impl Recent {
    /// Returns whether the stretch has changed much: by a block, or by a second while it has only one.
    pub fn add(&mut self, window: &Window) -> bool {
        if self.0.front().is_none_or(Block::is_full) {
            self.0.truncate(BLOCKS - 1);
            self.0.push_front(Block::default());
        }
        let is_first = self.0.len() == 1;
        let block = &mut self.0[0];
        let before = block.seconds;
        block.seconds += window.tally.seconds.train / window.ranks.len() as f64;
        block.steps = block.steps.saturating_add(window.steps);
        window.ranks.iter().for_each(|rank| block.ranks.entry(rank.rank).or_default().add(&rank.tally));
        block.is_full() || (is_first && block.seconds.floor() > before.floor())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of_rank(&self, rank: u32) -> Tally {
        let mut sum = Tally::default();
        self.0.iter().filter_map(|block| block.ranks.get(&rank)).for_each(|tally| sum.add(tally));
        sum
    }
}
