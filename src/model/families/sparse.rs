//! Mixtures of experts, and latent attention.

use super::dense::{BIAS, ERNIE, LLAMA, OLMO2, QWEN2, QWEN3};
use super::family::QkNorm::{EachHead, Shared};
use super::family::Switch::{Key, Off, On};
use super::family::{Family, Reading, families};
use super::{layers, masks};
use crate::model::blocks::{ExpertNames, Experts, LatentAttention, MlpNames};
use crate::model::config::Config;
use crate::model::error::Result;
use crate::model::graph::{Block, Matrix, Role, Wire};
use crate::model::rate::{Mask, Side};

pub const LOCAL_EXPERTS: (&str, &str) = ("num_experts", "num_local_experts");
pub const ROUTER: ExpertNames = ExpertNames { router: "mlp.router", ..ExpertNames::STACKED };
pub const SHARED: MlpNames =
    MlpNames::Gated("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj", "mlp.shared_experts.down_proj");

families! {
    MIXTRAL = "mixtral" like Family::DECODER {
        spellings: &[LOCAL_EXPERTS], defaults: "num_key_value_heads=8", ignores: &["layer_types"],
        layer: all_experts, mask: masks::windows, experts: ExpertNames::MIXTRAL,
    }
    MINIMAX_M2 = "minimax_m2" like MIXTRAL {
        mask: masks::causal, qk_norm: EachHead(On), defaults: "num_key_value_heads=8 head_dim=128",
    }
    PHIMOE = "phimoe" like MIXTRAL {
        qkv_bias: BIAS, out_bias: BIAS, head_bias: Key("lm_head_bias"), norm_bias: On,
        experts: ExpertNames { router_role: Role::Linear, ..ROUTER },
    }
    OLMOE = "olmoe" like OLMO2 { spellings: &[LOCAL_EXPERTS], layer: all_experts, experts: ExpertNames::QWEN }
    FLEX_OLMO = "flex_olmo" like OLMOE {}
    GRANITE_MOE = "granitemoe" like OLMOE {
        qk_norm: Shared(Off),
        experts: ExpertNames {
            router: "block_sparse_moe.router",
            experts: MlpNames::Fused("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
            ..ROUTER
        },
    }
    GRANITE_SHARED = "granitemoeshared" like GRANITE_MOE { shared_experts: granite_shared }
    GPT_OSS = "gpt_oss" like LLAMA {
        spellings: &[LOCAL_EXPERTS], layer: gpt_oss, mask: masks::periodic_windows, experts: ROUTER,
        ignores: &["sliding_window_pattern"],
        defaults: "num_key_value_heads=8 head_dim=64 sliding_window=128 sliding_window_pattern=2 attention_bias=true",
    }
    LLAMA4 = "llama4_text" like LLAMA {
        spellings: &[LOCAL_EXPERTS], layer: llama4, mask: masks::llama4, mlp_bias: Off, shared_experts: llama4_shared,
        defaults: "num_key_value_heads=8 head_dim=128 attention_chunk_size=8192 no_rope_layer_interval=4",
        mlp: MlpNames::Gated("feed_forward.gate_proj", "feed_forward.up_proj", "feed_forward.down_proj"),
        experts: ExpertNames {
            router: "feed_forward.router", router_role: Role::Linear,
            experts: MlpNames::Fused("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"),
            ..ROUTER
        },
    }

    QWEN2_MOE = "qwen2_moe" like QWEN2 {
        spellings: &[LOCAL_EXPERTS], sparse: qwen_sparse, shared_experts: qwen_shared, experts: ExpertNames::QWEN,
        mask: masks::qwen2_moe, qkv_bias: Key("qkv_bias"),
        defaults: "num_key_value_heads=16 sliding_window=4096 max_window_layers=28 qkv_bias=true",
    }
    QWEN3_MOE = "qwen3_moe" like QWEN3 {
        spellings: &[LOCAL_EXPERTS], sparse: qwen_sparse, experts: ExpertNames::QWEN, mask: masks::qwen3_moe,
        ignores: &["layer_types"], defaults: "num_key_value_heads=4 sliding_window=4096",
    }
    QWEN3_VL_MOE = "qwen3_vl_moe_text" like QWEN3_MOE {
        mask: masks::causal, experts: ExpertNames::STACKED, defaults: "num_key_value_heads=16",
    }

    DEEPSEEK_V2 = "deepseek_v2" like LLAMA {
        spellings: &[("num_experts", "n_routed_experts"), LOCAL_EXPERTS], check: every_layer,
        mixer: latent_attention, sparse: after_dense_layers, shared_experts: deepseek_shared,
        experts: ExpertNames::QWEN,
        defaults: "q_lora_rank=1536 kv_lora_rank=512 qk_nope_head_dim=128 qk_rope_head_dim=64 v_head_dim=128 \
                   n_shared_experts=2",
    }
    DEEPSEEK_V3 = "deepseek_v3" like DEEPSEEK_V2 {
        mlp_bias: Off,
        defaults: "q_lora_rank=1536 kv_lora_rank=512 qk_nope_head_dim=128 qk_rope_head_dim=64 v_head_dim=128 \
                   n_shared_experts=1 first_k_dense_replace=3",
    }
    GLM4_MOE = "glm4_moe" like DEEPSEEK_V3 {
        mixer: layers::attention, out_bias: Off, qk_norm: Shared(Key("use_qk_norm")),
        defaults: "num_key_value_heads=8 n_shared_experts=1 first_k_dense_replace=1",
    }
    GLM4_MOE_LITE = "glm4_moe_lite" like DEEPSEEK_V3 {
        spellings: &[("num_experts", "n_routed_experts"), LOCAL_EXPERTS, ("head_dim", "qk_rope_head_dim")],
        sparse: |reading, layer| listed_as_sparse(reading, layer, || Ok(layer > 0)),
        defaults: "q_lora_rank=768 kv_lora_rank=512 qk_nope_head_dim=192 qk_rope_head_dim=64 v_head_dim=256 \
                   n_shared_experts=1",
    }
    DOTS1 = "dots1" like DEEPSEEK_V3 {
        mixer: layers::attention, mask: masks::late_windows, qk_norm: Shared(On),
        defaults: "num_key_value_heads=32 sliding_window=4096 max_window_layers=62",
    }
    MINICPM3 = "minicpm3" like LLAMA {
        mixer: latent_attention, tied: true,
        defaults: "q_lora_rank=768 kv_lora_rank=256 qk_nope_head_dim=64 qk_rope_head_dim=32",
    }
    ERNIE_MOE = "ernie4_5_moe" like ERNIE {
        spellings: &[
            ("num_experts", "moe_num_experts"), ("num_experts_per_tok", "moe_k"),
            ("n_shared_experts", "moe_num_shared_experts"),
        ],
        sparse: ernie_sparse, shared_experts: deepseek_shared, experts: ExpertNames::QWEN, head_bias: Key("use_bias"),
        defaults: "num_key_value_heads=4 n_shared_experts=2 moe_layer_start_index=1",
    }
}

/// Every layer has experts, and `intermediate_size` is their width.
pub fn all_experts(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    Ok([vec![layers::attention(reading, layer)?], plain_mixture(reading)?].concat())
}

pub fn plain_mixture(reading: &Reading) -> Result<Vec<Block>> {
    layers::mixture(reading, layers::experts_of_width(reading, reading.size("intermediate_size")?)?.block())
}

fn gpt_oss(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let sinks = reading.size("num_attention_heads")?;
    let experts = layers::experts_of_width(reading, reading.size("intermediate_size")?)?;
    let experts = Experts { bias: true, router_bias: true, ..experts };
    Ok(vec![layers::attention(reading, layer)?.holding(sinks), experts.block()])
}

fn llama4(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let step = reading.size_or("interleave_moe_layer_step", 1)?;
    if reading.lists_layer("moe_layers", layer)?.unwrap_or((layer + 1).is_multiple_of(step)) {
        return all_experts(reading, layer);
    }
    let mlp = layers::mlp(reading, reading.size("intermediate_size_mlp")?, reading.family.mlp)?;
    Ok(vec![layers::attention(reading, layer)?, mlp.block(Side::Input)])
}

pub fn latent_attention(reading: &Reading, layer: u64) -> Result<Block> {
    latent_over(reading, masks::of_layer(reading, layer)?)
}

pub fn latent_over(reading: &Reading, mask: Mask) -> Result<Block> {
    let heads = reading.size("num_attention_heads")?;
    let attention = LatentAttention {
        hidden: reading.hidden,
        heads,
        query_rank: reading.optional_size("q_lora_rank")?,
        kv_rank: reading.size("kv_lora_rank")?,
        nope_dim: reading.size("qk_nope_head_dim")?,
        rope_dim: reading.size("qk_rope_head_dim")?,
        value_dim: reading.size_or("v_head_dim", reading.hidden / heads)?,
        mask,
        bias: reading.switch(reading.family.qkv_bias)?,
    };
    Ok(attention.block())
}

fn qwen_sparse(reading: &Reading, layer: u64) -> Result<bool> {
    let step = reading.size_or("decoder_sparse_step", 1)?;
    Ok((layer + 1).is_multiple_of(step) && reading.lists_layer("mlp_only_layers", layer)? != Some(true))
}

pub fn after_dense_layers(reading: &Reading, layer: u64) -> Result<bool> {
    Ok(layer >= reading.count("first_k_dense_replace")?)
}

/// DeepSeek's own code honours `moe_layer_freq`, and transformers does not.
fn every_layer(config: &Config) -> Result<()> {
    if config.size_or("moe_layer_freq", 1)? == 1 { Ok(()) } else { Err(config.unsupported("moe_layer_freq")) }
}

/// What `mlp_layer_types` says of the layer, or without that list the family's rule.
pub fn listed_as_sparse(reading: &Reading, layer: u64, rule: impl Fn() -> Result<bool>) -> Result<bool> {
    match reading.of_layer("mlp_layer_types", layer)?.map(|kind| kind.as_str()) {
        None => rule(),
        Some(Some(kind @ ("sparse" | "dense"))) => Ok(kind == "sparse"),
        Some(_) => Err(reading.invalid("mlp_layer_types", "a list of `dense` and `sparse`")),
    }
}

pub fn listed_or_after_dense(reading: &Reading, layer: u64) -> Result<bool> {
    listed_as_sparse(reading, layer, || after_dense_layers(reading, layer))
}

fn ernie_sparse(reading: &Reading, layer: u64) -> Result<bool> {
    let to_the_end = reading.get("moe_layer_end_index").is_none_or(|last| last.as_i64() == Some(-1));
    let last = if to_the_end { layer } else { reading.count("moe_layer_end_index")? };
    let within = (reading.count("moe_layer_start_index")?..=last).contains(&layer);
    Ok(within && (layer + 1).is_multiple_of(reading.size_or("moe_layer_interval", 1)?))
}

fn granite_shared(reading: &Reading) -> Result<Option<Block>> {
    let names = MlpNames::Fused("shared_mlp.input_linear", "shared_mlp.output_linear");
    layers::shared(reading, reading.count("shared_intermediate_size")?, names)
}

fn llama4_shared(reading: &Reading) -> Result<Option<Block>> {
    let names = MlpNames::Gated(
        "feed_forward.shared_expert.gate_proj",
        "feed_forward.shared_expert.up_proj",
        "feed_forward.shared_expert.down_proj",
    );
    layers::shared(reading, reading.size("intermediate_size")?, names)
}

fn qwen_shared(reading: &Reading) -> Result<Option<Block>> {
    let names =
        MlpNames::Gated("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj");
    let mut shared = layers::shared(reading, reading.size("shared_expert_intermediate_size")?, names)?;
    if let Some(block) = &mut shared {
        block.project(Wire::INPUT, Matrix::new("mlp.shared_expert_gate", reading.hidden, 1, false));
    }
    Ok(shared)
}

pub fn deepseek_shared(reading: &Reading) -> Result<Option<Block>> {
    layers::shared(reading, reading.count("n_shared_experts")? * reading.size("moe_intermediate_size")?, SHARED)
}
