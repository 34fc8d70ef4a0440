//! Windows: each rank's, and the node's, which waits for all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;

use super::figures::Figures;
use super::hardware::{HardwareFigures, HardwareTally, Readings};
use super::tally::Tally;
use super::unavailable::Unavailable;
use crate::finding::Finding;

/// How long the node's window waits for the other ranks after the first has closed its own.
pub const PATIENCE_SECONDS: f64 = 5.0;
/// Ranks' windows of one run that may wait at once. Beyond it the oldest closes without those missing.
const MAX_WAITING: usize = 8192;

#[derive(Clone, Debug, PartialEq)]
pub struct RankWindow {
    pub rank: u32,
    pub stage: u32,
    /// The multiple of `log_every` that this window belongs to.
    pub boundary: u64,
    pub step: u64,
    pub time: f64,
    pub tally: Tally,
    pub readings: Readings,
    pub hardware: HardwareTally,
}

/// A closed window of the node's ranks. As JSON it is the reply to ranks and the `window` of the API.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Window {
    pub run: Arc<str>,
    pub step: u64,
    pub steps: u64,
    /// When its last report arrived, in seconds since 1970.
    pub time: f64,
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(flatten)]
    pub hardware: HardwareFigures,
    pub mfu_unavailable: Vec<Unavailable>,
    /// What the run normally reaches.
    pub mfu_baseline: Option<f64>,
    /// MFU is above 100%.
    pub implausible: bool,
    /// MFU is above what the hardware counted, so the FLOP count is suspect.
    pub mfu_exceeds_ofu: Option<bool>,
    /// Connected ranks that had not closed this window.
    pub missing_ranks: Vec<u32>,
    /// The latest that were worked out, which is not done for each window.
    #[serde(skip)]
    pub findings: Arc<[Finding]>,
    #[serde(skip)]
    pub tally: Tally,
    #[serde(skip)]
    pub ranks: Vec<RankWindow>,
}

impl Window {
    pub fn tally_of(&self, rank: u32) -> Option<&Tally> {
        Some(&self.ranks[self.ranks.binary_search_by_key(&rank, |window| window.rank).ok()?].tally)
    }
}

/// A node's window before it closes.
#[derive(Debug)]
pub struct Gathering {
    deadline: f64,
    pub awaited: BTreeSet<u32>,
    pub ranks: Vec<RankWindow>,
}

/// The node's open windows. Several are open while one rank's reports are read ahead of another's.
#[derive(Debug, Default)]
pub struct OpenWindows {
    open: BTreeMap<u64, Gathering>,
    waiting: usize,
    closed_through: u64,
}

impl OpenWindows {
    /// Adds a rank's window, unless the node's has closed. `awaited` names the ranks that have not come this far.
    pub fn add(&mut self, window: RankWindow, awaited: impl FnOnce(u64) -> BTreeSet<u32>) {
        let boundary = window.boundary;
        if boundary > self.closed_through {
            let deadline = window.time + PATIENCE_SECONDS;
            let new = || Gathering { deadline, awaited: awaited(boundary), ranks: Vec::new() };
            self.open.entry(boundary).or_insert_with(new).ranks.push(window);
            self.waiting += 1;
        }
    }

    /// Waits for a rank that has just connected, in every window after its `step`.
    pub fn expect(&mut self, rank: u32, step: u64) {
        for (_, gathering) in self.open.range_mut(step + 1..) {
            gathering.awaited.insert(rank);
        }
    }

    /// Stops waiting for a rank in the windows after step `from`, up to step `to`.
    pub fn pass(&mut self, rank: u32, from: u64, to: u64) {
        for (_, gathering) in self.open.range_mut(from + 1..).take_while(|(boundary, _)| **boundary <= to) {
            gathering.awaited.remove(&rank);
        }
    }

    /// The oldest window, if it is complete or has waited long enough.
    pub fn pop_due(&mut self, now: f64) -> Option<Gathering> {
        let oldest = self.open.first_entry()?;
        let due = oldest.get().awaited.is_empty() || oldest.get().deadline <= now || self.waiting > MAX_WAITING;
        due.then(|| {
            let (boundary, gathering) = oldest.remove_entry();
            self.closed_through = boundary;
            self.waiting -= gathering.ranks.len();
            gathering
        })
    }

    pub fn deadline(&self) -> Option<f64> {
        self.open.first_key_value().map(|(_, gathering)| gathering.deadline)
    }
}
