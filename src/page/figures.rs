//! Each figure with its formula, and the sums that went into it.

use super::overview::{Figure, Scope, Series, Share};
use crate::ledger::{Breakdown, Figures, HardwareFigures, RunInfo, StepPart, StepParts, Tally};
use crate::text::units::{duration, memory, precise, significant};
use crate::text::{capitalised, percent, scaled, sentence};

const CAPACITY: &str = "peak FLOP/s × training time";
const NO_COUNTERS: &str = "No counter of this run's devices gives it; `mfud doctor` says what this node offers.";

/// What one stretch of a run adds up to.
pub struct Sums<'a> {
    pub tally: &'a Tally,
    pub hardware: &'a HardwareFigures,
    pub ranks: usize,
    pub info: &'a RunInfo,
    /// For a figure that is absent for the same reason as MFU.
    pub no_mfu: &'a str,
}

/// A ratio as a percentage whose width stays the same from window to window.
pub fn steady_percent(ratio: f64) -> String {
    if ratio != 0.0 && ratio.abs() < 1e-5 {
        return percent(ratio);
    }
    let digits = if ratio != 0.0 && ratio.abs() < 0.001 { 3 } else { 1 };
    // Adding zero turns the negative zero of an empty sum into zero.
    format!("{:.digits$}%", 100.0 * ratio + 0.0)
}

