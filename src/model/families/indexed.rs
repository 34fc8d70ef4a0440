//! Sparse attention, in which an indexer chooses the keys that each query sees.
//!
//! The choice passes no gradient, so the language loss leaves the indexer alone and only its forward pass is counted.

use super::family::QkNorm::Shared;
use super::family::Switch::{Key, On};
use super::family::{Family, Reading, families};
use super::mixtures::{EXPERT_KEYS, marked_as_sparse};
use super::sparse::{DEEPSEEK_V3, SHARED, latent_over, listed_or_after_dense};
use super::{layers, masks};
use crate::model::blocks::{ExpertNames, Keys, MlpNames, attend};
use crate::model::config::Config;
use crate::model::error::Result;
use crate::model::graph::{Block, Category, Matrix, Role, Wire};
use crate::model::rate::{Mask, Rate, Side};

const CAUSAL_PAIRS: Rate = Rate::Pairs(Side::Input, Mask::Causal);
const INDEXED: &[&str] = &["indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse"];
const SELECTED: &str = "compressed_sparse_attention";
const COMPRESSED: &str = "heavily_compressed_attention";

families! {
    DEEPSEEK_V32 = "deepseek_v32" like DEEPSEEK_V3 {
        layer: |reading, layer| top_keys(reading, layer, true), sparse: listed_or_after_dense, check: causal_only,
        mlp_bias: Key("mlp_bias"), uncounted: |_| Some("the indexer's own loss"),
        defaults: "q_lora_rank=1536 kv_lora_rank=512 qk_nope_head_dim=128 qk_rope_head_dim=64 v_head_dim=128 \
                   n_shared_experts=1 first_k_dense_replace=3 index_topk=2048 index_head_dim=128 index_n_heads=64",
    }
    GLM5 = "glm_moe_dsa" like DEEPSEEK_V32 {
        layer: |reading, layer| top_keys(reading, layer, has_own_indexer(reading, layer)?),
        defaults: "q_lora_rank=2048 kv_lora_rank=512 qk_nope_head_dim=192 qk_rope_head_dim=64 v_head_dim=256 \
                   n_shared_experts=1 first_k_dense_replace=3 index_topk=2048 index_head_dim=128 index_n_heads=32 \
                   index_skip_topk_offset=2",
    }
    DEEPSEEK_V4 = "deepseek_v4" like DEEPSEEK_V32 {
        body: v4_body, layer: v4_layer, experts: ExpertNames::STACKED, check: v4_check,
        shared_experts: |reading| layers::shared(reading, reading.size("moe_intermediate_size")?, SHARED),
        defaults: "head_dim=512 q_lora_rank=1024 o_groups=8 o_lora_rank=1024 sliding_window=128 hc_mult=4 \
                   index_topk=512 index_head_dim=128 index_n_heads=64",
    }
    MINIMAX_M3 = "minimax_m3_vl_text" like Family::DECODER {
        spellings: EXPERT_KEYS, layer: top_blocks, sparse: marked_as_sparse, qk_norm: Shared(On), check: not_both_ways,
        refuses: &["per_layer_config", "attention_output_gate"], uncounted: DEEPSEEK_V32.uncounted,
        mixer: m3_attention, mlp: MlpNames::Fused("mlp.gate_up_proj", "mlp.down_proj"),
        shared_experts: |reading| {
            let names = MlpNames::Fused("mlp.shared_experts.gate_up_proj", "mlp.shared_experts.down_proj");
            layers::shared(reading, reading.size("shared_intermediate_size")?, names)
        },
        defaults: "num_key_value_heads=4 head_dim=128 dense_intermediate_size=12288 shared_intermediate_size=3072 \
                   index_n_heads=4 index_head_dim=128 index_block_size=128 index_topk_blocks=16 index_local_blocks=1",
    }
}

fn not_both_ways(config: &Config) -> Result<()> {
    if config.flag_or("is_causal", true)? { Ok(()) } else { Err(config.unsupported("is_causal")) }
}

fn causal_only(config: &Config) -> Result<()> {
    not_both_ways(config).and((DEEPSEEK_V3.check)(config))
}

/// Projections of the attention's input, given as name, inputs and outputs, and then scores for pairs of tokens.
fn indexer(module: &str, matrices: &[(&str, u64, u64)], pairs: Rate, flops_of_a_pair: u64) -> Block {
    let mut block = Block { parallel: true, forward_only: true, ..Block::new("indexer", Side::Input) };
    for &(name, inputs, outputs) in matrices {
        block.project(Wire::INPUT, Matrix::new(&format!("{module}.{name}"), inputs, outputs, false));
    }
    block.multiply(Category::Attention, pairs, flops_of_a_pair.into(), [Wire::INPUT; 2]);
    block
}

