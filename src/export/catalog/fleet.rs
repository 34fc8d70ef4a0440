//! Device time, in a form that adds up over nodes, runs and teams.

use super::{Metric, Read};
use crate::ledger::{Phases, RunView};

pub const METRICS: &[Metric] = &[Metric {
    name: "mfud_run_device_seconds",
    help: "Seconds that the run has held a device, by where they went. Their sum only grows, but time moves out of \
           `silent` when a report tells what it was.",
    read: Read::Series(&["run", "share"], |status, series| {
        for run in &status.runs {
            device_seconds(run).into_iter().for_each(|(share, seconds)| series.add(&[&run.run, share], seconds));
        }
    }),
}];

/// Always the same shares, since rules book the change in each, and could not see one go.
fn device_seconds(run: &RunView) -> Vec<(&'static str, f64)> {
    let mut phases = Phases::default();
    run.ranks.iter().for_each(|rank| phases.add(&rank.seconds, rank.device_count.into()));
    let pause = |name| phases.pauses.get(name).copied().unwrap_or(0.0);
    let other_pauses = phases.pauses.iter().filter(|(name, _)| !["checkpoint", "eval"].contains(&name.as_ref()));

    let mut shares = training_shares(run).map(|(share, ratio)| (share, ratio * phases.train)).to_vec();
    shares.extend([
        ("warmup", phases.warmup),
        ("restart", phases.restart),
        ("checkpoint", pause("checkpoint")),
        ("eval", pause("eval")),
        ("other_pauses", other_pauses.fold(0.0, |sum, (_, seconds)| sum + seconds)),
    ]);
    let reported: f64 = shares.iter().map(|(_, seconds)| seconds).sum();
    shares.push(("silent", (run.held_device_seconds - reported).max(0.0)));
    shares
}

/// Shares of training time. Without an MFU all of it is `unpriced`: neither useful nor lost, as far as is known.
fn training_shares(run: &RunView) -> [(&'static str, f64); 7] {
    let figures = &run.total.figures;
    let [padding, recomputation, data_wait, throttling] = figures.breakdown.as_ref().map_or([0.0; 4], |it| {
        let losses = [it.padding, it.recomputation, it.data_wait, it.throttling];
        let training = it.model + it.remainder + losses.iter().sum::<f64>();
        losses.map(|loss| loss / training)
    });
    let (model, priced) = figures.mfu.map_or((0.0, 0.0), |mfu| (mfu, 1.0));
    [
        ("model", model),
        ("padding", padding),
        ("recomputation", recomputation),
        ("data_wait", data_wait),
        ("throttling", throttling),
        ("remainder", priced - model - padding - recomputation - data_wait - throttling),
        ("unpriced", 1.0 - priced),
    ]
}
