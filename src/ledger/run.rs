//! One run: its ranks on this node, and its windows.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::balance::{Balance, Load};
use super::failure::FirstFailure;
use super::figures::Figures;
use super::findings::{RankStretch, findings};
use super::hardware::{CrossCheck, HardwareTally};
use super::held::Held;
use super::memory::Identity;
use super::rank::{Link, Rank, RankState};
use super::recent::Recent;
use super::regression::{Detector, Rules};
use super::stall::Stall;
use super::tally::Tally;
use super::unavailable::{Reason, Unavailable};
use super::view::RunInfo;
use super::window::{Gathering, OpenWindows, RankWindow, Window};
use super::{ConnectionId, Event, Node};
use crate::finding::Finding;
use crate::protocol::{Failure, Fault, Rejection, Report};

pub type Events = VecDeque<Event>;

const STALLS_KEPT: usize = 16;

#[derive(Debug, Default)]
pub struct Run {
    pub name: Arc<str>,
    /// Boxed, since a map's node has room for eleven values however few it holds.
    pub ranks: BTreeMap<u32, Box<Rank>>,
    pub world_size: u32,
    /// When its first rank came. It tells this run from an earlier one of its name, whose counters it does not continue.
    pub began: Option<f64>,
    /// When the last rank left, while none is connected.
    pub ended: Option<f64>,
    pub last_window: Option<Arc<Window>>,
    pub detector: Detector,
    pub hardware: HardwareTally,
    pub held: Held,
    pub recent: Recent,
    /// Since the job last started.
    pub failure: Option<FirstFailure>,
    /// The one that is going on, and the latest of those that are over.
    pub stall: Option<Stall>,
    pub past_stalls: VecDeque<Stall>,
    pub profiles: VecDeque<super::Profiled>,
    /// The ranks that an earlier daemon knew.
    pub remembered: Vec<Identity>,
    /// Where this daemon's figures begin, if the run was under way by then.
    pub since_step: Option<u64>,
    /// Capacity lost to slow clocks, which shows only when a window is compared with the run's usual.
    throttling: f64,
    windows: OpenWindows,
    cross_check: CrossCheck,
    balance: Balance,
    /// The ranks that have said hello, or closed a window, since the job last started. Another attempt of one of them
    /// means a new start. Without the windows, a straggler of the old attempt would shut out every step done again.
    started: BTreeSet<u32>,
    /// When the job last started again, until the ranks that stayed away have been retired.
    restarted: Option<f64>,
}

impl Run {
    pub fn new(name: Arc<str>) -> Run {
        Run { name, ..Run::default() }
    }

    /// Adds a rank. Returns the connections that lose their rank by it.
    pub fn join(
        &mut self,
        now: f64,
        mut rank: Rank,
        node: &Node,
        events: &mut Events,
    ) -> Vec<(ConnectionId, Rejection)> {
        let hello = &rank.hello.clone();
        let mut dismissed = self.retire_beyond(hello.world_size);
        let earlier = self.ranks.remove(&hello.rank);
        let resumed = earlier.as_ref().is_some_and(|earlier| earlier.is_resumed_by(hello));
        if !resumed && (self.ended.is_some() || self.started.contains(&hello.rank)) {
            self.start_again(node, events);
            self.restarted = Some(now);
        }
        self.failure.take_if(|failure| resumed && failure.rank == Some(hello.rank));
        if let Some(earlier) = earlier {
            let notice = format!("a newer connection took over `rank` {} of run `{}`", hello.rank, self.name);
            dismissed.extend(earlier.connection().map(|older| (older, Fault::TakenOver.because(notice))));
            rank.succeed(now, *earlier);
        }
        self.windows.expect(hello.rank, rank.booked_step().unwrap_or(0));
        self.detector.note(now, &mut rank); // so that its peers' reports, if they are read first, wait for its own
        self.began.get_or_insert(now);
        self.started.insert(hello.rank);
        self.ranks.insert(hello.rank, Box::new(rank));
        self.ended = None;
        self.count_devices(now);
        dismissed
    }

