//! Where the daemon's parts meet: sources submit inputs, and sinks observe events or read the status.

mod health;
mod outbox;
mod panics;
pub mod service;
mod throttle;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;

pub use health::{Health, HealthView};
pub use outbox::{Line, Outbox, error_line};
use panics::Panics;
pub use service::Service;
pub use throttle::Throttle;

use crate::hardware;
use crate::ledger::{ConnectionId, Event, Input, Ledger, RunView};
use crate::protocol::{Fault, Message, Rejection};

/// Sees what the ledger accepts and what follows from it.
///
/// It is called with the ledger locked, so it must return at once and not call the hub: a sink puts what it needs on a
/// bounded queue for a thread of its own.
pub trait Observer: Send {
    fn input(&mut self, _now: f64, _input: &Input) {}
    fn event(&mut self, _event: &Event) {}
    /// The ledger as an input has left it.
    fn ledger(&mut self, _ledger: &Ledger) {}
    /// The daemon is about to close the connections of ranks that may train on. Their loss says nothing of their job.
    fn hanging_up(&mut self) {}
}

/// Everything that is exported, at one moment. As JSON it is `/api/v1/runs`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Status {
    /// Seconds since 1970.
    pub time: f64,
    pub runs: Vec<RunView>,
    pub hardware: hardware::Snapshot,
    pub health: HealthView,
}

#[derive(Clone, Default)]
pub struct Hub(Arc<Shared>);

#[derive(Default)]
struct Shared {
    clock: Clock,
    /// Held only for arithmetic: never across a wait for a socket, a driver or a sink.
    state: Mutex<State>,
    board: hardware::Board,
    health: Health,
    panics: Panics,
    connections: AtomicU64,
}

#[derive(Default)]
struct State {
    ledger: Ledger,
    observers: Vec<Box<dyn Observer>>,
    outboxes: HashMap<ConnectionId, Outbox>,
}

/// The wall clock as it stood at the start, moved on by the monotonic clock, so that it never jumps.
struct Clock {
    started: Instant,
    epoch: f64,
}

impl Default for Clock {
    fn default() -> Self {
        Clock { started: Instant::now(), epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64() }
    }
}

impl Hub {
    /// The ledger's time: seconds since 1970, in whole microseconds so that a journal stores it exactly.
    pub fn now(&self) -> f64 {
        let clock = &self.0.clock;
        ((clock.epoch + clock.started.elapsed().as_secs_f64()) * 1e6).round() / 1e6
    }

    pub fn board(&self) -> &hardware::Board {
        &self.0.board
    }

    pub fn health(&self) -> &Health {
        &self.0.health
    }

    pub fn panics(&self) -> &Panics {
        &self.0.panics
    }

    pub fn observe(&self, observer: impl Observer + 'static) {
        self.0.state.lock().observers.push(Box::new(observer));
    }

    /// A new connection. Replies to it go to `outbox`, if it has one.
    pub fn connect(&self, outbox: Option<Outbox>) -> ConnectionId {
        let connection = self.0.connections.fetch_add(1, Ordering::Relaxed);
        self.0.state.lock().outboxes.extend(outbox.map(|outbox| (connection, outbox)));
        connection
    }

    pub fn disconnect(&self, connection: ConnectionId) {
        let mut state = self.0.state.lock();
        state.outboxes.remove(&connection);
        if state.ledger.has_rank(connection) {
            _ = state.submit(self.now(), &Input::Disconnect { connection });
        }
    }

    pub fn announce_hang_up(&self) {
        self.0.state.lock().observers.iter_mut().for_each(|observer| observer.hanging_up());
    }

    pub fn submit(&self, input: &Input) -> Result<(), Rejection> {
        let Input::Message { connection, message: Message::Hello(hello) } = input else {
            return self.0.state.lock().submit(self.now(), input);
        };
        // Counting a model takes long, so it is done before the lock. The ledger finds the result while it is held here.
        let pricer = self.0.state.lock().ledger.pricer();
        let _priced = pricer.price(hello);
        let mut state = self.0.state.lock();
        state.submit(self.now(), input)?;
        if hello.capabilities {
            state.outboxes.get(connection).inspect(|outbox| outbox.send_capabilities());
        }
        Ok(())
    }

    /// Submits inputs so that no status falls between them. Those that are refused are dropped.
    pub fn submit_all(&self, inputs: &[Input]) {
        let mut state = self.0.state.lock();
        let now = self.now();
        inputs.iter().for_each(|input| _ = state.submit(now, input));
    }

    /// Refuses unless the user at the other end of `asker` is the run's, the daemon's or root.
    pub fn permit(&self, asker: &Outbox, run: &str) -> Result<(), Rejection> {
        let state = self.0.state.lock();
        let user_of = |connection| state.outboxes.get(&connection).and_then(|outbox| outbox.user);
        let owners: Vec<_> = state.ledger.connections_of(run).map(user_of).collect();
        let owns = |user| !owners.is_empty() && owners.iter().all(|owner| *owner == Some(user));
        if !asker.user.is_some_and(|user| user == 0 || user == nix::unistd::geteuid().as_raw() || owns(user)) {
            return Err(
                Fault::Forbidden.because(format!("only the user of run `{run}`, the daemon's or root may ask that"))
            );
        }
        Ok(())
    }

    pub fn outbox(&self, connection: ConnectionId) -> Option<Outbox> {
        self.0.state.lock().outboxes.get(&connection).cloned()
    }

    pub fn tick(&self) {
        self.with_ledger(|ledger, now| ledger.tick(now));
    }

    pub fn status(&self) -> Status {
        let (time, runs) = self.with_ledger(|ledger, now| {
            ledger.tick(now);
            (now, ledger.runs(now))
        });
        Status { time, runs, hardware: self.board().snapshot(), health: self.health().view() }
    }

    /// Lends out the ledger, with the time. Inputs go through [`Hub::submit`] instead, so that observers see them.
    pub fn with_ledger<T>(&self, work: impl FnOnce(&mut Ledger, f64) -> T) -> T {
        let mut state = self.0.state.lock();
        let result = work(&mut state.ledger, self.now());
        state.deliver_events();
        result
    }
}

impl State {
    fn submit(&mut self, now: f64, input: &Input) -> Result<(), Rejection> {
        let verdict = self.ledger.handle(now, input);
        if verdict.is_ok() {
            self.observers.iter_mut().for_each(|observer| observer.input(now, input));
        }
        self.deliver_events();
        self.observers.iter_mut().for_each(|observer| observer.ledger(&self.ledger));
        verdict
    }

    fn deliver_events(&mut self) {
        while let Some(event) = self.ledger.poll_event() {
            match &event {
                Event::Window { window, listeners } => {
                    Outbox::send_window(listeners.iter().filter_map(|listener| self.outboxes.get(listener)), window);
                }
                Event::Dismissed { connection, notice } => {
                    if let Some(outbox) = self.outboxes.remove(connection) {
                        outbox.dismiss(notice);
                    }
                }
                _ => {}
            }
            self.observers.iter_mut().for_each(|observer| observer.event(&event));
        }
    }
}

pub fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}
