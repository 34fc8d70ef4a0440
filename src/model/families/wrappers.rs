//! Multimodal models: a text model under `text_config`, with towers around it.

use super::towers::{self, Tower};

pub struct Wrapper {
    pub model_type: &'static str,
    /// The family of `text_config`, unless that names one.
    pub text: &'static str,
    /// Where the text model's modules lie.
    pub root: &'static str,
    pub tied: bool,
    pub tower: Option<Tower>,
}

const fn wrapper(model_type: &'static str, text: &'static str, tied: bool, tower: Option<Tower>) -> Wrapper {
    Wrapper { model_type, text, root: "model.language_model", tied, tower }
}

pub const ALL: &[Wrapper] = &[
    wrapper("gemma3", "gemma3_text", true, Some(towers::GEMMA3)),
    wrapper("gemma4", "gemma4_text", true, Some(towers::GEMMA4)),
    wrapper("kimi_k25", "deepseek_v3", true, Some(towers::KIMI)),
    Wrapper { root: "language_model.model", ..wrapper("llama4", "llama4_text", false, Some(towers::LLAMA4)) },
    wrapper("llava", "llama", false, Some(towers::LLAVA)),
    wrapper("minimax_m3_vl", "minimax_m3_vl_text", false, None),
    wrapper("mistral3", "mistral", true, Some(towers::MISTRAL3)),
    wrapper("qwen2_vl", "qwen2_vl_text", false, Some(towers::QWEN2)),
    wrapper("qwen2_5_vl", "qwen2_5_vl_text", false, Some(towers::QWEN2_5)),
    wrapper("qwen3_vl", "qwen3_vl_text", false, Some(towers::QWEN3)),
    wrapper("qwen3_vl_moe", "qwen3_vl_moe_text", false, Some(towers::QWEN3)),
    wrapper("qwen3_5", "qwen3_5_text", false, Some(towers::QWEN3_5)),
    wrapper("qwen3_5_moe", "qwen3_5_moe_text", false, Some(towers::QWEN3_5)),
];

/// The main dimensions of a family's config class. transformers leaves them out of a `text_config` that it saves,
/// although it writes them all for a model that stands alone.
pub fn class_dimensions(model_type: &str) -> &'static str {
    match model_type {
        "llama" => {
            "vocab_size=32000 hidden_size=4096 intermediate_size=11008 num_hidden_layers=32 num_attention_heads=32"
        }
        "mistral" => {
            "vocab_size=32000 hidden_size=4096 intermediate_size=14336 num_hidden_layers=32 num_attention_heads=32"
        }
        "qwen2" => {
            "vocab_size=151936 hidden_size=4096 intermediate_size=22016 num_hidden_layers=32 num_attention_heads=32"
        }
        "qwen3" => {
            "vocab_size=151936 hidden_size=4096 intermediate_size=22016 num_hidden_layers=32 num_attention_heads=32"
        }
        "gemma" => {
            "vocab_size=256000 hidden_size=3072 intermediate_size=24576 num_hidden_layers=28 num_attention_heads=16"
        }
        "gemma2" => {
            "vocab_size=256000 hidden_size=2304 intermediate_size=9216 num_hidden_layers=26 num_attention_heads=8"
        }
        "gemma3_text" => {
            "vocab_size=262208 hidden_size=2304 intermediate_size=9216 num_hidden_layers=26 num_attention_heads=8"
        }
        "gemma4_text" => {
            "vocab_size=262144 hidden_size=2304 intermediate_size=9216 num_hidden_layers=30 num_attention_heads=8"
        }
        "phi3" => {
            "vocab_size=32064 hidden_size=3072 intermediate_size=8192 num_hidden_layers=32 num_attention_heads=32"
        }
        "deepseek_v3" => {
            "vocab_size=129280 hidden_size=7168 intermediate_size=18432 moe_intermediate_size=2048 \
             num_hidden_layers=61 num_attention_heads=128 num_experts=256 num_experts_per_tok=8"
        }
        "llama4_text" => {
            "vocab_size=202048 hidden_size=5120 intermediate_size=8192 intermediate_size_mlp=16384 \
             num_hidden_layers=48 num_attention_heads=40 num_experts_per_tok=1 num_experts=16"
        }
        "qwen2_vl_text" => {
            "vocab_size=152064 hidden_size=8192 intermediate_size=29568 num_hidden_layers=80 num_attention_heads=64"
        }
        "qwen2_5_vl_text" => {
            "vocab_size=152064 hidden_size=8192 intermediate_size=29568 num_hidden_layers=80 num_attention_heads=64"
        }
        "qwen3_vl_text" => {
            "vocab_size=151936 hidden_size=4096 intermediate_size=22016 num_hidden_layers=32 num_attention_heads=32"
        }
        "qwen3_vl_moe_text" => {
            "vocab_size=151936 hidden_size=2048 intermediate_size=5632 num_hidden_layers=24 num_attention_heads=16 \
             moe_intermediate_size=1408 num_experts_per_tok=4 num_experts=60"
        }
        "qwen3_5_text" => {
            "vocab_size=248320 hidden_size=4096 intermediate_size=12288 num_hidden_layers=32 num_attention_heads=16"
        }
        "qwen3_5_moe_text" => {
            "vocab_size=248320 hidden_size=2048 num_hidden_layers=40 num_attention_heads=16 moe_intermediate_size=512 \
             shared_expert_intermediate_size=512 num_experts_per_tok=8 num_experts=256"
        }
        "minimax_m3_vl_text" => {
            "vocab_size=200064 hidden_size=6144 intermediate_size=3072 num_hidden_layers=60 num_attention_heads=64 \
             num_experts_per_tok=4 num_experts=128 dense_intermediate_size=12288 shared_intermediate_size=3072"
        }
        _ => "",
    }
}
