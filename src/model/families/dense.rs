//! Dense decoders of the Llama kind.

use super::family::QkNorm::{EachHead, Shared};
use super::family::Switch::{Key, Off, On};
use super::family::{Family, Paths, Reading, Switch, families};
use super::heads::{CAUSAL, NO_HEAD, SCORE, Step, Width, head, to_vocabulary};
use super::{layers, masks};
use crate::model::blocks::{AttentionNames, MlpNames};
use crate::model::error::Result;
use crate::model::graph::Block;

pub const BIAS: Switch = Key("attention_bias");
const FUSED: MlpNames = MlpNames::Fused("mlp.gate_up_proj", "mlp.down_proj");
const UNGATED: MlpNames = MlpNames::Plain("mlp.up_proj", "mlp.down_proj");
/// An output layer that leaves out the tokens of images and audio.
const PRUNED: Step = to_vocabulary("lm_head").between(
    Width::Hidden,
    Width::Of(|reading| reading.optional_length("output_vocab_size")?.map_or_else(|| reading.length("vocab_size"), Ok)),
);

families! {
    LLAMA = "llama" like Family::DECODER { qkv_bias: BIAS, out_bias: BIAS, mlp_bias: Key("mlp_bias") }
    GRANITE = "granite" like LLAMA {}
    HELIUM = "helium" like LLAMA { out_bias: Off, defaults: "num_key_value_heads=20 head_dim=128" }
    ARCEE = "arcee" like LLAMA { mlp: UNGATED }
    NEMOTRON = "nemotron" like ARCEE { norm_bias: On }
    APERTUS = "apertus" like ARCEE { mlp_bias: Off, qk_norm: Shared(On) }
    BITNET = "bitnet" like LLAMA { mlp_bias: Off, norms: (3, 1), defaults: "num_key_value_heads=5" }
    HUNYUAN = "hunyuan_v1_dense" like LLAMA { mlp_bias: Off, qk_norm: Shared(On), bare_class: Some("DenseV1Model") }
    SEED_OSS = "seed_oss" like LLAMA {
        out_bias: Key("attention_out_bias"),
        defaults: "num_key_value_heads=8 head_dim=128 attention_bias=true",
    }
    SMOLLM3 = "smollm3" like LLAMA {
        mask: masks::smollm3, tied: true,
        defaults: "num_key_value_heads=4 no_rope_layer_interval=4",
    }
    ERNIE = "ernie4_5" like LLAMA {
        qkv_bias: Key("use_bias"), out_bias: Key("use_bias"), mlp_bias: Key("use_bias"), tied: true,
        defaults: "num_key_value_heads=2 head_dim=128",
    }
    STARCODER2 = "starcoder2" like ERNIE {
        mask: masks::windows, ignores: &["layer_types"], norm_bias: On, mlp: MlpNames::Plain("mlp.c_fc", "mlp.c_proj"),
        defaults: "num_key_value_heads=2 use_bias=true",
    }
    EXAONE = "exaone" like LLAMA { spellings: &[("num_hidden_layers", "num_layers")], defaults: "num_key_value_heads=8" }
    IQUEST = "iquestcoder" like LLAMA { defaults: "num_key_value_heads=8 head_dim=128" }
    HYPERCLOVAX = "hyperclovax" like LLAMA { layer: hyperclovax, defaults: "use_post_norm=true" }
    JAIS2 = "jais2" like NEMOTRON { defaults: "attention_bias=true mlp_bias=true" }
    NANOCHAT = "nanochat" like LLAMA { mlp_bias: Off, norm_scale: Off, mlp: PHI.mlp }
    APERTUS_1_5 = "apertus1p5_text" like APERTUS { heads: &[head(CAUSAL, &[PRUNED]), NO_HEAD] }
    CWM = "cwm" like LLAMA {
        qkv_bias: Off, out_bias: Off, mask: masks::after_a_global_layer,
        defaults: "num_key_value_heads=8 head_dim=128 sliding_window=8192",
    }
    GRANITE_SWA = "granite_swa" like LLAMA {
        mask: masks::after_a_global_layer, tied: true, defaults: "num_key_value_heads=4 sliding_window=128",
    }

    /// The first two have no class in transformers, and follow their makers' code.
    INTERNLM = "internlm" like Family::DECODER { qkv_bias: Key("bias"), out_bias: Key("bias"), defaults: "bias=true" }
    INTERNLM2 = "internlm2" like INTERNLM {
        paths: Paths { embedding: "tok_embeddings", ..LLAMA.paths },
        attention: AttentionNames::fused("attention.wqkv", "attention.wo"),
        mlp: MlpNames::Gated("feed_forward.w1", "feed_forward.w3", "feed_forward.w2"),
        heads: &[head(CAUSAL, &[to_vocabulary("output")]), SCORE, NO_HEAD],
    }
    INTERNLM3 = "internlm3" like LLAMA {
        spellings: &[("attention_bias", "qkv_bias"), ("mlp_bias", "bias")],
        defaults: "num_key_value_heads=2 head_dim=128",
    }
    STABLELM = "stablelm" like Family::DECODER {
        qkv_bias: Key("use_qkv_bias"), norm_bias: On, qk_norm: EachHead(Key("qk_layernorm")),
        parallel: Key("use_parallel_residual"), ignores: &["head_dim"], defaults: "num_key_value_heads=32",
    }
    EXAONE4 = "exaone4" like Family::DECODER {
        mask: masks::periodic_windows, qk_norm: Shared(On),
        defaults: "num_key_value_heads=32 sliding_window=4096 sliding_window_pattern=4",
    }

    MISTRAL = "mistral" like Family::DECODER {
        mask: masks::windows, defaults: "num_key_value_heads=8 sliding_window=4096",
    }
    MINISTRAL = "ministral" like MISTRAL {}
    MINISTRAL3 = "ministral3" like MISTRAL { ignores: &["layer_types"], defaults: "num_key_value_heads=8 head_dim=128" }

    QWEN2 = "qwen2" like Family::DECODER {
        qkv_bias: On, mask: masks::qwen2,
        defaults: "num_key_value_heads=32 sliding_window=4096 max_window_layers=28",
    }
    /// Has no class in transformers. Its makers' code derives from Qwen2's, and adds multi-token prediction.
    MIMO = "mimo" like QWEN2 {}
    QWEN2_VL = "qwen2_vl_text" like QWEN2 {
        ignores: &["head_dim"], defaults: "num_key_value_heads=8 sliding_window=4096 max_window_layers=80",
    }
    QWEN2_5_VL = "qwen2_5_vl_text" like QWEN2_VL {}
    QWEN3 = "qwen3" like QWEN2 {
        qkv_bias: BIAS, out_bias: BIAS, qk_norm: Shared(On),
        defaults: "num_key_value_heads=32 head_dim=128 sliding_window=4096 max_window_layers=28",
    }
    QWEN3_VL = "qwen3_vl_text" like QWEN3 { mask: masks::causal }

    /// Whether `use_bidirectional_attention` takes effect before Gemma 3 depends on the attention kernel.
    GEMMA = "gemma" like LLAMA {
        mlp_bias: Off, tied: true, refuses: &["per_layer_config", "use_bidirectional_attention"],
        defaults: "num_key_value_heads=16 head_dim=256",
    }
    VAULTGEMMA = "vaultgemma" like GEMMA {
        mask: masks::periodic_windows, ignores: &["sliding_window_pattern"],
        defaults: "num_key_value_heads=4 head_dim=256 sliding_window=4096 sliding_window_pattern=2",
    }
    GEMMA2 = "gemma2" like VAULTGEMMA { norms: (4, 1) }
    /// The published configs omit the heads and the vocabulary.
    GEMMA3 = "gemma3_text" like GEMMA2 {
        mask: masks::gemma3, qk_norm: Shared(On), ignores: &[], refuses: LLAMA.refuses,
        defaults: "num_attention_heads=8 num_key_value_heads=4 head_dim=256 vocab_size=262208 sliding_window=4096 \
                   sliding_window_pattern=6",
    }

    OLMO = "olmo" like LLAMA { mlp_bias: Off, norm_scale: Off }
    OLMO2 = "olmo2" like LLAMA { mlp_bias: Off, qk_norm: EachHead(On) }
    OLMO3 = "olmo3" like OLMO2 {
        mask: masks::periodic_windows, ignores: &["sliding_window_pattern"],
        defaults: "sliding_window=4096 sliding_window_pattern=4",
    }

    COHERE = "cohere" like LLAMA {
        mlp_bias: Off, parallel: On, norms: (1, 1), tied: true, qk_norm: EachHead(Key("use_qk_norm")),
    }
    COHERE2 = "cohere2" like COHERE {
        mask: masks::periodic_windows, qk_norm: Shared(Off), defaults: "sliding_window=4096 sliding_window_pattern=4",
    }

    GLM = "glm" like Family::DECODER {
        qkv_bias: BIAS, mlp: FUSED, defaults: "num_key_value_heads=2 head_dim=128 attention_bias=true",
    }
    GLM4 = "glm4" like GLM { norms: (4, 1) }

    PHI = "phi" like Family::DECODER {
        qkv_bias: On, out_bias: On, mlp_bias: On, head_bias: On, norm_bias: On, norms: (1, 1), parallel: On,
        qk_norm: Shared(Key("qk_layernorm")), heads: super::heads::GPT, mlp: MlpNames::Plain("mlp.fc1", "mlp.fc2"),
        attention: AttentionNames { out: "self_attn.dense", ..AttentionNames::LLAMA },
    }
    PHI3 = "phi3" like Family::DECODER {
        mask: masks::windows, ignores: &["layer_types"], mlp: FUSED,
        attention: AttentionNames::fused("self_attn.qkv_proj", "self_attn.o_proj"),
    }
}

fn hyperclovax(reading: &Reading, layer: u64) -> Result<Vec<Block>> {
    let norm = reading.hidden * u64::from(reading.flag("use_post_norm")?);
    Ok(layers::standard(reading, layer)?.into_iter().map(|block| block.holding(norm)).collect())
}
