//! Turns a rank's sums into findings, each with its size, its evidence and a thing to try.

use super::profile::{Partition, TraceFinding};
use super::rank::Rank;
use super::work::Cost;
use crate::finding::{Cause, Finding};
use crate::text::units::{brief, significant};
use crate::text::{grouped, percent};

/// Each kind, with the share of a step from which it is worth a user's time.
const THRESHOLDS: [(Cause, f64); 18] = [
    (Cause::MemoryBound, 0.15),
    (Cause::Unaligned, 0.03),
    (Cause::UnfusedAttention, 0.03),
    (Cause::Precision, 0.05),
    (Cause::Recomputation, 0.03),
    (Cause::Optimizer, 0.05),
    (Cause::Communication, 0.05),
    (Cause::Straggler, 0.05),
    (Cause::Copies, 0.05),
    (Cause::Synchronization, 0.05),
    (Cause::Allocator, 0.05),
    (Cause::LaunchBound, 0.2),
    (Cause::DataWait, 0.1),
    (Cause::GarbageCollection, 0.05),
    (Cause::Recompilation, 0.05),
    (Cause::Forward, 0.1),
    (Cause::Backward, 0.1),
    (Cause::BetweenSteps, 0.1),
];
/// An optimizer that already treats many tensors at once leaves less to gain.
const BATCHED_OPTIMIZER_THRESHOLD: f64 = 0.2;
/// Queued work is unlikely to hide a wait that takes this share of a traced step.
const LONG_WAIT: f64 = 0.25;

/// Each kind once, from the rank on which it is largest: in a synchronous job, that rank sets the pace.
pub fn judge(ranks: &[Rank], late: Option<(usize, f64)>) -> Vec<TraceFinding> {
    let late = late.map(|(place, share)| (ranks[place].profile.rank, share));
    let cases: Vec<_> = ranks.iter().filter_map(|rank| Case::new(rank, late)).collect();
    let by_share = |a: &TraceFinding, b: &TraceFinding| b.finding.share.total_cmp(&a.finding.share);
    let largest = |&(kind, threshold)| cases.iter().filter_map(|case| case.finding(kind, threshold)).min_by(by_share);
    let mut findings: Vec<_> = THRESHOLDS.iter().filter_map(largest).collect();
    findings.sort_by(by_share);
    findings
}

struct Case<'a> {
    rank: &'a Rank,
    step: Partition,
    /// Of the untraced step, or the least that it can have.
    idle: f64,
    /// The part of the step's exposed communication that is waiting.
    waiting: f64,
    late: Option<(u32, f64)>,
}