    pub fn report(&mut self, now: f64, number: u32, report: &Report) -> Result<(), Rejection> {
        let is_first = self.ranks.get(&number).is_some_and(|rank| rank.step().is_none())
            && self.ranks.values().all(|rank| rank.counters.progress.first_step().is_none());
        let Some(rank) = self.ranks.get_mut(&number) else { return Ok(()) };
        let is_baseline = rank.step().is_none();
        rank.report(now, report)?;
        if is_baseline {
            self.detector.note(now, rank);
            self.windows.pass(number, 0, report.step);
        }
        if is_first {
            let under_way = report.step > rank.warm_from() || report.step > 0 && !self.remembered.is_empty();
            self.since_step = under_way.then_some(report.step);
        }
        self.book(now, number, false);
        if let Some(said) = &report.failure {
            self.note_failure(now, number, (**said).clone());
        }
        Ok(())
    }

    /// Books what a rank has reported, and closes its window at each multiple of `log_every` on the way.
    fn book(&mut self, now: f64, number: u32, is_leaving: bool) {
        while let Some(rank) = self.ranks.get_mut(&number)
            && let Some((from, to)) = rank.book_next(is_leaving)
        {
            if to > from {
                self.compare_loads(number, to);
            }
            let Some(rank) = self.ranks.get_mut(&number) else { return };
            self.detector.note(now, rank);
            self.windows.pass(number, from, to);
            let boundary = to - to % rank.hello.log_every;
            let window = (boundary > from).then(|| rank.close_window(now, boundary)).flatten();
            self.gather(window);
        }
    }

    /// The stages of a pipeline differ in their work by design.
    fn compare_loads(&mut self, number: u32, step: u64) {
        let is_comparable = |rank: &&Rank| self.started.len() > 1 && rank.hello.parallel.pp == 1;
        let Some(rank) = self.ranks.get(&number).map(Box::as_ref).filter(is_comparable) else { return };
        for (number, seconds) in self.balance.note(number, step, Load::of(&rank.counters.tally), self.started.len()) {
            self.ranks.entry(number).and_modify(|rank| rank.book_imbalance(seconds));
        }
    }

    /// A rank goes, as `Finished` or `Lost`.
    pub fn leave(&mut self, now: f64, number: u32, state: RankState, stall_after: f64) {
        self.book(now, number, true);
        let Some(rank) = self.ranks.get_mut(&number) else { return };
        rank.leave(now, state, stall_after);
        let window = (state == RankState::Finished).then(|| rank.last_window(now)).flatten();
        self.windows.pass(number, 0, u64::MAX);
        self.gather(window);
        // A rank of the attempt before may go only after the job has started again.
        if state == RankState::Lost && self.started.contains(&number) {
            self.note_failure(now, number, Failure::default());
        }
        if self.ranks.values().all(|rank| rank.connection().is_none()) {
            self.ended = Some(now);
            self.end_stall();
        }
    }

    pub fn watch_for_stall(&mut self, now: f64, stall_after: f64, events: &mut Events) {
        let Some(seen) = Stall::of(self, now, stall_after) else { return self.end_stall() };
        let blamed = |stall: &Stall| (stall.rank, stall.stack.is_some());
        let before = self.stall.as_ref().map(blamed);
        let stall = self.stall.get_or_insert_with(|| seen.clone());
        stall.update(seen, now);
        if before != Some(blamed(stall)) && blamed(stall) != (None, false) {
            events.push_back(Event::Blamed { run: self.name.clone(), summary: stall.summary.clone() });
        }
    }

    /// Who its ranks are, by this daemon's knowledge or else an earlier one's.
    pub fn identities(&self) -> impl Iterator<Item = &Identity> + Clone {
        let remembered = self.remembered.iter().filter(|_| self.ranks.is_empty());
        let current = self.ranks.values().filter(|rank| rank.link != Link::Gone(RankState::Retired));
        current.map(|rank| &rank.identity).chain(remembered)
    }

