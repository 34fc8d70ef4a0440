//! Why a figure is absent, and where a default stands in for a measurement.

use std::collections::BTreeSet;

use serde::{Serialize, Serializer};
use strum::IntoStaticStr;

use crate::protocol::HiddenPauses;
use crate::text::shortened;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Unavailable {
    pub reason: Reason,
    /// What is missing and how to supply it.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    NoModel,
    UnknownModel,
    NoSeqLen,
    NoTokens,
    UnknownDevice,
    UnknownPrecision,
    Warmup,
    Stalled,
}

impl Reason {
    pub fn because(self, detail: impl AsRef<str>) -> Unavailable {
        Unavailable { reason: self, detail: shortened(detail.as_ref(), 2048) }
    }
}

/// Why there is no goodput.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NoGoodput(pub HiddenPauses);

impl NoGoodput {
    pub fn reason(self) -> &'static str {
        match self.0 {
            HiddenPauses::BetweenSteps => "pauses_between_steps",
            HiddenPauses::InSteps => "pauses_in_steps",
        }
    }

    pub fn detail(self) -> &'static str {
        match self.0 {
            HiddenPauses::BetweenSteps => "the log does not show how long evaluation, saving or restarts took",
            HiddenPauses::InSteps => "the log counts evaluation and saving as part of its steps",
        }
    }
}

/// In the form of an [`Unavailable`].
impl Serialize for NoGoodput {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map([("reason", self.reason()), ("detail", self.detail())])
    }
}

pub type Assumptions = BTreeSet<Assumption>;

/// A default that stands in for a measurement. In snake case it is its name in metrics and JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case")]
pub enum Assumption {
    /// Every document was taken to be `seq_len` long.
    FixedLength,
    /// `slots` was taken to be `tokens`.
    NoPadding,
    /// The peak is that of bf16, since no precision was named.
    Bf16,
    /// Part of a recording was scaled to other shapes by a guess.
    ScaledRecording,
    /// Two recordings of one kind of call differed, or its input cannot be read, and their mean stands for all its calls.
    TypicalRecording,
    /// Some weights are frozen, and the config's count could not be corrected for it.
    AllTrained,
}

impl Assumption {
    /// What is assumed, as a clause for a list.
    pub fn clause(self) -> &'static str {
        match self {
            Self::FixedLength => "every document is as long as the sequence",
            Self::NoPadding => "batches hold no padding",
            Self::Bf16 => "the precision is bf16",
            Self::ScaledRecording => "work grows in proportion to the input",
            Self::TypicalRecording => "the recorded steps are typical",
            Self::AllTrained => "frozen weights cost as much as trained ones",
        }
    }

    /// A sentence that also says what follows if it is untrue.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::FixedLength => "Every document fills its sequence; if they are shorter or packed, MFU is too high.",
            Self::NoPadding => "Batches hold no padding; if they do, MFU is too high.",
            Self::Bf16 => "The precision is bf16; if it is another, name it, since the peak depends on it.",
            Self::ScaledRecording => {
                "Batches differ from the recorded ones, and work grows in proportion to the input."
            }
            Self::TypicalRecording => "The model's work may vary between calls, and the recorded ones are typical.",
            Self::AllTrained => "Frozen weights cost as much as trained ones; they cost less, so MFU is too high.",
        }
    }
}
