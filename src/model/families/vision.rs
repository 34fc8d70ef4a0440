//! Encoders of images, on their own or as the towers of other models, and the text encoders that are paired with them.

use super::encoders::{BERT, CLASSIFY};
use super::family::QkNorm::Shared;
use super::family::Switch::{Key, Off, On};
use super::family::{Family, Input, Paths, Reading, families};
use super::gpt::{BIOGPT, OUT_PROJ};
use super::heads::Width::{self, Hidden, Labels};
use super::heads::{BARE, NO_HEAD, Step, head, step};
use super::{layers, masks};
use crate::model::blocks::{AttentionNames, MlpNames, attend};
use crate::model::config::Config;
use crate::model::error::{ModelError, Result};
use crate::model::graph::{Block, Category, Matrix, Role, Wire};
use crate::model::rate::{Rate, Side};
use serde_json::Value;

pub const POOLING: &str = "attention pooling";
const IMAGE_CLASSES: &[&str] = &["ForImageClassification"];
const FC: MlpNames = MlpNames::Plain("mlp.fc1", "mlp.fc2");
const QWEN_KEYS: &[(&str, &str)] =
    &[("num_hidden_layers", "depth"), ("num_attention_heads", "num_heads"), ("num_channels", "in_channels")];

const fn projection(name: &'static str) -> Step {
    step(name, Hidden, Width::Key("projection_dim")).bias(Off).pooled()
}

families! {
    VIT = "vit" like BERT {
        defaults: "num_channels=3 qkv_bias=true", ignores: &["num_key_value_heads"], input: Input::Image(1),
        body: |reading| with_positions(reading, 4), mask: masks::bidirectional, qkv_bias: Key("qkv_bias"),
        head_bias: Off, paths: Paths { root: "vit", ..Family::DECODER.paths }, mlp: FC,
        attention: AttentionNames::apart(
            "attention.q_proj", "attention.k_proj", "attention.v_proj", "attention.o_proj",
        ),
        heads: &[
            head(IMAGE_CLASSES, &[CLASSIFY.pooled()]),
            head(BARE, &[step("pooler.dense", Hidden, Width::Key("pooler_output_size")).pooled()]),
        ],
    }
    /// Its classifier takes the class token and the mean of the patches.
    DINOV2 = "dinov2" like VIT {
        defaults: "num_channels=3 qkv_bias=true mlp_ratio=4", body: |reading| with_positions(reading, 5), layer: dinov2,
        norms: (3, 1), paths: Paths { root: "dinov2", ..BERT.paths },
        heads: &[
            NO_HEAD,
            head(IMAGE_CLASSES, &[CLASSIFY.between(Width::Of(|reading| Ok(2 * reading.hidden)), Labels).pooled()]),
        ],
    }
    CLIP_VISION = "clip_vision_model" like VIT {
        defaults: "hidden_size=768 intermediate_size=3072 num_hidden_layers=12 num_attention_heads=12 num_channels=3 \
                   image_size=224 patch_size=32 projection_dim=512",
        ignores: BERT.ignores, body: |reading| with_positions(reading, 5), qkv_bias: On, attention: OUT_PROJ,
        paths: Paths { root: "vision_model", embedding: "", layers: "encoder.layers" },
        bare_class: Some("CLIPVisionModel"),
        heads: &[NO_HEAD, head(&["WithProjection"], &[projection("visual_projection")])],
    }
    SIGLIP_VISION = "siglip_vision_model" like CLIP_VISION {
        defaults: "hidden_size=768 intermediate_size=3072 num_hidden_layers=12 num_attention_heads=12 num_channels=3 \
                   image_size=224 patch_size=16 vision_use_head=true",
        input: Input::Image(0), body: siglip, bare_class: Some("SiglipVisionModel"), heads: &[NO_HEAD],
    }
    CLIP_TEXT = "clip_text_model" like BIOGPT {
        defaults: "hidden_size=512 intermediate_size=2048 num_hidden_layers=12 num_attention_heads=8 vocab_size=49408 \
                   max_position_embeddings=77 projection_dim=512",
        position_table: Some(0), mlp: FC, bare_class: Some("CLIPTextModel"),
        paths: Paths { root: "text_model", embedding: "embeddings.token_embedding", layers: "encoder.layers" },
        heads: &[NO_HEAD, head(&["WithProjection"], &[projection("text_projection")])],
    }
    SIGLIP_TEXT = "siglip_text_model" like CLIP_TEXT {
        defaults: "hidden_size=768 intermediate_size=3072 num_hidden_layers=12 num_attention_heads=12 vocab_size=32000 \
                   max_position_embeddings=64",
        body: siglip_text, mask: masks::bidirectional, bare_class: Some("SiglipTextModel"), heads: &[NO_HEAD],
    }
}

