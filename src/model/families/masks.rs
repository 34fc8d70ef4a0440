//! Which layers see how far.

use super::family::Reading;
use crate::model::error::Result;
use crate::model::rate::Mask;
use serde_json::Value;

pub fn causal(_: &Reading, _: u64) -> Result<Mask> {
    Ok(Mask::Causal)
}

pub fn bidirectional(_: &Reading, _: u64) -> Result<Mask> {
    Ok(Mask::Full)
}

/// Whether `layer_types` gives the layer the type `special` rather than full attention, if there is such a list.
pub fn listed_as(reading: &Reading, layer: u64, special: &[&str]) -> Result<Option<bool>> {
    let Some(entry) = reading.of_layer("layer_types", layer)? else { return Ok(None) };
    match entry.as_str() {
        Some("full_attention" | "attention" | "global") => Ok(Some(false)),
        Some(name) if special.contains(&name) => Ok(Some(true)),
        _ => Err(reading.invalid("layer_types", &format!("a list of `full_attention` and `{}`", special[0]))),
    }
}

/// What `layer_types` says of the layer, or without that list the family's rule.
pub fn is_special(reading: &Reading, layer: u64, special: &[&str], rule: impl Fn() -> Result<bool>) -> Result<bool> {
    listed_as(reading, layer, special)?.map_or_else(rule, Ok)
}

/// Whether the layer is other than the last of a period whose length is under `key`.
pub fn within_period(reading: &Reading, layer: u64, key: &'static str) -> Result<bool> {
    Ok(!(layer + 1).is_multiple_of(reading.size(key)?))
}

pub fn sliding(reading: &Reading, layer: u64, rule: impl Fn() -> Result<bool>) -> Result<Mask> {
    let Some(window) = reading.optional_length("sliding_window")? else { return Ok(Mask::Causal) };
    let slides = is_special(reading, layer, &["sliding_attention", "local"], rule)?;
    Ok(if slides { Mask::Window(window) } else { Mask::Causal })
}

/// Some families keep a `sliding_window` that means nothing until it is switched on.
fn if_switched_on(reading: &Reading, layer: u64, rule: impl Fn() -> Result<bool>) -> Result<Mask> {
    if reading.flag("use_sliding_window")? { sliding(reading, layer, rule) } else { Ok(Mask::Causal) }
}

pub fn windows(reading: &Reading, layer: u64) -> Result<Mask> {
    sliding(reading, layer, || Ok(true))
}

pub fn periodic_windows(reading: &Reading, layer: u64) -> Result<Mask> {
    sliding(reading, layer, || within_period(reading, layer, "sliding_window_pattern"))
}

/// The first layer of each period sees everything.
pub fn after_a_global_layer(reading: &Reading, layer: u64) -> Result<Mask> {
    sliding(reading, layer, || Ok(!layer.is_multiple_of(4)))
}

pub fn listed_windows(reading: &Reading, layer: u64) -> Result<Mask> {
    sliding(reading, layer, || Ok(false))
}

pub fn late_windows(reading: &Reading, layer: u64) -> Result<Mask> {
    sliding(reading, layer, || Ok(layer >= reading.count("max_window_layers")?))
}

pub fn qwen2(reading: &Reading, layer: u64) -> Result<Mask> {
    if_switched_on(reading, layer, || Ok(layer >= reading.count("max_window_layers")?))
}

pub fn qwen2_moe(reading: &Reading, layer: u64) -> Result<Mask> {
    if_switched_on(reading, layer, || Ok(layer.is_multiple_of(2) && layer < reading.count("max_window_layers")?))
}

pub fn qwen3_moe(reading: &Reading, layer: u64) -> Result<Mask> {
    if_switched_on(reading, layer, || Ok(true))
}

pub fn smollm3(reading: &Reading, layer: u64) -> Result<Mask> {
    if_switched_on(reading, layer, || Ok(!has_rope(reading, layer)?))
}

pub fn llama4(reading: &Reading, layer: u64) -> Result<Mask> {
    let Some(size) = reading.optional_length("attention_chunk_size")? else { return Ok(Mask::Causal) };
    let chunked = is_special(reading, layer, &["chunked_attention"], || has_rope(reading, layer))?;
    Ok(if chunked { Mask::Chunks(size) } else { Mask::Causal })
}

/// Despite its name, `no_rope_layers` holds 1 for a layer with rotary positions.
fn has_rope(reading: &Reading, layer: u64) -> Result<bool> {
    if reading.is_on("no_rope_layers") {
        return Ok(reading.of_layer("no_rope_layers", layer)?.is_some_and(|entry| entry.as_i64() != Some(0)));
    }
    within_period(reading, layer, "no_rope_layer_interval")
}

pub fn gemma3(reading: &Reading, layer: u64) -> Result<Mask> {
    let both_ways = reading.flag("use_bidirectional_attention")?;
    Ok(match periodic_windows(reading, layer)? {
        Mask::Window(window) if both_ways => Mask::Band(window / 2),
        _ if both_ways => Mask::Full,
        mask => mask,
    })
}

pub fn gpt_neo(reading: &Reading, layer: u64) -> Result<Mask> {
    sliding(reading, layer, || match reading.get("attention_types") {
        Some(types) if alternations(types) != Some(reading.depth / 2) => {
            Err(reading.invalid("layer_types", "a list of `global` and `local`"))
        }
        _ => Ok(layer % 2 == 1),
    })
}

/// The `n` of `[[["global", "local"], n]]`.
fn alternations(types: &Value) -> Option<u64> {
    let [only] = types.as_array()?.as_slice() else { return None };
    let [kinds, times] = only.as_array()?.as_slice() else { return None };
    times.as_u64().filter(|_| {
        kinds.as_array().is_some_and(|kinds| kinds.iter().map(Value::as_str).eq(["global", "local"].map(Some)))
    })
}

pub fn bert(reading: &Reading, _: u64) -> Result<Mask> {
    Ok(if reading.flag("is_decoder")? { Mask::Causal } else { Mask::Full })
}

pub fn modernbert(reading: &Reading, layer: u64) -> Result<Mask> {
    let between = || Ok(!layer.is_multiple_of(reading.size("global_attn_every_n_layers")?));
    let local = is_special(reading, layer, &["sliding_attention"], between)?;
    let reach = reading.optional_length("sliding_window")?.unwrap_or(reading.length("local_attention")? / 2);
    Ok(if local { Mask::Band(reach) } else { Mask::Full })
}

pub fn modernbert_decoder(reading: &Reading, layer: u64) -> Result<Mask> {
    Ok(if let Mask::Band(reach) = modernbert(reading, layer)? { Mask::Window(reach) } else { Mask::Causal })
}

/// The family's mask, unless `is_causal` is false, with which transformers lets any decoder look both ways.
pub fn of_layer(reading: &Reading, layer: u64) -> Result<Mask> {
    let mask = (reading.family.mask)(reading, layer)?;
    if reading.flag_or("is_causal", true)? {
        return Ok(mask);
    }
    match mask {
        Mask::Causal => Ok(Mask::Full),
        Mask::Window(window) => Ok(Mask::Band(window)),
        Mask::Chunks(_) | Mask::Blocks { .. } => Err(reading.unsupported("is_causal")),
        Mask::Full | Mask::Band(_) => Ok(mask),
    }
}
