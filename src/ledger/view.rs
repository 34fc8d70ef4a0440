//! What the ledger shows of a run at one moment. As JSON, these are the runs of `/api/v1/runs`.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::Node;
use super::calls::{CallPrices, FlopsCheck};
use super::devices::DeviceId;
use super::failure::FirstFailure;
use super::figures::Figures;
use super::hardware::{HardwareFigures, HardwareTally};
use super::parts::StepParts;
use super::pricing::Caveats;
use super::progress::Progress;
use super::rank::{Link, Rank, RankState};
use super::regression::Regression;
use super::run::Run;
use super::stall::Stall;
use super::tally::{Phases, Tally, ratio};
use super::unavailable::{Assumptions, Reason, Unavailable};
use super::window::Window;
use crate::finding::{Cause, Finding};
use crate::model::{Mode, Recompute};
use crate::protocol::{Measured, Parallel, TokenScope};

#[derive(Clone, Debug, Serialize)]
pub struct RunView {
    pub run: Arc<str>,
    #[serde(skip)]
    pub began: Option<f64>,
    /// When its last rank left, in seconds since 1970.
    pub ended: Option<f64>,
    #[serde(flatten)]
    pub info: RunInfo,
    /// The step that closed the last window.
    pub step: Option<u64>,
    /// That of `window`.
    pub mfu: Option<f64>,
    pub mfu_unavailable: Vec<Unavailable>,
    pub mfu_baseline: Option<f64>,
    pub assumptions: Assumptions,
    /// The last window. It is withdrawn while a rank is stalled.
    pub window: Option<Arc<Window>>,
    /// Of the whole run so far.
    pub samples: Option<f64>,
    /// That of `window`.
    pub samples_per_second_per_device: Option<f64>,
    /// These three are of the recent stretch while the run goes on, and then of all of it.
    pub step_parts: Option<StepParts>,
    pub client_overhead: Option<f64>,
    pub findings: Vec<Finding>,
    pub total: Total,
    /// Where `total` begins, if the run was under way when this daemon first heard of it.
    pub since_step: Option<u64>,
    #[serde(skip)]
    pub held_device_seconds: f64,
    pub effective_goodput: Option<f64>,
    pub failure: Option<FirstFailure>,
    pub stall: Option<Stall>,
    #[serde(skip)]
    pub past_stalls: Vec<Stall>,
    /// The latest ones, oldest first. The last may still be going on.
    pub regressions: Vec<Regression>,
    pub regressions_total: BTreeMap<Cause, u64>,
    /// The latest ones, oldest first.
    pub profiles: Vec<super::Profiled>,
    pub ranks: Vec<RankView>,
}

/// The inputs of a run's figures, as its lowest rank gave them.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RunInfo {
    pub world_size: u32,
    pub simulated: bool,
    pub group: Option<String>,
    pub model_type: String,
    /// What the model has that is not counted.
    pub uncounted: Vec<String>,
    /// What the config left open, and its family's defaults settled.
    pub config_defaults: Vec<String>,
    pub flops_source: &'static str,
    /// How the count of the config compares with a recording.
    pub flops_check: Option<FlopsCheck>,
    /// Why there is no recording, for each model that has none.
    pub unrecorded: Vec<String>,
    pub precision: String,
    pub device_name: Option<String>,
    pub peak_flops_per_device: Option<f64>,
    /// How many times as high the bf16 peak is.
    #[serde(skip)]
    pub bf16_speedup: Option<f64>,
    pub peak_source: &'static str,
    pub seq_len: Option<f64>,
    pub log_every: u64,
    pub mode: Mode,
    pub recompute: Recompute,
    pub parallel: Parallel,
    pub token_scope: TokenScope,
}

/// The figures of the whole run so far.
#[derive(Clone, Debug, Serialize)]
pub struct Total {
    pub tokens: f64,
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(flatten)]
    pub hardware: HardwareFigures,
    /// The sums behind the figures, which add up over nodes.
    #[serde(skip)]
    pub tally: Tally,
    #[serde(skip)]
    pub hardware_tally: HardwareTally,
}

