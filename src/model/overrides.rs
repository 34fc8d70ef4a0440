//! Changes to a config before it is read, as `--like` and `--set` make them.

use serde_json::{Map, Value};

use super::config::{KeyAliases, literal};
use super::error::{ModelError, Result, shown};
use super::families::{self, Images, Request};
use super::{Model, presets};
use crate::text::closest;

/// Lists that transformers computes from other keys and then saves beside them.
const DERIVED: [&str; 6] =
    ["layer_types", "indexer_types", "no_rope_layers", "moe_layers", "mlp_layer_types", "per_layer_config"];
/// Keys that stay outside a `text_config`.
const OUTER: [&str; 5] = ["model_type", "architectures", "num_labels", "id2label", "tie_word_embeddings"];

impl Model {
    /// Reads `value` as one of the family `like`, with each key of `changes` set to its JSON or plain text.
    pub fn with_changes(
        value: &Value,
        like: Option<&str>,
        changes: &[(String, String)],
        images: Images,
    ) -> Result<Self> {
        let mut value = if let Value::String(name) = value { presets::config(name)? } else { value.clone() };
        let request = Request { images, is_guess: like.is_some_and(|family| value["model_type"] != family) };
        if let (Some(family), Some(values)) = (like, value.as_object_mut()) {
            values.insert("model_type".into(), family.into());
        }
        if changes.is_empty() {
            return Self::read(&value, request);
        }
        drop_derived(&mut value);
        let Some(values) = value.as_object_mut() else { return Self::read(&value, request) };
        let mut added = Vec::new();
        for (key, text) in changes {
            let key = key.strip_prefix("text_config.").unwrap_or(key);
            if !set(values, key, literal(text)) {
                added.push(key);
            }
        }
        let model = Self::read(&value, request)?;
        let read = &model.layout.keys;
        let Some(stray) = added.into_iter().find(|key| !read.contains(key)).map(shown) else { return Ok(model) };
        let near = closest(&stray, read.iter().copied()).map(|near| format!("; did you mean `{near}`?"));
        Err(ModelError::new(format!("`{stray}` plays no part in the count of this model{}", near.unwrap_or_default())))
    }
}

fn text_model(values: &mut Map<String, Value>) -> &mut Map<String, Value> {
    if !values.get("text_config").is_some_and(Value::is_object) {
        return values;
    }
    values["text_config"].as_object_mut().expect("it was just seen to be an object")
}

/// Removes each list that the other keys imply, so that it follows them when they change.
fn drop_derived(value: &mut Value) {
    let Ok(original) = Model::from_value(value) else { return };
    for key in DERIVED {
        let mut without = value.clone();
        let removed = without.as_object_mut().and_then(|values| text_model(values).remove(key)).is_some();
        if removed && Model::from_value(&without).is_ok_and(|model| model.layout.blocks == original.layout.blocks) {
            *value = without;
        }
    }
}

/// Sets a key in place of all its spellings, and tells whether the config had it.
fn set(values: &mut Map<String, Value>, key: &str, value: Value) -> bool {
    let aliases = families::aliases(values).unwrap_or(KeyAliases::PLAIN);
    let target = if OUTER.contains(&key) { values } else { text_model(values) };
    let had = aliases.names(key).into_iter().filter(|name| target.remove(*name).is_some()).count() > 0;
    let value = if key == "architectures" && value.is_string() { Value::Array(vec![value]) } else { value };
    target.insert(key.to_owned(), value);
    had || key == "model_type"
}
