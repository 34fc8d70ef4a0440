//! Encoder-decoders.

use super::family::Switch::On;
use super::family::{Family, Paths, Reading, families};
use super::gpt::{BIOGPT, OUT_PROJ};
use super::heads::{Head, NO_HEAD, TAGGER, Width, head, to_vocabulary};
use super::layers;
use crate::model::blocks::{Attention, AttentionNames, Keys, MlpNames};
use crate::model::error::Result;
use crate::model::graph::{Block, Matrix};
use crate::model::rate::{Mask, Side};

const GENERATOR: Head = head(&["ForConditionalGeneration", "WithLMHeadModel"], &[to_vocabulary("lm_head")]);
const DECODER_ALONE: Head = Head { decoder_only: true, ..head(&["ForCausalLM"], GENERATOR.steps) };

families! {
    T5 = "t5" like Family::DECODER {
        spellings: &[
            ("hidden_size", "d_model"), ("num_hidden_layers", "num_layers"), ("num_attention_heads", "num_heads"),
            ("head_dim", "d_kv"), ("intermediate_size", "d_ff"),
        ],
        defaults: "head_dim=64 relative_attention_num_buckets=32", ignores: &["num_key_value_heads"],
        body: |reading| t5(reading, 1), tied: true,
        paths: Paths { root: "", embedding: "shared", layers: "encoder.block" },
        attention: AttentionNames::apart(
            "layer.0.SelfAttention.q", "layer.0.SelfAttention.k", "layer.0.SelfAttention.v", "layer.0.SelfAttention.o",
        ),
        heads: &[
            GENERATOR, NO_HEAD, Head { encoder_only: true, ..TAGGER },
            Head { encoder_only: true, ..head(&["T5EncoderModel"], &[]) },
        ],
    }
    MT5 = "mt5" like T5 { defaults: "head_dim=64 relative_attention_num_buckets=32 feed_forward_proj=gated-gelu" }
    UMT5 = "umt5" like MT5 { body: |reading| t5(reading, u64::MAX) }
    BART = "bart" like BIOGPT {
        spellings: &[
            ("hidden_size", "d_model"), ("num_hidden_layers", "encoder_layers"),
            ("num_attention_heads", "encoder_attention_heads"), ("intermediate_size", "encoder_ffn_dim"),
        ],
        body: bart, norm_bias: On, heads: &[GENERATOR, DECODER_ALONE, NO_HEAD],
        paths: Paths { root: "model", embedding: "shared", layers: "encoder.layers" },
    }
    PLBART = "plbart" like BART {}
    MBART = "mbart" like BART { norms: (2, 2) }
    MVP = "mvp" like BART { refuses: &["per_layer_config", "use_prompt"] }
    PEGASUS = "pegasus" like BART { position_table: Some(0) }
    BLENDERBOT = "blenderbot" like PEGASUS { defaults: "max_position_embeddings=128" }
    BLENDERBOT_SMALL = "blenderbot-small" like PEGASUS { defaults: "max_position_embeddings=512" }
    MARIAN = "marian" like PEGASUS {
        defaults: "max_position_embeddings=1024 share_encoder_decoder_embeddings=true", norms: (2, 0), body: marian,
        heads: &[
            head(&["MTModel"], &[to_vocabulary("lm_head").between(Width::Hidden, Width::Of(target_vocabulary))]),
            DECODER_ALONE, NO_HEAD,
        ],
    }
}

/// The first `biased_layers` of each stack have a table of relative positions.
fn t5(reading: &Reading, biased_layers: u64) -> Result<Vec<Block>> {
    let table = reading.size("relative_attention_num_buckets")? * reading.size("num_attention_heads")?;
    let tables = |depth: u64| table * depth.min(biased_layers);
    let mut blocks = vec![reading.embedding(reading.hidden)?.holding(tables(reading.depth))];
    blocks.extend(reading.stack_of("encoder.block", reading.depth, t5_encoder)?);
    if !reading.head.encoder_only {
        let stated = reading.get("num_decoder_layers").map(|_| reading.layers("num_decoder_layers"));
        let depth = stated.transpose()?.unwrap_or(reading.depth);
        blocks.push(decoder_embedding(reading)?.holding(tables(depth) + reading.hidden));
        blocks.extend(decoder(reading.stack_of("decoder.block", depth, t5_decoder)?));
    }
    Ok(blocks)
}

fn t5_encoder(reading: &Reading, _: u64) -> Result<Vec<Block>> {
    let attention = layers::attention_over(reading, Keys::Own(Mask::Full))?;
    Ok(vec![attention.block(Side::Input), t5_mlp(reading, Side::Input, "layer.1")?])
}