#[derive(Clone, Debug, Serialize)]
pub struct RankView {
    pub rank: u32,
    pub state: RankState,
    pub pause: Option<String>,
    pub step: Option<u64>,
    pub stage: u32,
    /// The index of its first device among the sampled ones.
    pub device: Option<u32>,
    pub uuid: Option<String>,
    pub device_count: u32,
    /// Another connected rank uses the same device.
    pub shares_device: bool,
    /// Of all its devices, if it takes part in MFU.
    pub peak_flops_per_second: Option<f64>,
    /// In the last window.
    pub mfu: Option<f64>,
    pub data_wait_share: Option<f64>,
    pub forward_seconds_per_step: Option<f64>,
    /// Of the same stretch as the run's.
    pub step_parts: Option<StepParts>,
    pub mfu_unavailable: Vec<Unavailable>,
    pub model_flops: f64,
    pub peak_flops: f64,
    pub tokens: f64,
    pub samples: Option<f64>,
    pub steps: u64,
    pub redone_steps: u64,
    pub discarded_seconds: f64,
    #[serde(skip)]
    pub progress: Progress,
    /// During a stall, by its stack.
    pub waits_for_peers: Option<bool>,
    pub seconds: Phases,
    #[serde(flatten, serialize_with = "Measured::by_public_keys")]
    pub measured: Measured,
    /// Of the whole run.
    #[serde(skip)]
    pub tally: Box<Tally>,
    #[serde(skip)]
    pub has_accelerator: bool,
}

/// How many connected ranks of some runs use each device.
pub struct Occupancy(BTreeMap<DeviceId, u32>);

impl Occupancy {
    pub fn of<'a>(runs: impl Iterator<Item = &'a Run>) -> Occupancy {
        let mut users = BTreeMap::new();
        for id in runs.flat_map(|run| run.ranks.values()).flat_map(|rank| devices_in_use(rank)) {
            *users.entry(id).or_default() += 1;
        }
        Occupancy(users)
    }

    pub fn users(&self, device: &DeviceId) -> u32 {
        self.0.get(device).copied().unwrap_or(0)
    }
}

/// A UUID identifies a device even where nothing samples it.
fn devices_in_use(rank: &Rank) -> Vec<DeviceId> {
    match rank.link {
        Link::Gone(_) => Vec::new(),
        _ if rank.placement.ids.is_empty() => rank.hello.device.uuid.iter().cloned().map(DeviceId::Uuid).collect(),
        _ => rank.placement.ids.clone(),
    }
}

/// The training time of the steps that were kept, over all time.
pub fn effective_goodput(tally: &Tally, discarded_seconds: f64) -> Option<f64> {
    ratio((tally.seconds.train - discarded_seconds).max(0.0), tally.seconds.sum())
        .filter(|_| tally.hidden_pauses.is_none())
}

impl RunView {
    /// `None` for a run of which only a baseline is known.
    pub(super) fn of(run: &Run, now: f64, node: &Node, occupancy: &Occupancy) -> Option<RunView> {
        let state = |rank: &Rank| rank.state(now, node.settings.stall_after);
        let stalled = run.current_ranks().find(|rank| state(rank) == RankState::Stalled);
        let window = run.last_window.clone().filter(|_| stalled.is_none());
        let stall = stalled.and_then(|_| run.stall.clone().or_else(|| Stall::of(run, now, node.settings.stall_after)));
        let stretches = run.stretches();
        let ranks = run.ranks.values().zip(&stretches);
        let ranks: Vec<_> = ranks
            .map(|(rank, stretch)| RankView::of(rank, state(rank), window.as_deref(), stretch, occupancy))
            .collect();
        let mut stretch = Tally::default();
        stretches.iter().for_each(|tally| stretch.add(tally));
        let mfu = window.as_ref().and_then(|window| window.figures.mfu);
        let mfu_unavailable = match (&stall, mfu) {
            (Some(stall), _) => vec![Reason::Stalled.because(&stall.summary)],
            (None, Some(_)) => Vec::new(),
            (None, None) => run.reasons(),
        };
        let tally = run.tally();
        Some(RunView {
            run: run.name.clone(),
            began: run.began,
            ended: run.ended,
            info: run.info()?,
            step: run.last_window.as_ref().map(|window| window.step),
            mfu,
            mfu_unavailable,
            mfu_baseline: run.detector.baseline(node.settings.expect_mfu),
            assumptions: run.current_ranks().flat_map(|rank| &rank.attempt.assumed).copied().collect(),
            samples: ranks.iter().filter_map(|rank| rank.samples).reduce(|a, b| a + b),
            samples_per_second_per_device: window.as_ref().and_then(|it| it.figures.samples_per_second_per_device),
            window,
            step_parts: StepParts::of(&stretch),
            client_overhead: stretch.client_overhead(),
            findings: run.findings(&stretches),
            since_step: run.since_step,
            held_device_seconds: run.held.device_seconds(run.ended.unwrap_or(now)),
            effective_goodput: effective_goodput(&tally, ranks.iter().map(|rank| rank.discarded_seconds).sum()),
            failure: run.failure.clone(),
            past_stalls: run.past_stalls.iter().chain(run.stall.iter().filter(|_| stall.is_none())).cloned().collect(),
            stall,
            total: Total {
                tokens: ranks.iter().map(|rank| rank.tokens).sum(),
                figures: Figures::of(&tally),
                hardware: run.hardware.figures(),
                tally,
                hardware_tally: run.hardware,
            },
            regressions: run.detector.regressions().cloned().collect(),
            regressions_total: run.detector.totals(),
            profiles: run.profiles.iter().cloned().collect(),
            ranks,
        })
    }

