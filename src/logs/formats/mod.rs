//! The formats of training logs. A new one is a row of `table.toml` or, if that cannot say it, a module and a line in
//! [`CODED`].

mod automodel;
mod bar;
mod fields;
mod hf_trainer;
mod last_step;
mod lightning;
mod maxtext;
mod megatron;
mod nearest;
mod nemo;
mod nxd;
mod objects;
mod pattern;
mod quantity;
mod recogniser;
mod row;
mod row_parser;
mod torchtitan;

pub use recogniser::Recogniser;
pub use row::OwnFormat;

use super::entry::Entry;

type NewParser = fn() -> Box<dyn Parser>;

const CODED: [(Format, NewParser); 8] = [
    (nemo::FORMAT, nemo::parser),
    (megatron::FORMAT, megatron::parser),
    (torchtitan::FORMAT, torchtitan::parser),
    (automodel::FORMAT, automodel::parser),
    (hf_trainer::FORMAT, hf_trainer::parser),
    (maxtext::FORMAT, maxtext::parser),
    (nxd::FORMAT, nxd::parser),
    (nemo::BAR_FORMAT, nemo::bar_parser),
];

/// A window lasts at least this many ticks of the clock that times it, which bounds its rounding error.
const FEWEST_TICKS: f64 = 15.0;

#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub name: &'static str,
    pub numbering: Numbering,
    /// A line is warm-up if it measures one of an attempt's first so many steps.
    pub warmup_steps: u64,
    /// Whether several processes may log the same step.
    pub every_rank_logs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Numbering {
    FromZero,
    FromOne,
    /// From one, and step 1 has a line of its own whatever the logging interval.
    AlwaysLogsStepOne,
}

trait Parser: Send {
    fn line(&mut self, line: &str, entries: &mut Vec<Entry>);

    /// No more lines follow for now.
    fn flush(&mut self, _entries: &mut Vec<Entry>) {}
}

/// A format without state is a function.
impl<F: Fn(&str) -> Option<Entry> + Send> Parser for F {
    fn line(&mut self, line: &str, entries: &mut Vec<Entry>) {
        entries.extend(self(line));
    }
}
