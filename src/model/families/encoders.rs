//! Bidirectional encoders of text and proteins.

use super::dense::LLAMA;
use super::family::QkNorm::EachHead;
use super::family::Switch::{Key, On};
use super::family::{Family, Paths, Reading, families};
use super::gpt::{GPT2, MULTI_HEAD};
use super::heads::Width::{Fixed, Hidden, Labels};
use super::heads::{ANSWER, BARE, CAUSAL, Head, MASKED, NO_HEAD, SEQUENCE, SPANS, Step, TAGGER, TOKEN};
use super::heads::{head, step, to_vocabulary, transform};
use super::masks;
use crate::model::blocks::{AttentionNames, MlpNames};
use crate::model::config::Config;
use crate::model::error::Result;
use crate::model::graph::{Block, Matrix};

const POOLER: Head = head(BARE, &[step("pooler.dense", Hidden, Hidden).pooled()]);
const BERT_POOLER: Step = step("bert.pooler.dense", Hidden, Hidden).pooled();
pub const BERT_TRANSFORM: Step = transform("cls.predictions.transform.dense");
pub const BERT_DECODER: Step = to_vocabulary("cls.predictions.decoder");
pub const CLASSIFY: Step = step("classifier", Hidden, Labels);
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
    DATA2VEC = "data2vec-text" like ROBERTA { paths: Paths { root: "data2vec_text", ..BERT.paths } }
    XLM_ROBERTA_XL = "xlm-roberta-xl" like ROBERTA { defaults: "max_position_embeddings=514 type_vocab_size=1" }
    PRE_NORM = "roberta-prelayernorm" like ROBERTA {
        norms: (2, 2), paths: Paths { root: "roberta_prelayernorm", ..BERT.paths },
    }
    MEGATRON_BERT = "megatron-bert" like BERT {}
    ERNIE = "ernie" like BERT { body: ernie, paths: Paths { root: "ernie", ..BERT.paths } }
    MPNET = "mpnet" like ROBERTA {
        defaults: "max_position_embeddings=512", body: mpnet, mask: masks::bidirectional,
        paths: Paths { root: "mpnet", ..BERT.paths },
        attention: AttentionNames::apart(
            "attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o",
        ),
    }
    ROFORMER = "roformer" like BERT {
        defaults: "max_position_embeddings=1536 type_vocab_size=2", body: roformer, position_table: None,
        paths: Paths { root: "roformer", ..BERT.paths },
        heads: &[head(MASKED, &[BERT_TRANSFORM, BERT_DECODER]), TWO_LAYER_CLASSIFIER, TAGGER, SPANS, NO_HEAD],
    }
    REMBERT = "rembert" like BERT {
        spellings: &[("embedding_size", "output_embedding_size")], body: rembert, tied: false,
        defaults: "max_position_embeddings=512 type_vocab_size=2 input_embedding_size=256 embedding_size=1664",
        ignores: &["head_dim", "num_key_value_heads", "tie_word_embeddings"],
        paths: Paths { root: "rembert", ..BERT.paths },
        heads: &[
            head(MASKED, &[transform("cls.predictions.dense"), BERT_DECODER]),
            head(SEQUENCE, &[step("rembert.pooler.dense", Hidden, Hidden).pooled(), CLASSIFY.pooled()]),
            TAGGER, SPANS, POOLER,
        ],
    }
    ELECTRA = "electra" like BERT {
        defaults: "max_position_embeddings=512 type_vocab_size=2 embedding_size=128",
        body: |reading| reading.widened(reading.size("embedding_size")?, "embeddings_project", true),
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
    MODERNBERT_DECODER = "modernbert-decoder" like MODERNBERT {
        mask: masks::modernbert_decoder,
        attention: AttentionNames::apart("attn.q_proj", "attn.k_proj", "attn.v_proj", "attn.Wo"),
        heads: &[
            head(CAUSAL, &[transform("lm_head.dense").bias(Key("classifier_bias")), to_vocabulary("decoder")]),
            head(SEQUENCE, &[MODERN_TRANSFORM, CLASSIFY.bias(Key("classifier_bias"))]), NO_HEAD,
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

fn rembert(reading: &Reading) -> Result<Vec<Block>> {
    let narrow = reading.size("input_embedding_size")?;
    let widen = Matrix::new("encoder.embedding_hidden_mapping_in", narrow, reading.hidden, true);
    Ok([vec![reading.embedding(narrow)?, reading.outer("projection", widen)], reading.stack()?].concat())
}

/// The token table, with so many further parameters beside it, and the layers.
fn with_table(reading: &Reading, parameters: u64) -> Result<Vec<Block>> {
    Ok([vec![reading.embedding(reading.hidden)?.holding(parameters)], reading.stack()?].concat())
}

fn ernie(reading: &Reading) -> Result<Vec<Block>> {
    let tasks = if reading.flag("use_task_id")? { reading.size_or("task_type_vocab_size", 3)? } else { 0 };
    with_table(reading, tasks * reading.hidden)
}

fn mpnet(reading: &Reading) -> Result<Vec<Block>> {
    with_table(reading, reading.size_or("relative_attention_num_buckets", 32)? * reading.size("num_attention_heads")?)
}

/// Its table of rotary angles is stored as a parameter.
fn roformer(reading: &Reading) -> Result<Vec<Block>> {
    let mut blocks = reading.widened(reading.size_or("embedding_size", reading.hidden)?, "embeddings_project", true)?;
    let head_dim = reading.hidden / reading.size("num_attention_heads")?;
    blocks[0].other_parameters += u128::from(reading.length("max_position_embeddings")? * head_dim);
    Ok(blocks)
}

fn esm(reading: &Reading) -> Result<Vec<Block>> {
    let learned = reading.text("position_embedding_type")? == Some("absolute");
    let positions = if learned { reading.length("max_position_embeddings")? } else { 0 };
    let norm = 2 * u64::from(reading.flag("emb_layer_norm_before")?);
    with_table(reading, (positions + norm) * reading.hidden)
}
