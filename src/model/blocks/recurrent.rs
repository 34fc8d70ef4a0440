//! Mixers whose cost per token does not grow with the length, or only by its logarithm.
//!
//! A recurrence is charged its multiply-adds against the state, whatever chunked form a kernel gives it.

use crate::model::graph::{Block, Category, Matrix, Role, Wire};
use crate::model::rate::{Rate, Side};

const PER_TOKEN: Rate = Rate::Tokens(Side::Input);

/// The selective scan of the first Mamba.
pub struct Mamba {
    pub hidden: u64,
    pub inner: u64,
    pub state: u64,
    pub step_rank: u64,
    pub kernel: u64,
    pub bias: bool,
    pub conv_bias: bool,
    pub module: &'static str,
}

impl Mamba {
    pub fn block(&self) -> Block {
        let (mut block, inner) = (Block::new("Mamba", Side::Input), self.inner);
        let matrix =
            |name, inputs, outputs, bias| Matrix::new(&format!("{}.{name}", self.module), inputs, outputs, bias);
        let projected = block.project(Wire::INPUT, matrix("in_proj", self.hidden, 2 * inner, self.bias));
        let filtered = block.filter(projected, inner, self.kernel);
        let selection = block.project(filtered, matrix("x_proj", inner, self.step_rank + 2 * self.state, false));
        // The mixer takes this weight out of its module, so an adapter on it never runs.
        let steps = Matrix { role: Role::Parameter(&[]), ..matrix("dt_proj", self.step_rank, inner, true) };
        let steps = block.project(selection, steps);
        let state = u128::from(inner) * u128::from(self.state);
        let scanned = block.multiply(Category::Other, PER_TOKEN, 4 * state, [steps; 2]);
        block.project(scanned, matrix("out_proj", inner, self.hidden, self.bias));
        block.holding(state).holding(inner * (1 + u64::from(self.conv_bias)))
    }
}

/// MiniMax's linear attention, whose state decays at a fixed rate.
pub struct Lightning {
    pub hidden: u64,
    pub heads: u64,
    pub head_dim: u64,
}

impl Lightning {
    pub fn block(&self) -> Block {
        let (mut block, width) = (Block::new("lightning attention", Side::Input), self.heads * self.head_dim);
        let qkv = block.project(Wire::INPUT, Matrix::new("self_attn.qkv_proj", self.hidden, 3 * width, false));
        let gate = block.project(Wire::INPUT, Matrix::new("self_attn.output_gate", self.hidden, width, false));
        let rule = 4 * u128::from(width) * u128::from(self.head_dim);
        let mixed = block.multiply(Category::Other, PER_TOKEN, rule, [qkv; 2]);
        block.project(mixed | gate, Matrix::new("self_attn.out_proj", width, self.hidden, false));
        block.holding(width)
    }
}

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

/// How a delta net divides its input projections.
#[derive(Clone, Copy)]
pub enum DeltaNames {
    /// Two, as in Qwen3-Next.
    Fused,
    /// Four, as in Qwen3.5.
    Split,
    /// Six, as in OLMo.
    Apart,
    /// Kimi's, with a decay for each channel and an output gate, both of low rank.
    LowRank,
}

/// The gated delta rule.
pub struct DeltaNet {
    pub hidden: u64,
    pub key_heads: u64,
    pub key_dim: u64,
    pub value_heads: u64,
    pub value_dim: u64,
    pub kernel: u64,
    pub names: DeltaNames,
}

impl DeltaNet {
    pub fn block(&self) -> Block {
        let mut block = Block::new("gated delta net", Side::Input);
        let (heads, values) = (self.value_heads, self.value_heads * self.value_dim);
        let (hidden, keys) = (self.hidden, self.key_heads * self.key_dim);
        let channels = 2 * keys + values;
        let module = if matches!(self.names, DeltaNames::LowRank) { "self_attn" } else { "linear_attn" };
        let matrix = |name, inputs, outputs| Matrix::new(&format!("{module}.{name}"), inputs, outputs, false);
        let apart = vec![("q_proj", keys), ("k_proj", keys), ("v_proj", values)];
        let (qkv, gates, out) = match self.names {
            DeltaNames::Fused => {
                (vec![("in_proj_qkvz", channels + values)], vec![("in_proj_ba", 2 * heads)], "out_proj")
            }
            DeltaNames::Split => {
                let gates = vec![("in_proj_z", values), ("in_proj_b", heads), ("in_proj_a", heads)];
                (vec![("in_proj_qkv", channels)], gates, "out_proj")
            }
            DeltaNames::Apart => (apart, vec![("g_proj", values), ("b_proj", heads), ("a_proj", heads)], "o_proj"),
            DeltaNames::LowRank => (apart, vec![("b_proj", heads)], "o_proj"),
        };
        let [qkv, mut gates] = [qkv, gates].map(|projections| {
            let project = |all, (name, outputs)| all | block.project(Wire::INPUT, matrix(name, hidden, outputs));
            projections.into_iter().fold(Wire::DATA, project)
        });
        if matches!(self.names, DeltaNames::LowRank) {
            for (down, up) in [("forget_gate.f_a_proj", "forget_gate.f_b_proj"), ("g_a_proj", "g_b_proj")] {
                let narrow = block.project(Wire::INPUT, matrix(down, hidden, self.key_dim));
                gates = gates | block.project(narrow, matrix(up, self.key_dim, values));
            }
            block = block.holding(values - heads);
        }
        let filtered = block.filter(qkv, channels, self.kernel);
        // Each element of the state is read for the key, corrected, and read for the query.
        let rule = 6 * u128::from(values) * u128::from(self.key_dim);
        let mixed = block.multiply(Category::Other, PER_TOKEN, rule, [filtered | gates; 2]);
        block.project(mixed, matrix(out, values, hidden));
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
