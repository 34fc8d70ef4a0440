//! The overview of runs that a journal or a log recorded.

use super::figures::{Sums, steady_percent};
use super::notices;
use super::overview::{Cell, Entry, Notice, Overview, Sheet, Table, Tone};
use super::tables::Candidate;
use super::timeline::Timeline;
use crate::ledger::StepPart;
use crate::protocol::Measure;
use crate::report::{Detail, Run, State, setup, text};
use crate::text::sentence;
use crate::text::units::counted;

pub fn overview(runs: &[Run]) -> Overview {
    Overview { runs: runs.iter().map(entry).collect(), sheets: runs.iter().map(sheet).collect(), ..Overview::default() }
}

fn entry(run: &Run) -> Entry {
    let Notice { tone, title, .. } = verdict(run);
    Entry { run: run.run.to_string(), tone, mfu: run.figures.mfu.map(steady_percent), remark: title }
}

fn sheet(run: &Run) -> Sheet {
    let no_mfu = notices::no_mfu(&run.mfu_unavailable).text;
    let sums =
        Sums { tally: &run.tally, hardware: &run.hardware, ranks: run.ranks.len(), info: &run.info, no_mfu: &no_mfu };
    let notes = run.notes.iter().map(|note| Notice::new(Tone::Note, "Note", note));
    let stalls = run.stalls.iter().map(|stall| Notice::new(Tone::Warning, "Stall", sentence(&text::stall(stall))));
    let stalls = stalls.chain(run.stalls.last().into_iter().flat_map(notices::stacks));
    // The other facts have figures of their own.
    let facts =
        text::facts(run).into_iter().filter(|(name, _)| matches!(*name, "Cold start" | "Steady state" | "Energy"));
    let facts = facts.map(|(name, fact)| Notice::new(Tone::Plain, name, sentence(&fact)));
    let mut timeline = Timeline::default();
    run.windows.iter().for_each(|window| timeline.push(window));
    Sheet {
        run: run.run.to_string(),
        state: text::circumstances(run),
        simulated: run.info.simulated,
        setup: setup(&run.info, Detail::Full),
        verdict: verdict(run),
        notices: stalls
            .chain(notes)
            .chain(notices::rewound(run.figures.goodput, run.effective_goodput))
            .chain(notices::assumed(&run.assumptions))
            .chain(facts)
            .chain(super::profiled::notices(&run.profiles))
            .collect(),
        scopes: vec![sums.scope("Whole run", timeline.whole())],
        findings: run.findings.iter().map(notices::cost).collect(),
        regressions: run.regressions.iter().map(|regression| notices::incident(regression, false)).collect(),
        ranks: ranks(run),
    }
}

fn verdict(run: &Run) -> Notice {
    let work = format!("In {}.", counted(run.steps, "step"));
    if let Some(stall) = &run.stall {
        return Notice::new(Tone::Bad, "Stalled", sentence(&stall.summary));
    }
    match run.regressions.len() {
        _ if run.state == State::Lost => {
            let why = run.failure.as_ref().map_or(work, |failure| sentence(&failure.summary));
            Notice::new(Tone::Bad, "Ended without finishing", why)
        }
        _ if run.figures.mfu.is_none() => notices::no_mfu(&run.mfu_unavailable),
        _ if run.figures.is_implausible() => notices::implausible(),
        0 if !run.windows.iter().any(|window| window.expected_flops > 0.0) => {
            Notice::new(Tone::Plain, "No baseline", "The run has too few windows to look for regressions.")
        }
        0 if run.state == State::Open => Notice::new(Tone::Plain, "No regression so far", work),
        0 => Notice::new(Tone::Good, "No regression", work),
        count => Notice::new(Tone::Warning, counted(count as u64, "regression"), work),
    }
}

fn ranks(run: &Run) -> Table {
    let ranks = &run.ranks;
    let most_wait = ranks.iter().filter_map(|rank| rank.measured[Measure::DataWait]).fold(0.0, f64::max);
    let most_forward = ranks.iter().filter_map(|rank| rank.measured[Measure::Forward]).fold(0.0, f64::max);
    let stalling = run.stalls.iter().flat_map(|stall| stall.ranks.iter().copied());
    let failed = run.failure.as_ref().and_then(|failure| failure.rank);
    let blamed: Vec<_> = run.regressions.iter().filter_map(|it| it.rank).chain(stalling).chain(failed).collect();
    let has_stages = ranks.iter().any(|rank| rank.stage > 0);
    let rows = ranks.iter().map(|rank| {
        let wait = Cell::seconds(rank.measured[Measure::DataWait], most_wait);
        let forward = Cell::seconds(rank.measured[Measure::Forward], most_forward);
        Candidate {
            is_blamed: blamed.contains(&rank.rank),
            tone: if blamed.contains(&rank.rank) { Tone::Warning } else { Tone::Plain },
            oddness: wait.bar.unwrap_or(0.0) + forward.bar.unwrap_or(0.0),
            cells: [
                Cell::of(rank.rank.to_string()),
                Cell::of(rank.host.clone()),
                Cell::of(has_stages.then(|| rank.stage.to_string())),
                Cell::of(rank.mfu.map(steady_percent)),
                wait,
                forward,
                Cell::part(rank.step_parts, StepPart::Optimizer),
                Cell::part(rank.step_parts, StepPart::BetweenSteps),
            ],
        }
    });
    let header = ["Rank", "Host", "Stage", "MFU", "Data wait", "Forward passes", "Optimizer", "Between steps"];
    Table::of("over the whole run".into(), header, rows.collect())
}
