//! The accounts of every run on this node.
//!
//! The ledger is pure: inputs go in with the time of their arrival, and events and views come out. The same inputs
//! give the same windows, live or replayed. Its time is in seconds on a clock that never jumps.

mod balance;
mod calls;
mod devices;
mod failure;
mod figures;
mod findings;
mod hardware;
mod held;
mod interval;
mod lifetime;
mod memory;
mod node;
mod parts;
mod pricer;
mod pricing;
mod progress;
mod rank;
mod recent;
pub mod recording;
mod regression;
mod run;
mod stack;
mod stall;
mod stall_timer;
mod statistics;
mod strain;
mod tally;
#[cfg(test)]
mod tests;
mod tracing;
mod unavailable;
mod usage;
mod view;
mod waiting;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use devices::DeviceSample;
pub use failure::FirstFailure;
pub use figures::{Breakdown, Figures};
pub use findings::{RankStretch, findings};
pub use hardware::{HardwareFigures, HardwareTally};
use memory::Identity;
pub use memory::Memory;
use node::Node;
pub use node::Settings;
pub use parts::{StepPart, StepParts};
use pricer::Pricer;
pub use rank::RankState;
pub use regression::Regression;
use run::{Events, Run};
pub use stack::{Frame, Stack};
pub use stall::Stall;
pub use statistics::{mean, median};
pub use tally::{Fraction, Phases, Tally, ratio};
pub use tracing::{Candidate, Profiled, Tracing, is_slower};
pub use unavailable::{Assumptions, NoGoodput, Reason, Unavailable};
use view::Occupancy;
pub use view::{RankView, RunInfo, RunView, effective_goodput};
pub use window::Window;

use crate::protocol::{Fault, Hello, Message, Rejection, limits};

/// Runs that have ended and whose counters and baseline are kept, in case they come back.
const REMEMBERED_RUNS: usize = 256;
/// Fewer runs are kept where they have more ranks than this together.
const REMEMBERED_RANKS: usize = 16 * REMEMBERED_RUNS;

pub type ConnectionId = u64;

#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "nearly every one is a report, so a box would save nothing")]
pub enum Input {
    Message {
        connection: ConnectionId,
        message: Message,
    },
    Disconnect {
        connection: ConnectionId,
    },
    Devices(Vec<DeviceSample>),
    Settings(Box<Settings>),
    /// What a silent rank answered when it was asked for its stack.
    Stack {
        connection: ConnectionId,
        stack: Stack,
    },
    /// A run's open regression is to become its baseline.
    Accept {
        run: Arc<str>,
    },
    /// What `mfud profile` does to a run.
    Tracing {
        run: Arc<str>,
        news: Tracing,
    },
    /// The command of `mfud run` has ended with this code, which is not 0.
    Exit {
        code: i32,
    },
    /// What an earlier launch of a job had learnt.
    Memory(Box<Memory>),
}

#[derive(Clone, Debug)]
pub enum Event {
    /// A hello was accepted. `reasons` says what is already known to keep the rank out of MFU.
    Joined {
        run: Arc<str>,
        rank: u32,
        info: Box<RunInfo>,
        reasons: Vec<Unavailable>,
    },
    /// A window closed. `listeners` are the connections that asked for replies.
    Window {
        window: Arc<Window>,
        listeners: Vec<ConnectionId>,
    },
    /// A regression began, or ended if it has an `ended_step`.
    Regression {
        run: Arc<str>,
        regression: Regression,
    },
    Stalled {
        run: Arc<str>,
        rank: u32,
        silent_seconds: f64,
    },
    /// A stall has a culprit, or another one than before.
    Blamed {
        run: Arc<str>,
        summary: String,
    },
    /// Another run takes this one's name. `view` is the last of it, unless only an earlier daemon saw it.
    Superseded {
        run: Arc<str>,
        view: Option<Box<RunView>>,
    },
    /// A rank went without `bye`.
    Lost {
        run: Arc<str>,
        rank: u32,
    },
    /// A connection no longer has its rank. It is to be told, and closed.
    Dismissed {
        connection: ConnectionId,
        notice: Rejection,
    },
    /// The last rank left. `finished` means that all of them said `bye`.
    Ended {
        run: Arc<str>,
        finished: bool,
        failure: Option<FirstFailure>,
    },
}

#[derive(Debug, Default)]
pub struct Ledger {
    node: Node,
    runs: BTreeMap<Arc<str>, Run>,
    connections: BTreeMap<ConnectionId, (Arc<str>, u32)>,
    /// Ranks that had yet to finish when their peers began the next run. Their last lines are passed over.
    superseded: BTreeSet<ConnectionId>,
    events: Events,
    /// No window is due before this time.
    next_deadline: Option<f64>,
}