/// A query sees at most `index_topk` keys, which makes as many pairs as a window of that size.
fn top_keys(reading: &Reading, layer: u64, has_indexer: bool) -> Result<Vec<Block>> {
    if masks::listed_as(reading, layer, INDEXED)? == Some(false) {
        return Err(reading.unsupported("layer_types"));
    }
    let most = reading.length("index_topk")?;
    let mut blocks = layers::standard(reading, layer)?;
    blocks[0] = latent_over(reading, Mask::Window(most))?.labelled(format!("latent attention, top {most}"));
    if has_indexer {
        let (hidden, heads, dim) = (reading.hidden, reading.size("index_n_heads")?, reading.size("index_head_dim")?);
        let matrices =
            [("wq_b", reading.size("q_lora_rank")?, heads * dim), ("wk", hidden, dim), ("weights_proj", hidden, heads)];
        // A score for each head, and their weighted sum.
        blocks.insert(1, indexer("self_attn.indexer", &matrices, CAUSAL_PAIRS, 2 * heads * (dim + 1)).holding(2 * dim));
    }
    Ok(blocks)
}

/// A layer without one takes over the choice of the layer before it.
fn has_own_indexer(reading: &Reading, layer: u64) -> Result<bool> {
    const PATTERN: &str = "index_topk_pattern";
    let (key, kind) = match (reading.of_layer("indexer_types", layer)?, reading.get(PATTERN)) {
        (Some(kind), _) => ("indexer_types", kind.as_str()),
        (None, Some(pattern)) => {
            let letter = pattern.as_str().and_then(|letters| letters.get(layer as usize..=layer as usize));
            (PATTERN, letter.or(pattern[layer as usize].as_str()))
        }
        (None, None) => {
            let place = (layer + 1).saturating_sub(reading.count("index_skip_topk_offset")?);
            return Ok(place.is_multiple_of(reading.count("index_topk_freq")?.max(1)));
        }
    };
    match kind {
        Some("full" | "F") => Ok(true),
        Some("shared" | "S") => Ok(false),
        _ => Err(reading.invalid(key, "`full` (F) or `shared` (S) for each layer")),
    }
}

/// The size under `key`, which the published configs have as `published` in `sparse_attention_config`.
fn m3_size(reading: &Reading, key: &'static str, published: &'static str) -> Result<u64> {
    reading.size_also_in(key, "sparse_attention_config", published)
}

fn m3_is_sparse(reading: &Reading, layer: u64) -> Result<bool> {
    masks::is_special(reading, layer, INDEXED, || {
        let Some(section) = reading.section("sparse_attention_config")? else { return Ok(false) };
        Ok(section.marks_layer("sparse_attention_freq", layer)? == Some(true))
    })
}

fn m3_attention(reading: &Reading, layer: u64) -> Result<Block> {
    let mut mask = Mask::Causal;
    if m3_is_sparse(reading, layer)? {
        // The pairs are known only if a query's own block is always among the chosen.
        m3_size(reading, "index_local_blocks", "sparse_local_block")?;
        let size = m3_size(reading, "index_block_size", "sparse_block_size")?;
        mask = Mask::Blocks { size, count: m3_size(reading, "index_topk_blocks", "sparse_topk_blocks")? };
    }
    layers::with_qk_norm(reading, layers::attention_over(reading, Keys::Own(mask))?)
}

fn top_blocks(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let mut blocks = layers::with_widths(reading, layer, "dense_intermediate_size", "intermediate_size")?;
    if m3_is_sparse(reading, layer)? {
        let dim = m3_size(reading, "index_head_dim", "sparse_index_dim")?;
        let width = dim * m3_size(reading, "index_n_heads", "sparse_num_index_heads")?;
        let matrices = [("q_proj", reading.hidden, width), ("k_proj", reading.hidden, dim)];
        blocks.insert(1, indexer("self_attn.indexer", &matrices, CAUSAL_PAIRS, 2 * width).holding(2 * dim));
    }
    Ok(blocks)
}

/// transformers builds one key head and one shared expert whatever the config says.
fn v4_check(config: &Config) -> Result<()> {
    for key in ["num_key_value_heads", "n_shared_experts"] {
        if config.size_or(key, 1)? != 1 {
            return Err(config.unsupported(key));
        }
    }
    not_both_ways(config)
}

fn v4_body(reading: &Reading) -> Result<Vec<Block>> {
    let streams = reading.within("hc_mult", 1, 64)?;
    let collapse = reading.outer("hyper-connection", mixing_weights("hc_head.hc_fn", reading, streams, streams));
    Ok([(Family::DECODER.body)(reading)?, vec![collapse]].concat())
}

fn mixing_weights(name: &str, reading: &Reading, streams: u64, outputs: u64) -> Matrix {
    Matrix { role: Role::Parameter(&[]), ..Matrix::new(name, streams * reading.hidden, outputs, true) }
}

/// Works out how the residual streams feed a block and each other, and mixes them.
fn hyper_connection(reading: &Reading, name: &str) -> Result<Block> {
    let streams = reading.size("hc_mult")?;
    let mut block = Block::new("hyper-connection", Side::Input);
    let weights = block.project(Wire::INPUT, mixing_weights(name, reading, streams, (2 + streams) * streams));
    let mixing = 2 * streams * streams * reading.hidden;
    block.multiply(Category::Other, Rate::Tokens(Side::Input), mixing.into(), [weights, Wire::INPUT]);
    Ok(block)
}

