//! What outlasts a daemon of a run, and whether a hello continues that run or only uses its name.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::regression::Detector;
use crate::protocol::Hello;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Memory {
    pub run: Arc<str>,
    pub detector: Detector,
    pub ranks: Vec<Identity>,
}

/// Two memories are told apart by whom they remember.
impl PartialEq for Memory {
    fn eq(&self, other: &Memory) -> bool {
        (&self.run, &self.ranks) == (&other.run, &other.ranks)
    }
}

/// A rank's latest attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub rank: u32,
    attempt: Option<String>,
    first_step: u64,
    /// A hash of the numbers that size its model.
    model: u64,
    /// `None` while it is connected.
    pub finished: Option<bool>,
}

impl Identity {
    pub fn of(hello: &Hello) -> Identity {
        let mut hasher = DefaultHasher::new();
        hello.flops_per_token.map(f64::to_bits).hash(&mut hasher);
        for config in hello.model.iter().chain(&hello.lora) {
            // Text is left out, since it holds paths and versions, and a journal redacts some of it.
            match config.to_value() {
                Value::Object(fields) => {
                    fields.iter().filter(|(_, it)| it.is_u64()).for_each(|it| it.hash(&mut hasher))
                }
                preset => preset.hash(&mut hasher),
            }
        }
        let (rank, attempt, first_step) = (hello.rank, hello.attempt.clone(), hello.first_step);
        Identity { rank, attempt, first_step, model: hasher.finish(), finished: None }
    }

    /// Whether this starts from step 0 after the `earlier` ranks have finished, or with another model than they had.
    pub fn begins_anew_after<'a>(&self, earlier: impl Iterator<Item = &'a Identity> + Clone) -> bool {
        let all = |wanted: fn(&Identity) -> bool| earlier.clone().next().is_some() && earlier.clone().all(wanted);
        self.first_step == 0
            && match earlier.clone().find(|earlier| earlier.rank == self.rank) {
                // Its peers may be a moment behind it in finishing.
                Some(Identity { finished: Some(true), .. }) => all(|rank| rank.finished != Some(false)),
                Some(own) => own.model != self.model && (self.attempt.is_none() || own.attempt != self.attempt),
                None => all(|rank| rank.finished == Some(true)),
            }
    }
}
