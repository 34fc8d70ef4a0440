//! The sentences around a run's figures: its regressions, and what qualifies it.

use super::overview::{Cost, Incident, Notice, Tone};
use crate::finding::Finding;
use crate::ledger::{Assumptions, Reason, Regression, Stall, Unavailable};
use crate::text::{capitalised, grouped, percent, ranks_named, sentence};

/// The API has them all.
const FRAMES_SHOWN: usize = 8;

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

/// Where the ranks of a stall are, those with equal stacks together.
pub fn stacks(stall: &Stall) -> impl Iterator<Item = Notice> {
    stall.stacks.iter().map(|shared| {
        let frames = shared.stack.iter().flatten().take(FRAMES_SHOWN).map(|frame| format!("`{frame}`"));
        let text = if shared.stack.is_some() { frames.collect::<Vec<_>>().join(" ← ") } else { "No answer.".into() };
        let tone = if stall.ranks.contains(&shared.ranks[0]) { Tone::Bad } else { Tone::Plain };
        Notice::new(tone, capitalised(&ranks_named(&shared.ranks)), text)
    })
}

pub fn rewound(goodput: Option<f64>, effective: Option<f64>) -> Option<Notice> {
    let (all, kept) = goodput.zip(effective).map(|(all, kept)| (percent(all), percent(kept)))?;
    let text = format!("Goodput is {all}, and {kept} without the steps that a restart undid.");
    (all != kept).then(|| Notice::new(Tone::Note, "Effective goodput", text))
}

pub fn implausible() -> Notice {
    let text = "No device exceeds its peak. Check the model, the token count and its `token_scope`, and the peak.";
    Notice::new(Tone::Bad, "Implausible", text)
}

pub fn assumed(assumptions: &Assumptions) -> Option<Notice> {
    let explained = assumptions.iter().map(|assumption| assumption.explanation());
    (!assumptions.is_empty()).then(|| Notice::new(Tone::Note, "Assumed", explained.collect::<Vec<_>>().join(" ")))
}

pub fn cost(finding: &Finding) -> Cost {
    let Finding { kind, share, summary, advice } = finding.clone();
    Cost { title: kind.title().into(), share: percent(share), summary, advice }
}

/// `is_live` says whether the run goes on, and so may still recover.
pub fn incident(regression: &Regression, is_live: bool) -> Incident {
    let cause = regression.cause.title();
    Incident {
        title: regression.rank.map_or(cause.into(), |rank| format!("{cause}, rank {rank}")),
        summary: sentence(&regression.summary),
        outcome: match regression.ended_step {
            Some(step) if regression.accepted => format!("accepted at step {}", grouped(step)),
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
