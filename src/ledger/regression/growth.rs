//! The causes that show in how the ranks use their steps: what the host and the device suffered, and the part that grew.

use super::cause::{Comparison, Diagnosis};
use crate::finding::Cause;
use crate::ledger::parts::StepPart;
use crate::ledger::statistics::mean;
use crate::ledger::usage::{Usage, Worst};
use crate::protocol::Measure;
use crate::text::percent;
use crate::text::units::{brief, significant};

/// Time on the host that lies within a wait for data is the cause, if it is this share of that wait's growth.
const WITHIN_DATA_WAIT: f64 = 0.7;
/// The mean of something that is on or off must move this far for it to have been switched.
const SWITCHED: f64 = 0.4;
/// The widths that products have: bf16 or fp16, tf32, fp32 and fp64.
const WIDTHS: [(f64, &str); 4] = [(16.0, "16 bits"), (19.0, "tf32"), (32.0, "fp32"), (64.0, "fp64")];
/// New shapes make the allocator's cache grow once, within this many spans.
const SPANS_TO_FILL_THE_CACHE: usize = 2;

/// One rank in the slow spans and in the usual ones.
struct Change<'a> {
    now: &'a Usage,
    usual: &'a Usage,
    /// The share of the slow time that the same work usually takes.
    kept: f64,
}

impl Change<'_> {
    /// The share of the slow time by which an amount of seconds has grown.
    fn growth(&self, seconds: impl Fn(&Usage) -> f64) -> f64 {
        seconds(self.now) - seconds(self.usual) * self.kept
    }

    /// What is lost to a larger share of such seconds. A share that stays the same has only grown with the rest.
    fn loss(&self, seconds: impl Fn(&Usage) -> f64) -> f64 {
        1.0 - (1.0 - seconds(self.now)) / (1.0 - seconds(self.usual)).max(1e-9)
    }

    fn host_loss(&self, measure: Measure) -> f64 {
        self.loss(|usage| usage.amount(measure)).min(self.idle_growth().unwrap_or(1.0))
    }

    fn idle_growth(&self) -> Option<f64> {
        Some(self.now.idle? - self.usual.idle.unwrap_or(0.0) * self.kept)
    }

    /// The growth of the passes, if `switch` has moved by at least `least`.
    fn switched(&self, switch: fn(&Usage) -> Option<f64>, least: f64) -> f64 {
        let has_moved = switch(self.now).zip(switch(self.usual)).is_some_and(|(now, usual)| now - usual >= least);
        if has_moved { self.growth(Usage::passes) } else { 0.0 }
    }

    /// As in `52 ms a step, up from 29 ms`.
    fn per_step(&self, measure: Measure) -> String {
        format!("{} a step, up from {}", brief(self.now.per_step(measure)), brief(self.usual.per_step(measure)))
    }

    /// Whether the device was idle or busy in the time that was lost.
    fn device(&self) -> String {
        let (Some(idle), Some(growth)) = (self.now.idle, self.idle_growth()) else { return String::new() };
        if growth < (1.0 - self.kept) / 2.0 {
            return format!(", with the device busy {} of the time", percent(1.0 - idle));
        }
        let usual = self.usual.idle.map(|usual| format!(", up from {}", percent(usual))).unwrap_or_default();
        format!(", with the device idle {} of the time{usual}", percent(idle))
    }
}

