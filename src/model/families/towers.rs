//! The vision towers of multimodal models, and what joins them to the text.

use super::family::{Family, Reading};
use super::vision::{self, CLIP_VISION, PIXTRAL, SIGLIP_VISION};
use crate::model::config::Config;
use crate::model::error::{ModelError, Result};
use crate::model::graph::{Block, Matrix, Role, Wire};
use crate::model::rate::{Load, Rate, Side};
use serde_json::Value;

/// The images that go with each sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct Images {
    pub count: Option<u64>,
    /// Height and width in pixels, as the model gets them.
    pub size: Option<[u64; 2]>,
}

impl Images {
    pub(in crate::model) fn are_given(&self) -> bool {
        self.count.is_some() || self.size.is_some()
    }

    /// For a model that has no use for them.
    pub(in crate::model) fn refuse(&self) -> Result<()> {
        if self.are_given() {
            return Err(ModelError::new(
                "this model has no vision tower that mfud counts; leave out --images and --image-size",
            ));
        }
        Ok(())
    }
}

pub struct Tower {
    family: &'static Family,
    root: &'static str,
    /// The hidden state that is handed on, unless `vision_feature_layer` names another. Zero is the layers' input.
    feature_layer: Option<i64>,
    projector: Projector,
}

/// Gives the blocks between the tower and the text model, and the tokens that an image becomes.
type Projector = fn(&Joint) -> Result<(Vec<Block>, u64)>;

/// What a projector is made from.
struct Joint<'a> {
    tower: &'a Reading<'a>,
    outer: &'a Config<'a>,
    /// Of the hidden states that it takes from the tower, side by side.
    features: u64,
    /// The text model's width.
    text: u64,
}

/// A tower, counted.
#[derive(Default)]
pub struct Seen {
    pub blocks: Vec<Block>,
    /// What the images of a sequence become.
    pub tokens: u64,
    pub assumed: Vec<String>,
}

const fn tower(family: &'static Family, root: &'static str, projector: Projector) -> Tower {
    Tower { family, root, feature_layer: None, projector }
}

pub const LLAVA: Tower = Tower { feature_layer: Some(-2), ..tower(&CLIP_VISION, "model.vision_tower", llava) };
pub const MISTRAL3: Tower = Tower { feature_layer: Some(-1), ..tower(&PIXTRAL, "model.vision_tower", mistral3) };
pub const GEMMA3: Tower = tower(&SIGLIP_VISION, "model.vision_tower", gemma3);
pub const GEMMA4: Tower = tower(&vision::GEMMA4, "model.vision_tower", gemma4);
pub const LLAMA4: Tower = tower(&vision::LLAMA4, "vision_model", llama4);
pub const KIMI: Tower = tower(&vision::KIMI, "model.vision_tower", kimi);
pub const QWEN2: Tower = tower(&vision::QWEN2, "model.visual", qwen2);
pub const QWEN2_5: Tower = tower(&vision::QWEN2_5, "model.visual", qwen2);
pub const QWEN3: Tower = tower(&vision::QWEN3, "model.visual", |joint| {
    qwen3(joint, joint.tower.list("deepstack_visual_indexes")?.map_or(3, <[_]>::len))
});
pub const QWEN3_5: Tower = tower(&vision::QWEN3, "model.visual", |joint| qwen3(joint, 0));

impl Tower {
    pub fn count(&self, outer: &Config, text: u64, images: Images) -> Result<Seen> {
        let values = outer.get("vision_config").and_then(Value::as_object);
        let values = values.ok_or_else(|| outer.invalid("vision_config", "an object that describes the tower"))?;
        let family = self.family_of(values.get("model_type").and_then(Value::as_str))?;
        let config = Config::new(values, family.aliases(), "vision_config.");
        let reading = Reading { image_size: images.size, ..Reading::new(family, &config, self.root)? };
        check_size(&reading)?;
        let (deepest, states) = self.feature_layers(outer, reading.depth)?;
        let mut blocks = (family.body)(&reading)?;
        for block in &mut blocks {
            block.forward_only = block.layer.is_some_and(|layer| layer >= deepest) || block.label == vision::POOLING;
        }
        let joint = Joint { tower: &reading, outer, features: states * reading.hidden, text };
        let (projector, tokens) = (self.projector)(&joint)?;
        let count = images.count.unwrap_or(1);
        let blocks = for_images([blocks, projector].concat(), &reading, count)?;
        Ok(Seen { blocks, tokens: tokens * count, assumed: config.defaulted() })
    }

