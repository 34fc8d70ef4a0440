//! Which family a config belongs to.

use super::family::Family;
use super::heads::letters;
use super::wrappers::{self, Wrapper};
use super::{
    deberta, dense, encoders, gemma4, gpt, hybrid, indexed, mixtures, paired, scans, seq2seq, sparse, speech, vision,
};
use crate::model::error::{ModelError, Result, shown};
use crate::text::closest;
use serde_json::{Map, Value};

/// Types that makers' own code uses for a model that transformers has under another.
const OTHER_NAMES: [(&str, &str); 4] = [
    ("kimi_k2", "deepseek_v3"),
    ("minimax_text_01", "minimax"),
    ("minimax_m1", "minimax"),
    ("minimax_m3", "minimax_m3_vl_text"),
];

pub struct Found {
    /// Of the text model.
    pub family: &'static Family,
    pub wrapper: Option<&'static Wrapper>,
    /// Only `architectures` has told the family.
    pub is_guess: bool,
}

fn all() -> impl Iterator<Item = &'static Family> {
    let decoders =
        [dense::ALL, gpt::ALL, gemma4::ALL, sparse::ALL, mixtures::ALL, indexed::ALL, hybrid::ALL, scans::ALL];
    let others = [encoders::ALL, deberta::ALL, seq2seq::ALL, speech::ALL, vision::ALL];
    decoders.into_iter().chain(others).flatten()
}

/// Every `model_type` that can be counted.
pub fn names() -> Vec<&'static str> {
    let several = wrappers::ALL.iter().map(|it| it.model_type).chain(paired::ALL.iter().map(|it| it.model_type));
    let mut names: Vec<_> = all().map(|family| family.model_type).chain(several).collect();
    names.sort_unstable();
    names
}

fn own_name(model_type: &str) -> &str {
    OTHER_NAMES.iter().find(|(other, _)| *other == model_type).map_or(model_type, |(_, known)| known)
}

/// The type that `model_type` stands for: itself, else the one whose class `architectures` names.
fn known_type(model_type: &str, values: &Map<String, Value>, key: &str) -> Result<&'static str> {
    let names = names();
    let by_class = || {
        let class = values.get("architectures")?.get(0)?.as_str()?;
        let stem = class.rsplit_once("For").map(|(stem, _)| stem);
        let stem = letters(stem.or(class.strip_suffix("LMHeadModel")).or(class.strip_suffix("Model"))?);
        // Without a `text_config`, `Gemma3ForCausalLM` is a text model.
        let text = (!values.contains_key("text_config") && !values.contains_key("vision_config"))
            .then(|| format!("{stem}text"));
        text.into_iter().chain([stem]).find_map(|stem| names.iter().find(|name| letters(name) == stem))
    };
    names
        .iter()
        .find(|name| **name == own_name(model_type))
        .or_else(by_class)
        .copied()
        .ok_or_else(|| unknown(model_type, key))
}

fn unknown(model_type: &str, key: &str) -> ModelError {
    let name = shown(model_type);
    let near = closest(&name, names()).map(|near| format!(" (the nearest name is `{near}`)")).unwrap_or_default();
    ModelError::new(format!(
        "`{key}` is `{name}`, which mfud does not know{near}. If it has the matrices of a known family, name that \
         one as the `model_type`, or try it with `mfud flops --like FAMILY` (`--list` shows them); otherwise write \
         the model as blocks, or declare `flops_per_token`"
    ))
}

pub fn find(model_type: &str, values: &Map<String, Value>) -> Result<Found> {
    const TEXT_TYPE: &str = "text_config.model_type";
    let family =
        |known, stated, key| all().find(|family| family.model_type == known).ok_or_else(|| unknown(stated, key));
    let known = known_type(model_type, values, "model_type")?;
    let is_guess = known != own_name(model_type);
    let Some(wrapper) = wrappers::ALL.iter().find(|wrapper| wrapper.model_type == known) else {
        return Ok(Found { family: family(known, model_type, "model_type")?, wrapper: None, is_guess });
    };
    let text = values.get("text_config").and_then(Value::as_object).unwrap_or(values);
    let stated = text.get("model_type").and_then(Value::as_str).filter(|name| *name != model_type && !name.is_empty());
    let stated = stated.unwrap_or(wrapper.text);
    let known = known_type(stated, text, TEXT_TYPE)?;
    Ok(Found {
        family: family(known, stated, TEXT_TYPE)?,
        wrapper: Some(wrapper),
        is_guess: is_guess || known != own_name(stated),
    })
}
