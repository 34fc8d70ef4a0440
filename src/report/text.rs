//! A run, for a terminal.

use super::run::{Run, State};
use super::setup::{Detail, setup};
use crate::finding::Finding;
use crate::ledger::{Breakdown, RunView, Stall, StepParts};
use crate::text::units::{counted, date, duration, memory, significant};
use crate::text::{Printable, grouped, percent, scaled};

/// The length of a bar of 100%.
const BAR_CELLS: f64 = 40.0;
const REGRESSIONS_LISTED: usize = 20;

/// A run's closing summary. It ends with a newline.
pub fn summary(view: &RunView) -> String {
    Run::of_view(view).as_ref().map(describe).unwrap_or_default()
}

/// All that a report says of a run. It ends with a newline.
pub fn describe(run: &Run) -> String {
    let facts = facts(run).into_iter().map(|(name, value)| format!("  {name:<14}{value}"));
    let sections = [
        vec![format!("{}: {}", run.run, circumstances(run)), setup(&run.info, Detail::Brief).join(", ")],
        facts.collect(),
        run.figures.breakdown.as_ref().map(breakdown).unwrap_or_default(),
        step_parts(run),
        findings(run),
        regressions(run),
        stalls(run),
        super::profiled::section(&run.profiles),
        notes(run),
    ];
    let printed = sections.iter().map(|lines| {
        lines.iter().filter(|line| !line.is_empty()).map(|line| format!("{}\n", Printable(line))).collect::<String>()
    });
    printed.filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

/// How it ended, where and when.
pub fn circumstances(run: &Run) -> String {
    let state = match run.state {
        State::Finished => "finished",
        State::Lost => "ended without finishing",
        State::Open => "not ended",
    };
    let nodes = if run.nodes > 1 { format!(" on {} nodes", run.nodes) } else { String::new() };
    let started = run.started.and_then(date).map(|date| format!("started {date}"));
    list([Some(state.into()), Some(counted(run.devices, "device") + &nodes), started])
}

/// Each known figure, with its name.
pub fn facts(run: &Run) -> Vec<(&'static str, String)> {
    let (figures, hardware) = (&run.figures, &run.hardware);
    let redone = (run.redone_steps > 0).then(|| format!("{} of them done before", grouped(run.redone_steps)));
    let tokens = (run.tokens > 0.0).then(|| counted(run.tokens.round() as u64, "token"));
    let facts = [
        ("First failure", list([run.failure.as_ref().map(|failure| failure.summary.clone())])),
        ("MFU", mfu(run)),
        ("Per device", {
            let tokens = figures.tokens_per_second_per_device.map(|rate| format!("{} tokens/s", significant(rate)));
            let samples = figures.samples_per_second_per_device.map(|rate| format!("{} samples/s", significant(rate)));
            list([tokens, samples, figures.flops_per_second_per_device.map(|rate| scaled(rate, "FLOP/s"))])
        }),
        ("Work", list([Some(counted(run.steps, "step")), redone, tokens, per_step(figures.step_seconds)])),
        ("Time", time(run)),
        ("Cold start", cold_start(run)),
        ("Steady state", steady_state(run)),
        (
            "Overhead",
            list([figures
                .client_overhead
                .map(|share| format!("{} of training time in mfud's client", percent(share)))]),
        ),
        ("Peak memory", list([hardware.peak_memory_bytes.map(memory)])),
        ("Energy", {
            let per_token = hardware.joules_per_token.map(|joules| format!("{} J a token", significant(joules)));
            list([hardware.joules.map(|joules| format!("{} kWh in training", significant(joules / 3.6e6))), per_token])
        }),
    ];
    facts.into_iter().filter(|(_, value)| !value.is_empty()).collect()
}

fn mfu(run: &Run) -> String {
    let figures = &run.figures;
    let Some(mfu) = figures.mfu.map(percent) else {
        let reasons: Vec<_> = run.mfu_unavailable.iter().map(|why| why.detail.as_str()).collect();
        return format!("unknown: {}", reasons.join("; "));
    };
    let other = |name: &str, value: Option<f64>| {
        value.map(percent).filter(|value| *value != mfu).map(|value| format!("{name} {value}"))
    };
    let others = list([
        other("with full attention", figures.mfu_full_attention),
        other("of the bf16 peak", figures.mfu_bf16),
        other("HFU", figures.hfu),
        run.hardware.ofu.map(|ofu| format!("OFU {}", percent(ofu))),
    ]);
    if others.is_empty() { mfu } else { format!("{mfu} ({others})") }
}

fn time(run: &Run) -> String {
    if let Some(why) = run.figures.goodput_unavailable {
        return format!("{} logged; goodput unknown: {}", duration(run.seconds.sum()), why.detail());
    }
    let Some(goodput) = run.figures.goodput else { return String::new() };
    let kept = run.effective_goodput.map(percent).filter(|kept| *kept != percent(goodput));
    let kept = kept.map(|kept| format!(", {kept} in steps that were kept (effective goodput)")).unwrap_or_default();
    format!("{}, {} of it training (goodput){kept}", duration(run.seconds.sum()), percent(goodput))
}

fn cold_start(run: &Run) -> String {
    let cold = &run.cold_start;
    let warmup = (cold.warmup_seconds > 0.0).then(|| format!("{} of warm-up", duration(cold.warmup_seconds)));
    let first = (cold.windows > 0).then(|| {
        let windows = if cold.windows == 1 { "the first window" } else { "the first windows after each start" };
        format!(
            "{} in {windows}",
            list([cold.mfu.map(|mfu| format!("MFU {}", percent(mfu))), per_step(cold.step_seconds)])
        )
    });
    [warmup, first].into_iter().flatten().collect::<Vec<_>>().join("; then ")
}

fn steady_state(run: &Run) -> String {
    let steady = &run.steady_state;
    let margin = steady.mfu_margin.map(|margin| format!(" ± {:.2}", 100.0 * margin)).unwrap_or_default();
    let mfu = steady.mfu.map(|mfu| format!("MFU {}{margin}", percent(mfu)));
    let Some(pace) = per_step(steady.step_seconds) else { return String::new() };
    format!("{} over {}", list([mfu, Some(pace)]), counted(steady.windows as u64, "window"))
}

fn per_step(seconds: Option<f64>) -> Option<String> {
    seconds.map(|seconds| format!("{} a step", duration(seconds)))
}

fn breakdown(breakdown: &Breakdown) -> Vec<String> {
    bars("Where the peak went", breakdown.shares().map(|(kind, pause, share)| (kind.name(pause), share)))
}

fn step_parts(run: &Run) -> Vec<String> {
    let parts = run.figures.step_parts.iter().flat_map(StepParts::iter);
    bars("Where the step went", parts.map(|(part, share)| (part.name(), share)))
}

fn bars(title: &str, shares: impl Iterator<Item = (String, f64)>) -> Vec<String> {
    let lines = shares.filter(|(_, share)| *share != 0.0).map(|(name, share)| {
        let bar = "█".repeat((share.min(1.0) * BAR_CELLS).round() as usize);
        format!("  {name:<20}{:>6.1}%  {bar}", 100.0 * share).trim_end().to_owned()
    });
    titled(title, lines)
}

fn findings(run: &Run) -> Vec<String> {
    let lines = |it: &Finding| {
        [
            format!("  {:>5.1}%  {}: {}", 100.0 * it.share, it.kind.title(), it.summary),
            format!("{:10}{}", "", it.advice),
        ]
    };
    titled("Findings", run.findings.iter().flat_map(lines))
}

/// Nothing, if there are no lines.
fn titled(title: &str, lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut lines = lines.peekable();
    lines.peek().map(|_| title.into()).into_iter().chain(lines).collect()
}

fn regressions(run: &Run) -> Vec<String> {
    let listed = run.regressions.iter().take(REGRESSIONS_LISTED).map(|regression| {
        let how = if regression.accepted { "accepted at" } else { "until" };
        let end = regression.ended_step.map_or("not recovered".into(), |step| format!("{how} step {}", grouped(step)));
        format!("  {} ({}, {end})", regression.summary, <&str>::from(regression.cause))
    });
    let more = run.regressions.len().checked_sub(REGRESSIONS_LISTED).filter(|more| *more > 0);
    let more = more.map(|more| format!("  and {more} more, which --json lists"));
    titled("Regressions", listed.chain(more))
}

fn stalls(run: &Run) -> Vec<String> {
    titled("Stalls", run.stalls.iter().map(|it| format!("  {}", stall(it))))
}

/// When it was, for how long, and whose fault.
pub fn stall(stall: &Stall) -> String {
    format!("{} after step {}: {}", duration(stall.seconds), grouped(stall.step.unwrap_or(0)), stall.summary)
}

/// What qualifies the figures.
pub fn notes(run: &Run) -> Vec<String> {
    let assumed = run.assumptions.iter().map(|assumption| assumption.clause()).collect::<Vec<_>>().join("; ");
    run.notes.iter().cloned().chain((!assumed.is_empty()).then(|| format!("Assumed: {assumed}."))).collect()
}

fn list(items: impl IntoIterator<Item = Option<String>>) -> String {
    items.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
