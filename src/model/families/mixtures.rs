//! Families that vary DeepSeek's or Mixtral's layer: in their keys, their gates, or the order of their layers.

use super::dense::{BIAS, COHERE2, EXAONE4, HUNYUAN, LLAMA};
use super::family::QkNorm::Shared;
use super::family::Switch::{Off, On};
use super::family::{Family, Reading, families};
use super::gpt::MPT;
use super::sparse::{DEEPSEEK_V3, GLM4_MOE, GRANITE_SHARED, LOCAL_EXPERTS, MINICPM3, ROUTER, SHARED};
use super::sparse::{after_dense_layers, all_experts, deepseek_shared, listed_as_sparse, listed_or_after_dense};
use super::{layers, masks};
use crate::model::blocks::{Attention, AttentionNames, ExpertNames, Gate, Keys, MlpNames, Qkv};
use crate::model::error::Result;
use crate::model::graph::{Block, Role};
use crate::model::rate::{Mask, Side};

pub const EXPERT_KEYS: &[(&str, &str)] =
    &[("num_experts", "n_routed_experts"), LOCAL_EXPERTS, ("n_shared_experts", "num_shared_experts")];

families! {
    YOUTU = "youtu" like MINICPM3 {
        mlp_bias: Off,
        defaults: "q_lora_rank=1536 kv_lora_rank=512 qk_nope_head_dim=128 qk_rope_head_dim=64 v_head_dim=128",
    }
    AXK1 = "axk1" like DEEPSEEK_V3 {
        check: |_| Ok(()), sparse: axk1_sparse, experts: ExpertNames::STACKED, norms: (3, 1),
        defaults: "q_lora_rank=1536 kv_lora_rank=512 qk_nope_head_dim=128 qk_rope_head_dim=64 v_head_dim=128 \
                   n_shared_experts=1 first_k_dense_replace=1",
    }
    SARVAM_MLA = "sarvam_mla" like DEEPSEEK_V3 {
        spellings: EXPERT_KEYS,
        defaults: "kv_lora_rank=512 qk_nope_head_dim=128 qk_rope_head_dim=64 v_head_dim=128 n_shared_experts=1 \
                   first_k_dense_replace=1",
    }
    SARVAM_MOE = "sarvam_moe" like GLM4_MOE {
        spellings: EXPERT_KEYS, experts: ExpertNames::STACKED,
        defaults: "num_key_value_heads=4 head_dim=64 n_shared_experts=1 first_k_dense_replace=1 use_qk_norm=true",
    }
    PARAM2 = "param2moe" like SARVAM_MOE {
        tied: true,
        defaults: "num_key_value_heads=8 head_dim=64 n_shared_experts=2 first_k_dense_replace=1 use_qk_norm=true",
    }
    SOLAR_OPEN = "solar_open" like GLM4_MOE {
        sparse: |_, _| Ok(true), qk_norm: Shared(Off), defaults: "num_key_value_heads=8 head_dim=128 n_shared_experts=1",
    }
    HY_V3 = "hy_v3" like LLAMA {
        spellings: EXPERT_KEYS, sparse: listed_or_after_dense, shared_experts: deepseek_shared, qk_norm: Shared(On),
        defaults: "num_key_value_heads=8 head_dim=128 n_shared_experts=1 first_k_dense_replace=1",
    }
    MINICPM5 = "minicpm5_moe" like HY_V3 {
        mixer: |reading, layer| {
            Ok(Attention { gate: Gate::InQuery, ..layers::self_attention(reading, layer)? }.block(Side::Input))
        },
        mlp_bias: Off, defaults: "num_key_value_heads=2 head_dim=128 n_shared_experts=1 first_k_dense_replace=1",
        attention: AttentionNames {
            qkv: Qkv::Apart("self_attn.q_gate_proj", "self_attn.k_proj", "self_attn.v_proj"), ..AttentionNames::LLAMA
        },
    }
    EXAONE_MOE = "exaone_moe" like EXAONE4 {
        spellings: EXPERT_KEYS, sparse: listed_or_after_dense, shared_experts: deepseek_shared,
        experts: ExpertNames::QWEN,
        defaults: "num_key_value_heads=32 sliding_window=4096 sliding_window_pattern=4 n_shared_experts=1 \
                   first_k_dense_replace=1",
    }
    MELLUM = "mellum" like HY_V3 {
        mask: masks::listed_windows, shared_experts: |_| Ok(None), mlp_bias: Off, experts: ExpertNames::QWEN,
        defaults: "num_key_value_heads=4 head_dim=128 sliding_window=1024",
    }
    LAGUNA = "laguna" like MELLUM {
        mixer: laguna, experts: ExpertNames::STACKED,
        shared_experts: |reading| layers::shared(reading, reading.size("shared_expert_intermediate_size")?, SHARED),
        defaults: "num_key_value_heads=8 head_dim=128 sliding_window=512 first_k_dense_replace=1 gating=true",
    }
    AFMOE = "afmoe" like HY_V3 {
        spellings: &[
            ("n_shared_experts", "num_shared_experts"), ("first_k_dense_replace", "num_dense_layers"),
            ("sliding_window_pattern", "global_attn_every_n_layers"),
        ],
        mixer: afmoe, mask: masks::periodic_windows, sparse: after_dense_layers, mlp_bias: Off, norms: (4, 1),
        experts: ExpertNames { router: "mlp.router.gate", ..ExpertNames::QWEN },
        defaults: "head_dim=128 sliding_window=1024 sliding_window_pattern=4 n_shared_experts=2 first_k_dense_replace=1",
    }
    MIMO_V2 = "mimo_v2_flash" like Family::DECODER {
        spellings: EXPERT_KEYS, mixer: mimo, mask: mimo_mask, qkv_bias: BIAS, sparse: marked_as_sparse,
        defaults: "num_key_value_heads=4 head_dim=192 v_head_dim=128 sliding_window=129 first_k_dense_replace=1",
    }
    COHERE2_MOE = "cohere2_moe" like COHERE2 {
        spellings: EXPERT_KEYS, layer: cohere, mask: cohere_mask, sparse: listed_or_after_dense,
        shared_experts: shared_as_wide_as_mlps, experts: ExpertNames::QWEN,
        defaults: "head_dim=128 sliding_window=4096 sliding_window_pattern=4 prefix_dense_sliding_window_pattern=1",
    }
    ARIA = "aria_text" like LLAMA {
        spellings: &[
            ("num_experts", "moe_num_experts"), ("num_experts_per_tok", "moe_topk"),
            ("n_shared_experts", "moe_num_shared_experts"),
        ],
        layer: all_experts, shared_experts: shared_as_wide_as_mlps, experts: ROUTER, defaults: "n_shared_experts=2",
    }
    GRANITE_MOE_SWA = "granitemoe_swa" like GRANITE_SHARED {
        mask: masks::after_a_global_layer, defaults: "sliding_window=128",
    }
    HUNYUAN_MOE = "hunyuan_v1_moe" like HUNYUAN {
        spellings: &[LOCAL_EXPERTS, ("num_experts_per_tok", "moe_topk")], layer: hunyuan,
        refuses: &["per_layer_config", "use_cla", "use_mla"], bare_class: Some("MoEV1Model"),
        experts: ExpertNames { router: "mlp.gate.wg", router_role: Role::Linear, ..ExpertNames::QWEN },
    }
    DBRX = "dbrx" like Family::DECODER {
        spellings: MPT.spellings, ignores: MPT.ignores, layer: dbrx, paths: MPT.paths,
        attention: AttentionNames::fused("norm_attn_norm.attn.Wqkv", "norm_attn_norm.attn.out_proj"),
        experts: ExpertNames {
            router: "ffn.router.layer", router_role: Role::Linear,
            experts: MlpNames::Gated("ffn.experts.mlp.w1", "ffn.experts.mlp.v1", "ffn.experts.mlp.w2"), ..ROUTER
        },
    }
}

