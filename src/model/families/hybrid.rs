//! Families with recurrent or convolutional mixers.

use super::dense::{BIAS, LLAMA, QWEN3};
use super::family::QkNorm::Shared;
use super::family::Switch::{Key, On};
use super::family::{Family, Paths, Reading, families};
use super::gpt::{MULTI_HEAD, OUT_PROJ};
use super::sparse::{GRANITE_SHARED, QWEN2_MOE, after_dense_layers, plain_mixture};
use super::{layers, masks};
use crate::model::blocks::{
    Attention, AttentionNames, DeltaNames, DeltaNet, ExpertNames, Experts, Gate, Hyena, Mamba2, MlpNames,
};
use crate::model::config::{Config, MAX_LAYERS};
use crate::model::error::Result;
use crate::model::graph::{Block, Matrix, Wire};
use crate::model::rate::Side;

const PATTERN: &str = "hybrid_override_pattern";
pub const RECURRENT: &[&str] = &["linear_attention", "mamba"];
pub const MAMBA_KEYS: &[(&str, &str)] = &[
    ("num_heads", "mamba_n_heads"),
    ("state_size", "mamba_d_state"),
    ("n_groups", "mamba_n_groups"),
    ("conv_kernel", "mamba_d_conv"),
    ("expand", "mamba_expand"),
    ("time_step_rank", "mamba_dt_rank"),
    ("use_bias", "mamba_proj_bias"),
    ("use_conv_bias", "mamba_conv_bias"),
    ("num_experts", "num_local_experts"),
    ("layer_types", "layers_block_type"),
];
pub const FEED_FORWARD: ExpertNames = ExpertNames {
    router: "feed_forward.router",
    experts: MlpNames::Fused("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"),
    ..ExpertNames::STACKED
};

families! {
    MAMBA2 = "mamba2" like Family::DECODER {
        layer: |reading, _| Ok(vec![expanded_mamba(reading, "mixer")?]), norms: (1, 1),
        defaults: "num_heads=128 state_size=128 n_groups=8 conv_kernel=4 expand=2 use_conv_bias=true",
        paths: Paths { root: "backbone", embedding: "embeddings", layers: "layers" },
    }
    BAMBA = "bamba" like LLAMA {
        spellings: MAMBA_KEYS, mixer: bamba,
        defaults: "num_key_value_heads=8 num_heads=128 state_size=256 n_groups=1 conv_kernel=4 expand=2 \
                   use_conv_bias=true",
        mlp: MlpNames::Gated("feed_forward.gate_proj", "feed_forward.up_proj", "feed_forward.down_proj"),
    }
    GRANITE_HYBRID = "granitemoehybrid" like GRANITE_SHARED {
        spellings: MAMBA_KEYS, layer: granite,
        defaults: "num_heads=128 state_size=256 n_groups=1 conv_kernel=4 expand=2 use_conv_bias=true \
                   shared_intermediate_size=1024",
    }
    NEMOTRON_H = "nemotron_h" like Family::DECODER {
        spellings: &[
            ("layer_types", "layers_block_type"), ("num_experts", "n_routed_experts"),
            ("num_experts", "num_local_experts"),
            ("state_size", "ssm_state_size"), ("n_groups", "mamba_n_groups"), ("conv_kernel", "mamba_d_conv"),
            ("use_conv_bias", "mamba_conv_bias"), ("head_dim", "attention_head_dim"),
        ],
        defaults: "num_key_value_heads=8 head_dim=128 mamba_num_heads=128 mamba_head_dim=64 state_size=128 n_groups=8 \
                   conv_kernel=4 use_conv_bias=true",
        depth: pattern_length, layer: nemotron, shared_experts: nemotron_shared, norms: (1, 1),
        mlp_bias: Key("mlp_bias"), ignores: &["tie_word_embeddings"],
        paths: Paths { embedding: "embeddings", ..Family::DECODER.paths },
        attention: AttentionNames::apart("mixer.q_proj", "mixer.k_proj", "mixer.v_proj", "mixer.o_proj"),
        mlp: MlpNames::Plain("mixer.up_proj", "mixer.down_proj"),
        experts: ExpertNames {
            router: "mixer.gate", experts: MlpNames::Plain("mixer.experts.up_proj", "mixer.experts.down_proj"),
            ..ExpertNames::STACKED
        },
    }
    QWEN3_NEXT = "qwen3_next" like QWEN2_MOE {
        mixer: |reading, layer| delta_or_attention(reading, layer, DeltaNames::Fused),
        mask: masks::causal, qkv_bias: BIAS, out_bias: BIAS, qk_norm: Shared(On),
        defaults: "num_key_value_heads=2 head_dim=256 full_attention_interval=4 linear_conv_kernel_dim=4 \
                   linear_num_key_heads=16 linear_key_head_dim=128 linear_num_value_heads=32 linear_value_head_dim=128",
    }
    QWEN3_5 = "qwen3_5_text" like QWEN3 {
        mixer: |reading, layer| delta_or_attention(reading, layer, DeltaNames::Split), mask: masks::causal,
        defaults: "num_key_value_heads=4 head_dim=256 full_attention_interval=4 linear_conv_kernel_dim=4 \
                   linear_num_key_heads=16 linear_key_head_dim=128 linear_num_value_heads=32 linear_value_head_dim=128",
    }
    QWEN3_5_MOE = "qwen3_5_moe_text" like QWEN3_NEXT {
        mixer: QWEN3_5.mixer, sparse: |_, _| Ok(true), experts: ExpertNames::STACKED,
    }
    LFM2 = "lfm2" like Family::DECODER {
        spellings: &[("intermediate_size", "block_ff_dim"), ("tie_word_embeddings", "tie_embedding")],
        defaults: "num_key_value_heads=8 conv_L_cache=3 block_multiple_of=256 block_ffn_dim_multiplier=1 \
                   block_auto_adjust_ff_dim=true",
        layer: |reading, layer| layers::with_mlp(reading, layer, lfm2_width(reading)?, reading.family.mlp),
        mixer: lfm2_mixer, qk_norm: Shared(On), tied: true, attention: OUT_PROJ,
        mlp: MlpNames::Gated("feed_forward.w1", "feed_forward.w3", "feed_forward.w2"),
    }
    LFM2_MOE = "lfm2_moe" like LFM2 {
        spellings: &[("first_k_dense_replace", "num_dense_layers"), ("tie_word_embeddings", "tie_embedding")],
        defaults: "num_key_value_heads=8 conv_L_cache=3 first_k_dense_replace=2",
        layer: layers::standard, sparse: after_dense_layers,
        experts: ExpertNames { router: "feed_forward.gate", ..FEED_FORWARD },
    }
    /// Has no class in transformers. The pattern is written as in BioNeMo.
    EVO2 = "evo2" like Family::DECODER {
        spellings: &[("intermediate_size", "ffn_hidden_size")], ignores: MULTI_HEAD,
        defaults: "hyena_short_conv_len=7 hyena_medium_conv_len=128", depth: pattern_length, mixer: evo2, tied: true,
    }
}

