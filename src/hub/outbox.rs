//! Replies on their way to a rank. Those of a rank that does not read them are dropped, newest first.

use std::sync::Arc;

use serde::Serialize;
use tokio::sync::{Notify, mpsc};

use crate::ledger::Window;
use crate::protocol::{ACCEPTED_TYPES, Counted, Rejection};

const REPLIES: usize = 64;

pub type Line = Arc<[u8]>;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Reply<'a> {
    Window(&'a Window),
    Error(&'a Rejection),
    Counted(&'a Counted),
    Capabilities { accepts: &'a [&'a str] },
    Trace { id: u32, force: bool },
    Runs { runs: &'a [Arc<str>] },
    Done,
}

#[derive(Clone)]
pub struct Outbox {
    lines: mpsc::Sender<Line>,
    dismissed: Arc<Notify>,
    /// The id of the user at the other end, by the socket's peer credentials.
    pub user: Option<u32>,
}

impl Outbox {
    pub fn new(user: Option<u32>) -> (Outbox, mpsc::Receiver<Line>) {
        let (lines, queue) = mpsc::channel(REPLIES);
        (Outbox { lines, dismissed: Arc::default(), user }, queue)
    }

    pub fn send_window<'a>(outboxes: impl Iterator<Item = &'a Outbox>, window: &Window) {
        let mut encoded = None;
        for outbox in outboxes {
            _ = outbox.lines.try_send(encoded.get_or_insert_with(|| line(&Reply::Window(window))).clone());
        }
    }

    pub fn send_capabilities(&self) {
        _ = self.lines.try_send(line(&Reply::Capabilities { accepts: ACCEPTED_TYPES }));
    }

    pub fn send_trace_order(&self, id: u32, force: bool) {
        _ = self.lines.try_send(line(&Reply::Trace { id, force }));
    }

    pub fn send_runs(&self, runs: &[Arc<str>]) {
        _ = self.lines.try_send(line(&Reply::Runs { runs }));
    }

    pub fn send_done(&self) {
        _ = self.lines.try_send(line(&Reply::Done));
    }

    pub fn send_counted(&self, counted: &Counted) {
        _ = self.lines.try_send(line(&Reply::Counted(counted)));
    }

    /// Tells the rank why its connection ends, and ends it.
    pub fn dismiss(&self, notice: &Rejection) {
        self.send_error(notice);
        self.dismissed.notify_one();
    }

    pub fn send_error(&self, rejection: &Rejection) {
        if let Ok(place) = self.lines.try_reserve() {
            place.send(error_line(rejection));
        }
    }

    pub fn is_half_full(&self) -> bool {
        self.lines.capacity() <= REPLIES / 2
    }

    pub async fn dismissal(&self) {
        self.dismissed.notified().await;
    }
}

pub fn error_line(rejection: &Rejection) -> Line {
    line(&Reply::Error(rejection))
}

fn line(reply: &Reply) -> Line {
    let mut line = serde_json::to_vec(reply).expect("replies have only text keys");
    line.push(b'\n');
    line.into()
}
