//! The overview of a running daemon.

use super::figures::{Sums, steady_percent};
use super::notices;
use super::overview::{Entry, Notice, Overview, Scope, Sheet, Tone};
use super::tables;
use super::timelines::Timelines;
use crate::hub::Status;
use crate::ledger::{HardwareFigures, RankState, RunView, Tally};
use crate::report::{Detail, setup};
use crate::text::units::counted;
use crate::text::{grouped, percent, ranks_named, sentence};

/// A window under this share of the baseline is not called usual, even before it counts as a regression.
const CLEARLY_SLOW: f64 = 0.9;

/// With the sheet of the run `chosen`, if it is here. Where none is chosen, with that of the first that goes on.
pub fn overview(status: &Status, chosen: Option<&str>, timelines: &Timelines) -> Overview {
    let shown = status
        .runs
        .iter()
        .filter(|view| chosen.is_none_or(|name| *name == *view.run))
        .min_by_key(|view| view.ended.is_some());
    Overview {
        runs: status.runs.iter().map(entry).collect(),
        sheets: shown.map(|view| sheet(view, timelines)).into_iter().collect(),
        devices: tables::devices(&status.hardware.devices),
        notices: troubles(status),
    }
}

fn entry(view: &RunView) -> Entry {
    let Notice { tone, title, .. } = verdict(view);
    let mfu = if view.ended.is_some() { view.total.figures.mfu } else { view.mfu };
    Entry { run: view.run.to_string(), tone, mfu: mfu.map(steady_percent), remark: title }
}

fn sheet(view: &RunView, timelines: &Timelines) -> Sheet {
    let step = view.ranks.iter().filter_map(|rank| rank.step).max();
    let at = step.map(|step| format!(" at step {}", grouped(step))).unwrap_or_default();
    Sheet {
        run: view.run.to_string(),
        state: format!("{}{at}", state(view)),
        simulated: view.info.simulated,
        setup: setup(&view.info, Detail::Full),
        verdict: verdict(view),
        notices: (view.stall.iter().flat_map(notices::stacks))
            .chain(doubts(view))
            .chain(super::profiled::notices(&view.profiles))
            .collect(),
        scopes: scopes(view, timelines),
        findings: view.findings.iter().map(notices::cost).collect(),
        regressions: view.regressions.iter().map(|it| notices::incident(it, view.ended.is_none())).collect(),
        ranks: tables::ranks(view),
    }
}

fn scopes(view: &RunView, timelines: &Timelines) -> Vec<Scope> {
    let (recent, all) = timelines.series(&view.run);
    let no_mfu = notices::no_mfu(&view.mfu_unavailable).text;
    let sums = |tally, hardware, ranks| Sums { tally, hardware, ranks, info: &view.info, no_mfu: &no_mfu };
    let nothing = (Tally::default(), HardwareFigures::default());
    let last = match &view.window {
        Some(window) => sums(&window.tally, &window.hardware, window.ranks.len()),
        None => sums(&nothing.0, &nothing.1, 0),
    };
    let whole = sums(&view.total.tally, &view.total.hardware, view.ranks.len());
    let span = view.since_step.map_or("Whole run".into(), |step| format!("Since step {}", grouped(step)));
    let mut scopes = vec![last.scope("Last window", recent), whole.scope(&span, all)];
    if view.ended.is_some() {
        scopes.reverse();
    }
    scopes
}

fn ranks_that_are(view: &RunView, state: RankState) -> Vec<u32> {
    view.ranks.iter().filter(|rank| rank.state == state).map(|rank| rank.rank).collect()
}

fn state(view: &RunView) -> &'static str {
    let states = [RankState::Stalled, RankState::Training, RankState::Paused, RankState::Lost];
    let found = states.into_iter().find(|&state| view.ranks.iter().any(|rank| rank.state == state));
    found.unwrap_or(RankState::Finished).into()
}

