//! Follows the runs whose rank 0 is on this node, and queues their windows.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use super::history::{HistoryRow, LogPlace};
use super::queue::{Phase, Queue};
use super::sibling::Sibling;
use crate::hub::Observer;
use crate::ledger::{Event, Input, RunInfo, Window};
use crate::protocol::Message;

/// How `--follow` begins the names of its attempts.
const LOG_ATTEMPT: &str = "log-";

pub struct Recorder<F> {
    queue: Arc<Queue>,
    default_group: Option<String>,
    start_writer: F,
    /// Live runs only, so the ledger's limit bounds it.
    held: HashMap<Arc<str>, Held>,
    /// That of the last hello of a rank 0, for the event that follows it.
    attempt: Arc<str>,
    /// The last window of the followed log.
    log_place: Option<LogPlace>,
    is_hanging_up: bool,
}

struct Held {
    id: String,
    attempt: Arc<str>,
    rank_0_is_lost: bool,
}

impl<F: FnMut(String)> Recorder<F> {
    /// `start_writer` is given the id of each run that has no writer yet.
    pub fn new(queue: Arc<Queue>, default_group: Option<String>, start_writer: F) -> Self {
        let (held, attempt, log_place) = Default::default();
        Recorder { queue, default_group, start_writer, held, attempt, log_place, is_hanging_up: false }
    }

    fn hold(&mut self, run: &Arc<str>, info: &RunInfo) {
        let sibling = Sibling::new(run, info, self.default_group.as_deref());
        let id = sibling.id();
        let held = Held { id: id.clone(), attempt: self.attempt.clone(), rank_0_is_lost: false };
        if let Some(in_another_group) = self.held.insert(run.clone(), held).filter(|earlier| earlier.id != id) {
            self.queue.end(&in_another_group.id, Phase::Finished);
        }
        if self.queue.open(&id, sibling) {
            (self.start_writer)(id);
        }
    }

    fn record(&mut self, window: &Window) {
        let Some(held) = self.held.get(&window.run) else { return };
        let place = held.attempt.starts_with(LOG_ATTEMPT).then(|| LogPlace::after(self.log_place, window));
        self.log_place = place.or(self.log_place);
        self.queue.push(&held.id, HistoryRow::of(window, held.attempt.clone(), place));
    }

    fn let_go(&mut self, run: &str, phase: Phase) {
        if let Some(held) = self.held.remove(run) {
            self.queue.end(&held.id, phase);
        }
    }
}

impl<F: FnMut(String) + Send> Observer for Recorder<F> {
    fn input(&mut self, now: f64, input: &Input) {
        if let Input::Message { message: Message::Hello(hello), .. } = input
            && hello.rank == 0
        {
            self.attempt = hello.attempt.clone().unwrap_or_else(|| now.to_string()).into();
        }
    }

    fn event(&mut self, event: &Event) {
        match event {
            Event::Joined { run, rank: 0, info, .. } => self.hold(run, info),
            // The job is starting again, and its new rank 0 may be on another node: two writers would overwrite each other.
            Event::Joined { run, .. } if self.held.get(run).is_some_and(|held| held.rank_0_is_lost) => {
                self.let_go(run, Phase::Moved);
            }
            Event::Lost { run, rank: 0 } => {
                self.held.get_mut(run).into_iter().for_each(|held| held.rank_0_is_lost = true)
            }
            Event::Window { window, .. } => self.record(window),
            Event::Ended { run, finished: true, .. } => self.let_go(run, Phase::Finished),
            Event::Ended { run, finished: false, .. } if self.is_hanging_up => self.let_go(run, Phase::Moved),
            Event::Ended { run, finished: false, .. } => self.let_go(run, Phase::Lost(Instant::now())),
            _ => {}
        }
    }

    fn hanging_up(&mut self) {
        self.is_hanging_up = true;
    }
}
