//! Models that users write as blocks.

use std::ops::Range;

use super::blocks::{
    Attention, AttentionNames, DeltaNames, DeltaNet, ExpertNames, Experts, Hyena, Keys, LatentAttention,
};
use super::blocks::{Gate, Mamba2, Mlp, MlpNames};
use super::config::{Config, KeyAliases, MAX_LAYERS};
use super::error::{ModelError, Result, shown};
use super::graph::{Block, Matrix, Role};
use super::rate::{Mask, Side};
use super::{Layout, Outline};
use serde_json::{Map, Value};

pub const MODEL_TYPE: &str = "blocks";
const MAX_BLOCKS: u64 = 4 * MAX_LAYERS;
const TYPES: &str = "one of attention, latent_attention, mlp, experts, mamba2, delta_net, hyena, linear, head";

pub fn translate(values: &Map<String, Value>) -> Result<Layout> {
    let model = Config::new(values, KeyAliases::PLAIN, "");
    let (hidden, vocabulary) = (model.size("hidden_size")?, model.optional_length("vocab_size")?.unwrap_or(0));
    let table = (vocabulary > 0).then(|| Matrix::embedding("embed_tokens", vocabulary, hidden));
    let embedding = table.map(|table| (Block::of("embedding", Side::Input, table), Place::Outside));
    let mut writer = Writer { model: &model, hidden, blocks: Vec::from_iter(embedding) };
    writer.list(&model, false)?;
    let (mut blocks, mut layers) = (Vec::with_capacity(writer.blocks.len()), 0_u64);
    for (mut block, place) in writer.blocks {
        layers += u64::from(place == Place::BeginsLayer);
        if place != Place::Outside {
            let layer = layers.saturating_sub(1);
            (block.layer, block.path) = (Some(layer), format!("layers.{layer}."));
        }
        blocks.push(block);
    }
    Ok(Layout { outline: Outline { hidden, layers, vocabulary }, blocks, keys: model.asked(), ..Layout::default() })
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Outside,
    BeginsLayer,
    InLayer,
}

struct Writer<'a> {
    model: &'a Config<'a>,
    hidden: u64,
    blocks: Vec<(Block, Place)>,
}

impl Writer<'_> {
    fn list(&mut self, parent: &Config, in_group: bool) -> Result<()> {
        let entries = parent.list("blocks")?.filter(|entries| !entries.is_empty());
        for (index, entry) in entries.ok_or_else(|| parent.invalid("blocks", "a list of blocks"))?.iter().enumerate() {
            let path = format!("{}[{index}]", parent.name("blocks"));
            let values = entry.as_object().ok_or_else(|| ModelError::new(format!("`{path}` must be an object")))?;
            let entry = Config::new(values, KeyAliases::PLAIN, format!("{path}."));
            let (times, first) = (entry.size_or("repeat", 1)?, self.blocks.len());
            if values.contains_key("blocks") {
                self.list(&entry, true)?;
            } else {
                self.add(&entry, in_group)?;
            }
            self.repeat(first..self.blocks.len(), times)?;
            let known = entry.asked();
            if let Some(stray) = values.keys().find(|key| !known.contains(key.as_str())).map(shown) {
                let known = known.into_iter().collect::<Vec<_>>().join(", ");
                return Err(ModelError::new(format!("`{path}` has the unknown key `{stray}`; it takes {known}")));
            }
        }
        Ok(())
    }

    /// Copies blocks, so that no entry is read twice however deep the repeats nest.
    fn repeat(&mut self, blocks: Range<usize>, times: u64) -> Result<()> {
        if blocks.start as u64 + blocks.len() as u64 * times > MAX_BLOCKS {
            let message = format!("`blocks` comes to more than {MAX_BLOCKS} blocks; check each `repeat`");
            return Err(ModelError::new(message));
        }
        (1..times).for_each(|_| self.blocks.extend_from_within(blocks.clone()));
        Ok(())
    }

    fn add(&mut self, entry: &Config, in_group: bool) -> Result<()> {
        let kind = entry.text("type")?.unwrap_or_default();
        let mut block = self.block(kind, entry)?;
        if let Some(label) = entry.text("label")? {
            block.label = shown(label);
        }
        let place = match kind {
            "linear" | "head" if !in_group => Place::Outside,
            "linear" | "head" | "mlp" | "experts" => Place::InLayer,
            _ => Place::BeginsLayer,
        };
        self.blocks.push((block, place));
        Ok(())
    }

    fn block(&self, kind: &str, entry: &Config) -> Result<Block> {
        let hidden = self.hidden;
        Ok(match kind {
            "attention" => attention(entry, hidden)?.block(Side::Input),
            "latent_attention" => latent_attention(entry, hidden)?.block(),
            "mlp" => {
                let ungated = MlpNames::Plain("mlp.up_proj", "mlp.down_proj");
                let names = if gated(entry)? { MlpNames::LLAMA } else { ungated };
                Mlp { hidden, width: entry.size("width")?, bias: entry.flag("bias")?, names }.block(Side::Input)
            }
            "experts" => experts(entry, hidden)?.block(),
            "mamba2" => mamba2(entry, hidden)?.block(),
            "delta_net" => delta_net(entry, hidden)?.block(),
            "hyena" if entry.get("filter").is_some_and(|filter| filter.as_str() == Some("long")) => {
                Hyena { hidden, filter: None }.block()
            }
            "hyena" => Hyena { hidden, filter: Some(entry.size("filter")?) }.block(),
            "linear" => {
                let (inputs, outputs) = (entry.size_or("inputs", hidden)?, entry.size("outputs")?);
                Block::of("linear", Side::Input, Matrix::new("linear", inputs, outputs, entry.flag("bias")?))
            }
            "head" => {
                let matrix = Matrix::new("lm_head", hidden, self.model.length("vocab_size")?, false);
                Block::of("head", Side::Input, Matrix { role: Role::Output, tied: entry.flag("tied")?, ..matrix })
            }
            _ => return Err(entry.invalid("type", TYPES)),
        })
    }
}