fn axk1_sparse(reading: &Reading, layer: u64) -> Result<bool> {
    let step = reading.size_or("moe_layer_freq", 1)?;
    listed_as_sparse(reading, layer, || Ok(after_dense_layers(reading, layer)? && layer.is_multiple_of(step)))
}

/// The published configs have `moe_layer_freq` in place of `mlp_layer_types`.
pub fn marked_as_sparse(reading: &Reading, layer: u64) -> Result<bool> {
    listed_as_sparse(reading, layer, || {
        reading.marks_layer("moe_layer_freq", layer)?.map_or_else(|| after_dense_layers(reading, layer), Ok)
    })
}

fn shared_as_wide_as_mlps(reading: &Reading) -> Result<Option<Block>> {
    layers::shared(reading, reading.count("n_shared_experts")? * reading.size("intermediate_size")?, SHARED)
}

fn afmoe(reading: &Reading, layer: u64) -> Result<Block> {
    let attention = layers::self_attention(reading, layer)?;
    let gate = Gate::Apart("self_attn.gate_proj", attention.heads * attention.head_dim);
    layers::with_qk_norm(reading, Attention { gate, ..attention })
}

fn laguna(reading: &Reading, layer: u64) -> Result<Block> {
    const HEADS: &str = "num_attention_heads_per_layer";
    let attention = layers::self_attention(reading, layer)?;
    let heads = reading.get(HEADS).map_or(Ok(attention.heads), |_| reading.size_in_layer(HEADS, layer))?;
    let per_head = reading.get("gating").is_some_and(|gating| *gating == true || *gating == "per-head");
    let gate = Gate::Apart("self_attn.g_proj", if per_head { heads } else { heads * attention.head_dim });
    layers::with_qk_norm(reading, Attention { heads, gate, ..attention })
}

