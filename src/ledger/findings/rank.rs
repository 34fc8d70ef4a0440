//! One rank's costs, as shares of the step. They overlap, so each second goes to the most specific kind that has it.

use std::collections::BTreeMap;

use super::RankStretch;
use crate::ledger::parts::StepPart;
use crate::ledger::statistics::median;
use crate::ledger::tally::{Tally, ratio};
use crate::ledger::usage::{Usage, Usages};
use crate::ledger::view::RunInfo;
use crate::protocol::Measure;

/// A healthy run calls the allocator hardly ever.
const ALLOCATOR_CALLS_PER_STEP: f64 = 1.0;
/// What one call is taken to cost where nothing shows more.
const LEAST_ALLOCATOR_CALL_SECONDS: f64 = 0.00025;
/// OFU above this many times the run's own FLOPs, and this many points more, is the work of another process.
const FOREIGN_OFU: (f64, f64) = (1.4, 0.05);
/// A device that two processes compute on is hardly ever idle.
const SHARED_IDLE: f64 = 0.1;
/// A straggler's forward passes take this many times as long as its peers', and this share of the step longer.
const STRAGGLER_FACTOR: f64 = 1.25;
const STRAGGLER_SHARE: f64 = 0.05;

/// What each rank is held against.
pub struct Peers {
    count: usize,
    /// By stage: the share of the step that all but the slowest spend in forward passes.
    forward: BTreeMap<u32, f64>,
    most_garbage_collection: f64,
}

impl Peers {
    pub fn of(usages: &Usages) -> Peers {
        let mut stages = BTreeMap::<u32, Vec<f64>>::new();
        for (_, usage) in usages.iter().filter(|(_, usage)| usage.has_all_parts()) {
            stages.entry(usage.stage).or_default().push(usage.part(StepPart::Forward));
        }
        let usual = |(stage, mut shares): (u32, Vec<f64>)| {
            shares.sort_by(f64::total_cmp);
            shares.pop();
            Some((stage, median(shares)?))
        };
        let collecting = usages.iter().map(|(_, usage)| usage.exposed(usage.amount(Measure::GarbageCollection)));
        Peers {
            count: usages.0.len(),
            forward: stages.into_iter().filter_map(usual).collect(),
            most_garbage_collection: collecting.fold(0.0, f64::max),
        }
    }

    fn lag(&self, usage: &Usage) -> Option<f64> {
        let (own, usual) = (usage.part(StepPart::Forward), *self.forward.get(&usage.stage)?);
        (own >= usual * STRAGGLER_FACTOR && own - usual >= STRAGGLER_SHARE).then_some(own - usual)
    }
}

pub struct RankCosts<'a> {
    pub info: &'a RunInfo,
    pub number: u32,
    pub has_accelerator: bool,
    pub tally: &'a Tally,
    pub usage: &'a Usage,
    /// How much longer than its peers' its forward passes take, if that is clear.
    pub lag: Option<f64>,
    pub garbage_collection: f64,
    pub contention: f64,
    pub compiling: f64,
    pub allocator: f64,
    /// What is left of these parts without the above.
    pub data: f64,
    pub optimizer: f64,
    pub between_steps: f64,
    /// Ranks of the run that are known.
    pub ranks: usize,
}

