//! The timelines of the daemon's runs. The ledger itself keeps only each run's last window.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::overview::Series;
use super::timeline::{Stretch, Timeline};
use crate::hub::Observer;
use crate::ledger::{Event, Window};
use crate::protocol::limits;
use crate::text::shortened;

/// Every live run, and as many that have ended.
const RUNS: usize = 2 * limits::LIVE_RUNS;
/// A shorter gap after a rank has joined is only the delay of its reports.
const SHORTEST_RESTART_SECONDS: f64 = 0.5;
const PAUSE_NAME_BYTES: usize = 64;

#[derive(Clone, Default)]
pub struct History(Arc<Mutex<HashMap<Arc<str>, Trace>>>);

#[derive(Default)]
struct Trace {
    timeline: Timeline,
    /// A rank has joined since the last window.
    rejoined: bool,
    ended: bool,
}

impl History {
    /// A run's latest windows, and all of it.
    pub fn series(&self, run: &str) -> (Series, Series) {
        self.traces().get(run).map(|trace| (trace.timeline.recent(), trace.timeline.whole())).unwrap_or_default()
    }

    fn traces(&self) -> MutexGuard<'_, HashMap<Arc<str>, Trace>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, run: &Arc<str>, change: impl FnOnce(&mut Trace)) {
        let mut traces = self.traces();
        if traces.len() >= RUNS && !traces.contains_key(run) {
            let ended = traces.iter().filter(|(_, trace)| trace.ended);
            let oldest = ended.min_by_key(|(_, trace)| trace.timeline.time().map(|time| (time * 1e6) as u64));
            let Some(oldest) = oldest.map(|(name, _)| name.clone()) else { return };
            traces.remove(&oldest);
        }
        change(traces.entry(run.clone()).or_default());
    }
}

impl Observer for History {
    fn event(&mut self, event: &Event) {
        match event {
            Event::Joined { run, .. } => self.note(run, |trace| (trace.rejoined, trace.ended) = (true, false)),
            Event::Window { window, .. } => self.note(&window.run, |trace| trace.push(window)),
            Event::Ended { run, .. } => self.note(run, |trace| trace.ended = true),
            _ => {}
        }
    }
}

impl Trace {
    fn push(&mut self, window: &Window) {
        let (tally, ranks) = (&window.tally, window.ranks.len().max(1) as f64);
        let pauses = tally.seconds.pauses.iter().filter(|(_, seconds)| **seconds > 0.0);
        let mut names: Vec<_> = pauses.map(|(name, _)| name.as_str()).collect();
        let seconds = tally.seconds.train / ranks;
        let mut paused = tally.seconds.pauses.values().sum::<f64>() / ranks;

        // No window holds a restart or its warm-up, so they are what is left of the time between two windows.
        let before = self.timeline.time().filter(|_| self.rejoined);
        let gap = before.map_or(0.0, |before| window.time - before - seconds - paused);
        if gap >= SHORTEST_RESTART_SECONDS {
            names.insert(0, "restart");
            paused += gap;
        }
        self.rejoined = false;
        self.timeline.push(Stretch {
            step: window.step,
            time: Some(window.time),
            seconds,
            paused,
            pause: (!names.is_empty()).then(|| shortened(&names.join(", "), PAUSE_NAME_BYTES).into()),
            model_flops: tally.with_peak.flops.model,
            peak_flops: tally.with_peak.capacity.train,
            tokens: tally.throughput.top,
            device_seconds: tally.throughput.bottom,
            baseline: window.mfu_baseline,
        });
    }
}
