//! Why the device was idle, and how much of that is left when no profiler runs.
//!
//! The profiler slows the host's operators, and so widens the gaps between kernels. It does not slow a wait for data
//! or a pause. Those are therefore the first claims on the idle time of the untraced step, and launches the last.

use std::collections::BTreeMap;

use super::host::Host;
use super::operator_names::{CallKind, Role};
use super::spans::{Span, Spans, total};
use super::steps::Steps;
use super::work::Run;
use crate::finding::Cause;

/// A longer gap is not the time between two launches.
const PAUSE_SECONDS: f64 = 0.01;
/// Waits that follow each other this closely keep the host from ever getting ahead.
const CLOSE_WAITS_SECONDS: f64 = 0.02;
/// The most by which tracing is taken to slow the host. With shapes, 2.3 was measured.
const MAX_SLOWDOWN: f64 = 3.0;

/// Idle seconds of a traced step.
#[derive(Clone, Copy, Default)]
struct Claim {
    /// After the host has waited for the device, so that no queued work could hide them.
    certain: f64,
    /// As long without the profiler, but perhaps hidden.
    fixed: f64,
    /// Made longer by the profiler.
    stretched: f64,
}

#[derive(Default)]
pub struct Idle {
    claims: BTreeMap<Cause, Claim>,
    /// What must be left of the claims without the profiler.
    pub least_seconds: f64,
    /// Times a step that the host waits for the device, by the operator that made it.
    pub waits: Vec<(String, f64)>,
    pub allocations: f64,
    /// The longest pause of each kind, and the operator or annotation that it lay in.
    pub pauses: BTreeMap<Cause, (f64, Option<String>)>,
}

impl Idle {
    /// `runs` are all of the device's, and `window` is the time of `count` steps.
    pub fn explain(host: &Host, runs: &[Run], steps: &Steps, window: Span, count: f64) -> Idle {
        let calls = |kind| host.trace.calls.iter().filter(move |it| it.kind == kind && window.holds(it.span.start));
        let busy: Spans = runs.iter().map(Run::span).collect();
        let all_gaps = Spans::from_iter([window]).without(&busy);
        let mut gaps = all_gaps.without(&host.spans(Role::Profiler));
        let waits: Spans = calls(CallKind::Wait).map(|call| call.span).collect();
        let drained = until_next_launch(&waits, calls(CallKind::Launch).map(|call| call.span).collect(), window);
        let mut idle = Idle::default();
        let mut claim = |gaps: &mut Spans, cause: Cause, spans: &Spans, is_fixed: bool| {
            let (own, claim) = (gaps.shared(spans), idle.claims.entry(cause).or_default());
            let certain = if is_fixed { own.shared(&drained).seconds() } else { 0.0 };
            claim.certain += certain / count;
            *if is_fixed { &mut claim.fixed } else { &mut claim.stretched } +=
                (own.seconds() - certain).max(0.0) / count;
            *gaps = gaps.without(spans);
        };
        for (cause, spans) in [
            (Cause::GarbageCollection, host.spans(Role::Collector)),
            (Cause::Recompilation, host.spans(Role::Compiler)),
            (Cause::Allocator, calls(CallKind::Allocation).map(|call| call.span).collect()),
            (Cause::DataWait, host.spans(Role::Loader)),
            (Cause::Communication, host.spans(Role::HostCollective)),
        ] {
            claim(&mut gaps, cause, &spans, true);
        }
        let (optimizer, mut longest) = (host.spans(Role::Optimizer), BTreeMap::new());
        for (cause, pauses) in pauses(host, &gaps, steps, &optimizer) {
            // The first step after the profiler's start is distorted, so a pause that no later step has is not believed.
            let first = steps.spans.first().filter(|_| steps.spans.len() > 1);
            if first.is_some_and(|first| pauses.iter().all(|pause| pause.start < first.end)) {
                gaps = gaps.without(&pauses);
                continue;
            }
            longest.extend(pauses.iter().max_by(|a, b| a.seconds().total_cmp(&b.seconds())).map(|it| (cause, it)));
            claim(&mut gaps, cause, &pauses, true);
        }
        claim(&mut gaps, Cause::Synchronization, &drained, true);
        claim(&mut gaps, Cause::Optimizer, &optimizer, false);
        claim(&mut gaps, Cause::Synchronization, &waits.clone().bridged(CLOSE_WAITS_SECONDS), false);
        claim(&mut gaps, Cause::LaunchBound, &Spans::from_iter([window]), false);

        let [certain, fixed, stretched] = idle.tiers();
        // The host runs operators in the stretched gaps, and while the device is busy unless it waits for that.
        let in_operators = (stretched + (window.seconds() - all_gaps.seconds() - waits.seconds()) / count).max(0.0);
        idle.least_seconds = certain + (fixed + stretched - in_operators * (1.0 - 1.0 / MAX_SLOWDOWN)).max(0.0);
        idle.allocations = calls(CallKind::Allocation).count() as f64 / count;
        idle.pauses = longest.into_iter().map(|(cause, it)| (cause, (it.seconds(), around(host, it)))).collect();
        let mut waits = BTreeMap::<&str, f64>::new();
        for call in calls(CallKind::Wait) {
            let name = host.context(call).called.map_or("a call of synchronize", |place| host.name(place));
            *waits.entry(name).or_default() += 1.0 / count;
        }
        idle.waits = waits.into_iter().map(|(name, times)| (name.into(), times)).collect();
        idle.waits.sort_by(|a, b| b.1.total_cmp(&a.1));
        idle
    }

