//! The flags that say which model is meant, shared by the calculators.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::model::{MAX_SEQ_LEN, Model};
use crate::model_source;

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// Read the config as one of this family, whatever its model_type says
    #[arg(long, value_name = "FAMILY")]
    like: Option<String>,
    /// Change a key of the config before anything is derived from it; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// Freeze the weights and train LoRA adapters of this rank
    #[arg(long, value_name = "R", value_parser = size())]
    lora_rank: Option<u64>,
    /// The modules that get an adapter, or `all-linear`
    #[arg(long, value_name = "NAMES", value_delimiter = ',', default_value = model_source::DEFAULT_LORA_TARGETS, requires = "lora_rank")]
    lora_targets: Vec<String>,
}

impl ModelFlags {
    pub fn model(&self, spec: &str) -> Result<Model> {
        let value = model_source::load(spec)?;
        Model::with_changes(&value, self.like.as_deref(), &self.set).context("cannot count this model")
    }

    pub fn lora(&self) -> Option<Value> {
        self.lora_rank.map(|rank| model_source::lora(rank, &self.lora_targets.join(",")))
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as key=value, such as num_hidden_layers=2")?;
    Ok((key.trim().into(), value.trim().into()))
}

/// A number of ranks, micro-batches or the like.
pub fn size() -> clap::builder::RangedU64ValueParser {
    clap::value_parser!(u64).range(1..=1 << 20)
}

pub fn length() -> clap::builder::RangedU64ValueParser {
    clap::value_parser!(u64).range(1..=MAX_SEQ_LEN)
}
