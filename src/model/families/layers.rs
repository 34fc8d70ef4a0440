//! The parts of a layer that most families share.

use super::family::{QkNorm, Reading};
use super::masks;
use crate::model::blocks::{Attention, Experts, Gate, Keys, Mlp, MlpNames};
use crate::model::error::Result;
use crate::model::graph::Block;
use crate::model::rate::Side;

/// A mixer, then an MLP or experts.
pub fn standard(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let family = reading.family;
    let mut blocks = vec![(family.mixer)(reading, layer)?];
    if (family.sparse)(reading, layer)? {
        blocks.extend(mixture(reading, experts(reading)?.block())?);
    } else {
        blocks.push(Block { parallel: reading.switch(family.parallel)?, ..dense_mlp(reading)?.block(Side::Input) });
    }
    Ok(blocks)
}

/// A layer's attention, then its experts or an MLP, where their widths are under keys of the family's own.
pub fn with_widths(reading: &Reading, layer: u64, dense: &'static str, experts: &'static str) -> Result<Vec<Block>> {
    let parallel = reading.switch(reading.family.parallel)?;
    let after = if (reading.family.sparse)(reading, layer)? {
        mixture(reading, Block { parallel, ..experts_of_width(reading, reading.size(experts)?)?.block() })?
    } else {
        vec![Block { parallel, ..mlp(reading, reading.size(dense)?, reading.family.mlp)?.block(Side::Input) }]
    };
    Ok([vec![(reading.family.mixer)(reading, layer)?], after].concat())
}

/// Attention, then an MLP of a width that the family has worked out.
pub fn with_mlp(reading: &Reading, layer: u64, width: u64, names: MlpNames) -> Result<Vec<Block>> {
    Ok(vec![(reading.family.mixer)(reading, layer)?, mlp(reading, width, names)?.block(Side::Input)])
}

pub fn attention(reading: &Reading, layer: u64) -> Result<Block> {
    with_qk_norm(reading, self_attention(reading, layer)?)
}

pub fn self_attention(reading: &Reading, layer: u64) -> Result<Attention> {
    attention_over(reading, Keys::Own(masks::of_layer(reading, layer)?))
}

pub fn attention_over(reading: &Reading, keys: Keys) -> Result<Attention> {
    let (family, hidden) = (reading.family, reading.hidden);
    let heads = reading.size("num_attention_heads")?;
    let head_dim = match reading.optional_size("head_dim")? {
        Some(head_dim) => head_dim,
        None if family.ignores.contains(&"head_dim") => {
            hidden / reading.divisor("num_attention_heads", hidden, heads)?
        }
        None => hidden / reading.within("num_attention_heads", 1, hidden)?,
    };
    Ok(Attention {
        hidden,
        heads,
        kv_heads: reading.divisor("num_key_value_heads", heads, heads)?,
        head_dim,
        value_dim: None,
        keys,
        gate: Gate::None,
        qkv_bias: reading.switch(family.qkv_bias)?,
        out_bias: reading.switch(family.out_bias)?,
        names: family.attention,
    })
}

pub fn with_qk_norm(reading: &Reading, attention: Attention) -> Result<Block> {
    let (switch, scales) = match reading.family.qk_norm {
        QkNorm::Shared(switch) => (switch, 2),
        QkNorm::EachHead(switch) => (switch, attention.heads + attention.kv_heads),
    };
    let scales = if reading.switch(switch)? { scales } else { 0 };
    Ok(attention.block(Side::Input).holding(scales * attention.head_dim))
}

pub fn mlp(reading: &Reading, width: u64, names: MlpNames) -> Result<Mlp> {
    Ok(Mlp { hidden: reading.hidden, width, bias: reading.switch(reading.family.mlp_bias)?, names })
}

pub fn dense_mlp(reading: &Reading) -> Result<Mlp> {
    let width = match reading.family.expansion {
        Some(factor) => reading.size_or("intermediate_size", factor * reading.hidden)?,
        None => reading.size("intermediate_size")?,
    };
    mlp(reading, width, reading.family.mlp)
}

pub fn experts(reading: &Reading) -> Result<Experts> {
    experts_of_width(reading, reading.size("moe_intermediate_size")?)
}

pub fn experts_of_width(reading: &Reading, width: u64) -> Result<Experts> {
    let experts = reading.size("num_experts")?;
    Ok(routed(reading, width, experts, reading.within("num_experts_per_tok", 1, experts)?))
}

pub fn routed(reading: &Reading, width: u64, experts: u64, active: u64) -> Experts {
    Experts {
        hidden: reading.hidden,
        width,
        experts,
        active,
        bias: false,
        router_bias: false,
        latent: None,
        names: reading.family.experts,
    }
}

/// Routed experts, and beside them the family's shared ones.
pub fn mixture(reading: &Reading, routed: Block) -> Result<Vec<Block>> {
    let shared = (reading.family.shared_experts)(reading)?.map(|shared| Block { parallel: true, ..shared });
    Ok([routed].into_iter().chain(shared).collect())
}

/// The MLP that every token goes through beside its routed experts, unless it has no width.
pub fn shared(reading: &Reading, width: u64, names: MlpNames) -> Result<Option<Block>> {
    let block = Block { label: "shared experts".into(), ..mlp(reading, width, names)?.block(Side::Input) };
    Ok((width > 0).then_some(block))
}
