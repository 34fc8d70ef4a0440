//! A run's windows over time, in bounded memory however long it runs.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use super::overview::{Point, Series};
use crate::ledger::ratio;

/// The latest windows, which are kept one by one.
const RECENT: usize = 150;
/// When the whole run has this many stretches, neighbours merge. It is even.
const WHOLE: usize = 512;

/// The sums of one window, or of several in a row. Merging adds them, so a thinned MFU is still work over capacity.
#[derive(Clone, Debug, Default)]
pub struct Stretch {
    pub step: u64,
    pub time: Option<f64>,
    /// These two are means over ranks.
    pub seconds: f64,
    pub paused: f64,
    /// The name of what `paused` was spent on, if that is one thing.
    pub pause: Option<Arc<str>>,
    pub model_flops: f64,
    pub peak_flops: f64,
    pub tokens: f64,
    pub device_seconds: f64,
    pub baseline: Option<f64>,
}

#[derive(Clone, Debug)]
struct Slot {
    sum: Stretch,
    windows: u64,
    range: Option<[f64; 2]>,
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
    pub fn push(&mut self, window: Stretch) {
        let range = ratio(window.model_flops, window.peak_flops).map(|mfu| [mfu, mfu]);
        let slot = Slot { sum: window, windows: 1, range };
        if self.recent.len() == RECENT
            && let Some(Slot { sum, .. }) = self.recent.pop_front()
        {
            self.before_recent += sum.seconds + sum.paused;
        }
        self.recent.push_back(slot.clone());
        if let Some(last) = self.whole.last_mut().filter(|last| last.windows < 1 << self.halvings) {
            return last.absorb(&slot);
        }
        if self.whole.len() == WHOLE {
            self.halve();
        }
        self.whole.push(slot);
    }

    /// When the last window closed.
    pub fn time(&self) -> Option<f64> {
        self.recent.back()?.sum.time
    }

    pub fn recent(&self) -> Series {
        Series { start: self.before_recent, points: self.recent.iter().map(Slot::point).collect() }
    }

    pub fn whole(&self) -> Series {
        Series { start: 0.0, points: self.whole.iter().map(Slot::point).collect() }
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
    fn absorb(&mut self, later: &Slot) {
        let (a, b) = (&self.sum, &later.sum);
        let pause = match (a.paused > 0.0, b.paused > 0.0) {
            (true, true) if a.pause != b.pause => None,
            (true, _) => a.pause.clone(),
            (false, _) => b.pause.clone(),
        };
        self.sum = Stretch {
            seconds: a.seconds + b.seconds,
            paused: a.paused + b.paused,
            pause,
            model_flops: a.model_flops + b.model_flops,
            peak_flops: a.peak_flops + b.peak_flops,
            tokens: a.tokens + b.tokens,
            device_seconds: a.device_seconds + b.device_seconds,
            ..*b
        };
        self.windows += later.windows;
        self.range = self.range.into_iter().chain(later.range).reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])]);
    }

    fn point(&self) -> Point {
        let sum = &self.sum;
        Point {
            step: sum.step,
            time: sum.time,
            windows: self.windows,
            seconds: sum.seconds,
            paused: sum.paused,
            pause: sum.pause.as_deref().map(String::from),
            mfu: ratio(sum.model_flops, sum.peak_flops),
            range: self.range.filter(|_| self.windows > 1),
            baseline: sum.baseline,
            tokens_per_second: ratio(sum.tokens, sum.device_seconds),
        }
    }
}
