//! A run's regressions, as they are told.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::cause::Diagnosis;
use crate::finding::Cause;
use crate::text::{grouped, percent};

const REGRESSIONS_KEPT: usize = 64;
/// These have a count from the start. The many others get one with their first regression.
const ALWAYS_COUNTED: [Cause; 6] =
    [Cause::DataWait, Cause::Straggler, Cause::Throttling, Cause::Padding, Cause::WorkloadChange, Cause::Unknown];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Regression {
    /// The step that closed the first slow span, and when it did.
    pub step: u64,
    pub time: f64,
    pub cause: Cause,
    /// The rank to blame, if there is one.
    pub rank: Option<u32>,
    pub baseline: f64,
    pub mfu: f64,
    /// All of it in a sentence.
    pub summary: String,
    pub ended_step: Option<u64>,
    /// It ended because its level was taken as the new baseline, not because the run recovered.
    pub accepted: bool,
}

impl Regression {
    /// One that is open. Its `baseline` was either `expected` by the user, or learnt.
    pub(super) fn new(onset: (u64, f64), baseline: f64, expected: bool, mfu: f64, diagnosis: Diagnosis) -> Regression {
        let ((step, time), Diagnosis { cause, rank, evidence }) = (onset, diagnosis);
        let (from, to, at) = (percent(baseline), percent(mfu), grouped(step));
        let summary = if expected {
            format!("MFU is {to} since step {at}, under the expected {from}: {evidence}")
        } else {
            format!("MFU fell from {from} to {to} at step {at}: {evidence}")
        };
        Regression { step, time, cause, rank, baseline, mfu, summary, ended_step: None, accepted: false }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub regressions: VecDeque<Regression>,
    totals: BTreeMap<Cause, u64>,
    /// What has changed and is yet to be handed out.
    #[serde(skip)]
    pub changes: Vec<Regression>,
}

impl Record {
    pub fn totals(&self) -> BTreeMap<Cause, u64> {
        ALWAYS_COUNTED.into_iter().map(|cause| (cause, 0)).chain(self.totals.clone()).collect()
    }

    pub fn open(&self) -> Option<&Regression> {
        self.regressions.back().filter(|regression| regression.ended_step.is_none())
    }

    pub fn begin(&mut self, regression: Regression) {
        *self.totals.entry(regression.cause).or_default() += 1;
        if self.regressions.len() >= REGRESSIONS_KEPT {
            self.regressions.pop_front();
        }
        self.tell(regression);
    }

    /// Puts a newer account in the place of the open regression.
    pub fn restate(&mut self, regression: Regression) {
        self.regressions.pop_back();
        self.tell(regression);
    }

    /// Ends the open regression at `step`. After a rewind to before its start, it ends at the `highest` step it reached.
    pub fn end(&mut self, step: u64, highest: u64, accepted: bool) {
        if let Some(open) = self.open().cloned() {
            let ended_step = Some(if step >= open.step { step } else { highest.max(open.step) });
            self.restate(Regression { ended_step, accepted, ..open });
        }
    }

    fn tell(&mut self, regression: Regression) {
        self.changes.push(regression.clone());
        self.regressions.push_back(regression);
    }
}