impl Comparison<'_> {
    /// Compiling, waiting for a CPU, or collecting garbage: those that explain the drop, the largest first.
    pub(super) fn host(&self) -> Vec<Diagnosis> {
        let data = self.worst(|it| it.loss(|usage| usage.part(StepPart::Data))).map_or(0.0, |worst| worst.loss);
        let kinds = [
            (Cause::Recompilation, Measure::Compiling),
            (Cause::HostContention, Measure::CpuWait),
            (Cause::GarbageCollection, Measure::GarbageCollection),
        ];
        let worst = kinds.into_iter().filter_map(|kind| Some((kind, self.worst(|it| it.host_loss(kind.1))?)));
        let mut worst: Vec<_> =
            worst.filter(|(_, it)| self.explains(it.loss) && it.loss >= WITHIN_DATA_WAIT * data).collect();
        worst.sort_by(|a, b| b.1.loss.total_cmp(&a.1.loss));
        let diagnose = |((cause, measure), worst)| self.tell(cause, worst, |it| host_evidence(it, measure));
        worst.into_iter().filter_map(diagnose).collect()
    }

    pub(super) fn shared_device(&self) -> Option<Diagnosis> {
        let worst = self.explaining(|it| it.switched(|usage| usage.other_processes, SWITCHED))?;
        self.tell(Cause::SharedDevice, worst, |it| format!("another process has begun to use the device{}", passes(it)))
    }

    pub(super) fn precision(&self) -> Option<Diagnosis> {
        // On a CPU, narrower products can be the slower ones.
        let changed =
            |it: &Change| it.switched(|usage| usage.bits, 2.0).max(it.switched(|usage| Some(-usage.bits?), 2.0));
        self.tell(Cause::Precision, self.explaining(changed)?, |it| {
            format!("the matrix products went from {} to {}{}", width(it.usual), width(it.now), passes(it))
        })
    }

    pub(super) fn recomputation(&self) -> Option<Diagnosis> {
        let worst = self.explaining(|it| it.switched(|usage| usage.recomputing, SWITCHED))?;
        self.tell(Cause::Recomputation, worst, |it| format!("activation checkpointing was turned on{}", passes(it)))
    }

    pub(super) fn allocator(&self) -> Option<Diagnosis> {
        let worst = self.explaining(|it| {
            let calls = it.growth(|usage| usage.amount(Measure::AllocatorCalls));
            let has_doubled =
                it.now.per_step(Measure::AllocatorCalls) > 2.0 * it.usual.per_step(Measure::AllocatorCalls);
            if has_doubled { it.now.allocator_cost(calls).min(it.idle_growth().unwrap_or(1.0)) } else { 0.0 }
        })?;
        let calls = self.spans.iter().filter_map(|span| span.conditions.usages.get(worst.rank));
        let calling = calls.filter(|usage| usage.amount(Measure::AllocatorCalls) > 0.0).count();
        (calling > SPANS_TO_FILL_THE_CACHE).then_some(())?;
        self.tell(Cause::Allocator, worst, |it| {
            let [now, usual] = [it.now, it.usual].map(|usage| significant(usage.per_step(Measure::AllocatorCalls)));
            let retries = if it.now.amount(Measure::AllocatorRetries) > 0.0 { " and runs short of memory" } else { "" };
            format!("the allocator goes to the driver {now} times a step{retries}, up from {usual}")
        })
    }

    pub(super) fn length_imbalance(&self) -> Option<Diagnosis> {
        let [now, usual] = [&self.slow_usages, &self.usual_usages]
            .map(|usages| mean(usages.iter().map(|(_, usage)| usage.imbalance)).unwrap_or(0.0).clamp(0.0, 1.0));
        let rank = self.slow_usages.heaviest();
        let whom = rank
            .map_or("the one with the longest sequences".into(), |rank| format!("the longer sequences of rank {rank}"));
        self.explains(now - usual).then(|| Diagnosis {
            cause: Cause::LengthImbalance,
            rank,
            evidence: format!("ranks wait for {whom} {} of the time, up from {}", percent(now), percent(usual)),
        })
    }

    /// A pause that only one rank declares is training time for the ranks that wait for it.
    pub(super) fn lone_pause(&self) -> Option<Diagnosis> {
        let (rank, now) = self.slow_usages.lone_pause()?;
        let usual = self.usual_usages.lone_pause().map_or(0.0, |(_, share)| share);
        self.explains(now - usual * self.kept).then(|| Diagnosis {
            cause: Cause::Straggler,
            rank: Some(rank),
            evidence: format!(
                "rank {rank} pauses alone, as for a checkpoint, and the others wait for it {} of training time, up from {}",
                percent(now),
                percent(usual)
            ),
        })
    }

    /// The parts that grew, the largest first: that one, and the others that explain the drop too.
    pub(super) fn parts(&self) -> Vec<Diagnosis> {
        let growth = |part: StepPart, it: &Change| {
            // Against an expected MFU there may be no usual step, and the passes are large in any run.
            let is_known = it.usual.has_all_parts() || !matches!(part, StepPart::Forward | StepPart::Backward);
            if is_known && it.now.has_all_parts() { it.growth(|usage| usage.part(part)) } else { 0.0 }
        };
        let mut grown: Vec<_> =
            StepPart::all().filter_map(|part| Some((part, self.worst(|it| growth(part, it))?))).collect();
        grown.sort_by(|a, b| b.1.loss.total_cmp(&a.1.loss));
        let largest = grown.first().filter(|_| self.usual_usages.has_all_parts()).map(|(part, _)| *part);
        grown.retain(|(part, worst)| self.explains(worst.loss) || (Some(*part) == largest && worst.loss > 0.0));
        let diagnose = |(part, worst): (StepPart, Worst)| {
            // A rank that is alone on its node may be waiting for one elsewhere, in any part.
            let worst = Worst { stands_out: worst.stands_out && self.slow_usages.0.len() > 1, ..worst };
            self.tell(part.cause(), worst, |it| format!("{} takes {}", part.subject(), it.per_step(part.measure())))
        };
        grown.into_iter().filter_map(diagnose).collect()
    }

    fn change(&self, rank: u32) -> Option<Change<'_>> {
        let usual = self.usual_usages.get(rank).unwrap_or(&self.nothing);
        Some(Change { now: self.slow_usages.get(rank)?, usual, kept: self.kept })
    }

    fn worst(&self, loss: impl Fn(&Change) -> f64) -> Option<Worst> {
        Worst::of(self.slow_usages.iter().filter_map(|(rank, _)| Some((rank, loss(&self.change(rank)?)))))
    }

    fn explaining(&self, loss: impl Fn(&Change) -> f64) -> Option<Worst> {
        self.worst(loss).filter(|worst| self.explains(worst.loss))
    }

    fn tell(&self, cause: Cause, worst: Worst, evidence: impl Fn(&Change) -> String) -> Option<Diagnosis> {
        let change = self.change(worst.rank)?;
        let place = worst.blamed().filter(|_| self.slow_usages.0.len() > 1).map(|rank| format!("on rank {rank}, "));
        Some(Diagnosis {
            cause,
            rank: worst.blamed(),
            evidence: place.unwrap_or_default() + &evidence(&change) + &change.device(),
        })
    }
}

fn host_evidence(it: &Change, measure: Measure) -> String {
    match measure {
        Measure::Compiling => format!("`torch.compile` compiles again, for {}", it.per_step(measure)),
        Measure::CpuWait => {
            let is_throttled = it.now.amount(Measure::CpuThrottled) >= it.now.amount(measure) / 2.0;
            let whose = if is_throttled { "the cgroup is throttled, and " } else { "" };
            format!("{whose}the training thread waits for a CPU {}", it.per_step(measure))
        }
        _ => format!("Python's garbage collector takes {}", it.per_step(measure)),
    }
}

/// The end of a sentence on what was switched.
fn passes(it: &Change) -> String {
    let [now, usual] = [it.now, it.usual].map(|usage| brief(usage.passes() / usage.steps));
    format!(", and the forward and backward passes take {now} a step, up from {usual}")
}

fn width(usage: &Usage) -> &'static str {
    let distance = |width: &(f64, &str)| (width.0 - usage.bits.unwrap_or(0.0)).abs();
    WIDTHS.into_iter().min_by(|a, b| distance(a).total_cmp(&distance(b))).map_or("", |(_, name)| name)
}