pub fn mamba(reading: &Reading, heads: u64, head_dim: u64, module: &'static str) -> Result<Block> {
    let mixer = Mamba2 {
        hidden: reading.hidden,
        heads,
        head_dim,
        state: reading.size("state_size")?,
        groups: reading.size("n_groups")?,
        kernel: reading.size("conv_kernel")?,
        bias: reading.flag("use_bias")?,
        conv_bias: reading.flag("use_conv_bias")?,
        module,
    };
    Ok(mixer.block())
}

/// A Mamba2 mixer whose inner width is a multiple of the hidden size.
fn expanded_mamba(reading: &Reading, module: &'static str) -> Result<Block> {
    let inner = reading.size("expand")? * reading.hidden;
    let heads = reading.divisor("num_heads", inner, 1)?;
    mamba(reading, heads, inner / heads, module)
}

fn bamba(reading: &Reading, layer: u64) -> Result<Block> {
    let attends = reading.lists_layer("attn_layer_indices", layer)? == Some(true);
    if attends { layers::attention(reading, layer) } else { expanded_mamba(reading, "mamba") }
}

fn granite(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let recurrent = masks::is_special(reading, layer, RECURRENT, || Ok(true))?;
    let mut blocks =
        vec![if recurrent { expanded_mamba(reading, "mamba")? } else { layers::attention(reading, layer)? }];
    if reading.get("num_experts").is_some_and(|experts| experts.as_u64() == Some(0)) {
        blocks.extend((reading.family.shared_experts)(reading)?.map(|mlp| Block { label: "MLP".into(), ..mlp }));
    } else {
        blocks.extend(plain_mixture(reading)?);
    }
    Ok(blocks)
}

/// The number of layers that the list of layer types or the pattern names.
fn pattern_length(config: &Config) -> Result<u64> {
    let (key, length) = match config.list("layer_types")? {
        Some(types) => ("layer_types", types.len() as u64),
        None => (PATTERN, config.text(PATTERN)?.map_or(0, str::len) as u64),
    };
    if !(1..=MAX_LAYERS).contains(&length) {
        return Err(config.invalid(key, &format!("the types of 1 to {MAX_LAYERS} layers")));
    }
    if config.size_or("num_hidden_layers", length)? != length {
        return Err(config.invalid("num_hidden_layers", &format!("{length}, the length of `{}`", config.name(key))));
    }
    Ok(length)
}

