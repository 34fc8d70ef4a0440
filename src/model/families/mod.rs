//! Translations from the configs of transformers to blocks.

mod dense;
mod encoders;
mod family;
mod gemma4;
mod gpt;
mod heads;
mod hybrid;
mod layers;
mod masks;
mod seq2seq;
mod sparse;

use super::config::{Config, KeyAliases};
use super::error::{ModelError, Result, shown};
use super::rate::Side;
use super::{Layout, Outline};
use crate::text::closest;
use family::{Family, Reading};
use serde_json::{Map, Value};

/// A multimodal model, of which the text model is counted.
struct Wrapper {
    model_type: &'static str,
    /// The family of `text_config`, unless that names one.
    text: &'static str,
    /// Where the text model's modules lie.
    root: &'static str,
    tied: bool,
}

const fn wrapper(model_type: &'static str, text: &'static str, tied: bool) -> Wrapper {
    Wrapper { model_type, text, root: "model.language_model", tied }
}

const WRAPPERS: &[Wrapper] = &[
    wrapper("gemma3", "gemma3_text", true),
    wrapper("gemma4", "gemma4_text", true),
    Wrapper { root: "language_model.model", ..wrapper("llama4", "llama4_text", false) },
    wrapper("llava", "llama", false),
    wrapper("mistral3", "mistral", true),
    wrapper("qwen2_vl", "qwen2_vl_text", false),
    wrapper("qwen2_5_vl", "qwen2_5_vl_text", false),
    wrapper("qwen3_vl", "qwen3_vl_text", false),
    wrapper("qwen3_vl_moe", "qwen3_vl_moe_text", false),
    wrapper("qwen3_5", "qwen3_5_text", false),
    wrapper("qwen3_5_moe", "qwen3_5_moe_text", false),
];

const TOWERS: [(&str, &str); 2] = [("vision_config", "vision tower"), ("audio_config", "audio tower")];
const PREDICTORS: [&str; 4] = ["num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "use_mtp"];

fn all() -> impl Iterator<Item = &'static Family> {
    [dense::ALL, gpt::ALL, gemma4::ALL, sparse::ALL, hybrid::ALL, encoders::ALL, seq2seq::ALL].into_iter().flatten()
}

/// Every `model_type` that can be counted.
pub fn names() -> Vec<&'static str> {
    let mut names: Vec<_> =
        all().map(|family| family.model_type).chain(WRAPPERS.iter().map(|it| it.model_type)).collect();
    names.sort_unstable();
    names
}

fn find(model_type: &str, key: &str) -> Result<&'static Family> {
    all().find(|family| family.model_type == model_type).ok_or_else(|| {
        let name = shown(model_type);
        let near = closest(&name, names()).map(|near| format!(" (the nearest name is `{near}`)")).unwrap_or_default();
        ModelError::new(format!(
            "`{key}` is `{name}`, which mfud does not know{near}. If it has the matrices of a known family, name that \
             one with `--like FAMILY` or as the `model_type` (`mfud flops --list` shows them); otherwise write the \
             model as blocks, or declare `flops_per_token`"
        ))
    })
}

/// The family of the text model, and what is wrapped around it. `text_type` is the `model_type` in `text_config`.
fn resolve(model_type: &str, text_type: Option<&str>) -> Result<(&'static Family, Option<&'static Wrapper>)> {
    let Some(wrapper) = WRAPPERS.iter().find(|wrapper| wrapper.model_type == model_type) else {
        return Ok((find(model_type, "model_type")?, None));
    };
    let text = text_type.filter(|name| *name != model_type && !name.is_empty()).unwrap_or(wrapper.text);
    Ok((find(text, "text_config.model_type")?, Some(wrapper)))
}

pub fn aliases(model_type: &str, text_type: Option<&str>) -> Result<KeyAliases> {
    Ok(resolve(model_type, text_type)?.0.aliases())
}

pub fn translate(model_type: &str, values: &Map<String, Value>) -> Result<Layout> {
    let text = values.get("text_config").and_then(Value::as_object);
    let (family, wrapper) = resolve(model_type, text.and_then(|text| text.get("model_type")?.as_str()))?;
    let outer = Config::new(values, KeyAliases::PLAIN, "");
    let config = match text {
        Some(text) => Config::new(text, family.aliases(), "text_config."),
        None => Config::new(values, family.aliases(), ""),
    };
    if let Some(key) = family.refuses.iter().find(|key| config.is_on(key)) {
        return Err(config.unsupported(key));
    }
    (family.check)(&config)?;

    let (head, head_note) = heads::choose(family, &outer, model_type)?;
    let root = wrapper.map_or(family.paths.root, |wrapper| wrapper.root);
    let root = if head.classes.is_empty() { root.split_once('.').map_or("", |(_, inner)| inner) } else { root };
    let tied = config.flag_or("tie_word_embeddings", wrapper.map_or(family.tied, |wrapper| wrapper.tied))?;
    let reading = Reading {
        family,
        config: &config,
        hidden: config.size("hidden_size")?,
        depth: (family.depth)(&config)?,
        head,
        root: if root.is_empty() { String::new() } else { format!("{root}.") },
        tied: if wrapper.is_some() { outer.flag_or("tie_word_embeddings", tied)? } else { tied },
    };
    let mut blocks = (family.body)(&reading)?;
    if !head.steps.is_empty() {
        blocks.push(heads::block(&reading, &outer, blocks.last().map_or(Side::Input, |last| last.side))?);
    }
    let remote = outer.is_on("auto_map").then(|| "the code that `auto_map` names has the family's matrices".into());
    let takes_images = family.model_type == encoders::VIT.model_type;
    let vocabulary = if takes_images { 0 } else { config.length("vocab_size")? };
    Ok(Layout {
        blocks,
        outline: Outline { hidden: reading.hidden, layers: reading.depth, vocabulary },
        fixed_length: takes_images.then(|| encoders::image_tokens(&config)).transpose()?,
        uncounted: uncounted(&outer, &config, wrapper.is_some()),
        assumed: config.defaulted().into_iter().chain(head_note).chain(remote).collect(),
        keys: config.asked().into_iter().chain(outer.asked()).collect(),
    })
}

fn uncounted(outer: &Config, text: &Config, wrapped: bool) -> Vec<String> {
    // A wrapper builds its vision tower from defaults where the config does not describe one.
    let towers = TOWERS.iter().filter(|(key, _)| outer.is_on(key) || (wrapped && *key == "vision_config"));
    let predictor = PREDICTORS.iter().any(|key| text.is_on(key)).then_some("multi-token prediction");
    towers.map(|(_, name)| *name).chain(predictor).map(String::from).collect()
}