fn t5_decoder(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let own = layers::self_attention(reading, layer)?;
    let names = AttentionNames::apart(
        "layer.1.EncDecAttention.q",
        "layer.1.EncDecAttention.k",
        "layer.1.EncDecAttention.v",
        "layer.1.EncDecAttention.o",
    );
    let cross = Attention { keys: Keys::Encoder, names, ..own }.block(Side::Decoder).holding(reading.hidden);
    Ok(vec![own.block(Side::Decoder), cross, t5_mlp(reading, Side::Decoder, "layer.2")?])
}

fn t5_mlp(reading: &Reading, side: Side, place: &str) -> Result<Block> {
    let by_activation = reading.text("feed_forward_proj")?.is_some_and(|kind| kind.starts_with("gated-"));
    let gated = reading.flag_or("is_gated_act", by_activation)?;
    let names = if gated { MlpNames::Gated("wi_0", "wi_1", "wo") } else { MlpNames::Plain("wi", "wo") };
    let mut block = layers::mlp(reading, reading.size("intermediate_size")?, names)?.block(side);
    for matrix in block.products.iter_mut().filter_map(|product| product.matrix.as_mut()) {
        matrix.name = format!("{place}.DenseReluDense.{}", matrix.name);
    }
    Ok(block)
}

fn bart(reading: &Reading) -> Result<Vec<Block>> {
    // Untied, each side has a token table of its own beside the shared one.
    let untied = if reading.tied { 0 } else { 2 * reading.length("vocab_size")? * reading.hidden };
    bart_with(reading, untied)
}

fn marian(reading: &Reading) -> Result<Vec<Block>> {
    if reading.flag("share_encoder_decoder_embeddings")? {
        return bart(reading);
    }
    bart_with(reading, target_vocabulary(reading)? * reading.hidden)
}

fn target_vocabulary(reading: &Reading) -> Result<u64> {
    let is_own = !reading.flag("share_encoder_decoder_embeddings")? && reading.is_on("decoder_vocab_size");
    reading.length(if is_own { "decoder_vocab_size" } else { "vocab_size" })
}

/// `tables` are the parameters of token tables beyond the first.
fn bart_with(reading: &Reading, tables: u64) -> Result<Vec<Block>> {
    let embedding = reading.embedding(reading.hidden)?;
    if reading.head.decoder_only {
        return Ok([vec![embedding], decoder_layers(reading)?].concat());
    }
    let own_tables = decoder_embedding(reading)?.holding(embedding.other_parameters).holding(tables);
    Ok([vec![embedding], encoder_layers(reading)?, vec![own_tables], decoder_layers(reading)?].concat())
}

pub fn encoder_layers(reading: &Reading) -> Result<Vec<Block>> {
    reading.stack_of("encoder.layers", reading.depth, |reading, _| {
        let attention = layers::attention_over(reading, Keys::Own(Mask::Full))?;
        Ok(vec![attention.block(Side::Input), layers::dense_mlp(reading)?.block(Side::Input)])
    })
}

pub fn decoder_layers(reading: &Reading) -> Result<Vec<Block>> {
    let layers = reading.stack_of("decoder.layers", reading.layers("decoder_layers")?, bart_decoder)?;
    Ok(if reading.head.decoder_only { layers } else { decoder(layers).collect() })
}

/// The decoder may have other heads than the encoder, but together they are as wide, which is all that counts.
fn bart_decoder(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let own = Attention { names: OUT_PROJ, ..layers::self_attention(reading, layer)? };
    let names = AttentionNames::apart(
        "encoder_attn.q_proj",
        "encoder_attn.k_proj",
        "encoder_attn.v_proj",
        "encoder_attn.out_proj",
    );
    let cross =
        Attention { keys: Keys::Encoder, names, ..own }.block(Side::Decoder).holding(reading.norm(reading.hidden)?);
    let mlp = layers::mlp(reading, reading.size("decoder_ffn_dim")?, reading.family.mlp)?;
    if reading.head.decoder_only {
        // Its cross-attention is there, and idle.
        return Ok(vec![own.block(Side::Input).holding(cross.parameters().total), mlp.block(Side::Input)]);
    }
    Ok(vec![own.block(Side::Decoder), cross, mlp.block(Side::Decoder)])
}

fn decoder_embedding(reading: &Reading) -> Result<Block> {
    let table = Matrix::embedding("decoder.embed_tokens", reading.length("vocab_size")?, reading.hidden);
    Ok(Block {
        path: reading.root.clone(),
        ..Block::of("decoder embedding", Side::Decoder, Matrix { tied: true, ..table })
    })
}

fn decoder(layers: Vec<Block>) -> impl Iterator<Item = Block> {
    layers.into_iter().map(|block| Block { label: format!("decoder {}", block.label), ..block })
}
