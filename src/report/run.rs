//! A whole run, summed over its nodes and daemons. As JSON, these are the runs of `mfud report`.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use super::endings;
use super::estimate::Estimate;
use super::job::Job;
use super::part::{Part, PartHistory};
use super::windows::{self, WindowSums};
use crate::finding::Finding;
use crate::ledger::{
    Assumptions, Figures, FirstFailure, Fraction, HardwareFigures, HardwareTally, Phases, RankState, RankStretch,
    RankView, Regression, RunInfo, RunView, Stall, StepParts, Tally, Unavailable, effective_goodput, findings,
};
use crate::protocol::Measured;
use crate::text::units::duration;
use crate::text::{grouped, percent};

const GAPS_NAMED: usize = 5;

#[derive(Debug, Serialize)]
pub struct Run {
    pub run: Arc<str>,
    pub state: State,
    pub failure: Option<FirstFailure>,
    /// In seconds since 1970. A log has no clock.
    pub started: Option<f64>,
    pub ended: Option<f64>,
    pub nodes: usize,
    pub devices: u64,
    #[serde(flatten)]
    pub info: RunInfo,
    pub steps: u64,
    pub redone_steps: u64,
    pub tokens: f64,
    pub samples: Option<f64>,
    pub model_flops: Option<f64>,
    pub peak_flops: Option<f64>,
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(flatten)]
    pub hardware: HardwareFigures,
    pub effective_goodput: Option<f64>,
    pub mfu_unavailable: Vec<Unavailable>,
    pub assumptions: Assumptions,
    /// The mean over ranks.
    pub seconds: Phases,
    pub cold_start: ColdStart,
    pub steady_state: SteadyState,
    pub findings: Vec<Finding>,
    pub regressions: Vec<Regression>,
    /// The one that is going on where the input ends. It is also the last of `stalls`.
    pub stall: Option<Stall>,
    pub stalls: Vec<Stall>,
    pub profiles: Vec<crate::ledger::Profiled>,
    pub notes: Vec<String>,
    pub ranks: Vec<Rank>,
    pub windows: Vec<WindowSums>,
    #[serde(skip)]
    pub tally: Tally,
    #[serde(skip)]
    pub config: BTreeMap<String, Value>,
    /// Padding included, so that it tells the size of the batch.
    #[serde(skip)]
    pub slots_per_step_per_device: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Finished,
    /// A rank went without `bye`.
    Lost,
    /// A rank was connected where the input ends.
    Open,
}

/// Warm-up, and the first window after it, over all of the run's starts.
#[derive(Debug, Serialize)]
pub struct ColdStart {
    pub warmup_seconds: f64,
    pub windows: usize,
    pub mfu: Option<f64>,
    pub step_seconds: Option<f64>,
}

/// All the other windows. A margin is half the width of a 95% confidence interval.
#[derive(Debug, Serialize)]
pub struct SteadyState {
    pub windows: usize,
    pub mfu: Option<f64>,
    pub mfu_margin: Option<f64>,
    pub tokens_per_second_per_device: Option<f64>,
    pub tokens_per_second_per_device_margin: Option<f64>,
    pub step_seconds: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct Rank {
    pub rank: u32,
    pub host: Option<String>,
    pub stage: u32,
    pub tokens: f64,
    pub mfu: Option<f64>,
    #[serde(flatten, serialize_with = "Measured::by_public_keys")]
    pub measured: Measured,
    pub step_parts: Option<StepParts>,
    #[serde(skip)]
    tally: Box<Tally>,
    #[serde(skip)]
    has_accelerator: bool,
}

/// One rank's views, the earliest first, each with its part.
type RankViews<'a> = Vec<(&'a RankView, &'a Part)>;

impl Run {
    /// A run as a live ledger shows it, which is without its windows.
    pub fn of_view(view: &RunView) -> Option<Run> {
        let history = PartHistory { regressions: view.regressions.clone(), ..PartHistory::default() };
        Run::of(Job { nodes: vec![vec![Part { view: view.clone(), origin: None, until: 0.0, history }]] })
    }

