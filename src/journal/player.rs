//! A ledger that is fed from a file, as the hub feeds the daemon's.

use std::collections::BTreeSet;

use crate::ledger::{ConnectionId, Event, Input, Ledger, Memory};
use crate::protocol::{Hello, Message, Rejection};

/// Long enough for every open window to stop waiting for its missing ranks.
const AFTERMATH_SECONDS: f64 = 60.0;
/// How often a replay looks for stalls, as a daemon does.
const TICK_SECONDS: f64 = 0.5;

/// The daemon that a ledger's input was recorded by.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub host: String,
    /// The same for daemons that took over from one another.
    pub lineage: String,
}

/// Follows a replay, which is one ledger after another.
pub trait ReplayObserver {
    /// A hello is about to be handled.
    fn hello(&mut self, _ledger: &Ledger, _now: f64, _hello: &Hello) {}
    /// The hello was handled, and its events were seen.
    fn joined(&mut self, _now: f64, _hello: &Hello) {}
    fn event(&mut self, _ledger: &Ledger, _now: f64, _event: Event) {}
    /// The ledger has had its last input. A training log has no origin.
    fn end(&mut self, _ledger: &Ledger, _now: f64, _origin: Option<&Origin>) {}
}

impl ReplayObserver for () {}

#[derive(Default)]
pub struct Player {
    ledger: Ledger,
    now: f64,
    connected: BTreeSet<ConnectionId>,
    /// When it last looked for stalls. A log has no clock, so its silences are none.
    ticked: Option<f64>,
}

impl Player {
    pub(super) fn knowing(memories: Vec<Memory>) -> Player {
        let mut player = Player { ticked: Some(0.0), ..Player::default() };
        memories.into_iter().for_each(|memory| player.recall(memory));
        player
    }

    pub(super) fn recall(&mut self, memory: Memory) {
        self.ledger.recall(memory);
    }

    /// Passes over a gap in the journal, which is no silence of the ranks.
    pub(super) fn skip_to(&mut self, time: f64) {
        self.ticked = Some(time);
    }

    pub fn play(&mut self, time: f64, input: &Input, observer: &mut impl ReplayObserver) -> Result<(), Rejection> {
        self.now = self.now.max(time);
        if self.ticked.is_some_and(|ticked| self.now - ticked >= TICK_SECONDS) {
            self.ticked = Some(self.now);
            self.ledger.tick(self.now);
        }
        let hello = if let Input::Message { message: Message::Hello(hello), .. } = input { Some(hello) } else { None };
        hello.inspect(|hello| observer.hello(&self.ledger, self.now, hello));
        let verdict = self.ledger.handle(self.now, input);
        match *input {
            Input::Message { connection, message: Message::Hello(_) } if verdict.is_ok() => {
                self.connected.insert(connection);
            }
            Input::Message { connection, message: Message::Bye } | Input::Disconnect { connection } => {
                self.connected.remove(&connection);
            }
            // The daemon looked again before much else could happen.
            Input::Stack { .. } => self.ticked = Some(0.0),
            _ => {}
        }
        self.deliver_events(observer);
        hello.inspect(|hello| observer.joined(self.now, hello));
        verdict
    }

    /// Whether these connections, and no others, speak for ranks.
    pub(super) fn has_exactly(&self, connections: impl Iterator<Item = ConnectionId>) -> bool {
        self.connected == connections.collect()
    }

    pub fn finish(mut self, origin: Option<&Origin>, observer: &mut impl ReplayObserver) -> Vec<Memory> {
        if self.ticked.is_some() {
            self.ledger.tick(self.now);
        }
        self.ledger.close_overdue_windows(self.now + AFTERMATH_SECONDS);
        self.deliver_events(observer);
        observer.end(&self.ledger, self.now, origin);
        self.ledger.memories().collect()
    }

    fn deliver_events(&mut self, observer: &mut impl ReplayObserver) {
        while let Some(event) = self.ledger.poll_event() {
            if let Event::Dismissed { connection, .. } = &event {
                self.connected.remove(connection);
            }
            observer.event(&self.ledger, self.now, event);
        }
    }
}