impl<'a> Case<'a> {
    fn new(rank: &'a Rank, late: Option<(u32, f64)>) -> Option<Case<'a>> {
        let (step, traced) = (rank.profile.best_step()?, rank.profile.traced_step?);
        let idle = rank.profile.step.map_or(rank.idle.least_seconds.min(step.idle), |step| step.idle);
        let moving = traced.exposed_communication - rank.profile.waiting_for_peers.unwrap_or(0.0);
        Some(Case { rank, step, idle, waiting: (step.exposed_communication - moving).max(0.0), late })
    }

    fn finding(&self, kind: Cause, threshold: f64) -> Option<TraceFinding> {
        let nothing = Cost::default();
        let cost = self.rank.costs.get(&kind).unwrap_or(&nothing);
        let (idle, bound) = self.idle_of(kind);
        let busy = match kind {
            Cause::Communication => self.step.exposed_communication - self.waiting,
            Cause::Straggler => self.waiting,
            Cause::Copies => self.step.exposed_copies,
            _ => cost.seconds,
        };
        let is_batched = kind == Cause::Optimizer && cost.batched_share > 0.5;
        let threshold = if is_batched { BATCHED_OPTIMIZER_THRESHOLD } else { threshold };
        // The profiler's idle time must not push a finding under its threshold.
        let seconds = busy + idle;
        if seconds <= threshold * (self.step.busy() + self.idle) {
            return None;
        }
        let size = format!("{bound}{}", brief(seconds));
        let (summary, advice) = self.words(kind, &size, cost);
        let finding = Finding { kind, share: (seconds / self.step.seconds()).min(1.0), summary, advice };
        Some(TraceFinding { finding, rank: self.rank.profile.rank, seconds, evidence: self.evidence(kind, cost) })
    }

    /// Without the untraced step that is mostly a bound, and comes with the words for it.
    fn idle_of(&self, kind: Cause) -> (f64, &'static str) {
        let idle = &self.rank.idle;
        match (idle.part(kind, self.idle), idle.unstretched(kind)) {
            (part, _) if self.rank.profile.step.is_some() || part >= idle.traced(kind) * 0.99 => (part, ""),
            (part, wait) if wait > part && wait > self.step.seconds() * LONG_WAIT => (wait, "up to "),
            (part, _) => (part, "at least "),
        }
    }

    fn words(&self, kind: Cause, size: &str, cost: &Cost) -> (String, String) {
        let idles = |during: &str| format!("The device idles for {size} a step {during}.");
        let (summary, advice) = match kind {
            Cause::MemoryBound => (
                format!("Casts, element-wise work and other kernels that mostly move memory take {size} a step."),
                match cost.largest.first() {
                    Some(first) if first.name.starts_with("triton_") => {
                        "The model is compiled already. Look for graph breaks with TORCH_LOGS=graph_breaks, and try a \
                         fused loss or weights in bf16."
                    }
                    _ if cost.largest.iter().any(|kernel| kernel.name.contains("nchwToNhwc")) => {
                        "Put the model and its inputs in torch.channels_last, and fuse the rest with torch.compile."
                    }
                    _ => "Fuse them with torch.compile, or use fused kernels for norms, activations and the loss.",
                },
            ),
            Cause::Unaligned => {
                let summary = format!("Matrix products with unaligned sizes take {size} a step.");
                let advice = match cost.odd_size {
                    Some(odd) => format!("Pad the size {} to {}", grouped(odd), grouped(odd.next_multiple_of(64))),
                    None => "Pad the vocabulary and the layers' widths".into(),
                };
                return (summary, format!("{advice}: multiples of 64 get the fast kernels."));
            }
            Cause::UnfusedAttention => (
                format!("Attention runs as separate products and a softmax, which take {size} a step."),
                "Use scaled_dot_product_attention in 16 bits. If you do, run it under \
                 sdpa_kernel(SDPBackend.FLASH_ATTENTION), which says why it falls back.",
            ),
            Cause::Precision if cost.tf32_share > 0.5 => (
                format!("Products in tf32 take {size} a step."),
                "Run the forward pass under torch.autocast with bfloat16, whose peak is twice as high.",
            ),
            Cause::Precision => (
                format!("Products in fp32 take {size} a step."),
                "Run the forward pass under torch.autocast, or allow tf32 with \
                 torch.set_float32_matmul_precision(\"high\").",
            ),
            Cause::Recomputation => (
                format!("The backward pass computes activations again, for {size} a step."),
                "If memory allows, checkpoint fewer layers, or only cheap operators.",
            ),
            Cause::Optimizer => (
                format!("The optimizer takes {size} a step, in {} launches.", significant(cost.launches)),
                if cost.batched_share > 0.5 {
                    "Pass fused=True if you do not yet, shard the optimizer, or give each update more tokens."
                } else {
                    "Pass fused=True or foreach=True to the optimizer, or compile its step."
                },
            ),
            Cause::Communication => (
                format!("Communication that no compute hides takes {size} a step."),
                "Overlap it with compute by prefetching or smaller buckets, reduce gradients in bf16, or give each rank \
                 more work between collectives. `mfud comm` gives the bytes that a layout moves.",
            ),
            Cause::Straggler => {
                let own = self.rank.profile.rank;
                return match self.late {
                    Some((late, _)) if late != own => (
                        format!("Rank {late} comes late to collectives: rank {own} waits {size} a step for its peers."),
                        format!("Compare rank {late} with the others: its data, its kernels' times and its host."),
                    ),
                    _ => (
                        format!("Ranks take turns to come late to collectives: rank {own} waits {size} a step."),
                        "Even out the ranks' work, such as their sequences' lengths, and align their pauses.".into(),
                    ),
                };
            }
            Cause::Copies => (
                format!("Copies that no kernel hides take {size} a step."),
                match cost.largest.first().map(|kernel| kernel.name.as_str()) {
                    Some(name) if name.contains("Pageable") => "Use pinned memory, with non_blocking=True.",
                    Some(name) if name.contains("DtoD") => {
                        "Avoid clones and copies between buffers. With DDP, pass gradient_as_bucket_view=True."
                    }
                    _ => "Copy less, or copy on a stream of its own while kernels run.",
                },
            ),
            Cause::Synchronization => (
                idles("because the host waits for its results, and so has nothing queued"),
                "Keep .item(), .cpu() and tests of tensors out of the step. torch.cuda.set_sync_debug_mode(1) finds them.",
            ),
            Cause::Allocator => (
                idles("while memory is allocated and freed"),
                "Remove calls of empty_cache(). If memory is nearly full or shapes vary, set \
                 PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
            ),
            Cause::LaunchBound => (
                idles("because the host launches kernels more slowly than they run"),
                "Use larger batches, torch.compile or CUDA graphs.",
            ),
            Cause::DataWait => (
                idles("while the host waits for the data loader"),
                "Give the loader more workers and pin_memory=True, or prepare the data beforehand.",
            ),
            Cause::GarbageCollection => (
                idles("while Python collects garbage"),
                "Call gc.freeze() after the set-up, or gc.disable() and collect every few hundred steps.",
            ),
            Cause::Recompilation => {
                (idles("while the host compiles"), "Trace later steps. If it goes on, TORCH_LOGS=recompiles says why.")
            }
            Cause::BetweenSteps => (
                idles("in long pauses of the host outside the forward and backward passes"),
                "Look for garbage collection, logging and saving. A trace with with_stack=True names the function.",
            ),
            _ => (
                idles(&format!("in long pauses of the host in the {}", kind.title().to_lowercase())),
                "Look for work on the CPU, and for garbage collection. A trace with with_stack=True names the function.",
            ),
        };
        (summary, advice.into())
    }

    fn evidence(&self, kind: Cause, cost: &Cost) -> Vec<String> {
        let (idle, profile) = (&self.rank.idle, &self.rank.profile);
        let mut lines: Vec<_> = (cost.largest.iter())
            .map(|kernel| {
                let from = kernel.operator.as_ref().map(|name| format!(" from {name}")).unwrap_or_default();
                format!("{} in {} × {}{from}", brief(kernel.seconds), significant(kernel.calls), kernel.name)
            })
            .collect();
        match kind {
            Cause::Synchronization => lines.extend(
                idle.waits.iter().take(3).map(|(name, times)| format!("{} × a wait in {name}", significant(*times))),
            ),
            Cause::Allocator => {
                lines.push(format!("{} calls to the driver's allocator", significant(idle.allocations)))
            }
            Cause::LaunchBound => lines.extend(profile.launches.map(|launches| {
                format!("{} launches of {} on average", significant(launches), brief(self.step.busy() / launches))
            })),
            Cause::Straggler => {
                let moving = brief(self.step.exposed_communication - self.waiting);
                lines.push(format!("{} of waiting, beside {moving} of moving data", brief(self.waiting)));
                lines.extend(
                    self.late.map(|(late, share)| format!("{} of all waiting is for rank {late}", percent(share))),
                );
            }
            _ => {}
        }
        if let Some((seconds, place)) = idle.pauses.get(&kind) {
            let place = place.as_ref().map_or("outside any operator".into(), |name| format!("in {name}"));
            lines.push(format!("the longest pause takes {}, {place}", brief(*seconds)));
        }
        if idle.traced(kind) >= self.step.seconds() / 100.0 {
            lines.push(format!("{} idle in a traced step", brief(idle.traced(kind))));
        }
        lines
    }
}