/// Encoders that are only read as towers.
pub const PIXTRAL: Family = Family {
    model_type: "pixtral",
    defaults: "hidden_size=1024 intermediate_size=4096 num_hidden_layers=24 num_attention_heads=16 num_channels=3 \
               patch_size=16",
    ignores: BERT.ignores,
    input: Input::Image(0),
    body: |reading| with_parameters(reading, reading.hidden),
    mask: masks::bidirectional,
    paths: Paths { layers: "transformer.layers", ..Family::DECODER.paths },
    attention: VIT.attention,
    mlp: MlpNames::Gated("feed_forward.gate_proj", "feed_forward.up_proj", "feed_forward.down_proj"),
    ..Family::DECODER
};
pub const QWEN2: Family = Family {
    spellings: QWEN_KEYS,
    defaults: "embed_dim=1280 num_hidden_layers=32 num_attention_heads=16 mlp_ratio=4 num_channels=3 patch_size=14 \
               spatial_merge_size=2 temporal_patch_size=2",
    input: Input::Image(0),
    width: "embed_dim",
    body: |reading| with_parameters(reading, 0),
    layer: |reading, layer| layers::with_mlp(reading, layer, reading.scaled("mlp_ratio", reading.hidden)?, FC),
    paths: Paths { layers: "blocks", ..Family::DECODER.paths },
    attention: AttentionNames::fused("attn.qkv", "attn.proj"),
    ..CLIP_VISION
};
pub const QWEN2_5: Family = Family {
    defaults: "hidden_size=3584 intermediate_size=3420 num_hidden_layers=32 num_attention_heads=16 num_channels=3 \
               patch_size=14 spatial_merge_size=2 temporal_patch_size=2 window_size=112 fullatt_block_indexes=[7,15,23,31]",
    width: "hidden_size",
    layer: layers::standard,
    mixer: in_windows,
    norm_bias: Off,
    mlp: MlpNames::LLAMA,
    ..QWEN2
};
pub const QWEN3: Family = Family {
    defaults: "hidden_size=1152 intermediate_size=4304 num_hidden_layers=27 num_attention_heads=16 num_channels=3 \
               patch_size=16 spatial_merge_size=2 temporal_patch_size=2 num_position_embeddings=2304",
    width: "hidden_size",
    body: |reading| with_parameters(reading, (reading.size("num_position_embeddings")? + 1) * reading.hidden),
    layer: layers::standard,
    mlp: MlpNames::Plain("mlp.linear_fc1", "mlp.linear_fc2"),
    ..QWEN2
};
pub const KIMI: Family = Family {
    spellings: &[
        ("hidden_size", "vt_hidden_size"),
        ("intermediate_size", "vt_intermediate_size"),
        ("num_hidden_layers", "vt_num_hidden_layers"),
        ("num_attention_heads", "vt_num_attention_heads"),
        ("pos_emb_height", "init_pos_emb_height"),
        ("pos_emb_width", "init_pos_emb_width"),
    ],
    defaults: "hidden_size=1152 intermediate_size=4304 num_hidden_layers=27 num_attention_heads=16 num_channels=3 \
               patch_size=14 pos_emb_height=64 pos_emb_width=64 merge_kernel_size=[2,2]",
    input: Input::Image(0),
    body: |reading| {
        let places = reading.within("pos_emb_height", 1, 1 << 16)? * reading.within("pos_emb_width", 1, 1 << 16)?;
        with_parameters(reading, (places + 3) * reading.hidden)
    },
    paths: Family::DECODER.paths,
    attention: AttentionNames::apart("attn.q_proj", "attn.k_proj", "attn.v_proj", "attn.proj"),
    ..CLIP_VISION
};
pub const LLAMA4: Family = Family {
    defaults: "hidden_size=768 intermediate_size=5632 num_hidden_layers=34 num_attention_heads=16 num_channels=3 \
               image_size=448 patch_size=14 projector_input_dim=4096 projector_output_dim=4096 pixel_shuffle_ratio=0.5",
    body: |reading| by_matrix(reading, "patch_embedding.linear", (positions(reading)? + 5) * reading.hidden),
    paths: Paths { layers: "model.layers", ..Family::DECODER.paths },
    attention: AttentionNames::LLAMA,
    ..CLIP_VISION
};
pub const GEMMA4: Family = Family {
    defaults: "hidden_size=768 intermediate_size=3072 num_hidden_layers=16 num_attention_heads=12 \
               num_key_value_heads=12 head_dim=64 num_channels=3 patch_size=16 pooling_kernel_size=3 \
               position_embedding_size=10240",
    ignores: &[],
    body: |reading| {
        by_matrix(reading, "patch_embedder.input_proj", 2 * reading.size("position_embedding_size")? * reading.hidden)
    },
    norms: (4, 0),
    qk_norm: Shared(On),
    paths: CLIP_VISION.paths,
    attention: AttentionNames::apart(
        "self_attn.q_proj.linear",
        "self_attn.k_proj.linear",
        "self_attn.v_proj.linear",
        "self_attn.o_proj.linear",
    ),
    mlp: MlpNames::Gated("mlp.gate_proj.linear", "mlp.up_proj.linear", "mlp.down_proj.linear"),
    ..PIXTRAL
};

