//! Names the cause of a drop, by what changed between the usual spans and the slow ones.
//!
//! A new cause is a variant of [`Cause`], what it needs in [`Conditions`], and a method that is listed in [`CHECKS`].
//! The methods that need the parts of a step, or the counters beside them, are in `growth`.

use std::collections::BTreeMap;

use super::Blame;
use super::baseline::SMALLEST_DROP;
use super::conditions::{Conditions, RankConditions};
use super::gauge::Rate;
use super::spans::Span;
use super::usual::{Sampled, Usual};
use crate::finding::Cause;
use crate::ledger::parts::StepPart;
use crate::ledger::statistics::median;
use crate::ledger::tally::ratio;
use crate::ledger::usage::{Usage, Usages, Worst};
use crate::text::{grouped, percent};

/// A change is the cause only if it can account for this share of the drop.
const EXPLAINS: f64 = 0.4;
/// A rank's forward passes must take this many times as long as its peers' for it to be a straggler.
const STRAGGLER_FACTOR: f64 = 1.05;
/// What a lag in the forward pass may cost a step: itself, or up to three times that if the backward pass lags too.
const STEP_PER_FORWARD: f64 = 1.5;

pub struct Diagnosis {
    pub cause: Cause,
    pub rank: Option<u32>,
    pub evidence: String,
}

impl Diagnosis {
    pub fn blame(&self) -> Blame {
        (self.cause, self.rank)
    }
}

/// The first that finds something is named, so the order matters. More padding also shortens documents, a throttled
/// device also straggles, what is timed is surer than what is counted, and every cause makes some part grow.
const CHECKS: &[fn(&Comparison) -> Vec<Diagnosis>] = &[
    |it| Vec::from_iter(it.padding()),
    |it| Vec::from_iter(it.throttling()),
    |it| it.host(),
    |it| Vec::from_iter(it.data_wait()),
    |it| Vec::from_iter(it.lone_pause()),
    |it| Vec::from_iter(it.precision()),
    |it| Vec::from_iter(it.recomputation()),
    |it| Vec::from_iter(it.shared_device()),
    |it| Vec::from_iter(it.allocator()),
    |it| Vec::from_iter(it.length_imbalance()),
    |it| Vec::from_iter(it.straggler()),
    |it| Vec::from_iter(it.workload_change()),
    |it| it.parts(),
];

#[derive(Clone)]
pub struct Comparison<'a> {
    usual: &'a Conditions,
    workload: &'a [Sampled],
    pub(super) spans: &'a [Span],
    /// Their mean over time.
    slow: Conditions,
    /// Both without the waits for peers, and what stands for a rank that has no usual.
    pub(super) slow_usages: Usages,
    pub(super) usual_usages: Usages,
    pub(super) nothing: Usage,
    /// The share of their time that their work usually takes.
    pub(super) kept: f64,
    /// The share of MFU that a cause must account for.
    to_explain: f64,
    /// By what share the fill of so many spans may differ from the usual by chance.
    fill_chance: f64,
}

