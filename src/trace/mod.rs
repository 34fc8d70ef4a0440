//! Counts the FLOPs in a recording of PyTorch's `ExecutionTraceObserver`.
//!
//! `recording` reads the nodes and `formulas` prices each operator. `tree` finds what ran inside what, and `terms` gives
//! each piece of work to its call. `weights` notices work that the recording cannot show. `kernels` reads the
//! profiler's traces, and shares the formulas.

mod arguments;
mod attention;
mod formulas;
pub mod kernels;
mod recomputation;
mod recording;
mod terms;
mod tree;
mod weights;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};

const MAX_BYTES: u64 = 512 << 20;
const MAX_NODE_BYTES: u64 = 4 << 20;
const MAX_NODES: usize = 500_000;
/// Of operators that have a formula, and so of terms. It is also the limit of gradients.
const MAX_COUNTED: usize = 100_000;
/// Further names are left out.
const MAX_UNKNOWN: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("the recording cannot be read: {0}")]
    Unreadable(io::Error),
    #[error("the recording is cut short")]
    CutShort,
    #[error("the recording is damaged: {0}")]
    Damaged(String),
    #[error("the recording has more than {limit} {what}")]
    TooLarge { limit: u64, what: &'static str },
}

#[derive(Clone, Debug, Default)]
pub struct Operators {
    /// The work of each `mfud::call#N`, by N. Without such markers, all is call 0.
    pub calls: BTreeMap<u32, Vec<Term>>,
    /// The shape of each gradient of two or more dimensions that was accumulated.
    pub gradients: Vec<Vec<u64>>,
    /// Operators that look like products or attention, and of which nothing was counted.
    pub unknown: BTreeSet<String>,
    operands: Vec<weights::Operands>,
    tables: BTreeSet<Vec<u64>>,
}

/// A forward operator with its backward pass and its recomputation, or a backward operator that has no single partner.
#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    pub shape: Shape,
    /// Forward and backward, over the whole attention square, without recomputation.
    pub flops: f64,
    /// The same under the operator's causal and window arguments.
    pub visible: f64,
    /// The part of `flops` that is backward.
    pub backward: f64,
    pub recomputed: f64,
    /// Of the operands: `fp32`, `bf16`, `fp16`, `fp8` or `fp4`.
    pub precision: Option<&'static str>,
    /// For an operator on DTensors, its global FLOPs over the local ones. A recording does not name a tensor's
    /// subclass, so other subclasses give 1.
    pub shards: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Product {
        batch: u64,
        rows: u64,
        inner: u64,
        columns: u64,
    },
    Convolution {
        batch: u64,
    },
    Recurrent {
        rows: u64,
    },
    /// `batch` counts sequences, not heads.
    Attention {
        batch: u64,
        queries: u64,
        keys: u64,
    },
    /// A recording holds no lengths, so the FLOPs are those of sequences of equal length.
    PackedAttention {
        tokens: u64,
        longest: u64,
        sequences: u64,
    },
}

pub fn count_operators(json: impl Read) -> Result<Operators, TraceError> {
    let recording = recording::read(json)?;
    let tree = tree::Tree::new(recording.nodes);
    let (calls, operands) = terms::collect(&tree);
    Ok(Operators { calls, gradients: recording.gradients, unknown: tree.unknown(), operands, tables: recording.tables })
}

impl Operators {
    /// The share of `matrices`, by elements, that got a gradient but entered no counted product.
    pub fn unseen_share(&self, matrices: &[Vec<u64>]) -> f64 {
        weights::unseen_share(matrices, &self.gradients, &self.operands, &self.tables)
    }
}

#[cfg(test)]
mod tests;
