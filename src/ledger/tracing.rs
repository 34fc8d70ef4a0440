//! Steps that `mfud profile` has slowed, and what it found.
//!
//! The ledger, not the client, makes a pause of them. So it is one for every rank of the node, also for a rank that
//! only waits for a peer that traces.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::interval::Interval;
use super::rank::Rank;
use super::{ConnectionId, Ledger};
use crate::protocol::{Measure, Verdict};

/// The name of the pause.
pub const PROFILE: &str = "profile";
/// The profiler is stopped after the last traced step, and peers whose device runs behind wait for that a step later.
const SLOWED_STEPS_AFTER: u64 = 2;
const PROFILES_KEPT: usize = 4;
/// Steps that take this much longer than before are worth a word.
const SLOWER: f64 = 1.05;

/// Journals store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tracing {
    /// Each rank, with its last step before the trace.
    Begun(Vec<(u32, u64)>),
    Ended,
    /// It takes the place of one with the same time.
    Found(Box<Profiled>),
}

/// One `mfud profile` of a live run. As JSON, these are the `profiles` of the API and of reports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profiled {
    /// In seconds since 1970.
    pub time: f64,
    pub first_step: u64,
    pub steps: u64,
    pub ranks: Vec<u32>,
    /// An untraced step just before, and one afterwards.
    pub step_seconds: f64,
    pub step_seconds_after: Option<f64>,
    #[serde(flatten)]
    pub verdict: Verdict,
}

/// Whether a run is slower after a trace than before.
pub fn is_slower(step_seconds: f64, step_seconds_after: f64) -> bool {
    step_seconds_after > SLOWER * step_seconds
}

/// The steps of an attempt that a trace slows: those after one step, and up to another once that is known.
#[derive(Clone, Copy, Debug)]
pub struct Slowed {
    after: u64,
    until: Option<u64>,
}

/// A connected rank, as one who wants a trace needs to know it.
pub struct Candidate {
    pub rank: u32,
    pub connection: ConnectionId,
    pub can_trace: bool,
    pub step: u64,
    pub pause: Option<String>,
}

impl Ledger {
    pub fn live_runs(&self) -> Vec<Arc<str>> {
        let live = self.runs.values().filter(|run| run.current_ranks().any(|rank| rank.connection().is_some()));
        live.map(|run| run.name.clone()).collect()
    }

    pub fn candidates(&self, run: &str) -> Vec<Candidate> {
        let candidate = |rank: &Rank| {
            Some(Candidate {
                rank: rank.hello.rank,
                connection: rank.connection()?,
                can_trace: rank.hello.traces,
                step: rank.step().unwrap_or(0),
                pause: rank.attempt.pause.clone(),
            })
        };
        self.runs.get(run).into_iter().flat_map(|run| run.current_ranks()).filter_map(candidate).collect()
    }

    pub(super) fn note_tracing(&mut self, run: &str, news: &Tracing) {
        let Some(run) = self.runs.get_mut(run) else { return };
        match news {
            Tracing::Begun(starts) => {
                for &(number, after) in starts {
                    if let Some(rank) = run.ranks.get_mut(&number) {
                        rank.attempt.slowed = Some(Slowed { after, until: None });
                    }
                }
            }
            Tracing::Ended => {
                // Ranks that began together end together, though the reports of some may be late.
                let mut reached = BTreeMap::<u64, Option<u64>>::new();
                for rank in run.ranks.values() {
                    if let Some(Slowed { after, until: None }) = rank.attempt.slowed {
                        let step = reached.entry(after).or_default();
                        *step = rank.step().max(*step);
                    }
                }
                for rank in run.ranks.values_mut() {
                    if let Some(Slowed { after, until: None }) = rank.attempt.slowed {
                        let until = reached[&after].unwrap_or(0) + SLOWED_STEPS_AFTER;
                        rank.attempt.slowed = (until > after).then_some(Slowed { after, until: Some(until) });
                    }
                }
            }
            Tracing::Found(profiled) => keep(&mut run.profiles, profiled),
        }
    }
}

fn keep(profiles: &mut VecDeque<Profiled>, latest: &Profiled) {
    profiles.retain(|earlier| earlier.time != latest.time);
    profiles.push_back(latest.clone());
    if profiles.len() > PROFILES_KEPT {
        profiles.pop_front();
    }
}

impl Rank {
    /// Whether a trace may hold it up now. Its reports can be a window behind its steps.
    pub(super) fn awaits_trace(&self) -> bool {
        let is_near = |after| self.step().is_some_and(|step| step.saturating_add(self.hello.log_every) >= after);
        self.attempt.slowed.is_some_and(|slowed| slowed.until.is_none() && is_near(slowed.after))
    }

    /// The pause that it is in, by its last report.
    pub(super) fn pause(&self) -> Option<&str> {
        let is_traced = self.attempt.slowed.is_some_and(|it| it.until.is_none() && self.step() >= Some(it.after));
        self.attempt.pause.as_deref().or(is_traced.then_some(PROFILE))
    }

    /// Makes a pause of an interval that begins at step `from`, if it holds a slowed step. Its work enters no rate.
    pub(super) fn excuse_tracing(&self, from: u64, mut interval: Interval) -> Interval {
        let overlaps = |it: Slowed| from + interval.steps.max(1) > it.after && it.until.is_none_or(|end| from < end);
        if self.attempt.slowed.is_some_and(overlaps) {
            interval.is_traced = true;
            *interval.pauses.entry(PROFILE.into()).or_default() += mem::take(&mut interval.train);
            for measure in Measure::iter().filter(|it| !matches!(it, Measure::Samples | Measure::DroppedMessages)) {
                interval.measured[measure] = interval.measured[measure].map(|_| 0.0);
            }
        }
        interval
    }
}
