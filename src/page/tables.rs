//! The tables of ranks and of devices.

use std::collections::BTreeMap;

use super::figures::steady_percent;
use super::overview::{Cell, Table, TableRow, Tone};
use crate::hardware::Reading;
use crate::ledger::{RankState, RankView, RunView, StepPart, StepParts};
use crate::text::grouped;
use crate::text::units::{duration, significant};

/// A longer table shows this many rows until it is asked for all.
const FEATURED_ROWS: usize = 16;
/// Reasons for a low clock that are no fault: a well-fed GPU sits at its power cap all day.
const HARMLESS: [&str; 5] = ["idle", "power_cap", "application_clocks", "sync_boost", "display_clocks"];

/// A row, and how much it stands out from others of its tone.
pub struct Candidate<const N: usize> {
    pub tone: Tone,
    /// Such a row comes first.
    pub is_blamed: bool,
    pub oddness: f64,
    pub cells: [Cell; N],
}

impl Cell {
    pub fn of(text: impl Into<Option<String>>) -> Cell {
        Cell { text: text.into(), bar: None }
    }

    pub fn share(share: Option<f64>) -> Cell {
        Cell { text: share.map(steady_percent), bar: share }
    }

    pub fn part(parts: Option<StepParts>, part: StepPart) -> Cell {
        Cell::of(parts.and_then(|parts| parts.get(part)).map(steady_percent))
    }

    /// A duration, in the unit of the `longest` of its column and with a bar that compares the two.
    pub fn seconds(seconds: Option<f64>, longest: f64) -> Cell {
        let text = |seconds: f64| match longest {
            ..1.0 => format!("{:.1} ms", 1000.0 * seconds),
            ..100.0 => format!("{seconds:.2} s"),
            _ => duration(seconds),
        };
        Cell { text: seconds.map(text), bar: seconds.filter(|_| longest > 0.0).map(|seconds| seconds / longest) }
    }
}

impl Table {
    /// Leaves out the columns that no row has anything in, and features the rows that most need a look.
    pub fn of<const N: usize>(caption: String, header: [&str; N], mut rows: Vec<Candidate<N>>) -> Table {
        rows.sort_by_key(|row| !row.is_blamed);
        let mut order: Vec<_> = (0..rows.len()).collect();
        order.sort_by(|&a, &b| {
            (rows[b].is_blamed, rows[b].tone)
                .cmp(&(rows[a].is_blamed, rows[a].tone))
                .then(rows[b].oddness.total_cmp(&rows[a].oddness))
        });
        order.truncate(FEATURED_ROWS);
        let used: [bool; N] = std::array::from_fn(|column| rows.iter().any(|row| row.cells[column].text.is_some()));
        let row = |(at, row): (usize, Candidate<N>)| TableRow {
            tone: row.tone,
            featured: order.contains(&at),
            cells: kept(row.cells, used),
        };
        Table {
            caption,
            header: kept(header.map(String::from), used),
            rows: rows.into_iter().enumerate().map(row).collect(),
        }
    }
}

fn kept<T, const N: usize>(columns: [T; N], used: [bool; N]) -> Vec<T> {
    columns.into_iter().zip(used).filter_map(|(column, used)| used.then_some(column)).collect()
}

