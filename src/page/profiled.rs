//! The latest `mfud profile` of a run, as notices.

use super::overview::{Notice, Tone};
use crate::ledger::Profiled;
use crate::report::profiled::{slowdown, subject};
use crate::text::capitalised;

pub fn notices(profiles: &[Profiled]) -> Vec<Notice> {
    let Some(Profiled { first_step, steps, ranks, step_seconds, step_seconds_after, verdict, .. }) = profiles.last()
    else {
        return Vec::new();
    };
    let subject = capitalised(&subject(*first_step, *steps, ranks));
    let text = format!("{subject}, kept in `{}`. {}", verdict.folder, verdict.summary);
    let findings = verdict.findings.iter();
    let findings = findings.map(|it| {
        Notice::new(Tone::Note, format!("{}, in the trace", it.kind.title()), format!("{} {}", it.summary, it.advice))
    });
    let slowdown = slowdown(*step_seconds, *step_seconds_after);
    let slowdown = slowdown.map(|text| Notice::new(Tone::Warning, "Slower after the trace", text));
    [Notice::new(Tone::Plain, "Profile", text)].into_iter().chain(findings).chain(slowdown).collect()
}