impl Ledger {
    /// Takes one input. One that is refused changes nothing.
    pub fn handle(&mut self, now: f64, input: &Input) -> Result<(), Rejection> {
        self.close_overdue_windows(now);
        match input {
            Input::Message { connection, .. } if self.superseded.contains(connection) => {}
            Input::Disconnect { connection } if self.superseded.remove(connection) => {}
            Input::Message { connection, message: Message::Hello(hello) } => self.hello(now, *connection, hello)?,
            Input::Message { connection, message: Message::Step(report) } => {
                let (name, rank) = self.connections.get(connection).ok_or_else(|| needs_hello("step"))?;
                if let Some(run) = self.runs.get_mut(name) {
                    run.report(now, *rank, report)?;
                    run.close_due_windows(now, &self.node, &mut self.events);
                    self.next_deadline = earliest(self.next_deadline, run.deadline());
                }
            }
            Input::Message { connection, message: Message::Bye } => {
                self.leave(now, *connection, RankState::Finished).ok_or_else(|| needs_hello("bye"))?;
            }
            // The socket answers it, and what it shows comes back in a hello.
            Input::Message { message: Message::Recording(_), .. } => {}
            Input::Disconnect { connection } => _ = self.leave(now, *connection, RankState::Lost),
            Input::Stack { connection, stack } => {
                let rank = self
                    .connections
                    .get(connection)
                    .and_then(|(run, rank)| self.runs.get_mut(run)?.ranks.get_mut(rank));
                if let Some(rank) = rank.filter(|rank| rank.is_silent(now, self.node.settings.stall_after)) {
                    rank.attempt.stack = Some(stack.clone());
                }
            }
            Input::Accept { run } => self.accept(run)?,
            Input::Tracing { run, news } => self.note_tracing(run, news),
            Input::Exit { code } => self.fail_last_run(now, *code),
            Input::Memory(memory) => self.restore((**memory).clone()),
            Input::Devices(samples) => {
                if self.node.inventory.note(samples) {
                    self.reconfigure();
                }
                for run in self.runs.values_mut().filter(|run| run.ended.is_none()) {
                    let occupancy = Occupancy::of([&*run].into_iter());
                    run.ranks.values_mut().for_each(|rank| rank.sample(now, samples, &occupancy));
                }
            }
            Input::Settings(settings) => {
                self.node.configure(settings).map_err(|message| Fault::OutOfRange.because(message))?;
                self.reconfigure();
            }
        }
        Ok(())
    }

    /// Lets time pass: closes the windows that have waited long enough, and announces stalls.
    pub fn tick(&mut self, now: f64) {
        self.close_overdue_windows(now);
        for run in self.runs.values_mut().filter(|run| run.ended.is_none()) {
            for (&number, rank) in &mut run.ranks {
                let stalled = rank.state(now, self.node.settings.stall_after) == RankState::Stalled;
                if stalled && !rank.attempt.stall_was_announced {
                    let silent_seconds = now - rank.attempt.stall_timer.heard;
                    self.events.push_back(Event::Stalled { run: run.name.clone(), rank: number, silent_seconds });
                }
                rank.attempt.stall_was_announced = stalled;
            }
            run.watch_for_stall(now, self.node.settings.stall_after, &mut self.events);
        }
    }

    /// The connections of the silent ranks of stalled runs, each with how long its stall has lasted.
    pub fn stalled_connections(&self, now: f64) -> Vec<(ConnectionId, f64)> {
        let stalled = self.runs.values().filter_map(|run| Some((run, run.stall.as_ref()?.seconds)));
        let ranks = stalled.flat_map(|(run, seconds)| run.current_ranks().map(move |rank| (rank, seconds)));
        let silent = ranks.filter(|(rank, _)| rank.is_silent(now, self.node.settings.stall_after));
        silent.filter_map(|(rank, seconds)| Some((rank.connection()?, seconds))).collect()
    }

