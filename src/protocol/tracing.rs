//! What `mfud profile`, the daemon and the ranks say to each other while a few steps are traced.

use serde::{Deserialize, Serialize};

use super::limits::{self, check_range};
use super::{Fault, Rejection};
use crate::finding::Finding;

/// What `mfud profile` asks for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TraceWish {
    pub run: String,
    pub steps: Option<u64>,
    /// The first step to trace.
    pub at_step: Option<u64>,
    /// None stands for all of this node.
    #[serde(default)]
    pub ranks: Vec<u32>,
    #[serde(default)]
    pub force: bool,
}

impl TraceWish {
    pub fn check(&self) -> Result<(), Rejection> {
        check_range("steps", self.steps, 1..=limits::TRACED_STEPS)?;
        check_range("at_step", self.at_step, 0..=limits::STEP)
    }
}

/// The first line of the connection that a rank opens for one trace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tracer {
    pub run: String,
    /// That of the daemon's order.
    pub id: u32,
    pub rank: u32,
    pub refusal: Option<String>,
}

/// When a rank is to trace. The step after `after_step` warms the profiler up, and the next `steps` are kept.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(tag = "type", rename = "plan")]
pub struct TracePlan {
    pub after_step: u64,
    pub steps: u64,
}

/// A rank's last line. The gzipped trace follows `Traced`, to the end of the stream.
#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum TraceOutcome {
    Traced { first_step: u64, attached: Option<String> },
    Untraced { why: String },
}

/// What the daemon tells `mfud profile`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum TraceProgress {
    /// The ranks have been asked, and answer at the end of a step.
    Asked {
        ranks: Vec<u32>,
        world_size: u32,
        steps: u64,
    },
    Ready {
        rank: u32,
    },
    /// `attached` says why CUPTI was not detached.
    Traced {
        rank: u32,
        first_step: u64,
        attached: Option<String>,
    },
    /// A piece of a rank's trace, in base64.
    Part {
        rank: u32,
        data: String,
    },
    Sent {
        rank: u32,
    },
    /// Any parts that came are void.
    Untraced {
        rank: u32,
        why: String,
    },
    /// No more traces come, and a [`Verdict`] is awaited. `step_seconds` is the untraced step just before.
    Gathered {
        step_seconds: f64,
    },
    /// The untraced step afterwards, if the run went on for long enough.
    Afterwards {
        step_seconds: Option<f64>,
    },
    Error {
        message: String,
    },
}

/// What the traces showed, as `mfud profile` hands it back for the page and the journal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub summary: String,
    pub findings: Vec<Finding>,
    /// Where the command has kept the traces. It is only ever shown.
    pub folder: String,
}

impl Verdict {
    pub fn parse(line: &[u8]) -> Result<Verdict, Rejection> {
        serde_json::from_slice(line).map_err(|error| Fault::Malformed.because(format!("not a verdict: {error}")))
    }
}
