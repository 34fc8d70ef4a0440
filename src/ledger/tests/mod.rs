//! The ledger under simulated time.
//!
//! In the base case a token costs 50 GFLOP and a device peaks at 1,000 TFLOP/s, so 8,000 tokens a second are 40%.

mod accounting;
mod bounds;
mod devices;
mod findings;
pub mod job;
mod lifecycle;
mod properties;
mod windows;

use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::protocol;

#[derive(Default)]
pub struct Bench {
    pub ledger: Ledger,
    pub now: f64,
    pub events: Vec<Event>,
    connections: ConnectionId,
}

fn merged(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

#[track_caller]
pub fn assert_near(actual: impl Into<Option<f64>>, expected: f64) {
    let actual = actual.into().expect("the figure is absent");
    assert!((actual - expected).abs() <= 1e-9 * expected.abs().max(1.0), "{actual} is not {expected}");
}

impl Bench {
    pub fn handle(&mut self, input: Input) -> Result<(), Rejection> {
        let verdict = self.ledger.handle(self.now, &input);
        self.events.extend(std::iter::from_fn(|| self.ledger.poll_event()));
        verdict
    }

    pub fn send(&mut self, connection: ConnectionId, line: Value) -> Result<(), Rejection> {
        self.handle(Input::Message { connection, message: protocol::parse(line.to_string().as_bytes())? })
    }

    /// Says the base case's hello with `changes`, on a new connection.
    pub fn try_hello(&mut self, changes: Value) -> Result<ConnectionId, Rejection> {
        let base = json!({"type": "hello", "v": 1, "run": "r", "warmup_steps": 0, "flops_per_token": 50e9, "device": {"peak_tflops": 1000}});
        self.connections += 1;
        self.send(self.connections, merged(base, changes)).map(|()| self.connections)
    }

    /// Says hello, and reports that nothing is done yet.
    pub fn start(&mut self, changes: Value) -> ConnectionId {
        let first_step = changes["first_step"].as_u64().unwrap_or(0);
        let connection = self.try_hello(changes).unwrap();
        self.report(connection, first_step, 0.0, json!({}));
        connection
    }

    pub fn try_report(&mut self, connection: ConnectionId, step: u64, t: f64, totals: Value) -> Result<(), Rejection> {
        self.send(connection, merged(json!({"type": "step", "step": step, "t": t}), totals))
    }

    #[track_caller]
    pub fn report(&mut self, connection: ConnectionId, step: u64, t: f64, totals: Value) {
        self.try_report(connection, step, t, totals).unwrap();
    }

    /// Reports the base case's totals at `step`.
    #[track_caller]
    pub fn steady(&mut self, connection: ConnectionId, step: u64) {
        self.report(connection, step, step as f64, json!({"tokens": step * 8000}));
    }

    pub fn bye(&mut self, connection: ConnectionId) {
        self.send(connection, json!({"type": "bye"})).unwrap();
    }

    pub fn disconnect(&mut self, connection: ConnectionId) {
        self.handle(Input::Disconnect { connection }).unwrap();
    }

    pub fn configure(&mut self, settings: Settings) {
        self.handle(Input::Settings(Box::new(settings))).unwrap();
    }

    pub fn wait(&mut self, seconds: f64) {
        self.now += seconds;
        self.ledger.tick(self.now);
        self.events.extend(std::iter::from_fn(|| self.ledger.poll_event()));
    }

    pub fn run(&self) -> RunView {
        self.ledger.run(self.now, "r").unwrap()
    }

    pub fn rank(&self, index: usize) -> RankView {
        self.run().ranks.swap_remove(index)
    }

    pub fn reasons(&self) -> Vec<&'static str> {
        self.run().mfu_unavailable.iter().map(|gap| gap.reason.into()).collect()
    }

    pub fn windows(&self) -> Vec<Arc<Window>> {
        let window = |event: &Event| if let Event::Window { window, .. } = event { Some(window.clone()) } else { None };
        self.events.iter().filter_map(window).collect()
    }

    pub fn window_steps(&self) -> Vec<u64> {
        self.windows().iter().map(|window| window.step).collect()
    }

    pub fn window(&self) -> Arc<Window> {
        self.run().window.expect("no window has closed")
    }
}