/// One number for a square, or height and width.
pub fn sides(config: &Config, key: &'static str) -> Result<[u64; 2]> {
    let Some(sides) = config.get(key).and_then(Value::as_array) else {
        return Ok([config.within(key, 1, 1 << 16)?; 2]);
    };
    let sides = sides.iter().map(|side| side.as_u64().filter(|side| (1..=1 << 16).contains(side)));
    let sides = sides.collect::<Option<Vec<_>>>().and_then(|sides| sides.try_into().ok());
    sides.ok_or_else(|| config.invalid(key, "a number of pixels, or two"))
}

/// The rows and columns of patches in an image of this size, else in one of the config's.
fn grid_of(reading: &Reading, size: Option<[u64; 2]>) -> Result<[u64; 2]> {
    let ([height, width], patch) =
        (size.map_or_else(|| sides(reading, "image_size"), Ok)?, sides(reading, "patch_size")?);
    let grid = [height / patch[0], width / patch[1]];
    if !(1..=0xff_ffff).contains(&(grid[0] * grid[1])) {
        let wanted = format!("such that an image of {height} × {width} pixels has from one patch to 16 million");
        return Err(reading.invalid("patch_size", &wanted));
    }
    Ok(grid)
}

pub fn patches(reading: &Reading) -> Result<u64> {
    Ok(grid_of(reading, reading.image_size)?.iter().product())
}

fn extra_tokens(reading: &Reading) -> u64 {
    if let Input::Image(extra) = reading.family.input { extra } else { 0 }
}

/// The patches of an image, and any class token.
pub fn tokens(reading: &Reading) -> Result<u64> {
    Ok(patches(reading)? + extra_tokens(reading))
}

/// The rows of the position table, which is made for the config's size and stretched to any other.
fn positions(reading: &Reading) -> Result<u64> {
    Ok(grid_of(reading, None)?.iter().product::<u64>() + extra_tokens(reading))
}

/// The rows and columns that are left when each group of so many patches becomes one token.
pub fn merged(reading: &Reading, group: [u64; 2]) -> Result<[u64; 2]> {
    let ([rows, columns], patch) = (grid_of(reading, reading.image_size)?, sides(reading, "patch_size")?);
    let [height, width] = reading.image_size.unwrap_or([rows * patch[0], columns * patch[1]]);
    let [tall, wide] = [group[0] * patch[0], group[1] * patch[1]];
    if !height.is_multiple_of(tall) || !width.is_multiple_of(wide) {
        return Err(ModelError::new(format!(
            "a token of this model is {tall} × {wide} pixels, which do not divide {height} × {width}; give --image-size \
             as the processor resizes the images"
        )));
    }
    Ok([rows / group[0], columns / group[1]])
}

fn values_in_a_patch(reading: &Reading) -> Result<u64> {
    let [height, width] = sides(reading, "patch_size")?;
    let frames = reading.get("temporal_patch_size").map_or(Ok(1), |_| reading.within("temporal_patch_size", 1, 64))?;
    Ok(height * width * frames * reading.within("num_channels", 1, 1 << 16)?)
}

