//! From a model config to FLOPs.

mod blocks;
mod config;
mod cost;
mod error;
mod families;
mod graph;
mod lora;
pub mod presets;
mod rate;

use serde_json::Value;

#[allow(unused_imports)]
pub use cost::{Cost, Flops, Mode, Recompute};
pub use error::ModelError;
use error::Result;
#[allow(unused_imports)]
pub use rate::Load;

#[derive(Clone, Debug)]
pub struct Model {
    model_type: String,
    blocks: Vec<graph::Block>,
    fixed_length: Option<u64>,
    uncounted: Vec<String>,
}

impl Model {
    /// Takes a config object, or a string that names a preset.
    pub fn from_value(value: &Value) -> Result<Self> {
        if let Value::String(name) = value {
            return Self::from_value(&presets::config(name)?);
        }
        let values = value.as_object().ok_or(ModelError::new("a model is a config object or the name of a preset"))?;
        let model_type = value["model_type"].as_str().ok_or(ModelError::new("`model_type` is missing"))?;
        let blocks = families::translate(model_type, values)?;
        Ok(Self { model_type: model_type.to_owned(), blocks, fixed_length: None, uncounted: Vec::new() })
    }

    pub fn model_type(&self) -> &str {
        &self.model_type
    }

    /// What the model has that is not counted, such as a vision tower.
    pub fn uncounted(&self) -> &[String] {
        &self.uncounted
    }

    /// `lora` is PEFT's config.
    pub fn cost(&self, mode: Mode, lora: Option<&Value>, recompute: Recompute) -> Result<Cost> {
        let lora = lora.map(|lora| lora::Lora::new(lora, &self.blocks)).transpose()?;
        Ok(Cost::new(self, mode, lora.as_ref(), recompute))
    }
}