    fn count_devices(&mut self, now: f64) {
        self.held.resize(now, self.current_ranks().map(|rank| f64::from(rank.hello.device.count)).sum());
    }

    fn end_stall(&mut self) {
        self.past_stalls.extend(self.stall.take());
        if self.past_stalls.len() > STALLS_KEPT {
            self.past_stalls.pop_front();
        }
    }

    fn note_failure(&mut self, now: f64, number: u32, said: Failure) {
        let step = self.ranks.get(&number).and_then(|rank| rank.step());
        let failure = FirstFailure::new(Some(number), step, now, said);
        self.failure = self.failure.take().into_iter().chain([failure]).reduce(FirstFailure::earlier);
    }

    pub fn close_due_windows(&mut self, now: f64, node: &Node, events: &mut Events) {
        let rules = Rules { expect_mfu: node.settings.expect_mfu, accept_after: node.settings.accept_after };
        let changes = self.detector.judge(now, rules);
        while let Some(gathering) = self.windows.pop_due(now) {
            self.close_window(gathering, node, events);
        }
        events.extend(changes.into_iter().map(|regression| Event::Regression { run: self.name.clone(), regression }));
    }

    pub fn deadline(&self) -> Option<f64> {
        self.windows.deadline()
    }

    /// Everything that the ranks have reported, in and outside windows.
    pub fn tally(&self) -> Tally {
        let mut sum = Tally::default();
        self.ranks.values().for_each(|rank| sum.add(&rank.counters.tally));
        self.ranks.values().for_each(|rank| rank.add_last_silence(&mut sum));
        sum.with_peak.throttling = self.throttling;
        sum
    }

    pub fn current_ranks(&self) -> impl Iterator<Item = &Rank> {
        self.ranks.values().map(Box::as_ref).filter(|rank| rank.link != Link::Gone(RankState::Retired))
    }

    /// One rank describes the run. A connected one is preferred, since it belongs to the current attempt, and then one
    /// that has a cost, since in a pipeline some stages may have none.
    pub fn info(&self) -> Option<RunInfo> {
        let describer =
            self.current_ranks().min_by_key(|rank| (rank.connection().is_none(), rank.flops_source().is_empty()));
        describer.map(|rank| RunInfo::of(rank, self.world_size))
    }

    /// Of each of its ranks, what shows the run as it is: the recent stretch while it goes on, and else all of it.
    pub fn stretches(&self) -> Vec<Tally> {
        let is_whole = self.ended.is_some() || self.recent.is_empty();
        let stretch =
            |rank: &Rank| if is_whole { rank.counters.tally.clone() } else { self.recent.of_rank(rank.hello.rank) };
        self.ranks.values().map(|rank| stretch(rank)).collect()
    }

    pub fn findings(&self, stretches: &[Tally]) -> Vec<Finding> {
        let ranks = self.ranks.values().zip(stretches).map(|(rank, tally)| RankStretch {
            rank: rank.hello.rank,
            stage: rank.hello.parallel.stage,
            has_accelerator: rank.has_accelerator(),
            tally,
        });
        self.info().map(|info| findings(&info, &ranks.collect::<Vec<_>>())).unwrap_or_default()
    }

    /// Why there is no MFU: what keeps each rank out, or else that no window has closed yet.
    pub fn reasons(&self) -> Vec<Unavailable> {
        let mut reasons: Vec<_> = self.current_ranks().map(Rank::reasons).collect();
        if reasons.iter().any(Vec::is_empty) {
            return vec![Reason::Warmup.because("no window has closed since warm-up")];
        }
        // Ranks without tokens are normal beside ranks that have some.
        let has_tokens = |reasons: &Vec<Unavailable>| reasons.iter().all(|why| why.reason != Reason::NoTokens);
        if reasons.iter().any(has_tokens) {
            reasons.retain(has_tokens);
        }
        let by_reason: BTreeMap<_, _> = reasons.into_iter().flatten().map(|why| (why.reason, why)).collect();
        by_reason.into_values().collect()
    }