/// Keys that stand for groups of earlier tokens, beside those of the window.
#[derive(Clone, Copy)]
struct Summaries {
    size: u64,
    /// An indexer chooses among them, and neighbouring groups overlap.
    selected: bool,
}

fn v4_summaries(reading: &Reading, layer: u64) -> Result<Option<Summaries>> {
    let kind = match (reading.of_layer("layer_types", layer)?, reading.of_layer("compress_ratios", layer)?) {
        (Some(kind), _) => kind.as_str(),
        (None, Some(ratio)) => match ratio.as_u64() {
            Some(0) => Some("sliding_attention"),
            Some(4) => Some(SELECTED),
            Some(128) => Some(COMPRESSED),
            _ => return Err(reading.invalid("compress_ratios", "a list of 0, 4 and 128")),
        },
        (None, None) => Some(if layer > 2 && layer % 2 == 1 { SELECTED } else { COMPRESSED }),
    };
    let (kind, older, usual) = match kind {
        Some("sliding_attention") => return Ok(None),
        Some(SELECTED) => (SELECTED, "compress_rate_csa", 4),
        Some(COMPRESSED) => (COMPRESSED, "compress_rate_hca", 128),
        _ => {
            return Err(reading
                .invalid("layer_types", &format!("a list of `sliding_attention`, `{SELECTED}` and `{COMPRESSED}`")));
        }
    };
    let size = reading.section("compress_rates")?.map_or(Ok(usual), |rates| rates.size(kind))?;
    Ok(Some(Summaries { size: reading.size_or(older, size)?, selected: kind == SELECTED }))
}

fn v4_layer(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let summaries = v4_summaries(reading, layer)?;
    let mut blocks = vec![hyper_connection(reading, "attn_hc.fn")?, v4_attention(reading, summaries)?];
    if let Some(Summaries { size, selected: true }) = summaries {
        let (hidden, heads, dim) = (reading.hidden, reading.size("index_n_heads")?, reading.size("index_head_dim")?);
        let matrices = [
            ("q_b_proj", reading.size("q_lora_rank")?, heads * dim),
            ("kv_proj", hidden, 2 * dim),
            ("gate_proj", hidden, 2 * dim),
            ("scorer.weights_proj", hidden, heads),
        ];
        let pairs = Rate::Summaries { size, most: Some(u64::MAX) };
        let indexer = indexer("self_attn.compressor.indexer", &matrices, pairs, 2 * heads * dim);
        blocks.push(indexer.holding((2 * size + 1) * dim));
    }
    blocks.push(hyper_connection(reading, "ffn_hc.fn")?);
    Ok([blocks, layers::mixture(reading, layers::experts(reading)?.block())?].concat())
}

/// All heads share one key, which is the value too. The output is narrowed in groups of heads.
fn v4_attention(reading: &Reading, summaries: Option<Summaries>) -> Result<Block> {
    let (hidden, heads, dim) = (reading.hidden, reading.size("num_attention_heads")?, reading.size("head_dim")?);
    let (width, rank, window) = (heads * dim, reading.size("q_lora_rank")?, reading.length("sliding_window")?);
    let matrix = |name, inputs, outputs| Matrix::new(&format!("self_attn.{name}"), inputs, outputs, false);
    let mut block = Block { kv_width: dim, ..Block::new(format!("attention, window {window}"), Side::Input) };
    let latent = block.project(Wire::INPUT, matrix("q_a_proj", hidden, rank));
    let query = block.project(latent, matrix("q_b_proj", rank, width));
    let mut kv = block.project(Wire::INPUT, matrix("kv_proj", hidden, dim));
    let mut mixed = Wire::DATA;
    if let Some(Summaries { size, selected }) = summaries {
        let outputs = dim * (1 + u64::from(selected));
        for name in ["compressor.kv_proj", "compressor.gate_proj"] {
            kv = kv | block.project(Wire::INPUT, matrix(name, hidden, outputs));
        }
        let most = if selected { reading.length("index_topk")? } else { u64::MAX };
        mixed = attend(&mut block, Rate::Summaries { size, most: Some(most) }, [query, kv, kv], width, width);
        block =
            block.holding(size * outputs + dim).labelled(format!("attention, window {window} and groups of {size}"));
    }
    mixed = mixed | attend(&mut block, Rate::Pairs(Side::Input, Mask::Window(window)), [query, kv, kv], width, width);
    let groups = reading.divisor("o_groups", width, 1)?;
    let narrow = groups * reading.size("o_lora_rank")?;
    let narrowed = block.project(mixed, matrix("o_a_proj", width / groups, narrow));
    block.project(narrowed, matrix("o_b_proj", narrow, hidden));
    Ok(block.holding(rank + dim + heads))
}
