//! Dense decoders of the GPT-2 kind: layer norms, biases and an ungated MLP four times as wide as the model.

use super::family::QkNorm::Shared;
use super::family::Switch::{Key, Off, On};
use super::family::{Family, Paths, Reading, families};
use super::heads::{self, CAUSAL, LANGUAGE, NO_HEAD, SCORE, SEQUENCE, TAGGER, Width, head, step, to_vocabulary};
use super::{layers, masks};
use crate::model::blocks::{Attention, AttentionNames, MlpNames};
use crate::model::config::Config;
use crate::model::error::Result;
use crate::model::graph::{Block, Matrix};
use crate::model::rate::Side;

/// These families derive both from the hidden size and the heads.
pub const MULTI_HEAD: &[&str] = &["head_dim", "num_key_value_heads"];
pub const OUT_PROJ: AttentionNames = AttentionNames { out: "self_attn.out_proj", ..AttentionNames::LLAMA };
const FOUR_H: MlpNames = MlpNames::Plain("mlp.dense_h_to_4h", "mlp.dense_4h_to_h");

families! {
    GPT2 = "gpt2" like Family::DECODER {
        spellings: &[
            ("hidden_size", "n_embd"), ("num_hidden_layers", "n_layer"), ("num_attention_heads", "n_head"),
            ("intermediate_size", "n_inner"), ("max_position_embeddings", "n_positions"),
        ],
        defaults: "max_position_embeddings=1024", ignores: MULTI_HEAD,
        refuses: &["per_layer_config", "add_cross_attention"],
        qkv_bias: On, out_bias: On, mlp_bias: On, norm_bias: On, tied: true, expansion: Some(4),
        position_table: Some(0), heads: heads::GPT, paths: Paths { root: "transformer", embedding: "wte", layers: "h" },
        attention: AttentionNames::fused("attn.c_attn", "attn.c_proj"), mlp: MlpNames::Plain("mlp.c_fc", "mlp.c_proj"),
    }
    SW3 = "gpt-sw3" like GPT2 { bare_class: Some("GPT2Model") }
    OPENAI = "openai-gpt" like GPT2 {
        defaults: "max_position_embeddings=512", ignores: &["head_dim", "num_key_value_heads", "is_causal"],
        norms: (2, 0), paths: Paths { embedding: "tokens_embed", ..GPT2.paths },
    }
    CTRL = "ctrl" like GPT2 {
        spellings: &[
            ("hidden_size", "n_embd"), ("num_hidden_layers", "n_layer"), ("num_attention_heads", "n_head"),
            ("intermediate_size", "dff"),
        ],
        expansion: None, position_table: None, head_bias: On, paths: Paths { embedding: "w", ..GPT2.paths },
        attention: AttentionNames::apart(
            "multi_head_attention.Wq", "multi_head_attention.Wk", "multi_head_attention.Wv",
            "multi_head_attention.dense",
        ),
        mlp: MlpNames::Plain("ffn.0", "ffn.2"),
        heads: &[LANGUAGE, head(SEQUENCE, &[step("classifier", Width::Hidden, Width::Labels).bias(Off)]), NO_HEAD],
    }
    BIGCODE = "gpt_bigcode" like GPT2 { mixer: multi_query, defaults: "max_position_embeddings=1024 multi_query=true" }
    GPTJ = "gptj" like GPT2 {
        qkv_bias: Off, out_bias: Off, head_bias: On, tied: false, parallel: On, norms: (1, 1), position_table: None,
        attention: AttentionNames::apart("attn.q_proj", "attn.k_proj", "attn.v_proj", "attn.out_proj"),
        mlp: MlpNames::Plain("mlp.fc_in", "mlp.fc_out"),
    }
    CODEGEN = "codegen" like GPTJ { attention: AttentionNames::fused("attn.qkv_proj", "attn.out_proj") }
    /// Its own causal mask stays on whatever `is_causal` says.
    NEO = "gpt_neo" like GPT2 {
        spellings: &[
            ("num_hidden_layers", "num_layers"), ("num_attention_heads", "num_heads"),
            ("sliding_window", "window_size"), ("layer_types", "attention_layers"),
        ],
        defaults: "max_position_embeddings=2048 sliding_window=256", mask: masks::gpt_neo, qkv_bias: Off,
        ignores: &["head_dim", "num_key_value_heads", "is_causal"],
        attention: AttentionNames::apart(
            "attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj", "attn.attention.out_proj",
        ),
    }
    NEOX = "gpt_neox" like GPT2 {
        spellings: &[], defaults: "attention_bias=true use_parallel_residual=true",
        qkv_bias: Key("attention_bias"), out_bias: Key("attention_bias"), parallel: Key("use_parallel_residual"),
        tied: false, expansion: None, position_table: None, mlp: FOUR_H,
        paths: Paths { root: "gpt_neox", embedding: "embed_in", layers: "layers" },
        attention: AttentionNames::fused("attention.query_key_value", "attention.dense"),
    }
    NEOX_JAPANESE = "gpt_neox_japanese" like NEOX {
        defaults: "intermediate_multiple_size=4", qkv_bias: Off, out_bias: Off, mlp_bias: Off, tied: true,
        layer: |reading, layer| {
            layers::with_mlp(reading, layer, reading.scaled("intermediate_multiple_size", reading.hidden)?, FOUR_H)
        },
        paths: Paths { root: "gpt_neox_japanese", ..NEOX.paths },
        heads: &[head(CAUSAL, &[to_vocabulary("embed_out")]), NO_HEAD],
    }
    PERSIMMON = "persimmon" like NEOX {
        defaults: "qk_layernorm=true", qkv_bias: On, out_bias: On, parallel: Off, qk_norm: Shared(Key("qk_layernorm")),
        paths: Family::DECODER.paths, heads: heads::DECODER,
        attention: AttentionNames::fused("self_attn.query_key_value", "self_attn.dense"),
    }
    BLOOM = "bloom" like GPT2 {
        spellings: &[("hidden_size", "n_embed"), ("num_hidden_layers", "n_layer"), ("num_attention_heads", "n_head")],
        ignores: &["head_dim", "num_key_value_heads", "intermediate_size"], norms: (2, 2), position_table: None,
        paths: Paths { root: "transformer", embedding: "word_embeddings", layers: "h" }, mlp: FOUR_H,
        attention: AttentionNames::fused("self_attention.query_key_value", "self_attention.dense"),
    }
    FALCON = "falcon" like BLOOM {
        spellings: &[("hidden_size", "n_embed"), ("intermediate_size", "ffn_hidden_size")],
        defaults: "multi_query=true parallel_attn=true", ignores: MULTI_HEAD, layer: falcon, norms: (0, 1),
        qkv_bias: Key("bias"), out_bias: Key("bias"), mlp_bias: Key("bias"),
    }
    MPT = "mpt" like BLOOM {
        spellings: &[("hidden_size", "d_model"), ("num_hidden_layers", "n_layers"), ("num_attention_heads", "n_heads")],
        check: mpt, qkv_bias: Off, out_bias: Off, mlp_bias: Off, norm_bias: Off, norms: (2, 1),
        paths: Paths { root: "transformer", embedding: "wte", layers: "blocks" },
        attention: AttentionNames::fused("attn.Wqkv", "attn.out_proj"),
        mlp: MlpNames::Plain("ffn.up_proj", "ffn.down_proj"),
    }
    BIOGPT = "biogpt" like GPT2 {
        spellings: &[], expansion: None, position_table: Some(2), attention: OUT_PROJ,
        mlp: MlpNames::Plain("fc1", "fc2"), paths: Paths { root: "biogpt", ..Family::DECODER.paths },
        heads: &[head(CAUSAL, &[to_vocabulary("output_projection")]), SCORE, TAGGER, NO_HEAD],
    }
    XGLM = "xglm" like BIOGPT {
        spellings: &[
            ("hidden_size", "d_model"), ("num_hidden_layers", "num_layers"),
            ("num_attention_heads", "attention_heads"), ("intermediate_size", "ffn_dim"),
        ],
        position_table: None, paths: Family::DECODER.paths, heads: heads::GPT,
    }
    OPT = "opt" like BIOGPT {
        spellings: &[("intermediate_size", "ffn_dim"), ("embedding_size", "word_embed_proj_dim")],
        defaults: "max_position_embeddings=2048 enable_bias=true layer_norm_elementwise_affine=true",
        body: opt, heads: heads::GPT, norm_scale: Key("layer_norm_elementwise_affine"),
        qkv_bias: Key("enable_bias"), out_bias: Key("enable_bias"), mlp_bias: Key("enable_bias"),
        paths: Paths { root: "model", embedding: "decoder.embed_tokens", layers: "decoder.layers" },
    }
}