    fn tiers(&self) -> [f64; 3] {
        let sum = |tier: fn(&Claim) -> f64| total(self.claims.values().map(tier));
        [sum(|claim| claim.certain), sum(|claim| claim.fixed), sum(|claim| claim.stretched)]
    }

    /// A cause's part of `seconds` of idle time. What exceeds all claims is nobody's.
    pub fn part(&self, cause: Cause, mut seconds: f64) -> f64 {
        let Some(claim) = self.claims.get(&cause) else { return 0.0 };
        let granted = self.tiers().map(|claimed| {
            let granted = claimed.min(seconds);
            seconds -= granted;
            if granted > 0.0 { granted / claimed } else { 0.0 }
        });
        claim.certain * granted[0] + claim.fixed * granted[1] + claim.stretched * granted[2]
    }

    /// Those of a cause's idle seconds in the traced step that the profiler has not made longer.
    pub fn unstretched(&self, cause: Cause) -> f64 {
        self.claims.get(&cause).map_or(0.0, |claim| claim.certain + claim.fixed)
    }

    /// A cause's idle seconds in the traced step.
    pub fn traced(&self, cause: Cause) -> f64 {
        self.claims.get(&cause).map_or(0.0, |claim| claim.certain + claim.fixed + claim.stretched)
    }
}

/// From the start of each wait until the host has launched again.
fn until_next_launch(waits: &Spans, launches: Spans, window: Span) -> Spans {
    let next = |wait: Span| launches.within(Span { start: wait.end, end: window.end }).next();
    waits.iter().map(|wait| Span { start: wait.start, end: next(wait).map_or(window.end, |it| it.end) }).collect()
}

/// The long gaps, by the part of the step in which they lie.
fn pauses(host: &Host, gaps: &Spans, steps: &Steps, optimizer: &Spans) -> BTreeMap<Cause, Spans> {
    let backward = host.spans(Role::Backward);
    let in_operators: Spans =
        host.with_role(Role::Layer).map(|operator| operator.span).chain(backward.iter()).collect();
    let mut found = BTreeMap::<Cause, Vec<Span>>::new();
    for gap in gaps.iter().filter(|gap| gap.seconds() >= PAUSE_SECONDS) {
        let middle = (gap.start + gap.end) / 2.0;
        let step = steps.spans.get(steps.spans.partition_point(|step| step.end < middle));
        // The forward pass lasts from the step's first layer until its backward pass.
        let is_forward = step.is_some_and(|step| {
            let before = Span { start: step.start, end: middle };
            let next_backward = backward.within(Span { start: middle, end: step.end }).next();
            next_backward.is_some() && in_operators.within(before).next().is_some()
        });
        let cause = match () {
            () if optimizer.holds(middle) => Cause::Optimizer,
            () if backward.holds(middle) => Cause::Backward,
            () if is_forward => Cause::Forward,
            () => Cause::BetweenSteps,
        };
        found.entry(cause).or_default().push(gap);
    }
    found.into_iter().map(|(cause, gaps)| (cause, gaps.into_iter().collect())).collect()
}

/// The name of the shortest operator or annotation that covers most of a pause.
fn around(host: &Host, pause: Span) -> Option<String> {
    let operators = host.trace.operators.iter().filter(|operator| !matches!(host.role(operator), Role::Step(_)));
    let covering = operators.filter(|operator| operator.span.shared_seconds(pause) > pause.seconds() / 2.0);
    let innermost = covering.min_by(|a, b| a.span.seconds().total_cmp(&b.span.seconds()))?;
    Some(host.trace.operator_names.get(innermost.name).text.clone())
}
