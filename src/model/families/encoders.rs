//! Bidirectional encoders of text, proteins and images.

use super::dense::LLAMA;
use super::family::QkNorm::EachHead;
use super::family::Switch::{Key, Off, On};
use super::family::{Family, Paths, Reading, families};
use super::gpt::{GPT2, MULTI_HEAD};
use super::heads::Width::{self, Fixed, Hidden, Labels};
use super::heads::{ANSWER, BARE, Head, MASKED, NO_HEAD, SEQUENCE, SPANS, Step, TAGGER, TOKEN};
use super::heads::{head, step, to_vocabulary, transform};
use super::masks;
use crate::model::blocks::{AttentionNames, MlpNames};
use crate::model::config::Config;
use crate::model::error::Result;
use crate::model::graph::{Block, Category, Matrix, Wire};
use crate::model::rate::{Rate, Side};
use serde_json::Value;

const POOLER: Head = head(BARE, &[step("pooler.dense", Hidden, Hidden).pooled()]);
const BERT_POOLER: Step = step("bert.pooler.dense", Hidden, Hidden).pooled();
const BERT_TRANSFORM: Step = transform("cls.predictions.transform.dense");
const BERT_DECODER: Step = to_vocabulary("cls.predictions.decoder");
const CLASSIFY: Step = step("classifier", Hidden, Labels);
const TWO_LAYER_CLASSIFIER: Head = head(
    SEQUENCE,
    &[step("classifier.dense", Hidden, Hidden).pooled(), step("classifier.out_proj", Hidden, Labels).pooled()],
);
const MODERN_TRANSFORM: Step = transform("head.dense").bias(Key("classifier_bias"));

