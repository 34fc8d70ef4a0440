//! Translations from the configs of transformers to blocks.

use serde_json::{Map, Value};

use super::blocks::{Attention, AttentionNames, Keys, Mlp, MlpNames, Qkv};
use super::config::{Config, Dialect, MAX_LAYERS};
use super::error::{ModelError, Result, shown};
use super::graph::{Block, Matrix, Wire};
use super::rate::{Mask, Side};

pub fn translate(model_type: &str, values: &Map<String, Value>) -> Result<Vec<Block>> {
    const GPT2: &[(&str, &str)] = &[
        ("hidden_size", "n_embd"),
        ("num_hidden_layers", "n_layer"),
        ("num_attention_heads", "n_head"),
        ("intermediate_size", "n_inner"),
    ];
    let (dialect, encoder) = match model_type {
        "llama" | "qwen2" => (Dialect::PLAIN, false),
        "mistral" => (Dialect { defaults: "sliding_window=4096 num_key_value_heads=8", ..Dialect::PLAIN }, false),
        "qwen3" => (Dialect { defaults: "head_dim=128", ..Dialect::PLAIN }, false),
        "gpt2" => (Dialect { spellings: GPT2, ..Dialect::PLAIN }, false),
        "bert" | "esm" => (Dialect::PLAIN, true),
        _ => return Err(ModelError::new(format!("unknown `model_type` {}", shown(model_type)))),
    };
    let config = Config::new(values, dialect, "");
    if config.flag("use_sliding_window")? {
        return Err(config.unsupported("use_sliding_window"));
    }
    let (hidden, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
    let window = config.optional_length("sliding_window")?.filter(|_| model_type == "mistral");
    let mask = if encoder { Mask::Full } else { window.map_or(Mask::Causal, Mask::Window) };
    let fused = AttentionNames { qkv: Qkv::Fused("attn.c_attn"), out: "attn.c_proj" };
    let attention = Attention {
        hidden,
        heads,
        kv_heads: config.size_or("num_key_value_heads", heads)?,
        head_dim: config.size_or("head_dim", hidden / heads)?,
        keys: Keys::Own(mask),
        gated: false,
        qkv_bias: false,
        out_bias: false,
        names: if model_type == "gpt2" { fused } else { AttentionNames::LLAMA },
    };
    let width = match model_type {
        "gpt2" => config.size_or("intermediate_size", 4 * hidden)?,
        _ => config.size("intermediate_size")?,
    };
    let names =
        if encoder || model_type == "gpt2" { MlpNames::Plain("mlp.c_fc", "mlp.c_proj") } else { MlpNames::LLAMA };
    let mlp = Mlp { hidden, width, bias: false, names };
    let mut blocks = Vec::new();
    for layer in 0..config.within("num_hidden_layers", 1, MAX_LAYERS)? {
        let placed = |block| Block { layer: Some(layer), path: format!("model.layers.{layer}."), ..block };
        blocks.extend([attention.block(Side::Input), mlp.block(Side::Input)].map(placed));
    }
    let mut head = Block::new("head", Side::Input);
    if encoder {
        head.project(Wire::INPUT, Matrix::new("dense", hidden, hidden, true));
    }
    head.project(Wire::INPUT, Matrix::new("lm_head", hidden, config.length("vocab_size")?, false));
    blocks.push(head);
    Ok(blocks)
}
