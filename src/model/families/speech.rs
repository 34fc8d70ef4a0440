//! Models of speech. Their tokens are the frames that the convolutions hand to the first layer.

use super::encoders::{BERT, CLASSIFY};
use super::family::{Family, Input, Paths, Reading, families};
use super::heads::Width::{self, Hidden, Labels, Vocabulary};
use super::heads::{Head, NO_HEAD, SEQUENCE, Step, head, step, to_vocabulary};
use super::masks;
use super::seq2seq::{BART, decoder_layers, encoder_layers};
use crate::model::blocks::{AttentionNames, MlpNames};
use crate::model::error::Result;
use crate::model::graph::{Block, Category, Matrix, Wire};
use crate::model::rate::{Rate, Side};

const PER_FRAME: Rate = Rate::Tokens(Side::Input);
const PROJECTED: Width = Width::Key("classifier_proj_size");
const CLASSIFIER: &[Step] = &[step("projector", Hidden, PROJECTED), CLASSIFY.between(PROJECTED, Labels).pooled()];
const TRANSCRIBER: &[Step] = &[to_vocabulary("proj_out")];

families! {
    WHISPER = "whisper" like BART {
        defaults: "num_mel_bins=80 max_source_positions=1500 max_target_positions=448 classifier_proj_size=256",
        input: Input::Spectrogram, body: whisper,
        heads: &[
            head(&["ForConditionalGeneration"], TRANSCRIBER),
            Head { decoder_only: true, ..head(&["ForCausalLM"], TRANSCRIBER) },
            Head { encoder_only: true, ..head(&["ForAudioClassification"], CLASSIFIER) }, NO_HEAD,
        ],
    }
    WAV2VEC2 = "wav2vec2" like BERT {
        defaults: "conv_dim=[512,512,512,512,512,512,512] conv_kernel=[10,3,3,3,3,2,2] conv_stride=[5,2,2,2,2,2,2] \
                   num_conv_pos_embeddings=128 num_conv_pos_embedding_groups=16 classifier_proj_size=256",
        refuses: &["add_adapter", "adapter_attn_dim"], input: Input::Waveform, body: wav2vec2,
        mask: masks::bidirectional, paths: Paths { root: "wav2vec2", embedding: "", layers: "encoder.layers" },
        attention: AttentionNames::apart(
            "attention.q_proj", "attention.k_proj", "attention.v_proj", "attention.out_proj",
        ),
        mlp: MlpNames::Plain("feed_forward.intermediate_dense", "feed_forward.output_dense"),
        heads: &[head(&["ForCTC"], &[step("lm_head", Hidden, Vocabulary)]), head(SEQUENCE, CLASSIFIER), NO_HEAD],
    }
    HUBERT = "hubert" like WAV2VEC2 { paths: Paths { root: "hubert", ..WAV2VEC2.paths } }
}

/// The second convolution halves the frames of the spectrogram.
fn whisper(reading: &Reading) -> Result<Vec<Block>> {
    let hidden = reading.hidden;
    let mut blocks = Vec::new();
    if !reading.head.decoder_only {
        let (mut block, frames) = (Block::new("convolutions", Side::Input), reading.size("max_source_positions")?);
        let bins = reading.size("num_mel_bins")?;
        let first = block.convolve(Rate::PerSequence(2 * frames), Wire::DATA, (3 * bins * hidden).into());
        block.convolve(Rate::PerSequence(frames), first, (3 * hidden * hidden).into());
        blocks.push(block.holding((frames + 4) * hidden));
        blocks.extend(encoder_layers(reading)?);
    }
    if !reading.head.encoder_only {
        let table = Matrix::embedding("decoder.embed_tokens", reading.length("vocab_size")?, hidden);
        let side = if reading.head.decoder_only { Side::Input } else { Side::Decoder };
        let embedding = Block { path: reading.root.clone(), ..Block::of("decoder embedding", side, table) };
        blocks.push(embedding.holding((reading.size("max_target_positions")? + 2) * hidden));
        blocks.extend(decoder_layers(reading)?);
    }
    let matrices = blocks.iter_mut().flat_map(|block| &mut block.products).filter_map(|it| it.matrix.as_mut());
    matrices.filter(|matrix| matrix.name.ends_with("k_proj")).for_each(|keys| keys.bias = false);
    Ok(blocks)
}

fn wav2vec2(reading: &Reading) -> Result<Vec<Block>> {
    let (hidden, (features, channels)) = (reading.hidden, feature_encoder(reading)?);
    let projection = reading.outer("projection", Matrix::new("feature_projection.projection", channels, hidden, true));
    let kernel = reading.size("num_conv_pos_embeddings")?;
    let group = hidden / reading.divisor("num_conv_pos_embedding_groups", hidden, 1)?;
    let mut positions = Block::new("position convolution", Side::Input);
    // A kernel of even length makes one frame too many, which is dropped.
    let weights = u128::from(hidden * group) * u128::from(kernel);
    along(&mut positions, Wire::INPUT, weights, [1, u64::from(kernel.is_multiple_of(2))]);
    let before = vec![features, projection.holding(2 * channels), positions.holding(4 * hidden + kernel)];
    Ok([before, reading.stack()?].concat())
}

/// The convolutions over the shortest waveform that gives the sequence's frames, and the channels that they end with.
fn feature_encoder(reading: &Reading) -> Result<(Block, u64)> {
    let (channels, kernels, strides) =
        (reading.sizes("conv_dim")?, reading.sizes("conv_kernel")?, reading.sizes("conv_stride")?);
    let fits =
        |sizes: &[u64]| sizes.len() == channels.len() && sizes.len() <= 8 && sizes.iter().all(|size| *size <= 32);
    if !fits(&kernels) {
        return Err(reading.invalid("conv_kernel", "at most 8 numbers up to 32, one for each of `conv_dim`"));
    }
    if !fits(&strides) || strides.iter().zip(&kernels).any(|(stride, kernel)| stride > kernel) {
        return Err(reading.invalid("conv_stride", "a number for each of `conv_kernel`, and no larger than it"));
    }
    let norm = reading.text("feat_extract_norm")? == Some("layer");
    let (mut block, mut wire, mut inputs) = (Block::new("feature encoder", Side::Input), Wire::DATA, 1);
    for (layer, (&outputs, &kernel)) in channels.iter().zip(&kernels).enumerate() {
        let later = strides.iter().zip(&kernels).skip(layer + 1).rev();
        let length =
            later.fold([1, 0], |[each, more], (stride, kernel)| [each * stride, more * stride + kernel - stride]);
        wire = along(&mut block, wire, u128::from(inputs * outputs * kernel), length);
        block = block.holding(outputs * (2 * u64::from(norm || layer == 0) + u64::from(reading.flag("conv_bias")?)));
        inputs = outputs;
    }
    Ok((block, inputs))
}

/// A convolution that runs `each` times for each frame, and `more` times besides.
fn along(block: &mut Block, from: Wire, weights: u128, [each, more]: [u64; 2]) -> Wire {
    block.multiply(Category::Other, PER_FRAME, 2 * weights * u128::from(each), [from, Wire::WEIGHT]);
    block.convolve(Rate::PerSequence(more), from, weights)
}
