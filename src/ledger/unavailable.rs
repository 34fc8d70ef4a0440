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
}

impl Assumption {
    /// What is assumed, as a clause for a list.
    pub fn clause(self) -> &'static str {
        match self {
            Self::FixedLength => "every document is as long as the sequence",
            Self::NoPadding => "batches hold no padding",
        }
    }

    /// A sentence that also says what follows if it is untrue.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::FixedLength => "Every document fills its sequence; if they are shorter or packed, MFU is too high.",
            Self::NoPadding => "Batches hold no padding; if they do, MFU is too high.",
        }
    }
}
