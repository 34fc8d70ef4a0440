//! Why a figure is absent, and where a default stands in for a measurement.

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

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Assumptions {
    /// `slots` was taken to be `tokens`.
    pub no_padding: bool,
    /// Every document was taken to be `seq_len` long.
    pub fixed_length: bool,
}

impl Assumptions {
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        [("no_padding", self.no_padding), ("fixed_length", self.fixed_length)]
            .into_iter()
            .filter_map(|(name, holds)| holds.then_some(name))
    }
}
