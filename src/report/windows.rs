//! A run's windows, kept small because there can be millions, and merged over nodes.

use std::sync::Arc;

use serde::Serialize;

use crate::ledger::{Fraction, Window};

/// The sums of one window.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(into = "Figures")]
pub struct Row {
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
    /// Seconds in pauses, summed over ranks, and the name of the longest.
    pub paused: f64,
    pub pause: Option<Arc<str>>,
}

#[derive(Serialize)]
pub struct Figures {
    pub step: u64,
    pub time: Option<f64>,
    pub ranks: u32,
    pub step_seconds: Option<f64>,
    pub mfu: Option<f64>,
    pub mfu_full_attention: Option<f64>,
    pub mfu_baseline: Option<f64>,
    pub tokens_per_second_per_device: Option<f64>,
}

impl From<Row> for Figures {
    fn from(row: Row) -> Figures {
        let of_peak = |top| Fraction { top, ..row.mfu }.value();
        Figures {
            step: row.step,
            time: Some(row.time).filter(|time| time.is_finite()),
            ranks: row.ranks,
            step_seconds: row.step_seconds.value(),
            mfu: row.mfu.value(),
            mfu_full_attention: of_peak(row.full_attention_flops),
            mfu_baseline: of_peak(row.expected_flops),
            tokens_per_second_per_device: row.throughput.value(),
        }
    }
}

impl Row {
    pub fn of(window: &Window, cold: bool) -> Row {
        let (tally, rated) = (&window.tally, &window.tally.with_peak);
        let capacity = rated.capacity.train;
        let longest = tally.seconds.pauses.iter().max_by(|a, b| a.1.total_cmp(b.1));
        Row {
            boundary: window.ranks.first().map_or(window.step, |rank| rank.boundary),
            step: window.step,
            time: window.time,
            ranks: window.ranks.len() as u32,
            cold,
            mfu: Fraction { top: rated.flops.model, bottom: capacity },
            full_attention_flops: rated.flops.full_attention.unwrap_or(f64::NAN),
            step_seconds: Fraction { top: tally.step_seconds.top, bottom: tally.step_seconds.bottom },
            throughput: Fraction { top: tally.throughput.top, bottom: tally.throughput.bottom },
            expected_flops: if capacity > 0.0 { window.mfu_baseline.unwrap_or(f64::NAN) * capacity } else { 0.0 },
            paused: tally.seconds.pauses.values().sum(),
            pause: longest.map(|(name, _)| name.as_str().into()),
        }
    }

    fn add(&mut self, other: &Row) {
        *self = Row {
            boundary: self.boundary,
            step: self.step.max(other.step),
            time: self.time.max(other.time),
            ranks: self.ranks + other.ranks,
            cold: self.cold || other.cold,
            mfu: Fraction::sum([self.mfu, other.mfu]),
            full_attention_flops: self.full_attention_flops + other.full_attention_flops,
            step_seconds: Fraction::sum([self.step_seconds, other.step_seconds]),
            throughput: Fraction::sum([self.throughput, other.throughput]),
            expected_flops: self.expected_flops + other.expected_flops,
            paused: self.paused + other.paused,
            pause: self.pause.take().or_else(|| other.pause.clone()),
        };
    }
}

/// Where a row stands among those of its node.
#[derive(Clone, Copy)]
struct Place {
    boundary: u64,
    node: usize,
    /// How often the node had gone back to an earlier step.
    pass: u32,
    index: u32,
}

/// Adds up the nodes' windows of the same steps. Each node's are in the order in which they closed.
pub fn merge(mut nodes: Vec<Vec<Row>>) -> Vec<Row> {
    if nodes.len() <= 1 {
        return nodes.pop().unwrap_or_default();
    }
    let mut places = Vec::new();
    for (node, rows) in nodes.iter().enumerate() {
        let mut pass = 0;
        for (index, row) in rows.iter().enumerate() {
            pass += u32::from(index > 0 && row.boundary <= rows[index - 1].boundary);
            places.push(Place { boundary: row.boundary, node, pass, index: index as u32 });
        }
    }
    places.sort_unstable_by_key(|place| (place.boundary, place.node, place.index));
    let row = |place: &Place| &nodes[place.node][place.index as usize];

    let mut merged: Vec<(u32, Row)> = Vec::new();
    for same_steps in places.chunk_by(|a, b| a.boundary == b.boundary) {
        // After a rewind a node has several windows of these steps. The node with the most says how many there were.
        let mut by_node: Vec<_> = same_steps.chunk_by(|a, b| a.node == b.node).collect();
        by_node.sort_by_key(|places| std::cmp::Reverse(places.len()));
        let start = merged.len();
        merged.extend(by_node[0].iter().map(|place| (place.pass, row(place).clone())));
        let sums = &mut merged[start..];
        for places in &by_node[1..] {
            for (i, place) in places.iter().enumerate() {
                // Nodes' clocks differ, so they decide only where the order cannot.
                let at = if places.len() == sums.len() { i } else { nearest(sums, row(place).time) };
                sums[at].0 = sums[at].0.max(place.pass);
                sums[at].1.add(row(place));
            }
        }
    }
    merged.sort_by_key(|(pass, row)| (*pass, row.boundary));
    merged.into_iter().map(|(_, row)| row).collect()
}

fn nearest(sums: &[(u32, Row)], time: f64) -> usize {
    let distance = |at: &usize| (sums[*at].1.time - time).abs();
    (0..sums.len()).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0)
}