impl<'a> RankCosts<'a> {
    pub fn of(info: &'a RunInfo, rank: &RankStretch<'a>, usage: &'a Usage, peers: &Peers) -> RankCosts<'a> {
        let [garbage_collection, contention, compiling] =
            [Measure::GarbageCollection, Measure::CpuWait, Measure::Compiling]
                .map(|it| usage.exposed(usage.amount(it)));
        let data = usage.part(StepPart::Data);
        let mut costs = RankCosts {
            info,
            number: rank.rank,
            has_accelerator: rank.has_accelerator,
            tally: rank.tally,
            usage,
            lag: peers.lag(usage),
            garbage_collection,
            contention,
            compiling,
            allocator: 0.0,
            // A sender without parts reports the host's wait, which queued work may have hidden.
            data: if usage.has_all_parts() { data } else { usage.exposed(data) },
            optimizer: usage.part(StepPart::Optimizer),
            between_steps: usage.part(StepPart::BetweenSteps),
            ranks: peers.count,
        };
        // A peer's collection may be waited for in the very part in which it runs, where the parts cannot show that.
        let collecting = garbage_collection.max(peers.most_garbage_collection - usage.waited);
        costs.take_from_parts(collecting + (compiling - usage.passes()).max(0.0));
        costs.allocator = costs.allocator_share().unwrap_or(0.0);
        costs.between_steps = (costs.between_steps - costs.allocator).max(0.0);
        costs
    }

    /// The idle time that lies within the passes and has no other cause: the device waits for the next kernel.
    pub fn launch_gaps(&self) -> Option<f64> {
        let usage = self.usage;
        let outside = self.between_steps + usage.part(StepPart::Generation);
        // An optimizer that leaves the device idle takes long, and has a finding of its own.
        let optimizer = if self.optimizer >= self.slow_optimizer() { self.optimizer } else { 0.0 };
        Some(self.unexplained_idle().filter(|_| usage.has_all_parts())? - self.allocator - outside - optimizer)
    }

    /// The share from which the optimizer is slow. On a CPU, AdamW ordinarily takes up to a fifth of the step.
    pub fn slow_optimizer(&self) -> f64 {
        if self.has_accelerator { 0.2 } else { 0.3 }
    }

    /// The share of the peak that the rank's own FLOPs take, needed or not.
    pub fn own_utilization(&self) -> Option<f64> {
        let (flops, capacity) = (&self.tally.with_peak.flops, self.tally.with_peak.capacity.train);
        ratio(flops.model + flops.padding + flops.recomputed.unwrap_or(0.0), capacity)
    }

    /// What other processes take of the device. One that only holds a context takes nothing, so more has to show.
    pub fn taken_by_others(&self) -> Option<f64> {
        let others = self.usage.other_processes.filter(|others| *others >= 0.5)?;
        let even_split = others / (others + 1.0);
        // OFU does not see fp32.
        let checked =
            self.tally.strain.ofu.value().zip(self.own_utilization()).filter(|_| self.info.precision != "fp32");
        let is_busy = self.usage.idle.is_some_and(|idle| idle < SHARED_IDLE);
        match checked {
            Some((ofu, own)) if ofu > own * FOREIGN_OFU.0 + FOREIGN_OFU.1 => Some(even_split.min(1.0 - own / ofu)),
            // Ranks often leave a context on the first device, so it takes more processes than there are peers.
            None if is_busy && others > self.ranks as f64 - 0.6 => Some(even_split),
            _ => self.lag,
        }
    }

    fn unexplained_idle(&self) -> Option<f64> {
        Some(
            self.usage.idle?
                - self.usage.waited
                - self.data
                - self.garbage_collection
                - self.contention
                - self.compiling,
        )
    }

    fn allocator_share(&self) -> Option<f64> {
        let per_step = self.tally.strain.reallocations / self.tally.steps();
        let calls = (per_step >= ALLOCATOR_CALLS_PER_STEP).then_some(per_step * self.usage.steps)?;
        let shown = self.unexplained_idle().unwrap_or(self.between_steps.max(calls * LEAST_ALLOCATOR_CALL_SECONDS));
        Some(self.usage.allocator_cost(calls).min(shown).max(0.0))
    }

    /// Where on the host a share was spent is not known, so it comes off the likeliest parts.
    fn take_from_parts(&mut self, mut share: f64) {
        for part in [&mut self.between_steps, &mut self.data, &mut self.optimizer] {
            let taken = share.min(*part);
            (*part, share) = (*part - taken, share - taken);
        }
    }
}
