//! What `mfud profile` found in a live run, in words that the page and the reports share.

use crate::ledger::{Profiled, is_slower};
use crate::text::units::duration;
use crate::text::{grouped, percent, ranks_named};

/// Such as `steps 41 to 43 of ranks 0 and 1`.
pub fn subject(first_step: u64, steps: u64, ranks: &[u32]) -> String {
    let (first, last) = (grouped(first_step), grouped(first_step.saturating_add(steps.saturating_sub(1))));
    let steps = if steps > 1 { format!("steps {first} to {last}") } else { format!("step {first}") };
    format!("{steps} of {}", ranks_named(ranks))
}

/// A sentence, if the run has been slower since the trace.
pub fn slowdown(before: f64, after: Option<f64>) -> Option<String> {
    let after = after.filter(|&after| is_slower(before, after))?;
    let (more, after, before) = (percent(after / before - 1.0), duration(after), duration(before));
    Some(format!("The run was {more} slower just after the trace: {after} a step, and {before} before."))
}

/// A section of a report for each profile.
pub fn section(profiles: &[Profiled]) -> Vec<String> {
    let lines = |it: &Profiled| {
        let findings = it.verdict.findings.iter().map(|finding| format!("{} {}", finding.summary, finding.advice));
        let kept = format!("The traces were kept in {}.", it.verdict.folder);
        let slowdown = slowdown(it.step_seconds, it.step_seconds_after);
        let body = [it.verdict.summary.clone()].into_iter().chain(findings).chain(slowdown).chain([kept]);
        let title = format!("Profile of {}", subject(it.first_step, it.steps, &it.ranks));
        [title].into_iter().chain(body.map(|line| format!("  {line}"))).collect::<Vec<_>>()
    };
    profiles.iter().flat_map(lines).collect()
}