    /// LLaVA takes any encoder.
    fn family_of(&self, stated: Option<&str>) -> Result<&'static Family> {
        let (Some(stated), Some(_)) = (stated, self.feature_layer) else { return Ok(self.family) };
        let known = [&CLIP_VISION, &SIGLIP_VISION, &PIXTRAL].into_iter().find(|family| family.model_type == stated);
        known.ok_or_else(|| ModelError::unsupported("vision_config.model_type", stated))
    }

    /// How many layers lie before the last hidden state that is used, and how many states are used.
    fn feature_layers(&self, outer: &Config, depth: u64) -> Result<(u64, u64)> {
        const KEY: &str = "vision_feature_layer";
        let Some(usual) = self.feature_layer else { return Ok((depth, 1)) };
        let stated = outer.get(KEY).cloned().unwrap_or(usual.into());
        let states = stated.as_array().map_or(std::slice::from_ref(&stated), Vec::as_slice);
        let layers = |state: &Value| {
            let state = state.as_i64()?;
            u64::try_from(state).ok().or((depth + 1).checked_add_signed(state)).filter(|layers| *layers <= depth)
        };
        let deepest = states.iter().map(layers).collect::<Option<Vec<_>>>().and_then(|all| all.into_iter().max());
        let deepest =
            deepest.ok_or_else(|| outer.invalid(KEY, "the number of one of the tower's layers, or a list of them"))?;
        Ok((deepest, states.len() as u64))
    }
}

/// A tower takes the size that its position table was made for, or, without such a size, any.
fn check_size(reading: &Reading) -> Result<()> {
    let is_fixed = reading.family.defaults.contains("image_size=");
    match reading.image_size {
        None if !is_fixed => Err(ModelError::new("this model takes images of any size; give --image-size")),
        Some(size) if is_fixed && size != vision::sides(reading, "image_size")? => {
            let [height, width] = vision::sides(reading, "image_size")?;
            Err(ModelError::new(format!(
                "this model's images are resized or cut to {height} × {width} pixels; leave out --image-size, and give \
                 the number of tiles as --images"
            )))
        }
        _ => Ok(()),
    }
}

/// Blocks whose sequence is one image, as what runs for `count` images with each sequence of text.
pub fn for_images(mut blocks: Vec<Block>, reading: &Reading, count: u64) -> Result<Vec<Block>> {
    let tokens = vision::tokens(reading)? as f64;
    let image = Load { tokens, length_squares: tokens * tokens, ..Load::default() };
    for block in &mut blocks {
        (block.label, block.kv_width) = (format!("vision {}", block.label), 0);
        for product in &mut block.products {
            product.rate = Rate::PerSequence(product.rate.times(&image).round() as u64 * count);
        }
    }
    Ok(blocks)
}

/// Matrices one after the other, each given by its name and outputs, for each of `tokens`.
fn chain(path: &str, tokens: u64, mut inputs: u64, matrices: &[(&str, u64)], bias: bool) -> Block {
    let (mut block, mut wire) = (Block { path: path.into(), ..Block::new("projector", Side::Input) }, Wire::INPUT);
    for &(name, outputs) in matrices {
        wire = block.project_at(Rate::PerSequence(tokens), wire, Matrix::new(name, inputs, outputs, bias));
        inputs = outputs;
    }
    block
}

impl Joint<'_> {
    /// The tokens that are left when each group of patches becomes one, and their width.
    fn merge(&self, group: [u64; 2]) -> Result<(u64, u64)> {
        Ok((vision::merged(self.tower, group)?.iter().product(), self.features * group[0] * group[1]))
    }

    fn two_layers(&self, tokens: u64, bias: bool) -> Result<Block> {
        let (matrices, bias) = (
            [("linear_1", self.text), ("linear_2", self.text)],
            self.outer.flag_or("multimodal_projector_bias", bias)?,
        );
        Ok(chain(PROJECTOR, tokens, self.features, &matrices, bias))
    }
}