fn multi_query(reading: &Reading, layer: u64) -> Result<Block> {
    let attention = layers::self_attention(reading, layer)?;
    let kv_heads = if reading.flag("multi_query")? { 1 } else { attention.heads };
    Ok(Attention { kv_heads, ..attention }.block(Side::Input))
}

/// `num_kv_heads` only counts in the new architecture.
fn falcon(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let (new, parallel) = (reading.flag("new_decoder_architecture")?, reading.flag("parallel_attn")?);
    let attention = if new {
        let attention = layers::self_attention(reading, layer)?;
        let kv_heads = reading.divisor("num_kv_heads", attention.heads, attention.heads)?;
        Attention { kv_heads, ..attention }.block(Side::Input)
    } else {
        multi_query(reading, layer)?
    };
    let norms = if parallel { reading.size_or("num_ln_in_parallel_attn", 1 + u64::from(new))? } else { 2 };
    let mlp = Block { parallel: parallel || new, ..layers::dense_mlp(reading)?.block(Side::Input) };
    Ok(vec![attention.holding(norms * reading.norm(reading.hidden)?), mlp])
}

/// The original code honours these settings and transformers does not, so the config cannot tell what was run.
fn mpt(config: &Config) -> Result<()> {
    if config.size_or("expansion_ratio", 4)? != 4 {
        return Err(config.unsupported("expansion_ratio"));
    }
    let Some(attention) = config.section("attn_config")? else { return Ok(()) };
    if attention.text("attn_type")?.is_some_and(|kind| kind != "multihead_attention") {
        return Err(attention.unsupported("attn_type"));
    }
    if attention.is_on("prefix_lm") { Err(attention.unsupported("prefix_lm")) } else { Ok(()) }
}

fn opt(reading: &Reading) -> Result<Vec<Block>> {
    let (hidden, narrow) = (reading.hidden, reading.size_or("embedding_size", reading.hidden)?);
    let (embedding, stack) = (reading.embedding(narrow)?, reading.stack()?);
    if narrow == hidden {
        return Ok([vec![embedding], stack].concat());
    }
    // The position table is as wide as the layers.
    let wider = (reading.length("max_position_embeddings")? + 2) * hidden.saturating_sub(narrow);
    let widen = reading.outer("projection", Matrix::new("decoder.project_in", narrow, hidden, false));
    let back = reading.outer("projection", Matrix::new("decoder.project_out", hidden, narrow, false));
    Ok([vec![embedding.holding(wider), widen], stack, vec![back]].concat())
}
