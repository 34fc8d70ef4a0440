//! Softmax attention.

use crate::model::graph::{Block, Category, Matrix, Wire};
use crate::model::rate::{Mask, Rate, Side};

#[derive(Clone, Copy)]
pub enum Qkv {
    Apart(&'static str, &'static str, &'static str),
    Fused(&'static str),
    /// The keys serve as values too.
    KeysAsValues(&'static str, &'static str),
    /// Keys and values come from an earlier layer.
    QueryOnly(&'static str),
}

#[derive(Clone, Copy)]
pub struct AttentionNames {
    pub qkv: Qkv,
    pub out: &'static str,
}

impl AttentionNames {
    pub const LLAMA: Self =
        Self { qkv: Qkv::Apart("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), out: "self_attn.o_proj" };

    pub const fn apart(query: &'static str, key: &'static str, value: &'static str, out: &'static str) -> Self {
        Self { qkv: Qkv::Apart(query, key, value), out }
    }

    pub const fn fused(qkv: &'static str, out: &'static str) -> Self {
        Self { qkv: Qkv::Fused(qkv), out }
    }
}

/// Where the keys and values come from.
#[derive(Clone, Copy)]
pub enum Keys {
    Own(Mask),
    Encoder,
}

/// What scales the attention's output.
#[derive(Clone, Copy)]
pub enum Gate {
    None,
    /// The query projection also yields the gate, which doubles its width.
    InQuery,
    /// A projection of this name and width.
    Apart(&'static str, u64),
}

/// Multi-head, grouped-query and multi-query attention.
#[derive(Clone, Copy)]
pub struct Attention {
    pub hidden: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
    /// Of a head's values, where it is not `head_dim`.
    pub value_dim: Option<u64>,
    pub keys: Keys,
    pub gate: Gate,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub names: AttentionNames,
}

impl Attention {
    pub fn block(&self, side: Side) -> Block {
        let (label, source, source_rate, pairs) = match self.keys {
            Keys::Own(mask) => (label(mask), Wire::INPUT, Rate::Tokens(side), Rate::Pairs(side, mask)),
            Keys::Encoder => {
                ("cross-attention".into(), Wire::ENCODER_OUTPUT, Rate::Tokens(Side::Input), Rate::CrossPairs)
            }
        };
        let mut block = Block::new(label, side);
        let (width, kv_width) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let query_width = width * (1 + u64::from(matches!(self.gate, Gate::InQuery)));
        let value_dim = self.value_dim.unwrap_or(self.head_dim);
        let matrix = |name, outputs| Matrix::new(name, self.hidden, outputs, self.qkv_bias);
        let qkv = match self.names.qkv {
            Qkv::Fused(name) => [block.project(Wire::INPUT, matrix(name, query_width + 2 * kv_width)); 3],
            Qkv::Apart(query, key, value) => [
                block.project(Wire::INPUT, matrix(query, query_width)),
                block.project_at(source_rate, source, matrix(key, kv_width)),
                block.project_at(source_rate, source, matrix(value, self.kv_heads * value_dim)),
            ],
            Qkv::KeysAsValues(query, key) => {
                let key = block.project(Wire::INPUT, matrix(key, kv_width));
                [block.project(Wire::INPUT, matrix(query, query_width)), key, key]
            }
            Qkv::QueryOnly(query) => [block.project(Wire::INPUT, matrix(query, query_width)), Wire::INPUT, Wire::INPUT],
        };
        block.kv_width = kv_width + self.kv_heads * value_dim;
        let mut mixed = attend(&mut block, pairs, qkv, width, self.heads * value_dim);
        if let Gate::Apart(name, outputs) = self.gate {
            mixed = mixed | block.project(Wire::INPUT, Matrix::new(name, self.hidden, outputs, false));
        }
        block.project(mixed, Matrix::new(self.names.out, self.heads * value_dim, self.hidden, self.out_bias));
        block
    }
}

/// Multi-head latent attention, in the expanded form in which it is trained.
pub struct LatentAttention {
    pub hidden: u64,
    pub heads: u64,
    pub query_rank: Option<u64>,
    pub kv_rank: u64,
    /// A head's key is a part without positions and a rotary part, which all heads share.
    pub nope_dim: u64,
    pub rope_dim: u64,
    pub value_dim: u64,
    pub mask: Mask,
    pub bias: bool,
}

impl LatentAttention {
    pub fn block(&self) -> Block {
        let mut block = Block::new(format!("latent {}", label(self.mask)), Side::Input);
        let (key_width, value_width) = (self.heads * (self.nope_dim + self.rope_dim), self.heads * self.value_dim);
        let mut project = |from, name: &str, inputs, outputs, bias| {
            block.project(from, Matrix::new(&format!("self_attn.{name}"), inputs, outputs, bias))
        };
        let query = match self.query_rank {
            None => project(Wire::INPUT, "q_proj", self.hidden, key_width, false),
            Some(rank) => {
                let latent = project(Wire::INPUT, "q_a_proj", self.hidden, rank, self.bias);
                project(latent, "q_b_proj", rank, key_width, false)
            }
        };
        let latent = project(Wire::INPUT, "kv_a_proj_with_mqa", self.hidden, self.kv_rank + self.rope_dim, self.bias);
        let kv = project(latent, "kv_b_proj", self.kv_rank, self.heads * self.nope_dim + value_width, false);
        let mixed = attend(&mut block, Rate::Pairs(Side::Input, self.mask), [query, kv, kv], key_width, value_width);
        block.project(mixed, Matrix::new("self_attn.o_proj", value_width, self.hidden, self.bias));
        block.kv_width = key_width + value_width;
        block.holding(self.query_rank.unwrap_or(0) + self.kv_rank)
    }
}

/// Queries with keys, then scores with values. The widths are summed over the heads.
pub fn attend(
    block: &mut Block,
    pairs: Rate,
    [query, key, value]: [Wire; 3],
    key_width: u64,
    value_width: u64,
) -> Wire {
    let scores = block.multiply(Category::Attention, pairs, 2 * u128::from(key_width), [query, key]);
    block.multiply(Category::Attention, pairs, 2 * u128::from(value_width), [scores, value])
}

fn label(mask: Mask) -> String {
    match mask {
        Mask::Full => "attention, bidirectional".into(),
        Mask::Causal => "attention, causal".into(),
        Mask::Window(window) => format!("attention, window {window}"),
        Mask::Chunks(size) => format!("attention, chunks of {size}"),
        Mask::Band(reach) => format!("attention, band ±{reach}"),
        Mask::Blocks { size, count } => format!("attention, top {count} blocks of {size}"),
    }
}
