//! The formats of training logs. A new one is a module, and a line in [`ALL`].

mod automodel;
mod bar;
mod fields;
mod hf_trainer;
mod last_step;
mod lightning;
mod maxtext;
mod megatron;
mod nemo;
mod nxd;
mod torchtitan;

use super::entry::Entry;

pub const ALL: &[&Format] = &[
    &nemo::FORMAT,
    &megatron::FORMAT,
    &torchtitan::FORMAT,
    &automodel::FORMAT,
    &hf_trainer::FORMAT,
    &maxtext::FORMAT,
    &nxd::FORMAT,
];

#[derive(Debug)]
pub struct Format {
    pub name: &'static str,
    pub numbering: Numbering,
    /// A line is warm-up if it measures one of an attempt's first so many steps.
    pub warmup_steps: u64,
    /// Whether several processes may log the same step.
    pub every_rank_logs: bool,
    parser: fn() -> Box<dyn Parser>,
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

/// Offers lines to every format, until one finds a step in them. That format then has the log to itself.
pub struct Recogniser {
    candidates: Vec<Candidate>,
    pub format: Option<&'static Format>,
}

struct Candidate {
    format: &'static Format,
    parser: Box<dyn Parser>,
    /// The latest start, which counts if this format turns out to be the log's.
    start: Option<Entry>,
}

impl Default for Recogniser {
    fn default() -> Self {
        let candidates = ALL.iter().map(|&format| Candidate { format, parser: (format.parser)(), start: None });
        Recogniser { candidates: candidates.collect(), format: None }
    }
}

impl Recogniser {
    pub fn line(&mut self, line: &str) -> Vec<Entry> {
        self.ask(|parser, entries| parser.line(line, entries))
    }

    pub fn flush(&mut self) -> Vec<Entry> {
        self.ask(|parser, entries| parser.flush(entries))
    }

    fn ask(&mut self, question: impl Fn(&mut dyn Parser, &mut Vec<Entry>)) -> Vec<Entry> {
        let mut notes = Vec::new();
        for candidate in &mut self.candidates {
            let mut entries = Vec::new();
            question(&mut *candidate.parser, &mut entries);
            if self.format.is_some() {
                return entries;
            }
            if entries.iter().any(|entry| matches!(entry, Entry::Progress(_))) {
                let (format, start) = (candidate.format, candidate.start);
                self.candidates.retain(|candidate| candidate.format.name == format.name);
                self.format = Some(format);
                return start.into_iter().chain(entries).collect();
            }
            for entry in entries {
                match entry {
                    Entry::Start(_) => candidate.start = Some(entry),
                    Entry::Note(_) => notes.push(entry),
                    _ => {}
                }
            }
        }
        notes
    }
}

pub fn names() -> String {
    ALL.iter().map(|format| format.name).collect::<Vec<_>>().join(", ")
}
