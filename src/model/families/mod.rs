//! Translations from the configs of transformers to blocks.

mod deberta;
mod dense;
mod encoders;
mod family;
mod gemma4;
mod gpt;
mod heads;
mod hybrid;
mod indexed;
mod layers;
mod lookup;
mod masks;
mod mixtures;
mod paired;
mod scans;
mod seq2seq;
mod sparse;
mod speech;
mod towers;
mod unread;
mod vision;
mod wrappers;

use super::config::{Config, KeyAliases};
use super::error::{ModelError, Result};
use super::rate::Side;
use super::{Layout, Outline};
use family::{Input, Reading};
use lookup::Found;
pub use lookup::names;
use serde_json::{Map, Value};
pub use towers::Images;
use towers::Seen;

const PREDICTORS: [&str; 5] =
    ["num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules", "mtp_num_hidden_layers", "use_mtp"];
const SKIPPED_LAYERS: [&str; 3] = ["layerdrop", "encoder_layerdrop", "decoder_layerdrop"];

/// What is asked beyond the config.
#[derive(Clone, Copy, Default)]
pub struct Request {
    pub images: Images,
    /// The `model_type` is not the config's own.
    pub is_guess: bool,
}

pub fn aliases(values: &Map<String, Value>) -> Option<KeyAliases> {
    Some(lookup::find(values.get("model_type")?.as_str()?, values).ok()?.family.aliases())
}

pub fn translate(model_type: &str, values: &Map<String, Value>, request: Request) -> Result<Layout> {
    if let Some(pair) = paired::ALL.iter().find(|pair| pair.model_type == model_type) {
        return pair.translate(values, request.images);
    }
    let found = lookup::find(model_type, values)?;
    let Found { family, wrapper, .. } = found;
    let outer = Config::new(values, KeyAliases::PLAIN, "");
    let config = match values.get("text_config").and_then(Value::as_object) {
        Some(text) => Config::new(text, family.aliases(), "text_config.")
            .with_defaults(wrappers::class_dimensions(family.model_type)),
        None => Config::new(values, family.aliases(), ""),
    };
    let (head, head_note) = heads::choose(family, &outer, wrapper.map_or(model_type, |wrapper| wrapper.model_type))?;
    let root = wrapper.map_or(family.paths.root, |wrapper| wrapper.root);
    let root = if head.classes.is_empty() { root.split_once('.').map_or("", |(_, inner)| inner) } else { root };
    let tied = config.flag_or("tie_word_embeddings", wrapper.map_or(family.tied, |wrapper| wrapper.tied))?;
    let tied = if wrapper.is_some() { outer.flag_or("tie_word_embeddings", tied)? } else { tied };
    let reading = Reading { head, tied, image_size: request.images.size, ..Reading::new(family, &config, root)? };

    let seen = tower(&found, &reading, &outer, request.images)?;
    let uncounted = uncounted(&reading, &outer, wrapper.is_some(), !seen.blocks.is_empty());
    let mut blocks = [seen.blocks, (family.body)(&reading)?].concat();
    if !head.steps.is_empty() {
        blocks.push(heads::block(&reading, &outer, blocks.last().map_or(Side::Input, |last| last.side))?);
    }
    let input = if head.decoder_only { Input::Text } else { family.input };
    let has_vocabulary = matches!(input, Input::Text | Input::Spectrogram);
    let vocabulary = if has_vocabulary { config.length("vocab_size")? } else { 0 };
    let (fixed_length, beyond_tokens) = match input {
        Input::Text => (None, None),
        // The client knows ViT's images by their tokens. The others are trained at sizes that the config does not tell.
        Input::Image(_) => {
            (Some(vision::tokens(&reading)?), (family.model_type != "vit").then_some("the size of its images"))
        }
        Input::Spectrogram => (Some(config.size("max_source_positions")?), Some("the number of its clips")),
        Input::Waveform => (None, Some("the frames of its audio")),
    };
    let notes = notes(&found, &reading, &outer, request)?;
    Ok(Layout {
        blocks,
        outline: Outline { hidden: reading.hidden, layers: reading.depth, vocabulary },
        fixed_length,
        uncounted,
        assumed: config.defaulted().into_iter().chain(seen.assumed).chain(head_note).chain(notes).collect(),
        beyond_tokens,
        image_tokens: seen.tokens,
        keys: config.asked().into_iter().chain(outer.asked()).collect(),
    })
}

/// The vision tower, if there are images to count it for.
fn tower(found: &Found, reading: &Reading, outer: &Config, images: Images) -> Result<Seen> {
    match (found.wrapper.and_then(|wrapper| wrapper.tower.as_ref()), reading.family.input) {
        (Some(tower), _) if images.are_given() => tower.count(outer, reading.hidden, images),
        (_, Input::Image(_)) if images.count.is_some() => {
            Err(ModelError::new("each sequence of this model is one image; give the batch size in place of --images"))
        }
        (_, Input::Image(_)) => Ok(Seen::default()),
        _ => images.refuse().map(|()| Seen::default()),
    }
}

fn uncounted(reading: &Reading, outer: &Config, wrapped: bool, has_images: bool) -> Vec<String> {
    // A wrapper builds its vision tower from defaults where the config does not describe one.
    let parts = [
        ((outer.is_on("vision_config") || wrapped) && !has_images).then_some("vision tower"),
        outer.is_on("audio_config").then_some("audio tower"),
        PREDICTORS.iter().any(|key| reading.is_on(key)).then_some("multi-token prediction"),
        (reading.family.uncounted)(reading),
    ];
    parts.into_iter().flatten().map(String::from).collect()
}

/// What has been taken on trust. It comes last, when every key that the family reads has been asked for.
fn notes(found: &Found, reading: &Reading, outer: &Config, request: Request) -> Result<Vec<String>> {
    let family = found.family.model_type;
    let mut notes = Vec::new();
    if outer.is_on("auto_map") {
        notes.push("the code that `auto_map` names has the family's matrices".into());
    }
    if let Some(key) = SKIPPED_LAYERS.iter().find(|key| reading.is_on(key)) {
        notes.push(format!("every layer runs, although `{key}` skips some in training"));
    }
    if family == vision::DINOV2.model_type && request.images.size.is_none() {
        let [height, width] = vision::sides(reading, "image_size")?;
        notes.push(format!("images of {height} × {width} pixels (--image-size gives others)"));
    }
    if request.images.are_given() && family.starts_with("gemma") {
        notes.push("the tokens of an image attend causally, like text".into());
    }
    if found.is_guess {
        notes.push(format!("the model has the layers of `{family}`"));
    }
    if found.is_guess || request.is_guess {
        notes.extend(unread::check(reading, family)?);
    }
    Ok(notes)
}