/// Layers with a window have twice the key heads. The published configs state that, and the rest, under `swa_` keys.
fn mimo(reading: &Reading, layer: u64) -> Result<Block> {
    let mut attention = layers::self_attention(reading, layer)?;
    let mut value_dim = reading.size("v_head_dim")?;
    if !matches!(attention.keys, Keys::Own(Mask::Causal | Mask::Full)) {
        attention.heads = reading.size_or("swa_num_attention_heads", attention.heads)?;
        attention.kv_heads = reading.divisor("swa_num_key_value_heads", attention.heads, 2 * attention.kv_heads)?;
        attention.head_dim = reading.size_or("swa_head_dim", attention.head_dim)?;
        value_dim = reading.size_or("swa_v_head_dim", value_dim)?;
    }
    Ok(Attention { value_dim: Some(value_dim), ..attention }.block(Side::Input))
}

/// `sliding_window_size` leaves out the query's own token.
fn mimo_mask(reading: &Reading, layer: u64) -> Result<Mask> {
    let between = layer > 0 && !(layer + 1).is_multiple_of(6);
    let mask =
        masks::sliding(reading, layer, || Ok(reading.marks_layer("hybrid_layer_pattern", layer)?.unwrap_or(between)))?;
    Ok(match (mask, reading.optional_length("sliding_window_size")?) {
        (Mask::Window(_), Some(before)) => Mask::Window(before + 1),
        _ => mask,
    })
}

fn cohere(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let dense = ["prefix_dense_intermediate_size"].into_iter().find(|key| reading.is_on(key));
    layers::with_widths(reading, layer, dense.unwrap_or("intermediate_size"), "intermediate_size")
}

/// The dense layers at the start have a period of their own, and the others' begins after them.
fn cohere_mask(reading: &Reading, layer: u64) -> Result<Mask> {
    masks::sliding(reading, layer, || match layer.checked_sub(reading.count("first_k_dense_replace")?) {
        Some(later) => masks::within_period(reading, later, "sliding_window_pattern"),
        None => masks::within_period(reading, layer, "prefix_dense_sliding_window_pattern"),
    })
}

/// Its makers' code honours the widths that transformers takes to be `intermediate_size`.
fn hunyuan(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let width = reading.size("intermediate_size")?;
    for (key, expected) in [("moe_intermediate_size", width), ("num_shared_expert", 1)] {
        if reading.is_on(key) && reading.size_in_layer(key, layer)? != expected {
            return Err(reading.unsupported(key));
        }
    }
    let (experts, active) =
        (reading.size_in_layer("num_experts", layer)?, reading.size_in_layer("num_experts_per_tok", layer)?);
    if active > experts {
        return Err(reading.invalid("num_experts_per_tok", &format!("at most {experts}")));
    }
    let names = MlpNames::Gated("mlp.shared_mlp.gate_proj", "mlp.shared_mlp.up_proj", "mlp.shared_mlp.down_proj");
    let shared = layers::shared(reading, width, names)?.map(|shared| Block { parallel: true, ..shared });
    let routed = layers::routed(reading, width, experts, active).block();
    Ok([layers::attention(reading, layer)?, routed].into_iter().chain(shared).collect())
}

fn dbrx(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let section = |key| reading.section(key)?.ok_or_else(|| reading.invalid(key, "an object"));
    let (attention, ffn) = (layers::self_attention(reading, layer)?, section("ffn_config")?);
    let kv_heads = section("attn_config")?.divisor("kv_n_heads", attention.heads, 1)?;
    let experts = ffn.size("moe_num_experts")?;
    let routed = layers::routed(reading, ffn.size("ffn_hidden_size")?, experts, ffn.within("moe_top_k", 1, experts)?);
    Ok(vec![Attention { kv_heads, ..attention }.block(Side::Input), routed.block()])
}
