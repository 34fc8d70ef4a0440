//! The timelines of the daemon's runs. The ledger itself keeps only each run's last window.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::overview::Series;
use super::timeline::Timeline;
use crate::hub::Observer;
use crate::ledger::Event;
use crate::protocol::limits;
use crate::report::WindowSums;

/// Every live run, and as many that have ended.
const RUNS: usize = 2 * limits::LIVE_RUNS;

#[derive(Clone, Default)]
pub struct Timelines(Arc<Mutex<HashMap<Arc<str>, RunTimeline>>>);

#[derive(Default)]
struct RunTimeline {
    timeline: Timeline,
    /// The time of the last window, if a rank has joined since then.
    rejoined_after: Option<f64>,
    ended: bool,
}

impl Timelines {
    /// A run's latest windows, and all of it.
    pub fn series(&self, run: &str) -> (Series, Series) {
        self.0.lock().get(run).map(|entry| (entry.timeline.recent(), entry.timeline.whole())).unwrap_or_default()
    }

    fn note(&self, run: &Arc<str>, change: impl FnOnce(&mut RunTimeline)) {
        let mut entries = self.0.lock();
        if entries.len() >= RUNS && !entries.contains_key(run) {
            let ended = entries.iter().filter(|(_, entry)| entry.ended);
            let oldest = ended.min_by_key(|(_, entry)| entry.timeline.time().map(|time| (time * 1e6) as u64));
            let Some(oldest) = oldest.map(|(name, _)| name.clone()) else { return };
            entries.remove(&oldest);
        }
        change(entries.entry(run.clone()).or_default());
    }
}

impl Observer for Timelines {
    fn event(&mut self, event: &Event) {
        match event {
            Event::Joined { run, .. } => {
                self.note(run, |entry| (entry.rejoined_after, entry.ended) = (entry.timeline.time(), false))
            }
            Event::Window { window, .. } => self
                .note(&window.run, |entry| entry.timeline.push(&WindowSums::of(window, entry.rejoined_after.take()))),
            Event::Ended { run, .. } => self.note(run, |entry| entry.ended = true),
            Event::Superseded { run, .. } => _ = self.0.lock().remove(run),
            _ => {}
        }
    }
}
