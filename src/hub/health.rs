//! The daemon's own health: what it refused, and how its sources and sinks are doing.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use serde::Serialize;
use strum::IntoEnumIterator;

use super::Throttle;
use crate::protocol::{Fault, Rejection};
use crate::text::Printable;

#[derive(Default)]
pub struct Health {
    view: Mutex<HealthView>,
    complaints: Throttle,
}

#[derive(Clone, Debug, Serialize)]
pub struct HealthView {
    pub rejected: BTreeMap<Fault, u64>,
    /// Sources other than the samplers, which keep their own state.
    pub sources: BTreeMap<&'static str, bool>,
    pub sinks: BTreeMap<&'static str, SinkHealth>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct SinkHealth {
    /// Whether the latest attempt succeeded; `None` before the first.
    pub up: Option<bool>,
    pub failures: u64,
    /// Items given up for good.
    pub dropped: u64,
}

impl Default for HealthView {
    /// Counters start at zero, so that Prometheus sees their first increase.
    fn default() -> Self {
        HealthView {
            rejected: Fault::iter().map(|fault| (fault, 0)).collect(),
            sources: BTreeMap::new(),
            sinks: BTreeMap::new(),
        }
    }
}

impl Health {
    pub fn view(&self) -> HealthView {
        self.view.lock().clone()
    }

    /// Counts a rejection, and logs it at a limited rate.
    pub fn reject(&self, rejection: &Rejection) {
        *self.view.lock().rejected.entry(rejection.reason).or_default() += 1;
        if self.complaints.admits() {
            tracing::warn!("refused: {}", Printable(&rejection.message));
        }
    }

    pub fn set_source(&self, source: &'static str, up: bool) {
        self.view.lock().sources.insert(source, up);
    }

    /// Makes a sink's series appear, before it has tried anything.
    pub fn add_sink(&self, sink: &'static str) {
        self.view.lock().sinks.entry(sink).or_default();
    }

    /// Notes how an attempt went. Returns whether that differs from the attempt before, which is the time to log it.
    pub fn note_export(&self, sink: &'static str, succeeded: bool) -> bool {
        let mut view = self.view.lock();
        let health = view.sinks.entry(sink).or_default();
        health.failures += u64::from(!succeeded);
        health.up.replace(succeeded).unwrap_or(true) != succeeded
    }

    pub fn note_dropped(&self, sink: &'static str, items: u64) {
        self.view.lock().sinks.entry(sink).or_default().dropped += items;
    }
}
