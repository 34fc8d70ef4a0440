//! From a model config to FLOPs.
//!
//! A family translates a config into blocks, a block lists its products, and [`Cost`] reduces those to coefficients.

mod blocks;
pub mod comm;
mod config;
mod cost;
mod count;
mod custom;
mod error;
mod families;
mod graph;
mod lora;
mod module;
mod overrides;
pub mod presets;
mod rate;
mod shortcut;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use serde_json::Value;

pub use cost::{Cost, Mode, Recompute};
pub use count::{Batch, Counts, MAX_SEQ_LEN, Size, StepCount, Tally};
pub use error::ModelError;
use error::{Result, shown};
pub use families::{Images, names as model_types};
use graph::Block;
pub use lora::Lora;
pub use rate::Load;
pub use shortcut::Shortcut;

use crate::json::Text;

/// The key of a config that holds the settings of an adapter on top of the model.
pub const ADAPTER_KEY: &str = "peft_config";
/// A hundred times the largest models known.
const MAX_PARAMETERS: u128 = 1_000_000_000_000_000;

#[derive(Clone, Debug)]
pub struct Model {
    model_type: String,
    layout: Layout,
    adapter: Option<Text>,
    module: module::Module,
}

/// What a config comes to.
#[derive(Clone, Debug, Default)]
struct Layout {
    blocks: Vec<Block>,
    outline: Outline,
    fixed_length: Option<u64>,
    uncounted: Vec<String>,
    assumed: Vec<String>,
    /// What the cost depends on besides the tokens, so that no report of tokens can be priced.
    beyond_tokens: Option<&'static str>,
    /// The fewest tokens that a sequence can have, since its images become so many.
    image_tokens: u64,
    /// The keys that were consulted.
    keys: BTreeSet<&'static str>,
}

/// The dimensions that rules of thumb work from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outline {
    pub hidden: u64,
    pub layers: u64,
    pub vocabulary: u64,
}

impl Model {
    /// Takes a config object, or a string that names a preset.
    pub fn from_value(value: &Value) -> Result<Self> {
        Self::read(value, families::Request::default())
    }

    fn read(value: &Value, request: families::Request) -> Result<Self> {
        if let Some(name) = value.as_str() {
            return Self::read(&presets::config(name)?, request);
        }
        let values = value.as_object().ok_or(ModelError::new("a model is a config object or the name of a preset"))?;
        let named = values.get("model_type").and_then(Value::as_str).filter(|name| !name.is_empty());
        let model_type =
            named.or(values.contains_key("blocks").then_some(custom::MODEL_TYPE)).ok_or(ModelError::new(
                "`model_type` is missing; name the family there (in `mfud flops`, also with `--like`), write the model as blocks, or \
             declare `flops_per_token`",
            ))?;
        let layout = match model_type {
            custom::MODEL_TYPE => request.images.refuse().and_then(|()| custom::translate(values))?,
            _ => families::translate(model_type, values, request)?,
        };
        let parameters = Size::of(&layout.blocks, None).parameters;
        if parameters > MAX_PARAMETERS {
            return Err(ModelError::new(format!(
                "the config comes to {:.1e} parameters; check `hidden_size` and the other widths",
                parameters as f64
            )));
        }
        let adapter = values.get(ADAPTER_KEY).filter(|adapter| !adapter.is_null()).map(Text::from);
        let module = values.get(module::MODULE_KEY).and_then(|shown| serde::Deserialize::deserialize(shown).ok());
        Ok(Self { model_type: model_type.to_owned(), layout, adapter, module: module.unwrap_or_default() })
    }

    pub fn model_type(&self) -> &str {
        &self.model_type
    }

    /// What the model has that is not counted, such as a vision tower.
    pub fn uncounted(&self) -> &[String] {
        &self.layout.uncounted
    }

    /// What the config left open, and the family's defaults settled.
    pub fn assumed(&self) -> &[String] {
        &self.layout.assumed
    }

    /// Refuses a model whose cost does not follow from the tokens that a run reports.
    pub fn check_priced_by_tokens(&self) -> Result<()> {
        let Some(what) = self.layout.beyond_tokens else { return Ok(()) };
        Err(ModelError::new(format!(
            "the cost of `{}` follows from {what}, which a run's tokens do not tell; declare `flops_per_token`, \
             which `mfud flops` prints",
            shown(&self.model_type)
        )))
    }

    pub fn outline(&self) -> Outline {
        self.layout.outline
    }

    /// The adapter that PEFT's `settings` describe, else the one that came with the config.
    pub fn lora(&self, settings: Option<&Value>) -> Result<Option<Lora>> {
        let own = self.adapter.as_ref().map(Text::to_value);
        settings.or(own.as_ref()).map(|settings| Lora::new(settings, &self.layout.blocks)).transpose()
    }

    pub fn cost(&self, mode: Mode, lora: Option<&Lora>, recompute: Recompute) -> Cost {
        Cost::new(&self.layout, mode, lora, recompute)
    }

    pub fn size(&self, lora: Option<&Lora>) -> Size {
        Size::of(&self.layout.blocks, lora)
    }

    pub fn count(&self, batch: Batch, lora: Option<&Lora>) -> Result<StepCount> {
        if batch.seq_len < self.layout.image_tokens {
            return Err(ModelError::new(format!(
                "the images of a sequence become {} tokens, more than its length of {}, which includes them",
                self.layout.image_tokens, batch.seq_len
            )));
        }
        count::count(&self.layout.blocks, lora, batch)
    }
}
