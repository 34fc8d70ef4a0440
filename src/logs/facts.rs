//! Holds what a log says about its job against the flags, and against what it said before.

use std::collections::{BTreeMap, BTreeSet};

use super::entry::{BatchSize, Fact, Note, Progress};
use super::job::JobOptions;
use crate::peak::Precision;

/// The facts that the flags fix for a whole log.
const FIXED: [(Fact, &str); 3] = [(Fact::Devices, "devices"), (Fact::Layers, "layers"), (Fact::Width, "hidden units")];
/// Lengths that differ by less are the same.
pub const LENGTH_TOLERANCE: f64 = 0.02;
/// Longer than any real sequence.
const LONGEST: f64 = 1e8;

#[derive(Default)]
pub struct Facts {
    stated: BTreeMap<Fact, u64>,
    /// As they were at the first step after they were stated.
    first: BTreeMap<Fact, u64>,
    noted: BTreeSet<Fact>,
    pub stated_precision: Option<Precision>,
    /// That of the latest step, by the flag or else by the log.
    pub precision: Option<Precision>,
}

impl Facts {
    pub fn state(&mut self, fact: Fact, value: u64) {
        if value > 0 {
            self.stated.insert(fact, value);
        }
    }

    /// Why the steps that come now are another job's than the first ones, and whether the flags describe this one.
    pub fn other_job(&mut self, job: &JobOptions) -> Option<(String, bool)> {
        FIXED.iter().rev().find_map(|&(fact, things)| {
            let now = *self.stated.get(&fact)?;
            let first = Some(*self.first.entry(fact).or_insert(now)).filter(|&first| first != now)?;
            let why = format!(
                "it holds two jobs, one with {first} {things} and then one with {now}, and the flags can describe only \
                 one: split it where the second begins"
            );
            Some((why, fact == Fact::Devices && job.devices.map(u64::from) == Some(now)))
        })
    }

    /// Fills in what `line` does not tell, and notes where the log and a flag disagree.
    pub fn apply(&mut self, line: Progress, job: &JobOptions, notes: &mut Vec<Note>) -> Progress {
        self.precision = job.precision.or(self.stated_precision);
        if let Some((flag, logged)) = job.precision.zip(self.stated_precision).filter(|(flag, logged)| flag != logged) {
            notes.push(format!("--precision is {flag}, but the log's settings say {logged}; the flag is used").into());
        }
        let stated = |fact| self.stated.get(&fact).map(|&value| value as f64);
        let mut note = |fact, text: String| notes.extend(self.noted.insert(fact).then(|| text.into()));
        let against = |flag: Option<u32>, logged: Option<f64>, tolerance: f64| {
            flag.map(f64::from).zip(logged).filter(|(flag, logged)| (flag / logged - 1.0).abs() > tolerance)
        };

        if let Some((flag, logged)) = against(job.devices, stated(Fact::Devices), 0.0) {
            note(Fact::Devices, format!("--devices is {flag}, but the log says {logged}; MFU follows the flag"));
        }
        let batch = stated(Fact::Batch).filter(|_| line.batch.is_none());
        if let Some((flag, logged)) = against(job.global_batch_size, batch, 0.0) {
            let text = format!("--global-batch-size is {flag}, but the log's settings say {logged}; the flag is used");
            note(Fact::Batch, text);
        }
        // A length among the settings is only the most that a sequence holds, and the flag may be their mean.
        let most = stated(Fact::SeqLen);
        let length = line.length.or(most.filter(|&most| job.seq_len.is_none_or(|flag| most < flag.into())));
        let length = length.filter(|length| (1.0..=LONGEST).contains(length));
        if let Some((flag, logged)) = against(job.seq_len, length.or(most), LENGTH_TOLERANCE) {
            let outcome = match length {
                Some(_) => "the log's length is used",
                None => "the flag is taken for the mean without padding, and MFU is too low if it is not",
            };
            note(Fact::SeqLen, format!("--seq-len is {flag}, but the log says {logged:.0}; {outcome}"));
        }
        let batch = batch.filter(|_| job.global_batch_size.is_none()).map(BatchSize::Sequences);
        Progress { length, batch: line.batch.or(batch), ..line }
    }
}
