//! A run's windows over time, in bounded memory however long it runs.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use super::overview::{Point, Series};
use crate::ledger::Fraction;
use crate::report::WindowSums;
use crate::text::shortened;

/// The latest windows, which are kept one by one.
const RECENT: usize = 150;
/// When the whole run has this many slots, neighbours merge. It is even.
const WHOLE: usize = 512;
const PAUSE_NAMES_BYTES: usize = 64;

/// A point of the chart with the sums behind its rates. Merging adds those, so a merged MFU is still work over capacity.
#[derive(Clone, Debug)]
struct Slot {
    point: Point,
    mfu: Fraction,
    throughput: Fraction,
}

#[derive(Debug, Default)]
pub struct Timeline {
    recent: VecDeque<Slot>,
    /// Seconds of the windows that have left `recent`.
    before_recent: f64,
    whole: Vec<Slot>,
    /// How often `whole` was halved, so that each of its slots takes 2 to this power windows.
    halvings: u32,
}

impl Timeline {
    pub fn push(&mut self, window: &WindowSums) {
        let slot = Slot::of(window);
        if self.recent.len() == RECENT
            && let Some(Slot { point, .. }) = self.recent.pop_front()
        {
            self.before_recent += point.seconds + point.paused;
        }
        self.recent.push_back(slot.clone());
        if let Some(last) = self.whole.last_mut().filter(|last| last.point.windows < 1 << self.halvings) {
            return last.absorb(&slot);
        }
        if self.whole.len() == WHOLE {
            self.halve();
        }
        self.whole.push(slot);
    }

    /// When the last window closed.
    pub fn time(&self) -> Option<f64> {
        self.recent.back()?.point.time
    }

    pub fn recent(&self) -> Series {
        Series { start: self.before_recent, points: self.recent.iter().map(|slot| slot.point.clone()).collect() }
    }

    pub fn whole(&self) -> Series {
        Series { start: 0.0, points: self.whole.iter().map(|slot| slot.point.clone()).collect() }
    }

    fn halve(&mut self) {
        let merge = |[first, second]: &[Slot; 2]| {
            let mut both = first.clone();
            both.absorb(second);
            both
        };
        self.whole = self.whole.as_chunks().0.iter().map(merge).collect();
        self.halvings += 1;
    }
}

impl Slot {
    fn of(window: &WindowSums) -> Slot {
        let ranks = f64::from(window.ranks.max(1));
        let point = Point {
            step: window.step,
            time: window.time(),
            windows: 1,
            seconds: window.step_seconds.top / ranks,
            paused: window.paused / ranks,
            pause: (!window.pauses.is_empty()).then(|| shortened(&window.pauses.join(", "), PAUSE_NAMES_BYTES)),
            mfu: window.mfu.value(),
            range: None,
            baseline: window.baseline(),
            tokens_per_second: window.throughput.value(),
        };
        Slot { point, mfu: window.mfu, throughput: window.throughput }
    }

    fn absorb(&mut self, later: &Slot) {
        self.mfu.add(later.mfu);
        self.throughput.add(later.throughput);
        let (a, b) = (&self.point, &later.point);
        let ranges = [a, b].into_iter().filter_map(|point| point.range.or(point.mfu.map(|mfu| [mfu, mfu])));
        self.point = Point {
            windows: a.windows + b.windows,
            seconds: a.seconds + b.seconds,
            paused: a.paused + b.paused,
            pause: match (a.paused > 0.0, b.paused > 0.0) {
                (true, true) if a.pause != b.pause => None,
                (true, _) => a.pause.clone(),
                (false, _) => b.pause.clone(),
            },
            mfu: self.mfu.value(),
            range: ranges.reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])]),
            tokens_per_second: self.throughput.value(),
            ..*b
        };
    }
}