    /// The regression that is going on. A run that has ended has none.
    pub fn regression(&self) -> Option<&Regression> {
        self.regressions.last().filter(|regression| regression.ended_step.is_none() && self.ended.is_none())
    }
}

impl RunInfo {
    /// What a reader should know of the check of the FLOPs, unless all is as the config says.
    pub fn check_in_words(&self) -> Option<String> {
        match self.flops_check? {
            FlopsCheck::Differs => {
                Some("The model does other work than its config says, so a recording of it is counted.".into())
            }
            _ if self.unrecorded.is_empty() => None,
            _ => {
                Some(format!("The config's count is not checked against a recording ({}).", self.unrecorded.join("; ")))
            }
        }
    }

    pub(super) fn of(rank: &Rank, world_size: u32) -> RunInfo {
        let (hello, peak) = (&rank.hello, rank.placement.peak.as_ref().ok());
        // What a config leaves out is of no account while a recording may yet take its place.
        let is_early = rank.pricing.calls.is_some() && rank.booked_step() <= Some(hello.first_step);
        let Caveats { uncounted, config_defaults } = if is_early { Caveats::default() } else { rank.pricing.caveats() };
        RunInfo {
            world_size,
            simulated: hello.simulated,
            group: hello.group.clone(),
            model_type: rank.pricing.model_type().to_owned(),
            uncounted,
            config_defaults,
            flops_source: rank.flops_source(),
            flops_check: rank.pricing.check().filter(|_| rank.flops_source() != "reported"),
            unrecorded: rank.pricing.calls.as_ref().map(CallPrices::unrecorded).unwrap_or_default(),
            precision: hello.precision.clone(),
            device_name: rank.placement.name.clone(),
            peak_flops_per_device: peak.map(|peak| peak.flops),
            bf16_speedup: peak.and_then(|peak| ratio(peak.bf16?, peak.flops)),
            peak_source: peak.map_or("", |peak| peak.source),
            seq_len: hello.seq_len,
            log_every: hello.log_every,
            mode: hello.mode,
            recompute: hello.recompute,
            parallel: hello.parallel,
            token_scope: hello.token_scope,
        }
    }
}

impl RankView {
    fn of(rank: &Rank, state: RankState, window: Option<&Window>, stretch: &Tally, occupancy: &Occupancy) -> RankView {
        let (hello, counters) = (&rank.hello, &rank.counters);
        let recent = window.and_then(|window| window.tally_of(hello.rank));
        RankView {
            rank: hello.rank,
            state,
            pause: rank.pause().map(String::from).filter(|_| rank.connection().is_some()),
            step: rank.step(),
            stage: hello.parallel.stage,
            device: rank.placement.index,
            uuid: hello.device.uuid.clone(),
            device_count: hello.device.count,
            shares_device: devices_in_use(rank).iter().any(|id| occupancy.users(id) > 1),
            peak_flops_per_second: rank.counted_peak(),
            mfu: recent.and_then(Tally::mfu),
            data_wait_share: recent.and_then(Tally::data_wait_share),
            forward_seconds_per_step: recent.and_then(Tally::forward_seconds_per_step),
            step_parts: StepParts::of(stretch),
            mfu_unavailable: rank.reasons(),
            model_flops: counters.tally.with_peak.flops.model,
            peak_flops: counters.tally.with_peak.capacity.train,
            tokens: counters.tokens,
            samples: counters.samples,
            steps: counters.steps,
            redone_steps: counters.redone_steps,
            discarded_seconds: counters.discarded_seconds,
            progress: counters.progress.clone(),
            waits_for_peers: (rank.attempt.stack.as_ref())
                .filter(|stack| !stack.0.is_empty() && rank.connection().is_some())
                .map(|stack| stack.waits_in().is_some()),
            seconds: counters.tally.seconds.clone(),
            measured: counters.measured,
            tally: Box::new(counters.tally.clone()),
            has_accelerator: rank.has_accelerator(),
        }
    }
}