fn pattern_letter<'a>(reading: &'a Reading, layer: u64) -> Result<Option<&'a str>> {
    Ok(reading.text(PATTERN)?.and_then(|pattern| pattern.get(layer as usize..=layer as usize)))
}

/// Each layer is one mixer, one MLP or one mixture.
fn nemotron(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let (key, kind) = match reading.of_layer("layer_types", layer)? {
        Some(kind) => ("layer_types", kind.as_str()),
        None => (PATTERN, pattern_letter(reading, layer)?),
    };
    Ok(match kind {
        Some("M" | "mamba" | "linear_attention") => {
            vec![mamba(reading, reading.size("mamba_num_heads")?, reading.size("mamba_head_dim")?, "mixer")?]
        }
        Some("*" | "attention" | "full_attention") => vec![layers::attention(reading, layer)?],
        Some("-" | "mlp") => vec![layers::dense_mlp(reading)?.block(Side::Input)],
        Some("E" | "moe") => {
            let names = ["mixer.fc1_latent_proj", "mixer.fc2_latent_proj"];
            let latent = reading.optional_size("moe_latent_size")?.map(|space| (space, names));
            layers::mixture(reading, Experts { latent, ..layers::experts(reading)? }.block())?
        }
        _ => return Err(reading.invalid(key, "made of M (mamba), * (attention), - (mlp) and E (moe)")),
    })
}

fn nemotron_shared(reading: &Reading) -> Result<Option<Block>> {
    let names = MlpNames::Plain("mixer.shared_experts.up_proj", "mixer.shared_experts.down_proj");
    layers::shared(reading, reading.size("moe_shared_expert_intermediate_size")?, names)
}

fn delta_or_attention(reading: &Reading, layer: u64, names: DeltaNames) -> Result<Block> {
    let between = || masks::within_period(reading, layer, "full_attention_interval");
    if !masks::is_special(reading, layer, RECURRENT, between)? {
        return layers::with_qk_norm(
            reading,
            Attention { gate: Gate::InQuery, ..layers::self_attention(reading, layer)? },
        );
    }
    let mixer = DeltaNet {
        hidden: reading.hidden,
        key_heads: reading.size("linear_num_key_heads")?,
        key_dim: reading.size("linear_key_head_dim")?,
        value_heads: reading.size("linear_num_value_heads")?,
        value_dim: reading.size("linear_value_head_dim")?,
        kernel: reading.size("linear_conv_kernel_dim")?,
        names,
    };
    Ok(mixer.block())
}

fn lfm2_mixer(reading: &Reading, layer: u64) -> Result<Block> {
    let unlisted = || Ok(reading.lists_layer("full_attn_idxs", layer)? == Some(false));
    let convolves = masks::is_special(reading, layer, &["conv"], unlisted)?;
    if convolves { short_convolution(reading) } else { layers::attention(reading, layer) }
}

fn short_convolution(reading: &Reading) -> Result<Block> {
    let (hidden, bias) = (reading.hidden, reading.flag("conv_bias")?);
    let mut block = Block::new("short convolution", Side::Input);
    let projected = block.project(Wire::INPUT, Matrix::new("conv.in_proj", hidden, 3 * hidden, bias));
    let filtered = block.filter(projected, hidden, reading.size("conv_L_cache")?);
    block.project(filtered, Matrix::new("conv.out_proj", hidden, hidden, bias));
    Ok(block.holding(hidden * u64::from(bias)))
}

fn lfm2_width(reading: &Reading) -> Result<u64> {
    const FACTOR: &str = "block_ffn_dim_multiplier";
    let width = reading.size("intermediate_size")?;
    if !reading.flag("block_auto_adjust_ff_dim")? {
        return Ok(width);
    }
    let width = 2 * width / 3;
    if reading.get(FACTOR).is_none() {
        return Ok(width);
    }
    Ok(reading.scaled(FACTOR, width)?.next_multiple_of(reading.size("block_multiple_of")?))
}

fn evo2(reading: &Reading, layer: u64) -> Result<Block> {
    let filter = match pattern_letter(reading, layer)? {
        Some("*") => return layers::attention(reading, layer),
        Some("S") => Some(reading.size("hyena_short_conv_len")?),
        Some("D") => Some(reading.size("hyena_medium_conv_len")?),
        Some("H") => None,
        _ => return Err(reading.invalid(PATTERN, "made of S (short), D (medium), H (long) and * (attention)")),
    };
    Ok(Hyena { hidden: reading.hidden, filter }.block())
}