impl<'a> Comparison<'a> {
    /// `drop` is the share of `rate` that `spans` lost.
    pub fn of(usual: &'a Usual, spans: &'a [Span], rate: Rate, drop: f64) -> Comparison<'a> {
        let (mut slow, mut seconds) = (Conditions::default(), 0.0);
        for span in spans {
            seconds += span.seconds;
            slow.blend(&span.conditions, span.seconds / seconds, span.seconds / seconds);
        }
        Comparison {
            usual: &usual.conditions,
            workload: &usual.workload,
            spans,
            slow_usages: std::mem::take(&mut slow.usages).without_waits(),
            usual_usages: usual.conditions.usages.clone().without_waits(),
            nothing: Usage::default(),
            kept: 1.0 - drop.max(0.0),
            slow,
            to_explain: EXPLAINS * drop.max(SMALLEST_DROP),
            // A drop that shows only in MFU itself already points to padding.
            fill_chance: usual.fill.chance(spans.len() as f64) * if rate == Rate::Mfu { 0.5 } else { 1.0 },
        }
    }

    pub fn diagnose(&self) -> Diagnosis {
        self.diagnoses().next().unwrap_or_else(|| Diagnosis {
            cause: Cause::Unknown,
            rank: None,
            evidence: "nothing measured on this node explains it".into(),
        })
    }

    /// Whether a cause that was named before still holds. That takes less than to be named, so that it does not flap.
    pub fn still_shows(&self, cause: Cause) -> bool {
        let lenient = Comparison { to_explain: self.to_explain / 2.0, fill_chance: 0.0, ..self.clone() };
        cause == Cause::WorkloadChange || lenient.diagnoses().any(|diagnosis| diagnosis.cause == cause)
    }

    pub fn has_less_padding(&self) -> bool {
        self.fill_kept().is_some_and(|kept| kept.ln() > self.fill_chance.max(self.to_explain))
    }

    fn diagnoses(&self) -> impl Iterator<Item = Diagnosis> {
        CHECKS.iter().flat_map(|check| check(self))
    }

    pub(super) fn explains(&self, loss: f64) -> bool {
        loss >= self.to_explain
    }

    fn fill_kept(&self) -> Option<f64> {
        ratio(self.slow.fill?, self.usual.fill.unwrap_or(1.0))
    }

    fn padding(&self) -> Option<Diagnosis> {
        let (now, usual, kept) = (self.slow.fill?, self.usual.fill.unwrap_or(1.0), self.fill_kept()?);
        (self.explains(1.0 - kept) && -kept.ln() > self.fill_chance).then(|| Diagnosis {
            cause: Cause::Padding,
            rank: None,
            evidence: format!("{} of the batch is padding, up from {}", percent(1.0 - now), percent(1.0 - usual)),
        })
    }

    fn throttling(&self) -> Option<Diagnosis> {
        let slowed =
            |now: &RankConditions, usual: &RankConditions| now.slowdown.unwrap_or(0.0) - usual.slowdown.unwrap_or(0.0);
        let (number, rank) = self.worst_rank(|now, usual| now.clock_loss(usual).max(slowed(now, usual)))?;
        let (now, usual) = (self.slow.rank(number), self.usual.rank(number));
        let device = rank.map_or("a device".into(), |rank| format!("the device of rank {rank}"));
        let evidence = match now.clock_hertz.zip(usual.clock_hertz) {
            Some((hertz, usual_hertz)) if now.clock_loss(&usual) > 0.0 => {
                format!("{device} runs at {} MHz, down from {}", whole(hertz / 1e6), whole(usual_hertz / 1e6))
            }
            _ => format!("{device} is slowed by heat or its power supply {} of the time", percent(now.slowdown?)),
        };
        Some(Diagnosis { cause: Cause::Throttling, rank, evidence })
    }

    fn data_wait(&self) -> Option<Diagnosis> {
        let share = |rank: &RankConditions| rank.data_wait_share.unwrap_or(0.0);
        let (number, rank) = self.worst_rank(|now, usual| 1.0 - (1.0 - share(now)) / (1.0 - share(usual)).max(1e-9))?;
        let (now, usual) = (percent(share(&self.slow.rank(number))), percent(share(&self.usual.rank(number))));
        let evidence = match rank {
            Some(rank) => format!("rank {rank} waits for data {now} of the time, up from {usual}"),
            None => format!("most ranks wait for data, up to {now} of the time, up from {usual}"),
        };
        Some(Diagnosis { cause: Cause::DataWait, rank, evidence })
    }

    /// The rank that loses most, if that explains the drop; and the same rank again if it stands out from the others.
    fn worst_rank(&self, loss: impl Fn(&RankConditions, &RankConditions) -> f64) -> Option<(u32, Option<u32>)> {
        let worst = Worst::of(self.slow.ranks.iter().map(|(&n, now)| (n, loss(now, &self.usual.rank(n)))))?;
        self.explains(worst.loss).then_some((worst.rank, worst.blamed()))
    }

    /// Synchronous ranks share one step time, so a slow one shows only in its own forward passes.
    fn straggler(&self) -> Option<Diagnosis> {
        let mut stages: BTreeMap<u32, Vec<(u32, f64)>> = BTreeMap::new();
        for (&number, rank) in &self.slow.ranks {
            let seconds = own_forward(&self.slow, &self.slow_usages, number);
            stages.entry(rank.stage).or_default().extend(seconds.map(|seconds| (number, seconds)));
        }
        let usual = |number: u32| own_forward(self.usual, &self.usual_usages, number);
        let candidates = stages.values().filter_map(|ranks| {
            let &(slowest, seconds) = ranks.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
            let peers = || ranks.iter().filter(|(number, _)| *number != slowest);
            let others = median(peers().map(|(_, seconds)| *seconds))?;
            let usual_others = median(peers().filter_map(|(number, _)| usual(*number)));
            let usual_lag = usual(slowest).zip(usual_others).map_or(0.0, |(own, others)| (own - others).max(0.0));
            (seconds > others * STRAGGLER_FACTOR).then_some((slowest, seconds - others - usual_lag, seconds / others))
        });
        let (rank, lag, factor) = candidates.max_by(|a, b| a.1.total_cmp(&b.1))?;
        self.explains(ratio(lag * STEP_PER_FORWARD, self.slow.step_seconds?)?).then(|| Diagnosis {
            cause: Cause::Straggler,
            rank: Some(rank),
            evidence: format!("the forward passes of rank {rank} take {factor:.2} times as long as those of its peers"),
        })
    }

    fn workload_change(&self) -> Option<Diagnosis> {
        self.slow.workload().into_iter().zip(self.workload).enumerate().find_map(|(index, ((what, _), usual))| {
            let (usual, now) = usual.change(self.spans.iter().map(|span| span.conditions.workload()[index].1))?;
            Some(Diagnosis {
                cause: Cause::WorkloadChange,
                rank: None,
                evidence: format!("{what} went from {} to {}", whole(usual), whole(now)),
            })
        })
    }
}

/// Seconds of a step in a rank's forward passes, without its waits for peers where its parts tell them.
fn own_forward(conditions: &Conditions, usages: &Usages, rank: u32) -> Option<f64> {
    let own = usages.get(rank).filter(|usage| usage.has_all_parts());
    own.map(|usage| usage.per_step(StepPart::Forward.measure())).or(conditions.rank(rank).forward_seconds_per_step)
}

fn whole(number: f64) -> String {
    grouped(number.round() as u128)
}
