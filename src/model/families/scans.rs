//! The first Mamba and its hybrids, and hybrids with other kinds of linear attention.

use super::dense::OLMO2;
use super::family::{Family, Reading, families};
use super::hybrid::{BAMBA, FEED_FORWARD, MAMBA_KEYS, MAMBA2, RECURRENT, mamba};
use super::sparse::{DEEPSEEK_V3, MIXTRAL, latent_attention, listed_or_after_dense};
use super::{layers, masks};
use crate::model::blocks::{DeltaNames, DeltaNet, ExpertNames, Lightning, Mamba};
use crate::model::error::Result;
use crate::model::graph::Block;
use crate::model::rate::Mask;

families! {
    MAMBA = "mamba" like MAMBA2 {
        layer: |reading, _| Ok(vec![selective_scan(reading, "mixer")?]), tied: true,
        defaults: "state_size=16 conv_kernel=4 expand=2 use_conv_bias=true",
    }
    FALCON_MAMBA = "falcon_mamba" like MAMBA {}
    JAMBA = "jamba" like Family::DECODER {
        spellings: MAMBA_KEYS, mixer: jamba_mixer, sparse: jamba_sparse, mlp: BAMBA.mlp, experts: FEED_FORWARD,
        layer: |reading, layer| layers::with_widths(reading, layer, "intermediate_size", "intermediate_size"),
        defaults: "num_key_value_heads=8 state_size=16 conv_kernel=4 expand=2 use_conv_bias=true attn_layer_period=8 \
                   attn_layer_offset=4 expert_layer_period=2 expert_layer_offset=1",
    }
    FALCON_H1 = "falcon_h1" like BAMBA {
        layer: falcon_h1, mixer: layers::attention,
        defaults: "num_key_value_heads=8 num_heads=128 state_size=256 n_groups=1 conv_kernel=4 expand=2 \
                   use_conv_bias=true mamba_d_ssm=1024",
    }
    MINIMAX = "minimax" like MIXTRAL {
        layer: JAMBA.layer, mixer: minimax, sparse: |_, _| Ok(true), ignores: &[],
        refuses: &["per_layer_config", "shared_intermediate_size"],
        mask: |reading, _| Ok(reading.optional_length("sliding_window")?.map_or(Mask::Causal, Mask::Window)),
    }
    OLMO_HYBRID = "olmo_hybrid" like OLMO2 { mixer: olmo, defaults: "linear_conv_kernel_dim=4" }
    /// The refused keys are those of Kimi K3, whose text model has this type and other matrices.
    KIMI_LINEAR = "kimi_linear" like DEEPSEEK_V3 {
        spellings: &[
            ("num_experts", "num_local_experts"), ("num_experts_per_tok", "num_experts_per_token"),
            ("n_shared_experts", "num_shared_experts"),
        ],
        refuses: &["per_layer_config", "routed_expert_hidden_size", "mla_use_output_gate", "attn_res_block_size"],
        ignores: &["tie_word_embeddings"], mixer: kimi, sparse: listed_or_after_dense, experts: ExpertNames::STACKED,
        defaults: "kv_lora_rank=512 qk_nope_head_dim=128 qk_rope_head_dim=64 v_head_dim=128 n_shared_experts=1 \
                   first_k_dense_replace=1 linear_head_dim=128 linear_num_heads=32 linear_conv_kernel_dim=4",
    }
}

fn selective_scan(reading: &Reading, module: &'static str) -> Result<Block> {
    let is_stated = reading.get("time_step_rank").is_some_and(|rank| *rank != "auto");
    let inner = reading.size("expand")? * reading.hidden;
    let mixer = Mamba {
        hidden: reading.hidden,
        // Falcon Mamba's saved config states an inner width that is not `expand` times the hidden size.
        inner: if module == "mixer" { reading.size_or("intermediate_size", inner)? } else { inner },
        state: reading.size("state_size")?,
        step_rank: if is_stated { reading.size("time_step_rank")? } else { reading.hidden.div_ceil(16) },
        kernel: reading.size("conv_kernel")?,
        bias: reading.flag("use_bias")?,
        conv_bias: reading.flag("use_conv_bias")?,
        module,
    };
    Ok(mixer.block())
}

