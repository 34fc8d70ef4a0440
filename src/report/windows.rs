//! A run's windows, live or recorded: kept small because there can be millions, and merged over nodes.

use serde::Serialize;

use crate::ledger::{Fraction, Window, ratio};

/// A shorter time between two windows is only the delay of the reports of a rank that has joined.
const SHORTEST_RESTART_SECONDS: f64 = 0.5;

/// What charts and reports keep of a window.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(into = "WindowJson")]
pub struct WindowSums {
    /// The multiple of `log_every` that it belongs to, which all nodes agree on.
    pub boundary: u64,
    pub step: u64,
    /// Not a number for a log, which has no clock.
    pub time: f64,
    pub ranks: u32,
    /// It is the first after a warm-up.
    pub cold: bool,
    pub mfu: Fraction,
    /// Not a number where they are unknown.
    pub full_attention_flops: f64,
    pub step_seconds: Fraction,
    pub throughput: Fraction,
    /// The FLOPs that the baseline expected. Not a number before there is one.
    pub expected_flops: f64,
    /// Seconds in pauses and in a restart before the window, summed over ranks, and the names of those.
    pub paused: f64,
    pub pauses: Vec<String>,
}

/// An entry of a report's `windows`.
#[derive(Serialize)]
struct WindowJson {
    step: u64,
    time: Option<f64>,
    ranks: u32,
    step_seconds: Option<f64>,
    mfu: Option<f64>,
    mfu_full_attention: Option<f64>,
    mfu_baseline: Option<f64>,
    tokens_per_second_per_device: Option<f64>,
}

impl From<WindowSums> for WindowJson {
    fn from(sums: WindowSums) -> WindowJson {
        WindowJson {
            step: sums.step,
            time: sums.time(),
            ranks: sums.ranks,
            step_seconds: sums.step_seconds.value(),
            mfu: sums.mfu.value(),
            mfu_full_attention: ratio(sums.full_attention_flops, sums.mfu.bottom),
            mfu_baseline: sums.baseline(),
            tokens_per_second_per_device: sums.throughput.value(),
        }
    }
}

impl WindowSums {
    /// `rejoined_after` is the time of the window before, if a rank has joined since then.
    pub fn of(window: &Window, rejoined_after: Option<f64>) -> WindowSums {
        let (tally, ranks) = (&window.tally, window.ranks.len().max(1) as f64);
        let (flops, capacity) = (&tally.with_peak.flops, tally.with_peak.capacity.train);
        let pauses = tally.seconds.pauses.iter().filter(|(_, seconds)| **seconds > 0.0);
        let mut pauses: Vec<_> = pauses.map(|(name, _)| name.to_string()).collect();
        let mut paused: f64 = tally.seconds.pauses.values().sum();

        // No window holds a restart or its warm-up, so they are what is left of the time between two windows.
        let restart =
            rejoined_after.map_or(0.0, |before| window.time - before - (tally.seconds.train + paused) / ranks);
        if restart >= SHORTEST_RESTART_SECONDS {
            pauses.insert(0, "restart".into());
            paused += restart * ranks;
        }
        WindowSums {
            boundary: window.ranks.first().map_or(window.step, |rank| rank.boundary),
            step: window.step,
            time: window.time,
            ranks: window.ranks.len() as u32,
            cold: false,
            mfu: Fraction { top: flops.model, bottom: capacity },
            full_attention_flops: flops.full_attention.unwrap_or(f64::NAN),
            step_seconds: tally.step_seconds,
            throughput: tally.throughput,
            expected_flops: if capacity > 0.0 { window.mfu_baseline.unwrap_or(f64::NAN) * capacity } else { 0.0 },
            paused,
            pauses,
        }
    }

    pub fn time(&self) -> Option<f64> {
        self.time.is_finite().then_some(self.time)
    }

    pub fn baseline(&self) -> Option<f64> {
        ratio(self.expected_flops, self.mfu.bottom)
    }

    /// Adds another node's window of the same steps.
    fn add(&mut self, other: &WindowSums) {
        self.step = self.step.max(other.step);
        self.time = self.time.max(other.time);
        self.ranks += other.ranks;
        self.cold |= other.cold;
        self.mfu.add(other.mfu);
        self.full_attention_flops += other.full_attention_flops;
        self.step_seconds.add(other.step_seconds);
        self.throughput.add(other.throughput);
        self.expected_flops += other.expected_flops;
        self.paused += other.paused;
        for name in &other.pauses {
            if !self.pauses.contains(name) {
                self.pauses.push(name.clone());
            }
        }
    }
}

/// Where a window stands among those of its node.
#[derive(Clone, Copy)]
struct Place {
    boundary: u64,
    node: usize,
    /// How often the node had gone back to an earlier step.
    pass: u32,
    index: u32,
}

/// Adds up the nodes' windows of the same steps. Each node's are in the order in which they closed.
pub fn merge(mut nodes: Vec<Vec<WindowSums>>) -> Vec<WindowSums> {
    if nodes.len() <= 1 {
        return nodes.pop().unwrap_or_default();
    }
    let mut places = Vec::new();
    for (node, windows) in nodes.iter().enumerate() {
        let mut pass = 0;
        for (index, window) in windows.iter().enumerate() {
            pass += u32::from(index > 0 && window.boundary <= windows[index - 1].boundary);
            places.push(Place { boundary: window.boundary, node, pass, index: index as u32 });
        }
    }
    places.sort_unstable_by_key(|place| (place.boundary, place.node, place.index));
    let window = |place: &Place| &nodes[place.node][place.index as usize];

    let mut merged: Vec<(u32, WindowSums)> = Vec::new();
    for same_steps in places.chunk_by(|a, b| a.boundary == b.boundary) {
        // After a rewind a node has several windows of these steps. The node with the most says how many there were.
        let mut by_node: Vec<_> = same_steps.chunk_by(|a, b| a.node == b.node).collect();
        by_node.sort_by_key(|places| std::cmp::Reverse(places.len()));
        let start = merged.len();
        merged.extend(by_node[0].iter().map(|place| (place.pass, window(place).clone())));
        let sums = &mut merged[start..];
        for places in &by_node[1..] {
            for (i, place) in places.iter().enumerate() {
                // Nodes' clocks differ, so they decide only where the order cannot.
                let at = if places.len() == sums.len() { i } else { nearest(sums, window(place).time) };
                sums[at].0 = sums[at].0.max(place.pass);
                sums[at].1.add(window(place));
            }
        }
    }
    merged.sort_by_key(|(pass, window)| (*pass, window.boundary));
    merged.into_iter().map(|(_, window)| window).collect()
}

fn nearest(sums: &[(u32, WindowSums)], time: f64) -> usize {
    let distance = |at: &usize| (sums[*at].1.time - time).abs();
    (0..sums.len()).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0)
}
