//! How each rank used a stretch of training, and which of that was only a wait for its peers.
//!
//! Findings are read from one such stretch, and the causes of regressions from the change between two.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::parts::{StepPart, StepParts};
use super::statistics::{mean, median};
use super::tally::{Tally, ratio};
use super::waiting::RECORDING;
use crate::protocol::{Measure, Measured};

/// The most seconds that one `cudaMalloc` or `cudaFree` is taken to cost. They are counted, not timed.
const ALLOCATOR_CALL_SECONDS: f64 = 0.01;
/// The parts, from the least likely to hold a collective to the most. Of two ranks that take longer in different parts,
/// the one in the earlier part is slow, and the other waits for it.
const WAITING_ORDER: [StepPart; 6] = [
    StepPart::Data,
    StepPart::Generation,
    StepPart::Optimizer,
    StepPart::BetweenSteps,
    StepPart::Forward,
    StepPart::Backward,
];
/// A part in which most ranks take this share of the step longer than the quickest is where they wait.
const SHARED_WAIT: f64 = 0.03;

/// Amounts are per second of the ranks' mean training time, so those of seconds are shares of it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub stage: u32,
    pub steps: f64,
    pub measured: Measured,
    /// In the trainer's pauses, and in those for recordings.
    pub paused: f64,
    pub recording: f64,
    /// Lost to peers whose batches were more work.
    pub imbalance: f64,
    /// What [`Usages::without_waits`] took out of the parts.
    #[serde(skip)]
    pub waited: f64,
    /// The rest are means: the device's idle share, and its processes that are no ranks of the run;
    pub idle: Option<f64>,
    pub other_processes: Option<f64>,
    /// the width of the products, and the share of the steps that recompute.
    pub bits: Option<f64>,
    pub recomputing: Option<f64>,
}

impl Usage {
    fn of(stage: u32, tally: &Tally, mean_step_seconds: f64) -> Option<Usage> {
        let scale = ratio(1.0, tally.steps() * mean_step_seconds)?;
        let mut measured = tally.measured.scaled(scale);
        let parts = StepParts::of(tally);
        for part in StepPart::all() {
            let share = parts.and_then(|parts| parts.get(part));
            measured[part.measure()] = share.map(|share| share * tally.seconds.train * scale);
        }
        let per_step = |measure: Measure| ratio(tally.measured[measure]?, tally.steps());
        let recording = tally.seconds.pauses.get(RECORDING).copied().unwrap_or(0.0);
        Some(Usage {
            stage,
            steps: tally.steps() * scale,
            measured,
            paused: (tally.seconds.pauses.values().sum::<f64>() - recording) * scale,
            recording: recording * scale,
            imbalance: tally.strain.imbalance * scale,
            waited: 0.0,
            idle: tally.strain.idle.value(),
            other_processes: tally.strain.other_processes.value(),
            bits: per_step(Measure::PrecisionBits).filter(|bits| *bits > 0.0),
            recomputing: Some(per_step(Measure::RecomputedSteps).unwrap_or(0.0).min(1.0)),
        })
    }

    /// 0 where it is not reported.
    pub fn amount(&self, measure: Measure) -> f64 {
        self.measured[measure].unwrap_or(0.0)
    }

    pub fn per_step(&self, measure: Measure) -> f64 {
        ratio(self.amount(measure), self.steps).unwrap_or(0.0)
    }

    pub fn part(&self, part: StepPart) -> f64 {
        self.amount(part.measure())
    }

    pub fn has_all_parts(&self) -> bool {
        self.measured[Measure::BetweenSteps].is_some()
    }

    /// The forward and backward passes, or all but the wait for data where the parts are not known.
    pub fn passes(&self) -> f64 {
        if self.has_all_parts() {
            self.part(StepPart::Forward) + self.part(StepPart::Backward)
        } else {
            (1.0 - self.part(StepPart::Data)).max(0.0)
        }
    }

    /// What time that the host lost has cost the step. While the device has queued work, it costs nothing.
    pub fn exposed(&self, seconds: f64) -> f64 {
        seconds.min(self.idle.unwrap_or(1.0))
    }

    /// The most that `calls` of the allocator, and the retries, may have cost.
    pub fn allocator_cost(&self, calls: f64) -> f64 {
        // A retry waits for the device and frees the whole cache.
        self.exposed((calls + 10.0 * self.amount(Measure::AllocatorRetries)) * ALLOCATOR_CALL_SECONDS)
    }

    fn blend(&mut self, other: &Usage, weight: f64, switch_weight: f64) {
        let amounts = [&mut self.steps, &mut self.paused, &mut self.recording, &mut self.imbalance];
        for (own, other) in amounts.into_iter().zip([other.steps, other.paused, other.recording, other.imbalance]) {
            *own += (other - *own) * weight;
        }
        self.measured = self.measured.scaled(1.0 - weight);
        self.measured.add(&other.measured.scaled(weight));
        self.stage = other.stage;
        blend(&mut self.idle, other.idle, weight);
        blend(&mut self.other_processes, other.other_processes, switch_weight);
        blend(&mut self.bits, other.bits, switch_weight);
        blend(&mut self.recomputing, other.recomputing, switch_weight);
    }
}

