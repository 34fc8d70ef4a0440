//! Gemma 4, whose layers differ in head width, share keys, and take an embedding of their own.

use super::dense::GEMMA3;
use super::family::{Family, Reading, families};
use super::{layers, masks};
use crate::model::blocks::{Attention, AttentionNames, ExpertNames, Keys, Mlp, MlpNames, Qkv};
use crate::model::config::{Config, KeyAliases};
use crate::model::error::Result;
use crate::model::graph::{Block, Matrix, Role, Wire};
use crate::model::rate::{Mask, Side};
use serde_json::Value;

families! {
    GEMMA4 = "gemma4_text" like GEMMA3 {
        spellings: &[("num_experts_per_tok", "top_k_experts")], refuses: &[], ignores: &["sliding_window_pattern"],
        defaults: "num_key_value_heads=4 head_dim=256 global_head_dim=512 sliding_window=512 sliding_window_pattern=6 \
                   vocab_size_per_layer_input=262144 hidden_size_per_layer_input=256",
        body: body, layer: layer,
        experts: ExpertNames {
            router: "router.proj", router_role: Role::Linear,
            experts: MlpNames::Fused("experts.gate_up_proj", "experts.down_proj"), ..ExpertNames::STACKED
        },
    }
}

const PER_LAYER: &str = "per-layer embedding";

fn body(reading: &Reading) -> Result<Vec<Block>> {
    if !reading.flag_or("is_causal", true)? {
        return Err(reading.unsupported("is_causal"));
    }
    if reading.text("use_bidirectional_attention")? == Some("all") {
        return Err(reading.unsupported("use_bidirectional_attention"));
    }
    let mut blocks = vec![reading.embedding(reading.hidden)?];
    let width = reading.count("hidden_size_per_layer_input")?;
    if width > 0 {
        let (entries, all) = (reading.length("vocab_size_per_layer_input")?, reading.depth * width);
        let projection = Matrix::new("per_layer_model_projection", reading.hidden, all, false);
        let table = reading.outer(PER_LAYER, Matrix::embedding("embed_tokens_per_layer", entries, all)).holding(width);
        blocks.extend([table, reading.outer(PER_LAYER, projection)].map(|block| Block { aside: true, ..block }));
    }
    Ok([blocks, reading.stack()?].concat())
}

fn layer(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let hidden = reading.hidden;
    let shares_keys = layer + reading.count("num_kv_shared_layers")? >= reading.depth;
    let mlp = layers::dense_mlp(reading)?;
    let doubled = reading.flag("use_double_wide_mlp")? && shares_keys;
    let mlp = Mlp { width: mlp.width * (1 + u64::from(doubled)), ..mlp };
    let mut blocks = vec![attention(reading, layer, shares_keys)?, mlp.block(Side::Input)];
    if reading.flag("enable_moe_block")? {
        let experts = layers::experts(reading)?;
        blocks.push(Block { parallel: true, ..experts.block() }.holding(4 * hidden + experts.experts));
    }
    let width = reading.count("hidden_size_per_layer_input")?;
    if width > 0 {
        let mut block = Block::new(PER_LAYER, Side::Input);
        let gate = block.project(Wire::INPUT, Matrix::new("per_layer_input_gate", hidden, width, false));
        block.project(gate | Wire::ASIDE, Matrix::new("per_layer_projection", width, hidden, false));
        blocks.push(block.holding(hidden));
    }
    Ok(blocks)
}

fn attention(reading: &Reading, layer: u64, shares_keys: bool) -> Result<Block> {
    // The last layer is global whatever the pattern says.
    let mask = if layer + 1 == reading.depth { Mask::Causal } else { masks::periodic_windows(reading, layer)? };
    let global = mask == Mask::Causal;
    let keys_as_values = reading.flag("attention_k_eq_v")? && global;
    let mut attention = layers::attention_over(reading, Keys::Own(mask))?;
    if let Some(listed) = reading.get("per_layer_config") {
        apply_overrides(reading, listed, layer, &mut attention)?;
    } else if global {
        attention.head_dim = reading.size("global_head_dim")?;
        if keys_as_values {
            attention.kv_heads = reading.divisor("num_global_key_value_heads", attention.heads, attention.kv_heads)?;
        }
    }
    let qkv = match (shares_keys, keys_as_values) {
        (true, _) => Qkv::QueryOnly("self_attn.q_proj"),
        (false, true) => Qkv::KeysAsValues("self_attn.q_proj", "self_attn.k_proj"),
        (false, false) => attention.names.qkv,
    };
    let block = Attention { names: AttentionNames { qkv, ..attention.names }, ..attention }.block(Side::Input);
    Ok(block.holding(attention.head_dim * (2 - u64::from(shares_keys))))
}

/// `per_layer_config` maps zero-padded layer numbers to the keys that differ there.
fn apply_overrides(reading: &Reading, listed: &Value, layer: u64, attention: &mut Attention) -> Result<()> {
    let unsupported = || reading.unsupported("per_layer_config");
    let listed = listed.as_object().ok_or_else(unsupported)?;
    let Some(own) = (1..=4).find_map(|digits| listed.get(&format!("{layer:0digits$}"))) else { return Ok(()) };
    let own = own.as_object().ok_or_else(unsupported)?;
    if own.keys().any(|key| key != "head_dim" && key != "num_key_value_heads") {
        return Err(unsupported());
    }
    let own = Config::new(own, KeyAliases::PLAIN, format!("per_layer_config.{layer}."));
    attention.head_dim = own.size_or("head_dim", attention.head_dim)?;
    attention.kv_heads = own.divisor("num_key_value_heads", attention.heads, attention.kv_heads)?;
    Ok(())
}
