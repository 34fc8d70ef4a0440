//! A ledger that is fed from a file, as the hub feeds the daemon's.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::ledger::{ConnectionId, Detector, Event, Input, Ledger};
use crate::protocol::{Hello, Message, Rejection};

/// Long enough for every open window to stop waiting for its missing ranks.
const AFTERMATH_SECONDS: f64 = 60.0;

pub type Detectors = Vec<(Arc<str>, Detector)>;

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
}

impl Player {
    pub(super) fn knowing(detectors: Detectors) -> Player {
        let mut player = Player::default();
        detectors.into_iter().for_each(|(run, detector)| player.ledger.restore(run, detector));
        player
    }

    pub fn play(&mut self, time: f64, input: &Input, observer: &mut impl ReplayObserver) -> Result<(), Rejection> {
        self.now = self.now.max(time);
        if let Input::Message { message: Message::Hello(hello), .. } = input {
            observer.hello(&self.ledger, self.now, hello);
        }
        let verdict = self.ledger.handle(self.now, input);
        match *input {
            Input::Message { connection, message: Message::Hello(_) } if verdict.is_ok() => {
                self.connected.insert(connection);
            }
            Input::Message { connection, message: Message::Bye } | Input::Disconnect { connection } => {
                self.connected.remove(&connection);
            }
            _ => {}
        }
        self.deliver_events(observer);
        verdict
    }

    /// Whether these connections, and no others, speak for ranks.
    pub(super) fn has_exactly(&self, connections: impl Iterator<Item = ConnectionId>) -> bool {
        self.connected == connections.collect()
    }

    pub fn finish(mut self, origin: Option<&Origin>, observer: &mut impl ReplayObserver) -> Detectors {
        self.ledger.tick(self.now + AFTERMATH_SECONDS);
        self.deliver_events(observer);
        observer.end(&self.ledger, self.now, origin);
        self.ledger.into_detectors().collect()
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
