//! From a log's bytes to the protocol's messages. It is pure, so a log gives the same messages whether it is read whole or followed.

use std::collections::BTreeSet;
use std::mem;

use super::entry::Entry;
use super::formats::{self, Format, Recogniser};
use super::job::JobOptions;
use super::lines::Lines;
use super::reporter::Reporter;
use super::timeline::Timeline;
use crate::protocol::{Message, Rejection};

pub const CHUNK_BYTES: usize = 64 << 10;

pub struct Reader {
    lines: Lines,
    recogniser: Recogniser,
    timeline: Timeline,
    noted: BTreeSet<&'static str>,
}

impl Reader {
    /// `identity` begins the names of the attempts.
    pub fn new(job: &JobOptions, default_name: &str, identity: String) -> Result<Reader, Rejection> {
        let timeline = Timeline::new(job.clone(), Reporter::new(job.hello(default_name)?, identity));
        Ok(Reader { lines: Lines::default(), recogniser: Recogniser::default(), timeline, noted: BTreeSet::new() })
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let mut lines = mem::take(&mut self.lines);
        lines.push(bytes, |line| self.line(line));
        self.lines = lines;
    }

    /// The bytes that follow are of another file, so they do not continue the current line or its encoding.
    pub fn begin_file(&mut self) {
        mem::take(&mut self.lines).flush(|line| self.line(line));
    }

    /// Reports what was waiting for more lines.
    pub fn flush(&mut self) {
        let mut lines = mem::take(&mut self.lines);
        lines.flush(|line| self.line(line));
        self.lines = lines;
        let entries = self.recogniser.flush();
        self.take(entries);
        if let Some(format) = self.format() {
            self.timeline.flush(format);
        }
    }

    /// Nothing more will be read.
    pub fn close(&mut self) {
        self.flush();
        self.timeline.reporter.bye();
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
    pub fn notes(&mut self) -> Vec<&'static str> {
        self.timeline.notes.drain(..).filter(|note| self.noted.insert(note)).collect()
    }

    pub fn format(&self) -> Option<&'static Format> {
        self.recogniser.format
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
        self.take(entries);
    }

    fn take(&mut self, entries: Vec<Entry>) {
        for entry in entries {
            match (self.format(), entry) {
                (Some(format), _) => self.timeline.take(format, entry),
                (None, Entry::Note(note)) => self.timeline.notes.push(note),
                (None, _) => {}
            }
        }
    }
}

pub fn unknown_format() -> String {
    format!("no line shows a training step in a known format ({})", formats::names())
}
