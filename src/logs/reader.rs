//! From a log's bytes to the protocol's messages. It is pure, so a log gives the same messages whether it is read whole or followed.

use std::collections::BTreeSet;
use std::mem;

use super::entry::{Entry, Note};
use super::formats::{Format, Recogniser};
use super::job::JobOptions;
use super::lines::Lines;
use super::order::Order;
use super::reporter::Reporter;
use super::timeline::Timeline;
use crate::peak::Precision;
use crate::protocol::{Message, Rejection};

pub const CHUNK_BYTES: usize = 64 << 10;
/// What Python, torchrun, Slurm and the shell print when a job dies.
const DEATHS: [&str; 6] = [
    "Traceback (most recent call last)",
    "ChildFailedError",
    "CANCELLED AT",
    "DUE TO TIME LIMIT",
    "srun: error:",
    " Killed ",
];

pub struct Reader {
    lines: Lines,
    recogniser: Recogniser,
    timeline: Timeline,
    noted: BTreeSet<Note>,
    shows_death: bool,
}

impl Reader {
    /// `identity` begins the names of the attempts.
    pub fn new(job: &JobOptions, default_name: &str, identity: String) -> Result<Reader, Rejection> {
        let timeline = Timeline::new(job.clone(), Reporter::new(job.hello(default_name)?, identity));
        let recogniser = Recogniser::new(job.log_format.as_ref());
        Ok(Reader { lines: Lines::default(), recogniser, timeline, noted: BTreeSet::new(), shows_death: false })
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let mut lines = mem::take(&mut self.lines);
        lines.push(bytes, |line| self.line(line));
        self.lines = lines;
    }

    /// The bytes that follow are of another file, so they do not continue the current line or its encoding.
    pub fn begin_file(&mut self) {
        mem::take(&mut self.lines).flush(|line| self.line(line));
        self.timeline.order = Order::default();
    }

    /// Reports what was waiting for more lines.
    pub fn flush(&mut self) {
        let mut lines = mem::take(&mut self.lines);
        lines.flush(|line| self.line(line));
        self.lines = lines;
        let entries = self.recogniser.flush();
        self.take(entries);
        if let Some(format) = self.format() {
            self.timeline.flush(&format);
        }
    }

    /// Whether the log shows its job's death after the last step, and no end of training.
    pub fn has_died(&self) -> bool {
        self.shows_death && self.timeline.reporter.is_open()
    }

    /// The messages since the last call, each with the seconds that the log had accounted for by then.
    pub fn messages(&mut self) -> impl Iterator<Item = Result<(f64, Message), Rejection>> + use<> {
        mem::take(&mut self.timeline.reporter.messages).into_iter().map(|(time, message)| match &message {
            Message::Hello(hello) => hello.check().map(|()| (time, message)),
            Message::Step(report) => report.check().map(|()| (time, message)),
            _ => Ok((time, message)),
        })
    }

    /// What the user should know about this log and has not been told.
    pub fn notes(&mut self) -> Vec<Note> {
        self.timeline.notes.drain(..).filter(|note| self.noted.insert(note.clone())).collect()
    }

    pub fn format(&self) -> Option<Format> {
        self.recogniser.format
    }

    /// That of the latest step.
    pub fn precision(&self) -> Precision {
        self.timeline.facts.precision.unwrap_or_default()
    }

    /// Why the log has no format so far.
    pub fn unknown_format(&self) -> String {
        self.recogniser.refusal()
    }

    /// Why steps are being left out.
    pub fn objection(&self) -> Option<&str> {
        self.timeline.objection.as_deref()
    }

    /// Why the log as a whole cannot be read as one job's in the order of time.
    pub fn objection_to_whole(&self) -> Option<&str> {
        self.timeline.first_objection.as_deref().or(self.objection())
    }

    pub fn has_reported(&self) -> bool {
        self.timeline.reporter.has_reported()
    }

    /// The flags that must be given before anything can be reported. After a first report there are none: a line that
    /// lacks a field is then taken to be damaged.
    pub fn missing(&self) -> Vec<&'static str> {
        if self.has_reported() { Vec::new() } else { self.timeline.missing.iter().copied().collect() }
    }

    fn line(&mut self, line: &str) {
        let entries = self.recogniser.line(line);
        let is_death = line == "Killed " || DEATHS.iter().any(|sign| line.contains(sign));
        self.shows_death = is_death || self.shows_death && !entries.iter().any(Entry::is_step);
        self.take(entries);
    }

    fn take(&mut self, entries: Vec<Entry>) {
        if let Some(format) = self.format() {
            entries.into_iter().for_each(|entry| self.timeline.take(&format, entry));
        }
    }
}
