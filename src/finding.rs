//! What can cost a run time. A finding says what does so as the run is, and a regression what has changed.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

/// The one list of kinds. In snake case, each is a regression's `cause` and a finding's `kind`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    DataWait,
    Straggler,
    Throttling,
    Padding,
    WorkloadChange,

    // From what is always measured.
    GarbageCollection,
    HostContention,
    Allocator,
    Recompilation,
    SharedDevice,
    Recomputation,
    Precision,
    LengthImbalance,
    LaunchBound,

    // A part of the step, where nothing more specific is known.
    Forward,
    Backward,
    Optimizer,
    Generation,
    BetweenSteps,

    // From a trace of kernels.
    MemoryBound,
    Unaligned,
    UnfusedAttention,
    Communication,
    Copies,
    Synchronization,

    #[default]
    #[serde(other)]
    Unknown,
}

impl Cause {
    /// It says only where in the step the time went. On several ranks that may be a wait for one on another node.
    pub fn is_only_a_part(self) -> bool {
        matches!(self, Cause::Forward | Cause::Backward | Cause::Optimizer | Cause::Generation | Cause::BetweenSteps)
    }

    /// For people.
    pub fn title(self) -> &'static str {
        match self {
            Cause::DataWait => "Data wait",
            Cause::Straggler => "Straggler",
            Cause::Throttling => "Throttling",
            Cause::Padding => "Padding",
            Cause::WorkloadChange => "Workload change",
            Cause::GarbageCollection => "Garbage collection",
            Cause::HostContention => "Busy host",
            Cause::Allocator => "Memory allocator",
            Cause::Recompilation => "Recompilation",
            Cause::SharedDevice => "Shared device",
            Cause::Recomputation => "Recomputation",
            Cause::Precision => "Precision",
            Cause::LengthImbalance => "Unequal lengths",
            Cause::LaunchBound => "Launch-bound",
            Cause::Forward => "Forward pass",
            Cause::Backward => "Backward pass",
            Cause::Optimizer => "Optimizer",
            Cause::Generation => "Generation",
            Cause::BetweenSteps => "Between steps",
            Cause::MemoryBound => "Memory-bound kernels",
            Cause::Unaligned => "Unaligned shapes",
            Cause::UnfusedAttention => "Unfused attention",
            Cause::Communication => "Communication",
            Cause::Copies => "Copies",
            Cause::Synchronization => "Synchronization",
            Cause::Unknown => "Unknown cause",
        }
    }
}

/// One cost of a run as it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Cause,
    /// Of training time.
    pub share: f64,
    /// What was measured, as a sentence.
    pub summary: String,
    /// What to try, as a sentence.
    pub advice: String,
}
