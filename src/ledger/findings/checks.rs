//! Each kind of cost that one rank can have: its size, from what size it is told, and its words.

use super::rank::RankCosts;
use crate::finding::Cause;
use crate::ledger::parts::StepPart;
use crate::ledger::tally::ratio;
use crate::peak::Precision;
use crate::protocol::Measure;
use crate::text::percent;
use crate::text::units::{brief, counted, significant};

/// The forward pass is a quarter of the work of a step that runs it twice.
const RECOMPUTED_SHARE: f64 = 0.25;
/// The share of the passes that matrix products are taken to have, where no MFU tells it.
const PRODUCTS_SHARE: f64 = 0.5;
/// The bf16 peak must be this many times that of the run's precision.
const FASTER_PRECISION: f64 = 1.5;

pub struct Check {
    pub kind: Cause,
    /// The share of training time from which it is told.
    pub least: f64,
    pub share: fn(&RankCosts) -> Option<f64>,
    /// Given that share as a percentage: what was measured as a clause, and what to try as a sentence.
    pub words: fn(&RankCosts, &str) -> (String, &'static str),
}

pub const CHECKS: &[Check] = &[
    Check {
        kind: Cause::DataWait,
        least: 0.1,
        share: |it| Some(it.data),
        words: |_, share| {
            let advice = "Give the loader more `num_workers`, `pin_memory` and `persistent_workers`, or prepare the \
                          data beforehand on a local disk.";
            (format!("{share} of the step goes into waiting for data"), advice)
        },
    },
    Check {
        kind: Cause::Padding,
        least: 0.1,
        share: |it| Some((1.0 - it.tally.fill.value()?) * it.usage.passes()),
        words: |it, _| {
            let padding = percent(1.0 - it.tally.fill.value().unwrap_or(1.0));
            (format!("{padding} of each batch is padding"), "Pack the sequences, or group them by length.")
        },
    },
    Check {
        kind: Cause::GarbageCollection,
        least: 0.05,
        share: |it| Some(it.garbage_collection),
        words: |_, share| {
            let advice = "Remove any `gc.collect()` from the loop. Call `gc.freeze()` after the setup, or `gc.disable()` \
                          and collect every few hundred steps on all ranks at once.";
            (format!("Python's garbage collector takes {share} of the step"), advice)
        },
    },
    Check { kind: Cause::HostContention, least: 0.1, share: |it| Some(it.contention), words: contention },
    Check {
        kind: Cause::Recompilation,
        least: 0.05,
        share: |it| (it.tally.strain.recompilations > 0.0).then_some(it.compiling),
        words: |it, share| {
            let count = counted(it.tally.measured[Measure::Compilations].unwrap_or(0.0) as u64, "compilation");
            let steps = counted(it.tally.steps() as u64, "step");
            let advice = "Run with `TORCH_LOGS=recompiles` to see why. Pad to a few fixed shapes, or compile with \
                          `dynamic=True`.";
            (format!("`torch.compile` takes {share} of training time, with {count} in {steps}"), advice)
        },
    },
    Check { kind: Cause::Allocator, least: 0.05, share: |it| Some(it.allocator), words: allocator },
    Check {
        kind: Cause::SharedDevice,
        least: 0.05,
        share: |it| it.taken_by_others(),
        words: |_, share| {
            let advice = "Find it with `nvidia-smi` on the host, and give the run a device of its own.";
            (format!("another process uses the device, and takes up to {share} of its time"), advice)
        },
    },
    Check {
        kind: Cause::Throttling,
        least: 0.1,
        share: |it| it.tally.strain.slowdown.value().map(|slowed| it.lag.map_or(slowed, |lag| slowed.min(3.0 * lag))),
        words: |it, _| {
            let slowed = percent(it.tally.strain.slowdown.value().unwrap_or(0.0));
            let advice = "Check its cooling and power with `mfud devices`, or move the run to another node.";
            (format!("the device is slowed by heat or its power supply {slowed} of the time"), advice)
        },
    },
    Check {
        kind: Cause::Recomputation,
        least: 0.05,
        share: recomputation,
        words: |_, share| {
            let advice = "If memory allows, turn it off or checkpoint fewer layers. A smaller micro-batch with gradient \
                          accumulation may make the room.";
            (format!("activation checkpointing runs the forward pass again, in up to {share} of the step"), advice)
        },
    },
    Check {
        kind: Cause::Precision,
        least: 0.1,
        share: precision,
        words: |it, _| {
            let (precision, factor) = (&it.info.precision, it.info.bf16_speedup.unwrap_or(1.0));
            let advice = "Train under `torch.autocast(\"cuda\", torch.bfloat16)`, or with your trainer's bf16 setting.";
            (
                format!(
                    "the matrix products run in {precision}, and the device's bf16 peak is {factor:.0} times as high"
                ),
                advice,
            )
        },
    },
    Check {
        kind: Cause::LaunchBound,
        least: 0.15,
        share: |it| it.launch_gaps(),
        words: |_, share| {
            let advice =
                "Try `torch.compile` or a larger micro-batch, and remove calls such as `.item()` from the model.";
            (format!("the device idles {share} of the step while the host launches kernels"), advice)
        },
    },
    Check {
        kind: Cause::Optimizer,
        least: 0.2,
        share: |it| (it.optimizer >= it.slow_optimizer()).then_some(it.optimizer),
        words: |it, share| {
            let advice = "Use its fused form, as in `AdamW(fused=True)`, or do more work for each update.";
            (takes(it, StepPart::Optimizer, it.optimizer, share), advice)
        },
    },
    Check {
        kind: Cause::Generation,
        least: 0.3,
        share: |it| Some(it.usage.part(StepPart::Generation)),
        words: |it, share| {
            let advice = "Generate in larger batches, with a static cache, or with an inference engine such as vLLM.";
            (takes(it, StepPart::Generation, it.usage.part(StepPart::Generation), share), advice)
        },
    },
    Check {
        kind: Cause::BetweenSteps,
        least: 0.15,
        // The stages of a pipeline wait for each other outside their models' calls.
        share: |it| (it.info.parallel.pp == 1).then_some(it.between_steps),
        words: |it, share| {
            let advice = if it.ranks < it.info.world_size as usize {
                "Look for logging and copies to the host in the loop, and for a slow rank on another node."
            } else {
                "Log less often, move `.item()` and copies to the host out of the loop, and declare evaluation a pause."
            };
            (takes(it, StepPart::BetweenSteps, it.between_steps, share), advice)
        },
    },
];

fn takes(it: &RankCosts, part: StepPart, share: f64, shown: &str) -> String {
    format!("{} takes {shown} of the step, or {}", part.subject(), brief(share / it.usage.steps))
}

fn contention(it: &RankCosts, share: &str) -> (String, &'static str) {
    let clause = format!("the training thread waits for a CPU {share} of the time");
    if it.usage.amount(Measure::CpuThrottled) >= it.contention / 2.0 {
        let advice = "Raise or remove the container's CPU limit, or use fewer threads and loader workers.";
        (clause + ", while its cgroup is throttled", advice)
    } else {
        (clause, "Look for other busy processes with `top`, use fewer threads and loader workers, or get more CPUs.")
    }
}

fn allocator(it: &RankCosts, share: &str) -> (String, &'static str) {
    let calls = significant(it.usage.per_step(Measure::AllocatorCalls));
    let clause = format!("the allocator goes to the driver {calls} times a step, which costs up to {share} of it");
    if it.usage.amount(Measure::AllocatorRetries) > 0.0 {
        let advice =
            "Memory runs short: set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, or use a smaller batch.";
        (clause, advice)
    } else {
        (clause, "Remove `torch.cuda.empty_cache()` from the loop, and keep the shapes of the batches alike.")
    }
}

fn recomputation(it: &RankCosts) -> Option<f64> {
    let (usage, flops) = (it.usage, &it.tally.with_peak.flops);
    if usage.measured[Measure::RecomputedSteps].is_none() {
        let again = flops.recomputed?;
        return Some(ratio(again, flops.model + flops.padding + again)? * usage.passes());
    }
    let again = if usage.has_all_parts() {
        usage.part(StepPart::Forward).min(usage.part(StepPart::Backward) / 2.0)
    } else {
        RECOMPUTED_SHARE * usage.passes()
    };
    Some(usage.recomputing? * again)
}

/// What bf16 would save of the time that the products take at the very least.
fn precision(it: &RankCosts) -> Option<f64> {
    let is_wide = matches!(it.info.precision.parse(), Ok(Precision::Fp32 | Precision::Tf32));
    let speedup = it.info.bf16_speedup.filter(|speedup| is_wide && *speedup >= FASTER_PRECISION)?;
    let busy = it.usage.passes().min(1.0 - it.usage.idle.unwrap_or(0.0));
    // Above the peak, the products are not as wide as the run says.
    let products = it.own_utilization().unwrap_or(PRODUCTS_SHARE * busy);
    (products <= 1.0).then_some(products * (1.0 - 1.0 / speedup))
}
