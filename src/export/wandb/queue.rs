//! The rows that wait for the server, and how each of their runs stands.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use super::SINK;
use super::history::HistoryRow;
use super::sibling::Sibling;
use crate::hub::Hub;

/// Over all runs. Beyond it, the run with the most loses its oldest.
const MAX_ROWS: usize = 16_384;
/// Runs that have ended stay until they are delivered. Beyond this many, the rows of a new one are dropped.
const MAX_RUNS: usize = 256;
/// Rows of one request: under 1 MiB.
pub const BATCH: usize = 1000;

pub struct Queue {
    state: Mutex<State>,
    emptied: Condvar,
    hub: Hub,
}

#[derive(Default)]
struct State {
    /// Under their ids. Each has one writer, which removes it.
    runs: BTreeMap<String, Backlog>,
    waiting: usize,
    stopping: bool,
}

struct Backlog {
    sibling: Arc<Sibling>,
    phase: Phase,
    rows: VecDeque<HistoryRow>,
    /// Taken by the writer, and not yet accepted by the server.
    in_flight: usize,
    news: Arc<Notify>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Live,
    Finished,
    /// Its ranks went without `bye`, at this time.
    Lost(Instant),
    /// The job goes on, but this daemon no longer writes its history.
    Moved,
}

/// A run at one moment.
pub struct Standing {
    pub sibling: Arc<Sibling>,
    pub phase: Phase,
    pub rows: usize,
    pub stopping: bool,
    /// Tells of a change that the writer may want to act on.
    pub news: Arc<Notify>,
}

impl Queue {
    pub fn new(hub: Hub) -> Queue {
        Queue { state: Mutex::default(), emptied: Condvar::new(), hub }
    }

    /// Makes a run live. Returns whether it needs a writer.
    pub fn open(&self, id: &str, sibling: Sibling) -> bool {
        let (mut state, sibling) = (self.state.lock(), Arc::new(sibling));
        if let Some(backlog) = state.runs.get_mut(id) {
            (backlog.sibling, backlog.phase) = (sibling, Phase::Live);
            backlog.news.notify_one();
            return false;
        }
        let has_room = state.runs.len() < MAX_RUNS;
        if has_room {
            let backlog =
                Backlog { sibling, phase: Phase::Live, rows: VecDeque::new(), in_flight: 0, news: Arc::default() };
            state.runs.insert(id.into(), backlog);
        }
        has_room
    }

    pub fn end(&self, id: &str, phase: Phase) {
        if let Some(backlog) = self.state.lock().runs.get_mut(id) {
            backlog.phase = phase;
            backlog.news.notify_one();
        }
    }

    /// A row of a run that was refused, or had no room, is dropped.
    pub fn push(&self, id: &str, row: HistoryRow) {
        let mut state = self.state.lock();
        let Some(backlog) = state.runs.get_mut(id) else { return self.count_dropped(1) };
        backlog.rows.push_back(row);
        if [1, BATCH].contains(&backlog.rows.len()) {
            backlog.news.notify_one();
        }
        if state.waiting < MAX_ROWS {
            state.waiting += 1;
        } else if let Some(longest) = state.runs.values_mut().max_by_key(|backlog| backlog.rows.len()) {
            longest.rows.pop_front();
            self.count_dropped(1);
        }
    }

    pub fn standing(&self, id: &str) -> Option<Standing> {
        let state = self.state.lock();
        let Backlog { sibling, phase, rows, news, .. } = state.runs.get(id)?;
        let (sibling, news) = (sibling.clone(), news.clone());
        Some(Standing { sibling, phase: *phase, rows: rows.len(), stopping: state.stopping, news })
    }

    /// The oldest rows, up to a batch.
    pub fn take(&self, id: &str) -> Vec<HistoryRow> {
        let mut state = self.state.lock();
        let Some(backlog) = state.runs.get_mut(id) else { return Vec::new() };
        backlog.in_flight = backlog.rows.len().min(BATCH);
        let rows: Vec<_> = backlog.rows.drain(..backlog.in_flight).collect();
        backlog.rows.shrink_to(2 * backlog.rows.len());
        state.waiting -= rows.len();
        rows
    }

    /// The server has the rows that were last taken.
    pub fn confirm(&self, id: &str) {
        self.state.lock().runs.get_mut(id).into_iter().for_each(|backlog| backlog.in_flight = 0);
    }

    /// Removes a run that was written to the end of `phase`, unless it has come back since. Returns whether it did.
    pub fn release(&self, id: &str, phase: Phase) -> bool {
        let mut state = self.state.lock();
        let is_done = state.runs.get(id).is_none_or(|backlog| backlog.phase == phase && backlog.rows.is_empty());
        if is_done {
            self.remove(&mut state, id);
        }
        is_done
    }

    /// Removes a run with all its rows.
    pub fn abandon(&self, id: &str) {
        self.remove(&mut self.state.lock(), id);
    }

    /// Has every writer flush and end. Returns how many rows were still undelivered at the deadline.
    pub fn drain(&self, deadline: Instant) -> usize {
        let mut state = self.state.lock();
        state.stopping = true;
        state.runs.values().for_each(|backlog| backlog.news.notify_one());
        self.emptied.wait_while_until(&mut state, |state| !state.runs.is_empty(), deadline);
        state.waiting + state.runs.values().map(|backlog| backlog.in_flight).sum::<usize>()
    }

    fn remove(&self, state: &mut State, id: &str) {
        if let Some(backlog) = state.runs.remove(id) {
            state.waiting -= backlog.rows.len();
            self.count_dropped(backlog.rows.len() + backlog.in_flight);
            self.emptied.notify_all();
        }
    }

    fn count_dropped(&self, rows: usize) {
        self.hub.health().note_dropped(SINK, rows as u64);
    }
}