    fn retire_beyond(&mut self, world_size: u32) -> Vec<(ConnectionId, Rejection)> {
        self.world_size = world_size;
        let mut dismissed = Vec::new();
        for (&number, rank) in self.ranks.range_mut(world_size..) {
            let notice = format!("`rank` {number} is retired: run `{}` has `world_size` {world_size} now", self.name);
            dismissed.extend(rank.connection().map(|connection| (connection, Fault::TakenOver.because(notice))));
            rank.link = Link::Gone(RankState::Retired);
            self.windows.pass(number, 0, u64::MAX);
        }
        dismissed
    }

    /// A job that has restarted and trains without a lost rank of this node has that rank elsewhere.
    fn retire_moved(&mut self) {
        for (_, rank) in self.ranks.iter_mut().filter(|(number, _)| !self.started.contains(number)) {
            if rank.link == Link::Gone(RankState::Lost) {
                rank.link = Link::Gone(RankState::Retired);
            }
        }
    }

    /// The job has restarted, perhaps from an earlier step, so its windows begin anew.
    fn start_again(&mut self, node: &Node, events: &mut Events) {
        self.close_due_windows(f64::INFINITY, node, events);
        self.windows = OpenWindows::default();
        self.cross_check = CrossCheck::default();
        (self.balance, self.recent) = Default::default();
        self.last_window = None;
        self.started.clear();
        self.failure = None;
        self.detector.restart();
    }

    fn gather(&mut self, window: Option<RankWindow>) {
        let Some(window) = window else { return };
        self.started.insert(window.rank);
        self.windows.add(window, |boundary| {
            let behind = self
                .ranks
                .iter()
                .filter(|(_, rank)| rank.connection().is_some() && rank.booked_step() < Some(boundary));
            behind.map(|(number, _)| *number).collect()
        });
    }

    fn close_window(&mut self, gathering: Gathering, node: &Node, events: &mut Events) {
        let Gathering { mut ranks, awaited, .. } = gathering;
        ranks.sort_by_key(|window| window.rank);
        let (mut tally, mut hardware) = (Tally::default(), HardwareTally::default());
        for window in &ranks {
            tally.add(&window.tally);
            hardware.add(&window.hardware);
        }
        tally.with_peak.throttling = self.detector.clock_loss(&ranks, tally.mfu()) * tally.with_peak.capacity.train;
        self.throttling += tally.with_peak.throttling;
        self.hardware.add(&hardware);

        let figures = Figures::of(&tally);
        let mut window = Window {
            run: self.name.clone(),
            step: ranks.iter().map(|window| window.step).max().unwrap_or(0),
            steps: ranks.iter().map(|window| window.tally.steps() as u64).max().unwrap_or(0),
            time: ranks.iter().map(|window| window.time).fold(0.0, f64::max),
            hardware: hardware.figures(),
            mfu_unavailable: if figures.mfu.is_none() { self.reasons() } else { Vec::new() },
            mfu_baseline: None,
            implausible: figures.is_implausible(),
            mfu_exceeds_ofu: self.cross_check.exceeds_ofu(&hardware, tally.seconds.train / ranks.len() as f64),
            findings: self.last_window.as_ref().map(|last| last.findings.clone()).unwrap_or_default(),
            missing_ranks: awaited.into_iter().collect(),
            figures,
            tally,
            ranks,
        };
        // Ranks do not all connect at once, and one that is only late must keep its time of restart.
        if self.restarted.take_if(|restarted| window.time - *restarted > node.settings.stall_after).is_some() {
            self.retire_moved();
            self.count_devices(window.time);
        }
        window.mfu_baseline = self.detector.baseline(node.settings.expect_mfu);
        if self.recent.add(&window) {
            window.findings = self.findings(&self.stretches()).into();
        }

        let window = Arc::new(window);
        let listeners = self.ranks.values().filter_map(|rank| rank.listener).collect();
        events.push_back(Event::Window { window: window.clone(), listeners });
        self.last_window = Some(window);
    }
}
