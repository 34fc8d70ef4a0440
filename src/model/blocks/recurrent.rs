//! Mixers whose cost per token does not grow with the length, or only by its logarithm.
//!
//! A recurrence is charged its multiply-adds against the state, whatever chunked form a kernel gives it.

use crate::model::graph::{Block, Category, Matrix, Wire};
use crate::model::rate::{Rate, Side};

const PER_TOKEN: Rate = Rate::Tokens(Side::Input);

pub struct Mamba2 {
    pub hidden: u64,
    pub heads: u64,
    pub head_dim: u64,
    pub state: u64,
    pub groups: u64,
    pub kernel: u64,
    pub bias: bool,
    pub conv_bias: bool,
    pub module: &'static str,
}

impl Mamba2 {
    pub fn block(&self) -> Block {
        let mut block = Block::new("Mamba2", Side::Input);
        let matrix =
            |name, inputs, outputs| Matrix::new(&format!("{}.{name}", self.module), inputs, outputs, self.bias);
        let inner = self.heads * self.head_dim;
        let channels = inner + 2 * self.groups * self.state;
        let projected = block.project(Wire::INPUT, matrix("in_proj", self.hidden, inner + channels + self.heads));
        let filtered = block.filter(projected, channels, self.kernel);
        // One multiply-add writes each element of the state, and one reads it.
        let scan = 4 * u128::from(inner) * u128::from(self.state);
        let scanned = block.multiply(Category::Other, PER_TOKEN, scan, [filtered; 2]);
        block.project(scanned, matrix("out_proj", inner, self.hidden));
        block.holding(inner + 3 * self.heads + channels * u64::from(self.conv_bias))
    }
}

/// The gated delta rule.
pub struct DeltaNet {
    pub hidden: u64,
    pub key_heads: u64,
    pub key_dim: u64,
    pub value_heads: u64,
    pub value_dim: u64,
    pub kernel: u64,
    /// Two input projections instead of four.
    pub fused: bool,
}

impl DeltaNet {
    pub fn block(&self) -> Block {
        let mut block = Block::new("gated delta net", Side::Input);
        let (heads, values) = (self.value_heads, self.value_heads * self.value_dim);
        let channels = 2 * self.key_heads * self.key_dim + values;
        let mut project = |name, outputs| {
            block.project(Wire::INPUT, Matrix::new(&format!("linear_attn.in_proj_{name}"), self.hidden, outputs, false))
        };
        let (qkv, gates) = if self.fused {
            (project("qkvz", channels + values), project("ba", 2 * heads))
        } else {
            (project("qkv", channels), project("z", values) | project("b", heads) | project("a", heads))
        };
        let filtered = block.filter(qkv, channels, self.kernel);
        // Each element of the state is read for the key, corrected, and read for the query.
        let rule = 6 * u128::from(values) * u128::from(self.key_dim);
        let mixed = block.multiply(Category::Other, PER_TOKEN, rule, [filtered | gates; 2]);
        block.project(mixed, Matrix::new("linear_attn.out_proj", values, self.hidden, false));
        block.holding(2 * heads + self.value_dim)
    }
}

/// Three projections that gate each other around a convolution.
pub struct Hyena {
    pub hidden: u64,
    /// Taps of the inner filter; without any, it spans the sequence and is applied by FFT.
    pub filter: Option<u64>,
}

impl Hyena {
    const PROJECTION_TAPS: u64 = 3;

    pub fn block(&self) -> Block {
        let (label, rate, per_channel) = match self.filter {
            Some(taps) => (format!("Hyena, filter {taps}"), PER_TOKEN, 2 * taps),
            None => ("Hyena, long filter".into(), Rate::TokensTimesLog, 10),
        };
        let mut block = Block::new(label, Side::Input);
        let hidden = self.hidden;
        let projected = block.project(Wire::INPUT, Matrix::new("mixer.dense_projection", hidden, 3 * hidden, false));
        let filtered = block.filter(projected, 3 * hidden, Self::PROJECTION_TAPS);
        let mixed = block.multiply(Category::Other, rate, (per_channel * hidden).into(), [filtered, Wire::WEIGHT]);
        block.project(mixed, Matrix::new("mixer.dense", hidden, hidden, true));
        block
    }
}