fn jamba_mixer(reading: &Reading, layer: u64) -> Result<Block> {
    let attends = layer % reading.size("attn_layer_period")? == reading.count("attn_layer_offset")?;
    if attends { layers::attention(reading, layer) } else { selective_scan(reading, "mamba") }
}

fn jamba_sparse(reading: &Reading, layer: u64) -> Result<bool> {
    let in_turn = layer % reading.size("expert_layer_period")? == reading.count("expert_layer_offset")?;
    Ok(in_turn && reading.size("num_experts")? > 1)
}

/// Attention and Mamba2 read the same input.
fn falcon_h1(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let inner = reading.size_or("mamba_d_ssm", reading.size("expand")? * reading.hidden)?;
    let heads = reading.divisor("num_heads", inner, 1)?;
    let mut blocks = layers::standard(reading, layer)?;
    blocks.insert(1, Block { parallel: true, ..mamba(reading, heads, inner / heads, "mamba")? });
    Ok(blocks)
}

/// The configs for its makers' code have `attn_type_list`, with a one for softmax attention.
fn minimax(reading: &Reading, layer: u64) -> Result<Block> {
    let unlisted = || Ok(reading.marks_layer("attn_type_list", layer)?.map_or(layer % 2 == 1, |softmax| !softmax));
    if !masks::is_special(reading, layer, RECURRENT, unlisted)? {
        return layers::attention(reading, layer);
    }
    let attention = layers::self_attention(reading, layer)?;
    Ok(Lightning { hidden: reading.hidden, heads: attention.heads, head_dim: attention.head_dim }.block())
}

/// Every fourth layer attends, or the last of fewer.
fn olmo(reading: &Reading, layer: u64) -> Result<Block> {
    if !masks::is_special(reading, layer, RECURRENT, || Ok(!(layer + 1).is_multiple_of(reading.depth.min(4))))? {
        return layers::attention(reading, layer);
    }
    let (hidden, heads) = (reading.hidden, reading.size("num_attention_heads")?);
    let key_heads = reading.size_or("linear_num_key_heads", heads)?;
    let key_dim = reading.size_or("linear_key_head_dim", 3 * hidden / (4 * key_heads))?;
    let mixer = DeltaNet {
        hidden,
        key_heads,
        key_dim,
        value_heads: reading.size_or("linear_num_value_heads", heads)?,
        value_dim: reading.size_or("linear_value_head_dim", 2 * key_dim)?,
        kernel: reading.size("linear_conv_kernel_dim")?,
        names: DeltaNames::Apart,
    };
    Ok(mixer.block())
}

/// The published configs have the sizes in `linear_attn_config`, and there count layers from one.
fn kimi(reading: &Reading, layer: u64) -> Result<Block> {
    let section = reading.section("linear_attn_config")?;
    let listed = section.as_ref().map(|section| section.lists_layer("kda_layers", layer + 1)).transpose()?.flatten();
    if !masks::is_special(reading, layer, RECURRENT, || Ok(listed.unwrap_or(layer == 0 || !layer.is_multiple_of(4))))? {
        return latent_attention(reading, layer);
    }
    let size = |key, published| reading.size_also_in(key, "linear_attn_config", published);
    let (heads, dim) = (size("linear_num_heads", "num_heads")?, size("linear_head_dim", "head_dim")?);
    let mixer = DeltaNet {
        hidden: reading.hidden,
        key_heads: heads,
        key_dim: dim,
        value_heads: heads,
        value_dim: dim,
        kernel: size("linear_conv_kernel_dim", "short_conv_kernel_size")?,
        names: DeltaNames::LowRank,
    };
    Ok(mixer.block())
}
