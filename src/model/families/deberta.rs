//! DeBERTa, whose attention also scores each token against a table of relative positions.

use super::encoders::{BERT, BERT_DECODER, BERT_TRANSFORM, CLASSIFY};
use super::family::Switch::Off;
use super::family::{Family, Paths, Reading, families};
use super::heads::Width::Hidden;
use super::heads::{MASKED, NO_HEAD, SEQUENCE, SPANS, TAGGER, head, step};
use super::{layers, masks};
use crate::model::blocks::{AttentionNames, Qkv};
use crate::model::error::Result;
use crate::model::graph::{Block, Category, Matrix, Wire};
use crate::model::rate::{Mask, Rate, Side};
use serde_json::Value;

families! {
    DEBERTA = "deberta" like BERT {
        defaults: "max_position_embeddings=512 position_biased_input=true", refuses: &["talking_head"],
        body: body, mixer: attention, mask: masks::bidirectional, qkv_bias: Off, position_table: None,
        uncounted: |config| config.is_on("relative_attention").then_some("projecting the relative positions, once a pass"),
        paths: Paths { root: "deberta", ..BERT.paths },
        attention: AttentionNames::fused("attention.self.in_proj", "attention.output.dense"),
        heads: &[
            head(MASKED, &[BERT_TRANSFORM, BERT_DECODER]),
            head(SEQUENCE, &[step("pooler.dense", Hidden, Hidden).pooled(), CLASSIFY.pooled()]), TAGGER, SPANS, NO_HEAD,
        ],
    }
    /// DeBERTa V3 has this type too.
    DEBERTA_V2 = "deberta-v2" like DEBERTA {
        qkv_bias: BERT.qkv_bias,
        attention: AttentionNames::apart(
            "attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj",
            "attention.output.dense",
        ),
    }
}

fn body(reading: &Reading) -> Result<Vec<Block>> {
    let (hidden, narrow) = (reading.hidden, reading.size_or("embedding_size", reading.hidden)?);
    let mut blocks = reading.widened(narrow, "embeddings.embed_proj", false)?;
    let absolute = if reading.flag("position_biased_input")? { reading.length("max_position_embeddings")? } else { 0 };
    blocks[0].other_parameters += u128::from(absolute * narrow + 2 * span(reading)? * hidden);
    let kernel = reading.count("conv_kernel_size")?;
    if kernel > 0 {
        // It reads what the first layer reads.
        let mut block = Block { parallel: true, ..Block::new("convolution", Side::Input) };
        let weights = u128::from(hidden * hidden / reading.divisor("conv_groups", hidden, 1)?) * u128::from(kernel);
        block.convolve(Rate::Tokens(Side::Input), Wire::INPUT, weights);
        let first = blocks.iter().position(|block| block.layer.is_some()).unwrap_or_default();
        blocks.insert(first + 1, block.holding(3 * hidden));
    }
    Ok(blocks)
}

/// The relative positions to either side.
fn span(reading: &Reading) -> Result<u64> {
    let stated = |key| reading.get(key).and_then(Value::as_i64).is_some_and(|span| span > 0);
    let key = ["position_buckets", "max_relative_positions"].into_iter().find(|key| stated(key));
    if reading.flag("relative_attention")? { reading.size(key.unwrap_or("max_position_embeddings")) } else { Ok(0) }
}

/// Whether `pos_att_type`, which is a list or has the form `c2p|p2c`, names this kind.
fn scores(reading: &Reading, kind: &str) -> bool {
    reading.get("pos_att_type").is_some_and(|kinds| kinds.to_string().to_lowercase().contains(kind))
}

fn attention(reading: &Reading, layer: u64) -> Result<Block> {
    let attention = layers::self_attention(reading, layer)?;
    let (hidden, width, span) = (reading.hidden, attention.heads * attention.head_dim, span(reading)?);
    let (mut block, tokens) = (Block::new("disentangled attention", Side::Input), Rate::Tokens(Side::Input));
    let matrix = |name, outputs| Matrix::new(name, hidden, outputs, attention.qkv_bias);
    let ([query, key, value], own, shared, rate, positions) = match attention.names.qkv {
        Qkv::Apart(query, key, value) => {
            let qkv = [query, key, value].map(|name| block.project(Wire::INPUT, matrix(name, width)));
            let shared = reading.flag("share_att_key")?.then_some([key, query]);
            (qkv, ["attention.self.pos_key_proj", "attention.self.pos_query_proj"], shared, tokens, 2 * span)
        }
        // The first version leaves out the positions that lie beyond the sequence.
        _ => {
            let qkv = [block.project(Wire::INPUT, matrix("attention.self.in_proj", 3 * width)); 3];
            (qkv, ["attention.self.pos_proj", "attention.self.pos_q_proj"], None, Rate::TokensTimesLength(span), 2)
        }
    };
    let (pairs, each) = (Rate::Pairs(Side::Input, Mask::Full), 2 * u128::from(width));
    let mut scored = block.multiply(Category::Attention, pairs, each, [query, key]);
    for (index, (kind, content)) in [("c2p", query), ("p2c", key)].into_iter().enumerate() {
        if span > 0 && scores(reading, kind) {
            // No token goes through this matrix. It is here for its parameters, and for what needs a gradient.
            let name = shared.unwrap_or(own)[index];
            let table = Matrix { copies: shared.is_none().into(), active: 0, ..matrix(name, width) };
            let table = block.project(Wire::WEIGHT, table);
            scored = scored | block.multiply(Category::Attention, rate, each * u128::from(positions), [content, table]);
        }
    }
    let mixed = block.multiply(Category::Attention, pairs, each, [scored, value]);
    block.project(mixed, Matrix::new(attention.names.out, width, hidden, true));
    Ok(Block { kv_width: 2 * width, ..block }.holding(if attention.qkv_bias { 0 } else { 2 * width }))
}