const PROJECTOR: &str = "model.multi_modal_projector.";

/// The first token is dropped, unless the strategy is `full`.
fn llava(joint: &Joint) -> Result<(Vec<Block>, u64)> {
    let keeps_all = joint.outer.text("vision_feature_select_strategy")? == Some("full");
    let tokens = vision::tokens(joint.tower)? - u64::from(!keeps_all);
    Ok((vec![joint.two_layers(tokens, true)?], tokens))
}

fn mistral3(joint: &Joint) -> Result<(Vec<Block>, u64)> {
    let (tokens, width) = joint.merge([joint.outer.size_or("spatial_merge_size", 2)?; 2])?;
    let merger = chain(PROJECTOR, tokens, width, &[("patch_merger.merging_layer", joint.features)], false);
    Ok((vec![merger.holding(joint.features), joint.two_layers(tokens, false)?], tokens))
}

/// The patches are averaged down to a fixed number.
fn gemma3(joint: &Joint) -> Result<(Vec<Block>, u64)> {
    let tokens = joint.outer.size_or("mm_tokens_per_image", 256)?;
    let mut block = Block { path: PROJECTOR.into(), ..Block::new("projector", Side::Input) };
    let matrix = Matrix::new("mm_input_projection_weight", joint.features, joint.text, false);
    block.project_at(Rate::PerSequence(tokens), Wire::INPUT, Matrix { role: Role::Parameter(&[]), ..matrix });
    Ok((vec![block.holding(joint.features)], tokens))
}

fn gemma4(joint: &Joint) -> Result<(Vec<Block>, u64)> {
    let (tokens, _) = joint.merge(vision::sides(joint.tower, "pooling_kernel_size")?)?;
    let matrices = [("embedding_projection", joint.text)];
    Ok((vec![chain("model.embed_vision.", tokens, joint.features, &matrices, false)], tokens))
}

fn llama4(joint: &Joint) -> Result<(Vec<Block>, u64)> {
    let tower = joint.tower;
    if tower.get("pixel_shuffle_ratio").is_none_or(|ratio| *ratio != 0.5) {
        return Err(tower.unsupported("pixel_shuffle_ratio"));
    }
    let (tokens, width) = joint.merge([2, 2])?;
    let matrices = [
        ("vision_model.vision_adapter.mlp.fc1", tower.size("projector_input_dim")?),
        ("vision_model.vision_adapter.mlp.fc2", tower.size("projector_output_dim")?),
        ("multi_modal_projector.linear_1", joint.text),
    ];
    Ok((vec![chain("", tokens, width, &matrices, false)], tokens))
}

fn kimi(joint: &Joint) -> Result<(Vec<Block>, u64)> {
    let (tokens, width) = joint.merge(vision::sides(joint.tower, "merge_kernel_size")?)?;
    let block = chain("model.mm_projector.", tokens, width, &[("in_proj", width), ("out_proj", joint.text)], true);
    Ok((vec![block.holding(2 * joint.features)], tokens))
}

fn merger(joint: &Joint, name: &str, [first, second]: [&str; 2]) -> Result<(Block, u64)> {
    let (tokens, width) = joint.merge(vision::sides(joint.tower, "spatial_merge_size")?)?;
    let block =
        chain(&format!("{}{name}.", joint.tower.root), tokens, width, &[(first, width), (second, joint.text)], true);
    Ok((block.holding(joint.tower.norm(joint.features)?), tokens))
}

fn qwen2(joint: &Joint) -> Result<(Vec<Block>, u64)> {
    merger(joint, "merger", ["mlp.0", "mlp.2"]).map(|(block, tokens)| (vec![block], tokens))
}

/// So many `further` mergers carry earlier layers of the tower into the first layers of the text model.
fn qwen3(joint: &Joint, further: usize) -> Result<(Vec<Block>, u64)> {
    let names = ["linear_fc1", "linear_fc2"];
    let (last, tokens) = merger(joint, "merger", names)?;
    let mut blocks = vec![last];
    for index in 0..further {
        blocks.push(Block { parallel: true, ..merger(joint, &format!("deepstack_merger_list.{index}"), names)?.0 });
    }
    Ok((blocks, tokens))
}