/// The patches' convolution with so many further parameters beside it, and the layers.
fn with_parameters(reading: &Reading, parameters: u64) -> Result<Vec<Block>> {
    let mut block = Block::new("patch embedding", Side::Input);
    let weights = u128::from(values_in_a_patch(reading)?) * u128::from(reading.hidden);
    block.convolve(Rate::PerSequence(patches(reading)?), Wire::DATA, weights);
    Ok([vec![block.holding(parameters)], reading.stack()?].concat())
}

/// The same with a position table, and so many `vectors` for tokens, biases and norms.
fn with_positions(reading: &Reading, vectors: u64) -> Result<Vec<Block>> {
    with_parameters(reading, (positions(reading)? + vectors) * reading.hidden)
}

/// The same with a matrix of this name in place of the convolution.
fn by_matrix(reading: &Reading, name: &str, parameters: u64) -> Result<Vec<Block>> {
    let mut block = Block { path: reading.root.clone(), ..Block::new("patch embedding", Side::Input) };
    let matrix = Matrix::new(name, values_in_a_patch(reading)?, reading.hidden, false);
    block.project_at(Rate::PerSequence(patches(reading)?), Wire::DATA, matrix);
    Ok([vec![block.holding(parameters)], reading.stack()?].concat())
}

fn dinov2(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let width = reading.scaled("mlp_ratio", reading.hidden)?;
    if reading.flag("use_swiglu_ffn")? {
        return layers::with_mlp(reading, layer, (2 * width / 3).next_multiple_of(8), MlpNames::LLAMA);
    }
    layers::with_mlp(reading, layer, width, FC)
}

/// A patch sees those of its own square window, and the windows at the far edges may be smaller.
fn in_windows(reading: &Reading, layer: u64) -> Result<Block> {
    let mut block = layers::attention(reading, layer)?;
    if reading.lists_layer("fullatt_block_indexes", layer)? == Some(true) {
        return Ok(block);
    }
    let (patch, merge) = (sides(reading, "patch_size")?[0], reading.size("spatial_merge_size")?);
    let side = reading.within("window_size", patch * merge, 1 << 16)? / patch / merge * merge;
    let squares = |patches: u64| patches / side * side * side + (patches % side).pow(2);
    let pairs = grid_of(reading, reading.image_size)?.map(squares).iter().product();
    for product in block.products.iter_mut().filter(|product| product.category == Category::Attention) {
        product.rate = Rate::PerSequence(pairs);
    }
    Ok(block.labelled(format!("attention, windows of {side} × {side}")))
}

/// One learned query attends to all patches, and its result goes through an MLP.
fn siglip(reading: &Reading) -> Result<Vec<Block>> {
    let (hidden, mut blocks) = (reading.hidden, with_positions(reading, 3)?);
    if !reading.flag("vision_use_head")? {
        return Ok(blocks);
    }
    let (once, each) = (Rate::Sequences, Rate::Tokens(Side::Input));
    let mut block = Block { path: format!("{}head.", reading.root), ..Block::new(POOLING, Side::Input) };
    let bare = |name, outputs| Matrix { role: Role::Parameter(&[]), ..Matrix::new(name, hidden, outputs, true) };
    let query = block.project_at(once, Wire::WEIGHT, bare("attention.in_proj_weight", hidden));
    let kv = block.project(Wire::INPUT, bare("attention.in_proj_weight", 2 * hidden));
    let mixed = attend(&mut block, each, [query, kv, kv], hidden, hidden);
    let pooled = block.project_at(once, mixed, bare("attention.out_proj", hidden));
    let width = reading.size("intermediate_size")?;
    let inner = block.project_at(once, pooled, Matrix::new("mlp.fc1", hidden, width, true));
    block.project_at(once, inner, Matrix::new("mlp.fc2", width, hidden, true));
    blocks.push(block.holding(3 * hidden));
    Ok(blocks)
}

fn siglip_text(reading: &Reading) -> Result<Vec<Block>> {
    let matrix = Matrix::new("head", reading.hidden, reading.size_or("projection_size", reading.hidden)?, true);
    let mut head = Block { path: reading.root.clone(), ..Block::new("head", Side::Input) };
    head.project_at(Rate::Sequences, Wire::INPUT, matrix);
    Ok([(Family::DECODER.body)(reading)?, vec![head]].concat())
}
