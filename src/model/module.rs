//! What a live module shows and its config does not: its size, and which of its weights are trained.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;

use super::Model;
use super::error::{ModelError, Result};
use super::lora::{Lora, endings};
use crate::text::grouped;

/// The key of a config under which a client gives a [`Module`].
pub const MODULE_KEY: &str = "mfud_module";
const SIZE_TOLERANCE: f64 = 0.03;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Module {
    /// Without those of adapters.
    parameters: Option<u64>,
    /// By the dotted name of each matrix, where not all are trained.
    trained: BTreeMap<String, bool>,
}

impl Model {
    /// The tuning that the module shows, on top of its adapter's; and whether it told of every matrix.
    pub fn corrected(&self, lora: Option<Lora>) -> Result<(Option<Lora>, bool)> {
        let Module { parameters, trained } = &self.module;
        let described = self.size(None).parameters;
        let differs = |held: &u64| (*held as f64 / described as f64 - 1.0).abs() > SIZE_TOLERANCE;
        if let Some(held) = parameters.filter(|held| self.uncounted().is_empty() && differs(held)) {
            let (held, described) = (grouped(held), grouped(described));
            return Err(ModelError::new(format!("it has {held} parameters, where its config describes {described}")));
        }
        if trained.is_empty() {
            return Ok((lora, true));
        }
        // The module's names may have more in front than the config's. An ending that two disagree on tells nothing.
        let mut by_ending = HashMap::new();
        for (name, &is_trained) in trained {
            for ending in endings(name) {
                let known = by_ending.entry(ending).or_insert(Some(is_trained));
                *known = known.filter(|&known| known == is_trained);
            }
        }
        let is_trained = |name: &str| endings(name).find_map(|ending| by_ending.get(ending).copied()).flatten();
        let (lora, is_complete) = Lora::with_trained(lora, &self.layout.blocks, is_trained);
        Ok((Some(lora), is_complete))
    }
}
