//! The sentences around a run's figures: its regressions, and what qualifies it.

use super::overview::{Incident, Notice, Tone};
use crate::ledger::{Assumptions, Reason, Regression, Unavailable};
use crate::text::grouped;

pub fn no_mfu(reasons: &[Unavailable]) -> Notice {
    let (tone, title) = match reasons.first().map(|why| why.reason) {
        Some(Reason::Warmup) | None => (Tone::Note, "Warming up"),
        Some(Reason::Stalled) => (Tone::Bad, "Stalled"),
        Some(Reason::NoModel) => (Tone::Warning, "No model was given"),
        Some(Reason::UnknownModel) => (Tone::Warning, "The model is unknown"),
        Some(Reason::NoSeqLen) => (Tone::Warning, "No sequence length was given"),
        Some(Reason::NoTokens) => (Tone::Warning, "No tokens are reported"),
        Some(Reason::UnknownDevice | Reason::UnknownPrecision) => (Tone::Warning, "The peak is unknown"),
    };
    Notice::new(tone, title, reasons.iter().map(|why| sentence(&why.detail)).collect::<Vec<_>>().join(" "))
}

pub fn implausible() -> Notice {
    let text = "No device exceeds its peak. Check the model, the token count and its `token_scope`, and the peak.";
    Notice::new(Tone::Bad, "Implausible", text)
}

pub fn assumed(assumptions: &Assumptions) -> Option<Notice> {
    let explained = assumptions.iter().map(|assumption| assumption.explanation());
    (!assumptions.is_empty()).then(|| Notice::new(Tone::Note, "Assumed", explained.collect::<Vec<_>>().join(" ")))
}

/// `is_live` says whether the run goes on, and so may still recover.
pub fn incident(regression: &Regression, is_live: bool) -> Incident {
    let cause = regression.cause.title();
    Incident {
        title: regression.rank.map_or(cause.into(), |rank| format!("{cause}, rank {rank}")),
        summary: sentence(&regression.summary),
        outcome: match regression.ended_step {
            Some(step) => format!("until step {}", grouped(step)),
            None if is_live => "going on".into(),
            None => "not recovered".into(),
        },
        open: is_live && regression.ended_step.is_none(),
        step: regression.step,
        time: Some(regression.time).filter(|time| time.is_finite()),
        ended_step: regression.ended_step,
        slow_below: regression.baseline.midpoint(regression.mfu),
    }
}

/// A clause, with a capital letter and a full stop.
pub fn sentence(clause: &str) -> String {
    capitalised(clause.trim_end_matches('.')) + "."
}

pub fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}
