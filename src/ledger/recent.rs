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

#[derive(Debug, Default)]
pub struct Recent(VecDeque<Block>);

impl Recent {
    /// Returns whether the stretch has moved on by a second, before which nothing in it can have changed much.
    pub fn add(&mut self, window: &Window) -> bool {
        if self.0.front().is_none_or(|block| block.seconds >= BLOCK_SECONDS && block.steps >= BLOCK_STEPS) {
            self.0.truncate(BLOCKS - 1);
            self.0.push_front(Block::default());
        }
        let block = &mut self.0[0];
        let before = block.seconds;
        block.seconds += window.tally.seconds.train / window.ranks.len() as f64;
        block.steps = block.steps.saturating_add(window.steps);
        window.ranks.iter().for_each(|rank| block.ranks.entry(rank.rank).or_default().add(&rank.tally));
        block.seconds.floor() > before.floor()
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