    pub(super) fn of(mut job: Job) -> Option<Run> {
        let mut notes = unrecorded(&job);
        let mut windows = windows::merge(job.nodes.iter_mut().map(|node| drain(node, |it| &mut it.windows)).collect());
        let regressions = job.nodes.iter_mut().map(|node| drain(node, |it| &mut it.regressions)).collect();
        let mut regressions = super::regressions::merge(regressions);

        let (mut tally, mut hardware) = (Tally::default(), HardwareTally::default());
        let mut ranks: BTreeMap<u32, RankViews> = BTreeMap::new();
        let mut parts: Vec<_> = job.parts().collect();
        parts.sort_by(|a, b| a.history.since.total_cmp(&b.history.since));
        for &part in &parts {
            tally.add(&part.view.total.tally);
            hardware.add(&part.view.total.hardware_tally);
            part.view.ranks.iter().for_each(|rank| ranks.entry(rank.rank).or_default().push((rank, part)));
        }
        // The latest start describes the run, unless it is a pipeline stage that has no cost.
        let latest = parts.iter().max_by_key(|part| !part.view.info.flops_source.is_empty())?;
        let info = latest.view.info.clone();
        let current = ranks.range(..info.world_size).filter_map(|(_, views)| {
            views.iter().map(|(rank, _)| *rank).rfind(|rank| rank.state != RankState::Retired)
        });
        let current: Vec<_> = current.collect();
        let lives = || ranks.values().map(|views| views.iter().map(|(rank, _)| *rank).collect::<Vec<_>>());
        let steps = lives().map(|views| views.iter().map(|rank| rank.steps).fold(0, u64::saturating_add)).max();
        let discarded = lives().map(|views| endings::discarded_seconds(views.into_iter())).sum();
        let (state, stalls) = (State::of(&current), endings::stalls(&job));
        let mut seconds = Phases::default();
        seconds.add(&tally.seconds, 1.0 / ranks.len() as f64);
        let figures = Figures::of(&tally);
        let dated = latest.origin.is_some();
        if dated {
            notes.extend(coverage(current.len(), info.world_size));
        } else {
            windows.iter_mut().for_each(|window| window.time = f64::NAN);
            regressions.iter_mut().for_each(|regression| regression.time = f64::NAN);
        }
        notes.extend(doubts(&info, &figures));
        let slots_per_second = Fraction { top: tally.fill.bottom, bottom: tally.throughput.bottom }.value();
        let summed: Vec<_> = ranks.values().filter_map(Rank::of).collect();

        Some(Run {
            run: latest.view.run.clone(),
            state,
            failure: endings::failure(&job).filter(|it| state != State::Finished && (dated || it.has_a_cause())),
            effective_goodput: effective_goodput(&tally, discarded),
            stall: stalls.last().filter(|_| current.iter().any(|rank| rank.state == RankState::Stalled)).cloned(),
            stalls,
            profiles: parts.iter().flat_map(|part| &part.view.profiles).cloned().collect(),
            started: if dated { parts.first().map(|part| part.history.since) } else { None },
            ended: if dated { parts.iter().map(|part| part.until).reduce(f64::max) } else { None },
            nodes: job.nodes.len(),
            devices: current.iter().map(|rank| u64::from(rank.device_count)).sum(),
            steps: steps.unwrap_or(0),
            redone_steps: lives().map(|views| endings::redone_steps(&views)).max().unwrap_or(0),
            tokens: parts.iter().map(|part| part.view.total.tokens).sum(),
            samples: parts.iter().filter_map(|part| part.view.samples).reduce(|a, b| a + b),
            model_flops: figures.mfu.map(|_| tally.with_peak.flops.model),
            peak_flops: figures.mfu.map(|_| tally.with_peak.capacity.train),
            hardware: hardware.figures(),
            mfu_unavailable: if figures.mfu.is_none() { latest.view.mfu_unavailable.clone() } else { Vec::new() },
            assumptions: parts.iter().flat_map(|part| &part.view.assumptions).copied().collect(),
            cold_start: ColdStart::of(&windows, seconds.warmup),
            steady_state: SteadyState::of(&windows),
            regressions,
            findings: findings(&info, &summed.iter().map(Rank::stretch).collect::<Vec<_>>()),
            ranks: summed,
            config: latest.history.config.clone(),
            slots_per_step_per_device: slots_per_second.zip(figures.step_seconds).map(|(rate, step)| rate * step),
            tally,
            info,
            figures,
            seconds,
            notes,
            windows,
        })
    }
}

impl State {
    fn of(ranks: &[&RankView]) -> State {
        let any = |wanted: &[RankState]| ranks.iter().any(|rank| wanted.contains(&rank.state));
        if any(&[RankState::Training, RankState::Paused, RankState::Stalled]) {
            State::Open
        } else if any(&[RankState::Lost]) {
            State::Lost
        } else {
            State::Finished
        }
    }
}

impl ColdStart {
    fn of(windows: &[WindowSums], warmup_seconds: f64) -> ColdStart {
        let cold = || windows.iter().filter(|window| window.cold);
        ColdStart {
            warmup_seconds,
            windows: cold().count(),
            mfu: Fraction::sum(cold().map(|window| window.mfu)).value(),
            step_seconds: Fraction::sum(cold().map(|window| window.step_seconds)).value(),
        }
    }
}

impl SteadyState {
    fn of(windows: &[WindowSums]) -> SteadyState {
        let steady: Vec<_> = windows.iter().filter(|window| !window.cold).collect();
        let (mfu, throughput) =
            (Estimate::of(&steady, |window| window.mfu), Estimate::of(&steady, |window| window.throughput));
        SteadyState {
            windows: steady.len(),
            mfu: mfu.value,
            mfu_margin: mfu.margin,
            tokens_per_second_per_device: throughput.value,
            tokens_per_second_per_device_margin: throughput.margin,
            step_seconds: Fraction::sum(steady.iter().map(|window| window.step_seconds)).value(),
        }
    }
}

impl Rank {
    fn of(views: &RankViews) -> Option<Rank> {
        let (last, part) = views.last()?;
        let each = || views.iter().map(|(rank, _)| *rank);
        let mut measured = Measured::default();
        each().for_each(|rank| measured.add(&rank.measured));
        let mut tally = Box::<Tally>::default();
        each().for_each(|rank| tally.add(&rank.tally));
        Some(Rank {
            rank: last.rank,
            host: part.origin.as_ref().map(|origin| origin.host.clone()),
            stage: last.stage,
            tokens: each().map(|rank| rank.tokens).sum(),
            mfu: Fraction::sum(each().map(|rank| Fraction { top: rank.model_flops, bottom: rank.peak_flops })).value(),
            measured,
            step_parts: StepParts::of(&tally),
            tally,
            has_accelerator: last.has_accelerator,
        })
    }

