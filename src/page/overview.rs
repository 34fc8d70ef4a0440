//! All that the page shows, in words. Its texts hold users' names as they were given, so a reader must escape them.

use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct Overview {
    pub runs: Vec<Entry>,
    /// Of the chosen run alone while the page is live, and of every run in a file.
    pub sheets: Vec<Sheet>,
    pub devices: Table,
    /// About the daemon and its node.
    pub notices: Vec<Notice>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tone {
    #[default]
    Plain,
    Good,
    Note,
    Warning,
    Bad,
}

/// A run in the list of runs.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub run: String,
    pub tone: Tone,
    pub mfu: Option<String>,
    pub remark: String,
}

/// All about one run.
#[derive(Serialize, Deserialize)]
pub struct Sheet {
    pub run: String,
    pub state: String,
    pub simulated: bool,
    /// The inputs of its figures.
    pub setup: Vec<String>,
    /// How it is doing.
    pub verdict: Notice,
    /// What qualifies its figures.
    pub notices: Vec<Notice>,
    /// The one to show first comes first.
    pub scopes: Vec<Scope>,
    /// Largest first.
    #[serde(default)]
    pub findings: Vec<Cost>,
    /// Oldest first.
    pub regressions: Vec<Incident>,
    pub ranks: Table,
}

#[derive(Serialize, Deserialize)]
pub struct Notice {
    pub tone: Tone,
    pub title: String,
    /// Backticks enclose code.
    pub text: String,
}

impl Notice {
    pub fn new(tone: Tone, title: impl Into<String>, text: impl Into<String>) -> Notice {
        Notice { tone, title: title.into(), text: text.into() }
    }
}

/// The figures of one stretch of a run: its last window, or all of it.
#[derive(Serialize, Deserialize)]
pub struct Scope {
    pub name: String,
    pub implausible: bool,
    /// MFU comes first.
    pub figures: Vec<Figure>,
    pub breakdown: Vec<Share>,
    #[serde(default)]
    pub parts: Vec<Share>,
    #[serde(flatten)]
    pub series: Series,
}

/// The windows that lead up to a scope's figures.
#[derive(Default, Serialize, Deserialize)]
pub struct Series {
    /// Seconds of the run before the first point.
    pub start: f64,
    /// Oldest first.
    pub points: Vec<Point>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Figure {
    pub name: String,
    pub value: Option<String>,
    /// What it tells, or why it is absent.
    pub meaning: String,
    /// A numerator and a denominator in words, and the same in numbers.
    pub formula: Option<[String; 2]>,
    pub inputs: Option<[String; 2]>,
}

#[derive(Serialize, Deserialize)]
pub struct Share {
    pub kind: String,
    pub name: String,
    pub share: f64,
}

/// One window in the chart, or several in a row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Point {
    pub step: u64,
    pub time: Option<f64>,
    pub windows: u64,
    /// Of training, and of the pauses and restarts before it.
    pub seconds: f64,
    pub paused: f64,
    pub pause: Option<String>,
    pub mfu: Option<f64>,
    /// The MFU of its worst and its best window.
    pub range: Option<[f64; 2]>,
    pub baseline: Option<f64>,
    pub tokens_per_second: Option<f64>,
}

/// A finding. Backticks enclose code.
#[derive(Serialize, Deserialize)]
pub struct Cost {
    pub title: String,
    pub share: String,
    pub summary: String,
    pub advice: String,
}

/// A regression.
#[derive(Serialize, Deserialize)]
pub struct Incident {
    pub title: String,
    pub summary: String,
    pub outcome: String,
    pub open: bool,
    pub step: u64,
    pub time: Option<f64>,
    pub ended_step: Option<u64>,
    /// Halfway between the baseline and where MFU fell to: a window under it is one of the slow ones.
    pub slow_below: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Table {
    pub caption: String,
    pub header: Vec<String>,
    pub rows: Vec<TableRow>,
}

#[derive(Serialize, Deserialize)]
pub struct TableRow {
    pub tone: Tone,
    /// It is among the few that are shown of a long table.
    pub featured: bool,
    pub cells: Vec<Cell>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Cell {
    pub text: Option<String>,
    /// The length of a bar beside the text, from 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bar: Option<f64>,
}