fn verdict(view: &RunView) -> Notice {
    let mfu = if view.ended.is_some() { view.total.figures.mfu } else { view.mfu };
    let lost = ranks_that_are(view, RankState::Lost);
    let regressions = counted(view.regressions_total.values().sum(), "regression");
    if !lost.is_empty() {
        let title = if view.ended.is_some() { "Ended without finishing" } else { "A rank is lost" };
        let said = view.failure.as_ref().filter(|it| it.has_a_cause());
        let why =
            said.map_or_else(|| format!("{} disconnected in mid-run", ranks_named(&lost)), |it| it.summary.clone());
        return Notice::new(Tone::Bad, title, sentence(&why));
    }
    match (mfu, view.regression(), view.mfu_baseline) {
        (Some(mfu), ..) if mfu > 1.0 => notices::implausible(),
        (.., None) if view.ended.is_some() => {
            Notice::new(Tone::Plain, "Finished", "It had no baseline of MFU, so no regression was looked for.")
        }
        _ if view.ended.is_some() => Notice::new(Tone::Plain, "Finished", format!("It had {regressions}.")),
        (None, ..) => notices::no_mfu(&view.mfu_unavailable),
        (_, Some(regression), _) => {
            let incident = notices::incident(regression, true);
            Notice::new(Tone::Warning, incident.title, incident.summary)
        }
        (Some(mfu), None, Some(usual)) if mfu < CLEARLY_SLOW * usual => {
            let text =
                format!("The baseline is {}. It takes several slow windows to make a regression.", percent(usual));
            Notice::new(Tone::Note, "A slow window", text)
        }
        (_, None, Some(usual)) => {
            Notice::new(Tone::Good, "Running as usual", format!("The baseline is {}.", percent(usual)))
        }
        (_, None, None) => Notice::new(Tone::Note, "Learning the baseline", "Regressions are caught once it is known."),
    }
}

/// What a reader should know before trusting the figures.
fn doubts(view: &RunView) -> Vec<Notice> {
    let window = view.window.as_deref();
    let warning = |title, text: String| Notice::new(Tone::Warning, title, sentence(&text));
    let missing = window.map(|window| &window.missing_ranks).filter(|missing| !missing.is_empty());
    let sharing: Vec<_> = view.ranks.iter().filter(|rank| rank.shares_device).map(|rank| rank.rank).collect();
    let (here, all) = (view.ranks.len(), view.info.world_size);
    let (uncounted, defaults) = (&view.info.uncounted, &view.info.config_defaults);
    let doubts = [
        // Where the run goes on, the verdict says this.
        (view.ended.is_some() && view.total.figures.mfu.is_none()).then(|| notices::no_mfu(&view.mfu_unavailable)),
        window.filter(|window| window.mfu_exceeds_ofu == Some(true)).map(|_| {
            warning("MFU exceeds OFU", "the hardware counted less work than this, so the FLOP count is suspect".into())
        }),
        missing.map(|ranks| warning("Incomplete", format!("the last window closed without {}", ranks_named(ranks)))),
        (!sharing.is_empty()).then(|| {
            warning("Shared device", format!("{} must share a device's peak with others", ranks_named(&sharing)))
        }),
        view.info.check_in_words().map(|text| Notice::new(Tone::Note, "FLOPs", text)),
        (!uncounted.is_empty()).then(|| warning("Not counted", uncounted.join("; "))),
        (!defaults.is_empty()).then(|| Notice::new(Tone::Note, "Not in the config", sentence(&defaults.join("; ")))),
        notices::assumed(&view.assumptions),
        notices::rewound(view.total.figures.goodput, view.effective_goodput),
        view.since_step.map(|step| {
            let text = format!(
                "This daemon has followed the run since step {}. `mfud report` on its journal has the rest.",
                grouped(step)
            );
            Notice::new(Tone::Note, "Joined late", text)
        }),
        (here < all as usize).then(|| {
            Notice::new(Tone::Note, "This node only", format!("These figures cover {here} of the job's {all} ranks."))
        }),
    ];
    doubts.into_iter().flatten().collect()
}

/// What is wrong with the daemon's sources and sinks.
fn troubles(status: &Status) -> Vec<Notice> {
    let health = &status.health;
    let samplers = status.hardware.sources.iter().filter(|source| !source.is_absent());
    let samplers = samplers.filter_map(|source| Some((source.source.into(), source.problem.as_ref()?.to_string())));
    let sources = health.sources.iter().filter(|(_, up)| !**up).map(|(name, _)| (*name, "it cannot be read".into()));
    let sinks = health.sinks.iter().filter(|(_, sink)| sink.up == Some(false));
    let sinks = sinks.map(|(name, _)| (*name, "the latest export failed, and the daemon's log says why".into()));
    let refused = Some(health.rejected.values().sum()).filter(|&lines| lines > 0);
    let refused =
        refused.map(|lines| ("Refused", format!("{} so far; the daemon's log says why", counted(lines, "message"))));
    let all = samplers.chain(sources).chain(sinks).chain(refused);
    all.map(|(title, text): (_, String)| Notice::new(Tone::Warning, title, text + ".")).collect()
}
