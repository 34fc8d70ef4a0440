//! The flags that say which model is meant, shared by the calculators.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::model::{Images, MAX_SEQ_LEN, Model};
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
    /// Count the vision tower too, for so many images or tiles in each sequence; --seq-len includes their tokens
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1 << 14))]
    images: Option<u64>,
    /// Pixels of an image as the model gets it, such as 448 or 448x672 [default: the config's]
    #[arg(long, value_name = "HxW", value_parser = sides)]
    image_size: Option<[u64; 2]>,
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
        let images = Images { count: self.images, size: self.image_size };
        Model::with_changes(&value, self.like.as_deref(), &self.set, images).context("cannot count this model")
    }

    pub fn lora(&self) -> Option<Value> {
        self.lora_rank.map(|rank| model_source::lora(rank, &self.lora_targets.join(",")))
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as key=value, such as num_hidden_layers=2")?;
    Ok((key.trim().into(), value.trim().into()))
}

fn sides(text: &str) -> Result<[u64; 2], &'static str> {
    let (height, width) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
    let side = |text: &str| text.trim().parse().ok().filter(|side| (1..=1 << 16).contains(side));
    side(height).zip(side(width)).map(Into::into).ok_or("write pixels from 1 to 65536, such as 448 or 448x672")
}

/// A number of ranks, micro-batches or the like.
pub fn size() -> clap::builder::RangedU64ValueParser {
    clap::value_parser!(u64).range(1..=1 << 20)
}

pub fn length() -> clap::builder::RangedU64ValueParser {
    clap::value_parser!(u64).range(1..=MAX_SEQ_LEN)
}
