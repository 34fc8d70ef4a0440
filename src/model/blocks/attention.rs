//! Softmax attention.

use crate::model::graph::{Block, Category, Matrix, Wire};
use crate::model::rate::{Mask, Rate, Side};

#[derive(Clone, Copy)]
pub enum Qkv {
    Apart(&'static str, &'static str, &'static str),
    Fused(&'static str),
}

#[derive(Clone, Copy)]
pub struct AttentionNames {
    pub qkv: Qkv,
    pub out: &'static str,
}

impl AttentionNames {
    pub const LLAMA: Self =
        Self { qkv: Qkv::Apart("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), out: "self_attn.o_proj" };
}

/// Where the keys and values come from.
#[derive(Clone, Copy)]
pub enum Keys {
    Own(Mask),
    Encoder,
}

/// Multi-head, grouped-query and multi-query attention.
#[derive(Clone, Copy)]
pub struct Attention {
    pub hidden: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
    pub keys: Keys,
    /// The query projection also yields a gate for the output, which doubles its width.
    pub gated: bool,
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
        let query_width = width * (1 + u64::from(self.gated));
        let matrix = |name, outputs| Matrix::new(name, self.hidden, outputs, self.qkv_bias);
        let qkv = match self.names.qkv {
            Qkv::Fused(name) => [block.project(Wire::INPUT, matrix(name, query_width + 2 * kv_width)); 3],
            Qkv::Apart(query, key, value) => [
                block.project(Wire::INPUT, matrix(query, query_width)),
                block.project_at(source_rate, source, matrix(key, kv_width)),
                block.project_at(source_rate, source, matrix(value, kv_width)),
            ],
        };
        let mixed = attend(&mut block, pairs, qkv, width, width);
        block.project(mixed, Matrix::new(self.names.out, width, self.hidden, self.out_bias));
        block
    }
}

/// Queries with keys, then scores with values. The widths are summed over the heads.
fn attend(block: &mut Block, pairs: Rate, [query, key, value]: [Wire; 3], key_width: u64, value_width: u64) -> Wire {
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
    }
}
