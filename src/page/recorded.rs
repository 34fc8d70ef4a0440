//! The overview of runs that a journal or a log recorded.

use super::figures::{Sums, steady_percent};
use super::notices::{self, sentence};
use super::overview::{Cell, Entry, Notice, Overview, Series, Sheet, Table, Tone};
use super::tables::Candidate;
use super::timeline::{Stretch, Timeline};
use crate::report::{Row, Run, text};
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
    Sheet {
        run: run.run.to_string(),
        state: text::circumstances(run),
        simulated: run.info.simulated,
        setup: notices::setup(&run.info),
        verdict: verdict(run),
        notices: notes.chain(notices::assumed(&run.assumptions)).chain(facts).collect(),
        scopes: vec![sums.scope("Whole run", series(&run.windows))],
        regressions: run.regressions.iter().map(|regression| notices::incident(regression, false)).collect(),
        ranks: ranks(run),
    }
}

fn verdict(run: &Run) -> Notice {
    let work = format!("In {}.", counted(run.steps, "step"));
    match run.regressions.len() {
        _ if run.figures.mfu.is_none() => notices::no_mfu(&run.mfu_unavailable),
        _ if run.figures.is_implausible() => notices::implausible(),
        0 if !run.windows.iter().any(|row| row.expected_flops > 0.0) => {
            Notice::new(Tone::Plain, "No baseline", "The run has too few windows to look for regressions.")
        }
        0 => Notice::new(Tone::Good, "No regression", work),
        count => Notice::new(Tone::Warning, counted(count as u64, "regression"), work),
    }
}

fn series(windows: &[Row]) -> Series {
    let mut timeline = Timeline::default();
    for row in windows {
        let ranks = f64::from(row.ranks.max(1));
        timeline.push(Stretch {
            step: row.step,
            time: Some(row.time).filter(|time| time.is_finite()),
            seconds: row.step_seconds.top / ranks,
            paused: row.paused / ranks,
            pause: row.pause.clone(),
            model_flops: row.mfu.top,
            peak_flops: row.mfu.bottom,
            tokens: row.throughput.top,
            device_seconds: row.throughput.bottom,
            baseline: Some(row.expected_flops / row.mfu.bottom).filter(|baseline| baseline.is_finite()),
        });
    }
    timeline.whole()
}

fn ranks(run: &Run) -> Table {
    let ranks = &run.ranks;
    let most_wait = ranks.iter().filter_map(|rank| rank.data_wait_seconds).fold(0.0, f64::max);
    let most_forward = ranks.iter().filter_map(|rank| rank.forward_seconds).fold(0.0, f64::max);
    let has_stages = ranks.iter().any(|rank| rank.stage > 0);
    let rows = ranks.iter().map(|rank| {
        let wait = Cell::seconds(rank.data_wait_seconds, most_wait);
        let forward = Cell::seconds(rank.forward_seconds, most_forward);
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
