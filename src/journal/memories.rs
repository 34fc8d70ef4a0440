//! Which segments begin with what the detectors have learnt, so that deleting older ones loses none of it.

use serde_json::Value;

use crate::ledger::Ledger;
use crate::protocol::limits;

/// The live runs, and a few that may come back.
const RUNS: usize = limits::LIVE_RUNS + 8;
/// Under half of a folder's segments, so that there is always one with memories.
const MOST_SEGMENTS_APART: usize = 7;

#[derive(Default)]
pub struct Memories {
    /// For the segment that is about to begin.
    next: Option<Vec<Value>>,
    segments_to_skip: usize,
}

impl Memories {
    /// A segment is full. Where segments are small, few get memories, so that those take about a fifth of the room.
    pub fn prepare(&mut self, ledger: &Ledger, segment_bytes: usize) {
        if self.next.is_some() || self.segments_to_skip > 0 {
            return;
        }
        let memories = ledger.memories().take(RUNS).filter_map(|memory| serde_json::to_value(memory).ok());
        let memories: Vec<_> = memories.collect();
        let segments =
            memories.iter().map(|memory| memory.to_string().len()).sum::<usize>() as f64 / segment_bytes as f64;
        // Memories that leave no room for so many segments could be deleted before the next are written.
        let fits = segments <= MOST_SEGMENTS_APART as f64;
        self.segments_to_skip = if fits { MOST_SEGMENTS_APART.min((4.0 * segments) as usize) } else { 0 };
        self.next = Some(memories);
    }

    pub fn are_occasional(&self) -> bool {
        self.segments_to_skip > 0
    }

    /// Those of the segment that begins.
    pub fn take(&mut self) -> Vec<Value> {
        self.next.take().unwrap_or_else(|| {
            self.segments_to_skip = self.segments_to_skip.saturating_sub(1);
            Vec::new()
        })
    }
}
