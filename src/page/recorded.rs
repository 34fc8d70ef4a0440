//! The overview of runs that a journal or a log recorded.

use super::figures::{Sums, steady_percent};
use super::notices::{self, sentence};
use super::overview::{Cell, Entry, Notice, Overview, Sheet, Table, Tone};
use super::tables::Candidate;
use super::timeline::Timeline;
use crate::protocol::Measure;
use crate::report::{Detail, Run, setup, text};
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
        notices: notes.chain(notices::assumed(&run.assumptions)).chain(facts).collect(),
        scopes: vec![sums.scope("Whole run", timeline.whole())],
        regressions: run.regressions.iter().map(|regression| notices::incident(regression, false)).collect(),
        ranks: ranks(run),
    }
}

fn verdict(run: &Run) -> Notice {
    let work = format!("In {}.", counted(run.steps, "step"));
    match run.regressions.len() {
        _ if run.figures.mfu.is_none() => notices::no_mfu(&run.mfu_unavailable),
        _ if run.figures.is_implausible() => notices::implausible(),
        0 if !run.windows.iter().any(|window| window.expected_flops > 0.0) => {
            Notice::new(Tone::Plain, "No baseline", "The run has too few windows to look for regressions.")
        }
        0 => Notice::new(Tone::Good, "No regression", work),
        count => Notice::new(Tone::Warning, counted(count as u64, "regression"), work),
    }
}

fn ranks(run: &Run) -> Table {
    let ranks = &run.ranks;
    let most_wait = ranks.iter().filter_map(|rank| rank.measured[Measure::DataWait]).fold(0.0, f64::max);
    let most_forward = ranks.iter().filter_map(|rank| rank.measured[Measure::Forward]).fold(0.0, f64::max);
    let has_stages = ranks.iter().any(|rank| rank.stage > 0);
    let rows = ranks.iter().map(|rank| {
        let wait = Cell::seconds(rank.measured[Measure::DataWait], most_wait);
        let forward = Cell::seconds(rank.measured[Measure::Forward], most_forward);
        Candidate {
            tone: Tone::Plain,
            oddness: wait.bar.unwrap_or(0.0) + forward.bar.unwrap_or(0.0),
            cells: [
                Cell::of(rank.rank.to_string()),
                Cell::of(rank.host.clone()),
                Cell::of(has_stages.then(|| rank.stage.to_string())),
                Cell::of(rank.mfu.map(steady_percent)),
                wait,
                forward,
            ],
        }
    });
    let header = ["Rank", "Host", "Stage", "MFU", "Data wait", "Forward passes"];
    Table::of("over the whole run".into(), header, rows.collect())
}
