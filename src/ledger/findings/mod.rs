//! Findings: the largest costs of a run as it is. They need no baseline and no MFU.
//!
//! Each of `checks` sizes one kind of cost on one rank. This picks those that are worth telling.

mod checks;
mod rank;

use checks::{CHECKS, Check};
use rank::{Peers, RankCosts};

use super::parts::StepPart;
use super::statistics::mean;
use super::tally::Tally;
use super::usage::{Usages, Worst};
use super::view::RunInfo;
use super::waiting::RECORDING;
use crate::finding::{Cause, Finding};
use crate::text::units::brief;
use crate::text::{percent, sentence};

const MOST_FINDINGS: usize = 4;
/// A shorter stretch shows mostly chance.
const LEAST_STEPS: f64 = 3.0;
const LONE_PAUSE_SHARE: f64 = 0.05;
const IMBALANCE_SHARE: f64 = 0.05;

/// What one rank did in the stretch.
pub struct RankStretch<'a> {
    pub rank: u32,
    pub stage: u32,
    pub has_accelerator: bool,
    pub tally: &'a Tally,
}

/// At most one of each kind, the largest first.
pub fn findings(info: &RunInfo, ranks: &[RankStretch]) -> Vec<Finding> {
    let ranks = || ranks.iter().filter(|it| it.tally.steps() >= LEAST_STEPS);
    let usages = Usages::of(ranks().map(|it| (it.rank, it.stage, it.tally))).without_waits();
    let peers = Peers::of(&usages);
    let costs = ranks().filter_map(|it| Some(RankCosts::of(info, it, usages.get(it.rank)?, &peers)));
    let costs: Vec<_> = costs.collect();

    let mut found: Vec<_> = CHECKS.iter().filter_map(|check| check.over(&costs)).collect();
    found.extend(imbalance(&usages));
    let stragglers = straggler(&costs, &found).into_iter().chain(lone_pause(&usages, &costs));
    found.extend(stragglers.max_by(|a, b| a.share.total_cmp(&b.share)));
    found.sort_by(|a, b| b.share.total_cmp(&a.share));
    found.into_iter().take(MOST_FINDINGS).map(Found::told).collect()
}

/// A finding, before it is put into sentences.
struct Found {
    kind: Cause,
    share: f64,
    /// The one of several ranks that has this cost.
    rank: Option<u32>,
    clause: String,
    advice: &'static str,
}

impl Found {
    fn told(self) -> Finding {
        let summary = match self.rank {
            Some(rank) => format!("On rank {rank}, {}.", self.clause),
            None => sentence(&self.clause),
        };
        Finding { kind: self.kind, share: self.share.min(1.0), summary, advice: self.advice.into() }
    }
}

impl Check {
    fn over(&self, ranks: &[RankCosts]) -> Option<Found> {
        let shares: Vec<f64> = ranks.iter().map(|rank| (self.share)(rank).unwrap_or(0.0).clamp(0.0, 1.0)).collect();
        let worst = Worst::of((0..).zip(shares.iter().copied())).filter(|worst| worst.loss >= self.least)?;
        let (rank, stands_out) = (&ranks[worst.rank as usize], worst.stands_out && ranks.len() > 1);
        let (clause, advice) = (self.words)(rank, &percent(worst.loss));
        Some(Found { kind: self.kind, share: worst.loss, rank: stands_out.then_some(rank.number), clause, advice })
    }
}

/// A slow rank, unless what has been `found` says why it is slow.
fn straggler(ranks: &[RankCosts], found: &[Found]) -> Option<Found> {
    let (rank, lag) = ranks.iter().filter_map(|rank| Some((rank, rank.lag?))).max_by(|a, b| a.1.total_cmp(&b.1))?;
    let is_in_the_passes = |kind: Cause| !kind.is_only_a_part() && kind != Cause::DataWait;
    let is_its_own = |it: &Found| it.rank == Some(rank.number) || it.kind == Cause::LengthImbalance;
    if found.iter().any(|it| is_its_own(it) && is_in_the_passes(it.kind) && it.share >= lag / 2.0) {
        return None;
    }
    let (own, steps) = (rank.usage.part(StepPart::Forward), rank.usage.steps);
    let (own, peers) = (brief(own / steps), brief((own - lag) / steps));
    Some(Found {
        kind: Cause::Straggler,
        share: lag,
        rank: Some(rank.number),
        clause: format!("the forward pass takes {own} a step, against {peers} on its peers, which wait for it"),
        advice: "Compare its device, its CPUs and its work with theirs, and swap the device or node if they are alike.",
    })
}

fn lone_pause(usages: &Usages, ranks: &[RankCosts]) -> Option<Found> {
    let (number, share) = usages.lone_pause().filter(|(_, share)| *share >= LONE_PAUSE_SHARE)?;
    let pauses = ranks.iter().find(|rank| rank.number == number)?.tally.seconds.pauses.iter();
    let (name, _) = pauses.filter(|(name, _)| name.as_ref() != RECORDING).max_by(|a, b| a.1.total_cmp(b.1))?;
    Some(Found {
        kind: Cause::Straggler,
        share,
        rank: Some(number),
        clause: format!("the pause `{name}` keeps the other ranks waiting, for {} of training time", percent(share)),
        advice: "Pause less often, or share the work among the ranks, as `torch.distributed.checkpoint.async_save` does.",
    })
}

fn imbalance(usages: &Usages) -> Option<Found> {
    let share = mean(usages.iter().map(|(_, usage)| usage.imbalance)).filter(|share| *share >= IMBALANCE_SHARE)?;
    let waits = percent(share.min(1.0));
    Some(Found {
        kind: Cause::LengthImbalance,
        share,
        rank: usages.heaviest(),
        clause: match usages.heaviest() {
            Some(_) => format!("the sequences are longer than on its peers, which costs {waits} of the step in waits"),
            None => format!("ranks spend {waits} of the step waiting for the one with the longest sequences"),
        },
        advice: "Give the ranks equal work in each step: group the sequences by length, or pack them to one length.",
    })
}