/// Gating changes an MLP's cost by half, so it has no default.
fn gated(entry: &Config) -> Result<bool> {
    entry.get("gated").and_then(Value::as_bool).ok_or_else(|| entry.invalid("gated", "true or false"))
}

fn mask(entry: &Config) -> Result<Mask> {
    Ok(match entry.text("mask")?.unwrap_or("causal") {
        "causal" => Mask::Causal,
        "full" => Mask::Full,
        "window" => Mask::Window(entry.length("span")?),
        "chunks" => Mask::Chunks(entry.length("span")?),
        "band" => Mask::Band(entry.length("span")?),
        _ => return Err(entry.invalid("mask", "one of causal, full, window, chunks, band")),
    })
}

fn attention(entry: &Config, hidden: u64) -> Result<Attention> {
    let (heads, bias) = (entry.size("heads")?, entry.flag("bias")?);
    let head_dim = match entry.optional_size("head_dim")? {
        Some(head_dim) => head_dim,
        None => hidden / entry.divisor("heads", hidden, heads)?,
    };
    Ok(Attention {
        hidden,
        heads,
        kv_heads: entry.divisor("kv_heads", heads, heads)?,
        head_dim,
        value_dim: None,
        keys: Keys::Own(mask(entry)?),
        gate: if entry.flag("gated")? { Gate::InQuery } else { Gate::None },
        qkv_bias: bias,
        out_bias: bias,
        names: AttentionNames::LLAMA,
    })
}

fn latent_attention(entry: &Config, hidden: u64) -> Result<LatentAttention> {
    Ok(LatentAttention {
        hidden,
        heads: entry.size("heads")?,
        query_rank: entry.optional_size("query_rank")?,
        kv_rank: entry.size("kv_rank")?,
        nope_dim: entry.size("nope_dim")?,
        rope_dim: entry.size("rope_dim")?,
        value_dim: entry.size("value_dim")?,
        mask: mask(entry)?,
        bias: false,
    })
}

fn experts(entry: &Config, hidden: u64) -> Result<Experts> {
    let ungated = MlpNames::Plain("mlp.experts.up_proj", "mlp.experts.down_proj");
    let names = ExpertNames::STACKED;
    let names = if gated(entry)? { names } else { ExpertNames { experts: ungated, ..names } };
    let (experts, width) = (entry.size("experts")?, entry.size("width")?);
    let active = entry.within("active", 1, experts)?;
    Ok(Experts { hidden, width, experts, active, bias: false, router_bias: false, latent: None, names })
}

fn mamba2(entry: &Config, hidden: u64) -> Result<Mamba2> {
    Ok(Mamba2 {
        hidden,
        heads: entry.size("heads")?,
        head_dim: entry.size("head_dim")?,
        state: entry.size("state")?,
        groups: entry.size("groups")?,
        kernel: entry.size("kernel")?,
        bias: false,
        conv_bias: true,
        module: "mixer",
    })
}

fn delta_net(entry: &Config, hidden: u64) -> Result<DeltaNet> {
    Ok(DeltaNet {
        hidden,
        key_heads: entry.size("key_heads")?,
        key_dim: entry.size("key_dim")?,
        value_heads: entry.size("value_heads")?,
        value_dim: entry.size("value_dim")?,
        kernel: entry.size("kernel")?,
        names: DeltaNames::Split,
    })
}