    fn stretch(&self) -> RankStretch<'_> {
        RankStretch { rank: self.rank, stage: self.stage, has_accelerator: self.has_accelerator, tally: &self.tally }
    }
}

/// Takes one list out of each of a node's parts, and joins them. The first is not copied, since it can be large.
fn drain<T>(node: &mut [Part], list: fn(&mut PartHistory) -> &mut Vec<T>) -> Vec<T> {
    let lists = node.iter_mut().map(|part| mem::take(list(&mut part.history)));
    let join = |mut all: Vec<T>, more| {
        all.extend(more);
        all
    };
    lists.reduce(join).unwrap_or_default()
}

/// The stretches of the run that the journal does not hold.
fn unrecorded(job: &Job) -> Vec<String> {
    let mut notes = Vec::new();
    let first = job.parts().next().filter(|part| part.origin.is_some());
    if let Some(window) = first.and_then(|part| part.history.windows.first()).filter(|window| !window.cold) {
        notes.push(format!(
            "The journal lacks the start of this run: its first window ends at step {}.",
            grouped(window.step)
        ));
    }
    let pairs = job.nodes.iter().flat_map(|node| node.iter().zip(&node[1..]));
    let breaks = pairs.filter_map(|(before, after)| {
        let step = before.view.ranks.iter().filter_map(|rank| rank.step).max()?;
        Some((step, (after.history.since - before.until).max(0.0)))
    });
    let breaks: BTreeMap<u64, f64> = breaks.collect();
    notes.extend(breaks.iter().take(GAPS_NAMED).map(|(&step, &seconds)| {
        format!("Nothing was recorded for {} after step {}; no figure includes that.", duration(seconds), grouped(step))
    }));
    notes.extend(Some(breaks.len()).filter(|&all| all > GAPS_NAMED).map(|all| format!("There are {all} such gaps.")));
    notes
}

fn coverage(ranks: usize, world_size: u32) -> Option<String> {
    (ranks < world_size as usize).then(|| {
        format!("These figures cover {ranks} of {world_size} ranks; add the other nodes' journals for the whole job.")
    })
}

fn doubts(info: &RunInfo, figures: &Figures) -> impl Iterator<Item = String> {
    let implausible = if figures.is_implausible() { figures.mfu.map(percent) } else { None };
    let notes = [
        info.simulated.then(|| "This run is simulated.".into()),
        implausible
            .map(|mfu| format!("No device reaches {mfu} of its peak: check the model, the tokens and the peak.")),
        info.check_in_words(),
        (!info.uncounted.is_empty()).then(|| format!("Not counted: {}.", info.uncounted.join("; "))),
    ];
    notes.into_iter().flatten()
}