pub fn ranks(view: &RunView) -> Table {
    let stalling = view.stall.iter().flat_map(|stall| stall.ranks.iter().copied());
    let failed = view.failure.as_ref().and_then(|failure| failure.rank);
    let blamed: Vec<_> =
        stalling.chain(failed).chain(view.regression().and_then(|regression| regression.rank)).collect();
    let longest = view.ranks.iter().filter_map(|rank| rank.forward_seconds_per_step).fold(0.0, f64::max);
    let row = |rank: &RankView| {
        let forward = Cell::seconds(rank.forward_seconds_per_step, longest);
        // Of the last window, like the other columns.
        let parts = view.window.as_ref().and_then(|window| StepParts::of(window.tally_of(rank.rank)?));
        let shared = if rank.shares_device { ", shared" } else { "" };
        Candidate {
            tone: match rank.state {
                RankState::Stalled | RankState::Lost => Tone::Bad,
                _ if blamed.contains(&rank.rank) => Tone::Warning,
                RankState::Training => Tone::Good,
                RankState::Paused => Tone::Note,
                RankState::Finished | RankState::Retired => Tone::Plain,
            },
            is_blamed: blamed.contains(&rank.rank),
            oddness: rank.data_wait_share.unwrap_or(0.0) + forward.bar.unwrap_or(0.0),
            cells: [
                Cell::of(rank.rank.to_string()),
                Cell::of(state(rank)),
                Cell::of((view.info.parallel.pp > 1).then(|| rank.stage.to_string())),
                Cell::of(rank.device.map(|index| format!("{index}{shared}"))),
                Cell::of(rank.step.map(grouped)),
                Cell::of(rank.mfu.map(steady_percent)),
                Cell::share(rank.data_wait_share),
                forward,
                Cell::part(parts, StepPart::Optimizer),
                Cell::part(parts, StepPart::BetweenSteps),
            ],
        }
    };
    let mut states = BTreeMap::<&str, u64>::new();
    view.ranks.iter().for_each(|rank| *states.entry(rank.state.into()).or_default() += 1);
    let states: Vec<_> = states.into_iter().map(|(state, count)| format!("{} {state}", grouped(count))).collect();
    let header = [
        "Rank",
        "State",
        "Stage",
        "Device",
        "Step",
        "MFU",
        "Data wait",
        "Forward per step",
        "Optimizer",
        "Between steps",
    ];
    Table::of(states.join(", "), header, view.ranks.iter().map(row).collect())
}

fn state(rank: &RankView) -> String {
    let state = <&str>::from(rank.state);
    rank.pause.as_ref().map_or(state.into(), |pause| format!("{state}: {pause}"))
}

pub fn devices(devices: &[Reading]) -> Table {
    let row = |device: &Reading| {
        let holding = device.throttled.iter().filter(|(reason, on)| **on > 0.0 && !HARMLESS.contains(reason));
        let holding: Vec<_> = holding.map(|(reason, _)| *reason).collect();
        let (tone, state) = match (device.up, holding.is_empty()) {
            (false, _) => (Tone::Bad, "no answer".into()),
            (true, false) => (Tone::Warning, format!("throttled: {}", holding.join(", "))),
            (true, true) => (Tone::Good, "up".into()),
        };
        let with =
            |value: Option<f64>, unit| Cell::of(value.map(|value| format!("{} {unit}", significant(value.round()))));
        Candidate {
            tone,
            is_blamed: false,
            oddness: 0.0,
            cells: [
                Cell::of(device.index.to_string()),
                Cell::of(state),
                Cell::of(device.utilization.map(steady_percent)),
                Cell::share(device.ofu),
                memory(device),
                with(device.power_watts, "W"),
                with(device.temperature_celsius, "°C"),
                with(device.clock_hertz.map(|hertz| hertz / 1e6), "MHz"),
            ],
        }
    };
    let mut names = BTreeMap::<&str, usize>::new();
    devices.iter().for_each(|device| *names.entry(&device.name).or_default() += 1);
    let names: Vec<_> = names.into_iter().map(|(name, count)| format!("{count} × {name}")).collect();
    let header = ["Device", "State", "Busy", "OFU", "Memory", "Power", "Temp.", "Clock"];
    Table::of(names.join(", "), header, devices.iter().map(row).collect())
}

fn memory(device: &Reading) -> Cell {
    let gibibytes = |bytes: f64| format!("{:.1} GiB", bytes / f64::from(1 << 30));
    Cell { text: device.memory_used_bytes.map(gibibytes), bar: device.memory_used_ratio() }
}