families! {
    BERT = "bert" like GPT2 {
        spellings: &[], defaults: "max_position_embeddings=512 type_vocab_size=2", check: absolute_or_rotary,
        mask: masks::bert, expansion: None, head_bias: On,
        paths: Paths { root: "bert", embedding: "embeddings.word_embeddings", layers: "encoder.layer" },
        attention: AttentionNames::apart(
            "attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense",
        ),
        mlp: MlpNames::Plain("intermediate.dense", "output.dense"),
        heads: &[
            head(MASKED, &[BERT_TRANSFORM, BERT_DECODER]),
            head(
                &["ForPreTraining"],
                &[BERT_TRANSFORM, BERT_DECODER, BERT_POOLER, step("cls.seq_relationship", Hidden, Fixed(2)).pooled()],
            ),
            head(SEQUENCE, &[BERT_POOLER, CLASSIFY.pooled()]), TAGGER, SPANS, POOLER,
        ],
    }
    ROBERTA = "roberta" like BERT {
        paths: Paths { root: "roberta", ..BERT.paths },
        heads: &[
            head(MASKED, &[transform("lm_head.dense"), to_vocabulary("lm_head.decoder")]),
            TWO_LAYER_CLASSIFIER, TAGGER, SPANS, POOLER,
        ],
    }
    XLM_ROBERTA = "xlm-roberta" like ROBERTA {}
    CAMEMBERT = "camembert" like ROBERTA {}
    ELECTRA = "electra" like BERT {
        defaults: "max_position_embeddings=512 type_vocab_size=2 embedding_size=128", body: electra,
        paths: Paths { root: "electra", ..BERT.paths },
        heads: &[
            head(&["ForPreTraining"], &[
                step("discriminator_predictions.dense", Hidden, Hidden),
                step("discriminator_predictions.dense_prediction", Hidden, Fixed(1)),
            ]),
            head(MASKED, &[transform("generator_predictions.dense"), to_vocabulary("generator_lm_head")]),
            TWO_LAYER_CLASSIFIER, TAGGER, SPANS, NO_HEAD,
        ],
    }
    DISTILBERT = "distilbert" like BERT {
        spellings: &[
            ("hidden_size", "dim"), ("num_hidden_layers", "n_layers"), ("num_attention_heads", "n_heads"),
            ("intermediate_size", "hidden_dim"),
        ],
        defaults: "max_position_embeddings=512", mask: masks::bidirectional,
        paths: Paths { root: "distilbert", layers: "transformer.layer", ..BERT.paths },
        attention: AttentionNames::apart("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
        mlp: MlpNames::Plain("ffn.lin1", "ffn.lin2"),
        heads: &[
            head(MASKED, &[transform("vocab_transform"), to_vocabulary("vocab_projector")]),
            head(SEQUENCE, &[step("pre_classifier", Hidden, Hidden).pooled(), CLASSIFY.pooled()]),
            TAGGER, SPANS, NO_HEAD,
        ],
    }
    MODERNBERT = "modernbert" like LLAMA {
        defaults: "local_attention=128 global_attn_every_n_layers=3 decoder_bias=true", ignores: MULTI_HEAD,
        refuses: &["per_layer_config", "sparse_prediction"], mask: masks::modernbert, tied: true,
        norm_bias: Key("norm_bias"), head_bias: Key("decoder_bias"),
        paths: Paths { embedding: "embeddings.tok_embeddings", ..LLAMA.paths },
        attention: AttentionNames::fused("attn.Wqkv", "attn.Wo"), mlp: MlpNames::Fused("mlp.Wi", "mlp.Wo"),
        heads: &[
            head(MASKED, &[MODERN_TRANSFORM, to_vocabulary("decoder")]),
            head(SEQUENCE, &[MODERN_TRANSFORM.pooled(), CLASSIFY.pooled()]),
            head(TOKEN, &[MODERN_TRANSFORM, CLASSIFY]), head(ANSWER, &[MODERN_TRANSFORM, CLASSIFY]), NO_HEAD,
        ],
    }
    EUROBERT = "eurobert" like LLAMA {
        mask: masks::bidirectional, head_bias: Key("mlp_bias"),
        heads: &[head(MASKED, &[to_vocabulary("lm_head")]), TAGGER, NO_HEAD],
    }

    ESM = "esm" like ROBERTA {
        defaults: "max_position_embeddings=1026 position_embedding_type=absolute", body: esm, position_table: None,
        refuses: &["per_layer_config", "add_cross_attention", "is_folding_model"], check: plain_esm,
        paths: Paths { root: "esm", ..BERT.paths },
    }
    /// BioNeMo's two have no class in transformers. They have the matrices of ESM-2, and its names stand in for theirs.
    NV_ESM = "nv_esm" like ESM { defaults: "", check: ungated }
    CODONFM = "codonfm" like NV_ESM {}
    ESMC = "esmc" like LLAMA {
        mask: masks::bidirectional, head_bias: On, qk_norm: EachHead(On), norm_bias: On,
        paths: Paths { root: "esmc", ..LLAMA.paths }, ignores: &["tie_word_embeddings"],
        heads: &[
            head(MASKED, &[transform("lm_head.dense"), to_vocabulary("lm_head.decoder")]),
            TWO_LAYER_CLASSIFIER, head(TOKEN, &[step("score", Hidden, Labels)]), NO_HEAD,
        ],
    }

    VIT = "vit" like BERT {
        defaults: "num_channels=3 qkv_bias=true", ignores: &["num_key_value_heads"], body: vit,
        mask: masks::bidirectional, qkv_bias: Key("qkv_bias"), head_bias: Off,
        paths: Paths { root: "vit", ..LLAMA.paths }, mlp: MlpNames::Plain("mlp.fc1", "mlp.fc2"),
        attention: AttentionNames::apart(
            "attention.q_proj", "attention.k_proj", "attention.v_proj", "attention.o_proj",
        ),
        heads: &[
            head(&["ForImageClassification"], &[CLASSIFY.pooled()]),
            head(BARE, &[step("pooler.dense", Hidden, Width::Key("pooler_output_size")).pooled()]),
        ],
    }
}

/// Older releases of transformers add products of their own for relative positions.
fn absolute_or_rotary(config: &Config) -> Result<()> {
    match config.text("position_embedding_type")? {
        None | Some("absolute" | "rotary") => Ok(()),
        Some(_) => Err(config.unsupported("position_embedding_type")),
    }
}

/// Nucleotide Transformer v2 calls itself ESM but brings its own code, with a gated MLP. Only it has this key.
fn plain_esm(config: &Config) -> Result<()> {
    if config.get("add_bias_fnn").is_some() {
        return Err(config.unsupported("add_bias_fnn"));
    }
    absolute_or_rotary(config)
}

/// Transformer Engine gates its MLP when the activation's name ends in `glu`.
fn ungated(config: &Config) -> Result<()> {
    for key in ["encoder_activation", "hidden_act"] {
        if config.text(key)?.is_some_and(|name| name.ends_with("glu")) {
            return Err(config.unsupported(key));
        }
    }
    absolute_or_rotary(config)
}

fn electra(reading: &Reading) -> Result<Vec<Block>> {
    let (hidden, narrow) = (reading.hidden, reading.size("embedding_size")?);
    let mut blocks = vec![reading.embedding(narrow)?];
    if narrow != hidden {
        blocks.push(reading.outer("projection", Matrix::new("embeddings_project", narrow, hidden, true)));
    }
    Ok([blocks, reading.stack()?].concat())
}

fn esm(reading: &Reading) -> Result<Vec<Block>> {
    let learned = reading.text("position_embedding_type")? == Some("absolute");
    let positions = if learned { reading.length("max_position_embeddings")? } else { 0 };
    let norm = 2 * u64::from(reading.flag("emb_layer_norm_before")?);
    let embedding = reading.embedding(reading.hidden)?.holding((positions + norm) * reading.hidden);
    Ok([vec![embedding], reading.stack()?].concat())
}

fn vit(reading: &Reading) -> Result<Vec<Block>> {
    let [height, width] = sides(reading, "patch_size")?;
    let weights = u128::from(reading.size("num_channels")? * reading.hidden) * u128::from(height * width);
    let tokens = image_tokens(reading)?;
    let mut patches = Block::new("patch embedding", Side::Input);
    patches.multiply(
        Category::Other,
        Rate::Sequences,
        2 * weights * u128::from(tokens - 1),
        [Wire::DATA, Wire::WEIGHT],
    );
    // Positions, the class token, the bias, and the last norm.
    let vectors = (tokens + 4) * reading.hidden;
    Ok([vec![patches.holding(weights).holding(vectors)], reading.stack()?].concat())
}

/// The patches of an image, and the class token.
pub fn image_tokens(config: &Config) -> Result<u64> {
    let (image, patch) = (sides(config, "image_size")?, sides(config, "patch_size")?);
    match (image[0] / patch[0]) * (image[1] / patch[1]) {
        patches @ 1..=0xff_ffff => Ok(patches + 1),
        _ => Err(config.invalid("patch_size", "such that an image has from one patch to 16 million")),
    }
}

/// One number for a square, or height and width.
fn sides(config: &Config, key: &'static str) -> Result<[u64; 2]> {
    let Some(sides) = config.get(key).and_then(Value::as_array) else {
        return Ok([config.within(key, 1, 1 << 16)?; 2]);
    };
    let sides = sides.iter().map(|side| side.as_u64().filter(|side| (1..=1 << 16).contains(side)));
    let sides = sides.collect::<Option<Vec<_>>>().and_then(|sides| sides.try_into().ok());
    sides.ok_or_else(|| config.invalid(key, "a number of pixels, or two"))
}