    /// The next event. Events must be taken after every input and tick, which is what bounds their queue.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn settings(&self) -> &Settings {
        &self.node.settings
    }

    pub fn pricer(&self) -> Pricer {
        self.node.pricer.clone()
    }

    /// Whether a connection speaks for a rank.
    pub fn has_rank(&self, connection: ConnectionId) -> bool {
        self.connections.contains_key(&connection) || self.superseded.contains(&connection)
    }

    /// The runs that are live or still linger, by name.
    pub fn runs(&self, now: f64) -> Vec<RunView> {
        self.views(now, |run| run.ended.is_none_or(|ended| now - ended < self.node.settings.linger))
    }

    /// One run, even if it has stopped lingering.
    pub fn run(&self, now: f64, name: &str) -> Option<RunView> {
        self.views(now, |run| &*run.name == name).pop()
    }

    fn views(&self, now: f64, wanted: impl Fn(&Run) -> bool) -> Vec<RunView> {
        let occupancy = Occupancy::of(self.runs.values().filter(|run| run.ended.is_none()));
        let runs = self.runs.values().filter(|run| wanted(run));
        runs.filter_map(|run| RunView::of(run, now, &self.node, &occupancy)).collect()
    }

    fn hello(&mut self, now: f64, connection: ConnectionId, hello: &Hello) -> Result<(), Rejection> {
        self.admit(connection, hello)?;
        let identity = Identity::of(hello);
        self.make_way(now, &hello.run, &identity);
        let run = self.runs.entry(hello.run.as_str().into()).or_insert_with_key(|name| Run::new(name.clone()));
        for (connection, notice) in
            run.join(now, rank::Rank::new(now, connection, hello, identity, &self.node), &self.node, &mut self.events)
        {
            self.connections.remove(&connection);
            self.events.push_back(Event::Dismissed { connection, notice });
        }
        self.connections.insert(connection, (run.name.clone(), hello.rank));
        self.events.extend(run.ranks.get(&hello.rank).map(|rank| Event::Joined {
            run: run.name.clone(),
            rank: hello.rank,
            info: Box::new(RunInfo::of(rank, hello.world_size)),
            reasons: rank.reasons(),
        }));
        run.close_due_windows(now, &self.node, &mut self.events);
        Ok(())
    }

    fn admit(&self, connection: ConnectionId, hello: &Hello) -> Result<(), Rejection> {
        if self.has_rank(connection) {
            return Err(Fault::OutOfOrder.because("`type` is hello, and this connection has already said hello"));
        }
        let run = self.runs.get(hello.run.as_str());
        let live = || self.runs.values().filter(|run| run.ended.is_none()).count();
        if run.is_none_or(|run| run.ended.is_some()) && live() >= limits::LIVE_RUNS {
            return Err(Fault::Limit.because(format!("`run`: a daemon takes at most {} live runs", limits::LIVE_RUNS)));
        }
        if run.is_some_and(|run| run.ranks.len() >= limits::RANKS_OF_A_RUN && !run.ranks.contains_key(&hello.rank)) {
            let message = format!("`rank`: a run may have at most {} ranks on one node", limits::RANKS_OF_A_RUN);
            return Err(Fault::Limit.because(message));
        }
        let others = self.runs.values().filter(|run| run.ended.is_none() && *run.name != hello.run);
        let own = run.map_or(1, |run| run.ranks.len() + usize::from(!run.ranks.contains_key(&hello.rank)));
        if own + others.map(|run| run.ranks.len()).sum::<usize>() > limits::RANKS_OF_LIVE_RUNS {
            let most = limits::RANKS_OF_LIVE_RUNS;
            return Err(Fault::Limit.because(format!("`rank`: all live runs together may have at most {most} ranks")));
        }
        Ok(())
    }

    /// `None` if the connection had no rank.
    fn leave(&mut self, now: f64, connection: ConnectionId, state: RankState) -> Option<()> {
        let (name, rank) = self.connections.remove(&connection)?;
        let run = self.runs.get_mut(&name)?;
        if state == RankState::Lost {
            self.events.push_back(Event::Lost { run: name.clone(), rank });
        }
        run.leave(now, rank, state, self.node.settings.stall_after);
        run.close_due_windows(now, &self.node, &mut self.events);
        self.next_deadline = earliest(self.next_deadline, run.deadline());
        if run.ended.is_some() {
            let finished = run.ranks.values().all(|rank| rank.link != rank::Link::Gone(RankState::Lost));
            self.events.push_back(Event::Ended { run: name, finished, failure: run.failure.clone() });
            self.forget_oldest();
        }
        Some(())
    }

    fn forget_oldest(&mut self) {
        loop {
            let ended = || self.runs.values().filter_map(|run| Some((run.ended?, run)));
            let ranks: usize = ended().map(|(_, run)| run.ranks.len()).sum();
            let too_many = ended().count() > REMEMBERED_RUNS || ranks > REMEMBERED_RANKS;
            let Some((_, oldest)) = ended().filter(|_| too_many).min_by(|a, b| a.0.total_cmp(&b.0)) else { return };
            self.runs.remove(&oldest.name.clone());
        }
    }

    pub fn close_overdue_windows(&mut self, now: f64) {
        if self.next_deadline.is_some_and(|deadline| deadline <= now) {
            self.next_deadline = None;
            for run in self.runs.values_mut() {
                run.close_due_windows(now, &self.node, &mut self.events);
                self.next_deadline = earliest(self.next_deadline, run.deadline());
            }
        }
    }

    fn reconfigure(&mut self) {
        let live = self.runs.values_mut().filter(|run| run.ended.is_none());
        live.flat_map(|run| run.ranks.values_mut()).for_each(|rank| rank.reconfigure(&self.node));
    }
}

fn needs_hello(kind: &str) -> Rejection {
    Fault::OutOfOrder.because(format!("`type` is {kind}, and a connection must begin with an accepted hello"))
}

fn earliest(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    a.into_iter().chain(b).reduce(f64::min)
}