/// Moves a running mean towards `value`, by `weight` of the way.
pub fn blend(mean: &mut Option<f64>, value: Option<f64>, weight: f64) {
    *mean = mean.zip(value).map(|(mean, value)| mean + (value - mean) * weight).or(value).or(*mean);
}

/// By rank. Boxed, since a map's node has room for eleven values however few it holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usages(pub BTreeMap<u32, Box<Usage>>);

impl Usages {
    /// Takes each rank with its stage.
    pub fn of<'a>(ranks: impl Iterator<Item = (u32, u32, &'a Tally)> + Clone) -> Usages {
        let step_seconds = mean(ranks.clone().filter_map(|(.., tally)| ratio(tally.seconds.train, tally.steps())));
        let usage = |(rank, stage, tally)| Some((rank, Box::new(Usage::of(stage, tally, step_seconds?)?)));
        Usages(ranks.filter_map(usage).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &Usage)> {
        self.0.iter().map(|(rank, usage)| (*rank, &**usage))
    }

    pub fn get(&self, rank: u32) -> Option<&Usage> {
        self.0.get(&rank).map(Box::as_ref)
    }

    pub fn has_all_parts(&self) -> bool {
        self.iter().any(|(_, usage)| usage.has_all_parts())
    }

    /// Moves running means towards `other`. What is switched on or off moves by `switch_weight` of the way.
    pub fn blend(&mut self, other: &Usages, weight: f64, switch_weight: f64) {
        for (rank, other) in &other.0 {
            self.0.entry(*rank).or_insert_with(|| other.clone()).blend(other, weight, switch_weight);
        }
    }

    /// Synchronous ranks share one step time, so what one loses shows on the others too, in the part that holds the
    /// collective. This leaves each rank the time that it needed itself.
    pub fn without_waits(mut self) -> Usages {
        let mut stages: BTreeMap<u32, Vec<&mut Usage>> = BTreeMap::new();
        for usage in self.0.values_mut().filter(|usage| usage.has_all_parts()) {
            stages.entry(usage.stage).or_default().push(usage);
        }
        stages.values_mut().for_each(|peers| remove_waits(peers));
        self
    }

    /// The rank that pauses alone, and the share of all training time in which the others wait for it.
    pub fn lone_pause(&self) -> Option<(u32, f64)> {
        let (rank, usage) = self.iter().max_by(|a, b| a.1.paused.total_cmp(&b.1.paused))?;
        let waits = self.iter().map(|(_, peer)| peer.waited.min(usage.paused - peer.paused));
        Some((rank, mean(waits)?))
    }

    /// The rank whose batches are nearly always the most work, so that it hardly waits for others.
    pub fn heaviest(&self) -> Option<u32> {
        let usual = mean(self.iter().map(|(_, usage)| usage.imbalance))?;
        let mut seldom_waiting = self.iter().filter(|(_, usage)| usage.imbalance < usual / 4.0);
        seldom_waiting.next().filter(|_| seldom_waiting.next().is_none()).map(|(rank, _)| rank)
    }
}

/// Goes through the step. A rank that is ahead of the slowest, and then takes longer than the quickest, is waiting.
fn remove_waits(peers: &mut [&mut Usage]) {
    let least = |peers: &[&mut Usage], part| peers.iter().map(|it| it.part(part)).fold(f64::INFINITY, f64::min);
    let mut order = WAITING_ORDER;
    order.sort_by_cached_key(|&part| {
        let quickest = least(peers, part);
        let longer = peers.iter().filter(|usage| usage.part(part) > quickest + SHARED_WAIT).count();
        matches!(part, StepPart::Optimizer | StepPart::BetweenSteps) && 3 * longer > 2 * peers.len()
    });
    let mut reached: Vec<f64> = peers.iter().map(|usage| usage.paused + usage.recording).collect();
    for part in order {
        let (quickest, slowest) = (least(peers, part), reached.iter().copied().fold(0.0, f64::max));
        for (usage, reached) in peers.iter_mut().zip(&mut reached) {
            let taken = usage.part(part);
            let waited = (taken - quickest).min(slowest - *reached);
            usage.measured[part.measure()] = Some(taken - waited);
            usage.waited += waited;
            *reached += taken;
        }
    }
}

/// The rank that loses most.
#[derive(Clone, Copy)]
pub struct Worst {
    pub rank: u32,
    pub loss: f64,
    /// It loses over twice as much as most others, if there are any.
    pub stands_out: bool,
}

impl Worst {
    pub fn of(losses: impl Iterator<Item = (u32, f64)>) -> Option<Worst> {
        let losses: Vec<_> = losses.collect();
        let &(rank, loss) = losses.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let others = median(losses.iter().filter(|(other, _)| *other != rank).map(|(_, loss)| *loss));
        Some(Worst { rank, loss, stands_out: others.is_none_or(|others| others < loss / 2.0) })
    }

    pub fn blamed(self) -> Option<u32> {
        self.stands_out.then_some(self.rank)
    }
}