impl Sums<'_> {
    pub fn scope(&self, name: &str, series: Series) -> Scope {
        let figures = Figures::of(self.tally);
        Scope {
            name: name.into(),
            implausible: figures.is_implausible(),
            figures: self.of_the_peak(&figures).chain(self.of_time(&figures)).chain(self.of_hardware()).collect(),
            breakdown: figures.breakdown.as_ref().map(shares).unwrap_or_default(),
            parts: figures.step_parts.iter().flat_map(StepParts::iter).map(part).collect(),
            series,
        }
    }

    fn of_the_peak(&self, figures: &Figures) -> impl Iterator<Item = Figure> {
        let with_peak = &self.tally.with_peak;
        let (flops, capacity) = (&with_peak.flops, self.capacity(with_peak.capacity.train));
        let flop = |amount: Option<f64>| scaled(amount.unwrap_or(0.0), "FLOP");
        let unless_declared = |why| if figures.mfu.is_some() { why } else { self.no_mfu };

        let mfu = Figure::new("MFU", figures.mfu.map(steady_percent))
            .dividing(["model FLOPs", CAPACITY], [self.work(), capacity.clone()])
            .meaning("The share of the peak that went into what the model needs for its real tokens.", self.no_mfu);
        let full = Figure::new("Full-attention MFU", figures.mfu_full_attention.map(steady_percent))
            .dividing(["model FLOPs with unmasked attention", CAPACITY], [flop(flops.full_attention), capacity.clone()])
            .meaning(
                "Counts each document's whole square of attention, as PaLM and torchtitan do.",
                unless_declared("A declared cost does not tell how much of it is attention."),
            );
        let bf16 = Figure::new("bf16 MFU", figures.mfu_bf16.map(steady_percent))
            .dividing(
                ["model FLOPs", "bf16 peak FLOP/s × training time"],
                [self.work(), self.capacity(with_peak.bf16_capacity.unwrap_or(0.0))],
            )
            .meaning(
                "MFU over the bf16 peak, which compares runs of different precision.",
                unless_declared("The bf16 peak of this device is unknown."),
            );
        let executed = [Some(flops.model), Some(flops.padding), flops.recomputed].map(flop).join(" + ");
        let hfu = Figure::new("HFU", figures.hfu.map(steady_percent))
            .dividing(["model + padding + recomputed FLOPs", CAPACITY], [executed, capacity])
            .meaning(
                "All that the devices computed, whether the model needed it or not.",
                unless_declared("A declared cost does not tell what is recomputed."),
            );
        [Some(mfu), Some(full), (self.info.precision != "bf16").then_some(bf16), Some(hfu)].into_iter().flatten()
    }

    fn of_time(&self, figures: &Figures) -> [Figure; 4] {
        let Tally { flop_rate, throughput, step_seconds, seconds, .. } = self.tally;
        let mean = |sum: f64| sum / self.ranks.max(1) as f64;
        let no_steps = figures.step_seconds.is_none();
        let no_goodput = figures.goodput_unavailable.map_or(self.no_mfu.into(), |why| sentence(why.detail()));
        [
            Figure::new("TFLOP/s per device", figures.flops_per_second_per_device.map(|rate| significant(rate / 1e12)))
                .dividing(
                    ["model FLOPs", "training time"],
                    [scaled(flop_rate.top, "FLOP"), device_time(flop_rate.bottom)],
                )
                .meaning("The rate of model FLOPs, which needs no peak.", self.no_mfu),
            Figure::new("Tokens/s per device", figures.tokens_per_second_per_device.map(significant))
                .dividing(["real tokens", "training time"], [tokens(throughput.top), device_time(throughput.bottom)])
                .meaning("Padding is not counted.", if no_steps { self.no_mfu } else { "No rank reports tokens." }),
            Figure::new("Step time", figures.step_seconds.map(duration))
                .dividing(
                    ["training time", "optimizer steps"],
                    [format!("{} s", precise(mean(step_seconds.top))), precise(mean(step_seconds.bottom))],
                )
                .meaning(
                    "Waiting for data is training time, and declared pauses are not. Means over ranks.",
                    self.no_mfu,
                ),
            Figure::new("Goodput", figures.goodput.map(steady_percent))
                .dividing(
                    ["training time", "all time"],
                    [seconds.train, seconds.sum()].map(|sum| format!("{} s", precise(mean(sum)))),
                )
                .meaning("The rest went into pauses, warm-up and restarts. Means over ranks.", &no_goodput),
        ]
    }

    fn of_hardware(&self) -> [Figure; 3] {
        let HardwareFigures { ofu, joules, joules_per_token, peak_memory_bytes, .. } = *self.hardware;
        let absent = if self.tally.steps() > 0.0 { NO_COUNTERS } else { self.no_mfu };
        let mut energy =
            Figure::new("Energy per token", joules_per_token.map(|each| format!("{} J", significant(each))));
        if let Some((joules, each)) = joules.zip(joules_per_token).filter(|(_, each)| *each > 0.0) {
            let inputs = [scaled(joules, "J"), tokens(joules / each)];
            energy = energy.dividing(["mean power × training time", "real tokens of that time"], inputs);
        }
        let counted = ["FLOPs that the matrix units counted", "their peak in that time"].map(String::from);
        [
            Figure { formula: Some(counted), ..Figure::new("OFU", ofu.map(steady_percent)) }.meaning(
                "The mean of the devices' samples, which owes nothing to the FLOP count. It normally sits above MFU.",
                absent,
            ),
            energy.meaning("Of the devices alone, while they train.", absent),
            Figure::new("Peak memory", peak_memory_bytes.map(memory))
                .meaning("The most that any one device held in any sample.", absent),
        ]
    }

    /// Tokens times their cost, where the FLOPs and the tokens are of the same ranks.
    fn work(&self) -> String {
        let (flops, real) = (self.tally.with_peak.flops.model, self.tally.throughput.top);
        if self.has_one_kind_of_rank() && real > 0.0 && self.info.flops_source != "reported" {
            format!("{} × {}", tokens(real), scaled(flops / real, "FLOP"))
        } else {
            scaled(flops, "FLOP")
        }
    }

    fn capacity(&self, flops: f64) -> String {
        let seconds = self.tally.flop_rate.bottom;
        if is_close(self.tally.flop_rate.top, self.tally.with_peak.flops.model) && seconds > 0.0 {
            format!("{} TFLOP/s × {}", precise(flops / seconds / 1e12), device_time(seconds))
        } else {
            scaled(flops, "FLOP")
        }
    }

    fn has_one_kind_of_rank(&self) -> bool {
        let Tally { flop_rate, throughput, with_peak, .. } = self.tally;
        is_close(flop_rate.bottom, throughput.bottom) && is_close(flop_rate.top, with_peak.flops.model)
    }
}

impl Figure {
    fn new(name: &str, value: Option<String>) -> Figure {
        Figure { name: name.into(), value, ..Figure::default() }
    }

    fn dividing(self, formula: [&str; 2], inputs: [String; 2]) -> Figure {
        Figure { formula: Some(formula.map(String::from)), inputs: self.value.is_some().then_some(inputs), ..self }
    }

    fn meaning(self, if_known: &str, if_absent: &str) -> Figure {
        Figure { meaning: if self.value.is_some() { if_known } else { if_absent }.into(), ..self }
    }
}

fn shares(breakdown: &Breakdown) -> Vec<Share> {
    let shares = breakdown.shares().map(|(kind, pause, share)| Share {
        kind: <&str>::from(kind).into(),
        name: capitalised(&kind.name(pause)),
        share,
    });
    shares.collect()
}

fn part((part, share): (StepPart, f64)) -> Share {
    Share { kind: <&str>::from(part).into(), name: capitalised(&part.name()), share }
}

fn is_close(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-9 * a.abs()
}

fn tokens(count: f64) -> String {
    format!("{} tokens", precise(count))
}

fn device_time(seconds: f64) -> String {
    format!("{} device-seconds", precise(seconds))
}
