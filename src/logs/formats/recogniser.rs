//! Finds out which format a log has.

use std::mem::{self, discriminant};
use std::sync::Arc;

use super::nearest::Nearest;
use super::row::{OwnFormat, Row, TABLE};
use super::row_parser::RowParser;
use super::{CODED, Format, Parser};
use crate::logs::entry::{Entry, Note};

/// A library's format is chosen after so many of its steps, if no trainer's has shown one by then.
const STEPS_WAITED: usize = 16;
const ENTRIES_KEPT: usize = 256;
const OWN: &str = "--log-format";

/// Offers lines to every format, until one finds a step in them. Only that format is read from then on.
pub struct Recogniser {
    candidates: Vec<Candidate>,
    pub format: Option<Format>,
    /// The formats of other trainers, watched for steps that are left out.
    rivals: Vec<Candidate>,
    nearest: Nearest,
    hint: Option<Note>,
}

struct Candidate {
    format: Format,
    parser: Box<dyn Parser>,
    /// Its row, if that gives way to other formats.
    yielding: Option<Arc<Row>>,
    /// What counts if this format turns out to be the log's.
    kept: Vec<Entry>,
    steps: usize,
}

impl Recogniser {
    /// The user's own format takes the place of all others.
    pub fn new(own: Option<&OwnFormat>) -> Recogniser {
        let candidates = match own {
            Some(OwnFormat(row)) => vec![Candidate::of_row(OWN, row)],
            None => (CODED.iter().map(|&(format, parser)| Candidate::new(format, parser())))
                .chain(TABLE.iter().map(|row| Candidate::of_row(&row.name, row)))
                .collect(),
        };
        Recogniser { candidates, format: None, rivals: Vec::new(), nearest: Nearest::default(), hint: None }
    }

    pub fn line(&mut self, line: &str) -> Vec<Entry> {
        if self.format.is_none() {
            self.nearest.offer(line);
            let gives_way = |row: &Arc<Row>| row.gives_way_to.iter().any(|sign| sign.find(line).is_some());
            self.candidates.retain(|candidate| !candidate.yielding.as_ref().is_some_and(gives_way));
        }
        let mut entries = self.ask(STEPS_WAITED, |parser, entries| parser.line(line, entries));
        if !entries.iter().any(Entry::is_step) {
            entries.extend(self.second_trainer(line));
        }
        entries
    }

    /// A note, if `line` is the first that shows a step of some other trainer.
    fn second_trainer(&mut self, line: &str) -> Option<Entry> {
        let first = self.format?.name;
        let second = self.rivals.iter_mut().find_map(|rival| {
            let mut entries = Vec::new();
            rival.parser.line(line, &mut entries);
            entries.iter().any(Entry::is_step).then_some(rival.format.name)
        })?;
        self.rivals.retain(|rival| rival.format.name != second);
        let note = format!(
            "only the steps in the format of {first} are read, and those in the format of {second} are left out: if \
             the log holds two jobs, give each a file of its own"
        );
        Some(Entry::Note(note.into()))
    }

    pub fn flush(&mut self) -> Vec<Entry> {
        self.ask(1, |parser, entries| parser.flush(entries))
    }

    /// Why no format was found, and what the user can do.
    pub fn refusal(&self) -> String {
        let mut names: Vec<_> = self.candidates.iter().map(|candidate| candidate.format.name).collect();
        names.sort_unstable_by_key(|name| name.to_lowercase());
        names.dedup();
        let mut text = match names[..] {
            [OWN] => format!("no line shows a training step in the format of {OWN}"),
            _ => format!("no line shows a training step in a known format ({})", names.join(", ")),
        };
        match (&self.hint, &self.nearest.line) {
            (Some(hint), _) => return format!("{text}; {hint}"),
            (None, Some(line)) => text += &format!("; the nearest is `{line}`"),
            (None, None) => {}
        }
        text + "; to read such lines, copy one into --log-format with fields in place of its numbers and * for text \
            that varies, as in 'iter {step}: * time {step_ms}ms'; a rate is {tokens_per_second} or \
            {sequences_per_second}, and docs/logs.md has the rest"
    }

    fn ask(&mut self, steps_waited: usize, question: impl Fn(&mut dyn Parser, &mut Vec<Entry>)) -> Vec<Entry> {
        for (index, candidate) in self.candidates.iter_mut().enumerate() {
            let mut entries = Vec::new();
            question(&mut *candidate.parser, &mut entries);
            if self.format.is_some() {
                return entries;
            }
            candidate.steps += usize::from(entries.iter().any(Entry::is_step));
            if candidate.steps >= if candidate.yielding.is_some() { steps_waited } else { 1 } {
                let mut chosen = self.candidates.swap_remove(index);
                let kept = mem::take(&mut chosen.kept);
                self.rivals = mem::take(&mut self.candidates);
                self.rivals.retain(|rival| rival.yielding.is_none() && rival.format.name != chosen.format.name);
                (self.format, self.candidates) = (Some(chosen.format), vec![chosen]);
                return kept.into_iter().chain(entries).collect();
            }
            for entry in entries {
                match entry {
                    // A hint about --log-format is no help to those who gave none.
                    Entry::Hint(hint) if hint.contains(OWN) && candidate.format.name != OWN => {}
                    Entry::Hint(hint) => self.hint = Some(hint),
                    entry => candidate.keep(entry),
                }
            }
        }
        Vec::new()
    }
}

impl Candidate {
    fn new(format: Format, parser: Box<dyn Parser>) -> Candidate {
        Candidate { format, parser, yielding: None, kept: Vec::new(), steps: 0 }
    }

    fn of_row(name: &'static str, row: &Arc<Row>) -> Candidate {
        let yielding = (!row.gives_way_to.is_empty()).then(|| row.clone());
        Candidate { yielding, ..Candidate::new(row.format(name), Box::new(RowParser::new(row.clone()))) }
    }

    /// Before the first step, only the latest start and the latest of each statement matter.
    fn keep(&mut self, entry: Entry) {
        if self.steps == 0 {
            match entry {
                Entry::Stated(fact, _) => self.kept.retain(|old| !matches!(old, Entry::Stated(it, _) if *it == fact)),
                Entry::Start(_) | Entry::Precision(_) | Entry::Note(_) => {
                    self.kept.retain(|old| discriminant(old) != discriminant(&entry))
                }
                _ => return,
            }
        }
        if self.kept.len() < ENTRIES_KEPT {
            self.kept.push(entry);
        }
    }
}
