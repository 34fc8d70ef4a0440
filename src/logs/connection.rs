//! A followed log's connection to the hub.

use crate::hub::Hub;
use crate::ledger::{ConnectionId, Input};
use crate::protocol::{Message, Report};

/// The ledger learns how often a rank reports from when its reports arrive, and the lines that a log already held arrive
/// all at once. Later lines that are further apart than this would look like stalls, so the last report is repeated.
const SPARSE_SECONDS: f64 = 30.0;
/// A job counts as stalled after this many of its usual gaps between lines, as any rank does in the ledger.
const GAPS_ALLOWED: f64 = 5.0;

pub struct Connection {
    hub: Hub,
    id: Option<ConnectionId>,
    hello: Option<Message>,
    report: Option<Report>,
    /// The seconds that the latest logged line covered.
    gap: f64,
    /// When the log last said something, and when the hub last heard something.
    logged: f64,
    sent: f64,
}

impl Connection {
    pub fn new(hub: Hub) -> Connection {
        Connection { hub, id: None, hello: None, report: None, gap: 0.0, logged: 0.0, sent: 0.0 }
    }

    pub fn send(&mut self, message: Message) {
        self.logged = self.hub.now();
        match &message {
            Message::Hello(_) => {
                self.hello = Some(message);
                return self.connect();
            }
            Message::Step(report) => {
                let before = self.report.replace(report.clone()).filter(|before| before.step < report.step);
                self.gap = before.map_or(self.gap, |before| report.t - before.t);
            }
            Message::Bye => self.report = None,
            Message::Recording(_) => {}
        }
        if self.id.is_none() {
            self.connect();
        }
        self.submit(message);
    }

    /// How long the log may be silent while its job trains.
    pub fn patience(&self) -> f64 {
        self.stall_after().max(GAPS_ALLOWED * self.gap)
    }

    /// Repeats the latest report while the next line of a sparse log is not yet overdue.
    pub fn keep_alive(&mut self) {
        let (now, stall_after) = (self.hub.now(), self.stall_after());
        let is_due = now - self.sent > stall_after / 2.0;
        let is_early = now - self.logged + stall_after < self.patience();
        if self.gap > SPARSE_SECONDS
            && is_due
            && is_early
            && let Some(report) = self.report.clone()
        {
            self.submit(Message::Step(report));
        }
    }

    /// Leaves without `bye`. Another report connects again, in the same attempt.
    pub fn leave(&mut self) {
        if let Some(connection) = self.id.take() {
            self.hub.disconnect(connection);
        }
    }

    /// Read from the ledger each time, since a reload may have changed it.
    fn stall_after(&self) -> f64 {
        self.hub.with_ledger(|ledger, _| ledger.settings().stall_after)
    }

    /// The new connection takes the rank over from the old one, which therefore needs no closing.
    fn connect(&mut self) {
        if let Some(hello) = self.hello.clone() {
            self.id = Some(self.hub.connect(None));
            self.submit(hello);
        }
    }

    fn submit(&mut self, message: Message) {
        let Some(connection) = self.id else { return };
        self.sent = self.hub.now();
        if let Err(rejection) = self.hub.submit(&Input::Message { connection, message }) {
            self.hub.health().reject(&rejection);
        }
    }
}
