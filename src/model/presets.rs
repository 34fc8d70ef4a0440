//! Models known by name.

use serde_json::{Map, Value};

use super::error::{ModelError, Result, shown};
use crate::text::closest;

fn all() -> Map<String, Value> {
    serde_json::from_str(include_str!("presets.json")).expect("the built-in presets are valid JSON")
}

pub fn names() -> Vec<String> {
    all().into_iter().map(|(name, _)| name).collect()
}

/// The config of a preset.
pub fn config(name: &str) -> Result<Value> {
    all().remove(&name.to_ascii_lowercase()).ok_or_else(|| {
        let (names, name) = (names(), shown(name));
        ModelError::new(match closest(&name, names.iter().map(String::as_str)) {
            Some(near) => format!("no preset is called `{name}`; did you mean `{near}`?"),
            None => format!("no preset is called `{name}`; give a config, or one of {}", names.join(", ")),
        })
    })
}
