//! Finds the model that a user names on the command line.

use anyhow::Context;
use serde_json::Value;

pub fn load(spec: &str) -> anyhow::Result<Value> {
    if crate::model::presets::config(spec).is_ok() {
        return Ok(spec.into());
    }
    let text = std::fs::read(spec).with_context(|| format!("cannot read {spec}"))?;
    Ok(serde_json::from_slice(&crate::json::without_non_finite(&text))?)
}
