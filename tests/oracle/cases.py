"""The small configs on which each family is counted.

A family needs one line in FAMILIES. Its dimensions are drawn from a seed, for the keys that its config class has.
Every boolean of that class is flipped, every head of the family is built, and LoRA is applied, without being listed.
"""

from __future__ import annotations

import dataclasses
import random
from dataclasses import dataclass, field

import transformers


@dataclass
class Family:
    #: Changes to the drawn dimensions, in every case.
    base: dict = field(default_factory=dict)
    #: Further cases, for what is not a boolean.
    variants: list = field(default_factory=list)
    #: For a multimodal model: the family of its text model, and a small vision tower.
    text: str | None = None
    vision: dict | None = None
    #: Cases with images: changes to the config, and the images as inputs.py takes them.
    images: list = field(default_factory=list)
    #: The model classes, where the family's module does not have them, or has them in another order.
    classes: list = field(default_factory=list)


def family(*variants, **base):
    return Family(base, list(variants))


def built_as(name, *variants, **base):
    return Family(base, list(variants), classes=[name])


def shown(vision, tokens, count=2, config=None, **images):
    """A case with `count` images in each sequence, each of which becomes so many tokens."""
    changes = {"vision_config": vision, "image_token_id": 3, **(config or {})}
    return changes, {"count": count, "tokens": tokens, **images}


WINDOW = {"sliding_window": 7}
NO_WINDOW = {"sliding_window": None}
LISTED = {"layer_types": ["full_attention", "sliding_attention"] * 2 + ["sliding_attention"], **WINDOW}
SWITCHED = {"use_sliding_window": True, "max_window_layers": 3}
QWEN_SPARSE = ({"decoder_sparse_step": 2}, {"mlp_only_layers": [0, 3]})
DELTA = ({"full_attention_interval": 2}, {"layer_types": ["full_attention"] + ["linear_attention"] * 4})
DEEPSEEK = ({"first_k_dense_replace": 0}, {"n_shared_experts": 3})
LATENT = {"num_attention_heads": 4, "num_key_value_heads": 4, "hidden_size": 52}
FULL_QUERY = {"q_lora_rank": None}
MIXED = ["linear_attention", "full_attention", "linear_attention", "linear_attention", "full_attention"]
ROTARY = {"n_embd": 96, "n_head": 8, "rotary_dim": 4}
ENCODER_DECODER = (
    {"is_gated_act": True},
    {"is_gated_act": False},
    {"feed_forward_proj": "relu"},
    {"feed_forward_proj": "gated-silu"},
    {"num_decoder_layers": 2},
)
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}}
QWEN_VL = {"hidden_size": 72, "num_attention_heads": 6, **SECTIONS}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "embed_dim": 16, "num_heads": 2, "intermediate_size": 16}
PATCHES = {**TOWER, "intermediate_size": 22, "num_hidden_layers": 3, "image_size": 12, "patch_size": 4}
CLIP, SIGLIP, PIXTRAL = (
    {**PATCHES, "model_type": it} for it in ("clip_vision_model", "siglip_vision_model", "pixtral")
)
QWEN_PATCHES = {"depth": 3, "hidden_size": 16, "num_heads": 2, "intermediate_size": 22, "patch_size": 2}
QWEN2_IMAGES = [
    shown({"depth": 2, "embed_dim": 16, "hidden_size": 72, "num_heads": 2, "patch_size": 2}, 6, size=[8, 12])
]
QWEN_WINDOWS = {**QWEN_PATCHES, "out_hidden_size": 72, "window_size": 8, "fullatt_block_indexes": [1]}
QWEN3_IMAGES = [shown({**QWEN_PATCHES, "out_hidden_size": 72, "deepstack_visual_indexes": [0, 1]}, 6, size=[8, 12])]
QWEN3_5_IMAGES = [shown({**QWEN_PATCHES, "out_hidden_size": 72}, 6, size=[8, 12])]
LLAMA4_PATCHES = {
    **PATCHES,
    "image_size": 16,
    "intermediate_size": 64,
    "projector_input_dim": 14,
    "projector_output_dim": 14,
    "vision_output_dim": 14,
}
GEMMA4_PATCHES = {**PATCHES, "num_key_value_heads": 1, "head_dim": 12, "patch_size": 2, "position_embedding_size": 19}
MLP_TYPES = {"mlp_layer_types": ["sparse", "dense"] * 2 + ["dense"]}
SHARED = ({"num_shared_experts": 3}, MLP_TYPES)
INDEXED = {"index_topk": 6, "index_head_dim": 10, "index_n_heads": 3}
M3 = {
    "index_n_heads": 2,
    "num_key_value_heads": 2,
    "index_head_dim": 12,
    "head_dim": 12,
    "rotary_dim": 4,
    "index_block_size": 4,
    "index_topk_blocks": 3,
    "dense_intermediate_size": 37,
    "layer_types": ["full_attention"] + ["indexed_attention"] * 4,
}
M3_PUBLISHED = {
    "layer_types": None,
    "moe_layer_freq": [0, 0, 1, 1, 1],
    "sparse_attention_config": {
        "sparse_attention_freq": [0, 1, 0, 1, 1],
        "sparse_topk_blocks": 2,
        "sparse_block_size": 5,
    },
}
V4_RATES = {"compressed_sparse_attention": 3, "heavily_compressed_attention": 5}
KIMI_PUBLISHED = {
    "linear_attn_config": {"full_attn_layers": [2, 5], "kda_layers": [1, 3, 4], "head_dim": 6, "num_heads": 5}
}
RELATIVE = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "max_relative_positions": 9}
DISENTANGLED = ({"pos_att_type": "p2c"}, {"max_relative_positions": -1}, {"embedding_size": 21})
WAVEFORM = {
    "conv_dim": [10, 14, 12],
    "conv_kernel": [7, 3, 2],
    "conv_stride": [3, 2, 2],
    "num_conv_pos_embeddings": 6,
    "num_conv_pos_embedding_groups": 3,
}
RESIZED = [({}, {"size": [12, 28]})]

#: The heavy tests count only the first case of these again, to save six minutes.
FURTHER = {
    "afmoe": family(LISTED, {"num_dense_layers": 3}, {"global_attn_every_n_layers": 2}),
    "apertus1p5_text": family({"output_vocab_size": 101}),
    "aria_text": family({"moe_num_shared_experts": 3}),
    "axk1": family(MLP_TYPES, {"moe_layer_freq": 2}, **LATENT),
    "blenderbot": family(),
    "blenderbot-small": family(),
    "clip_text_model": Family(classes=["CLIPTextModel", "CLIPTextModelWithProjection"]),
    "clip_vision_model": Family(classes=["CLIPVisionModel", "CLIPVisionModelWithProjection"], images=RESIZED),
    "cohere2_moe": family(
        *SHARED, LISTED, {"first_k_dense_replace": 2, "prefix_dense_intermediate_size": 43, "sliding_window_pattern": 2}
    ),
    "ctrl": family(),
    "cwm": family(LISTED),
    "data2vec-text": family(),
    "dbrx": family(
        attn_config={"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        ffn_config={"ffn_hidden_size": 19, "moe_num_experts": 5, "moe_top_k": 3},
    ),
    "deberta": family(*DISENTANGLED, **RELATIVE),
    "deberta-v2": family(
        *DISENTANGLED,
        {"share_att_key": False},
        {"position_buckets": 6},
        {"conv_kernel_size": 3},
        share_att_key=True,
        **RELATIVE,
    ),
    "deepseek_v32": family(*DEEPSEEK, MLP_TYPES, {"index_topk": 64}, **LATENT, **INDEXED),
    "deepseek_v4": family(
        {"compress_ratios": [0, 4, 128, 4, 0, 0]},
        {"hc_mult": 2},
        {"index_topk": 2},
        n_shared_experts=1,
        compress_rates=V4_RATES,
        o_groups=3,
        o_lora_rank=7,
        head_dim=16,
        num_key_value_heads=1,
        **INDEXED,
    ),
    "dinov2": Family(variants=[{"mlp_ratio": 3}], images=RESIZED),
    "ernie": family(),
    "exaone": built_as("LlamaForCausalLM"),
    "exaone_moe": family(*SHARED, LISTED, {"sliding_window_pattern": 2}),
    "falcon_h1": family({"mamba_d_ssm": None}, mamba_d_ssm=36),
    "falcon_mamba": family({"time_step_rank": 7}, {"expand": 16, "intermediate_size": 70}),
    "glm_moe_dsa": family(
        {"index_topk_freq": 2},
        {"index_topk_freq": 3, "index_skip_topk_offset": 1},
        {"index_topk_pattern": "FSSFS"},
        **LATENT,
        **INDEXED,
    ),
    "gpt-sw3": built_as("GPT2LMHeadModel"),
    "gpt_neox_japanese": family({"intermediate_multiple_size": 3}),
    "granite_swa": family(LISTED),
    "granitemoe_swa": family(LISTED),
    "hubert": family(**WAVEFORM),
    "hunyuan_v1_moe": family({"moe_topk": [1, 2, 3, 2, 1]}, head_dim=12),
    "hy_v3": family(*SHARED),
    "hyperclovax": family(),
    "internlm3": built_as("LlamaForCausalLM", {"qkv_bias": True, "bias": True}),
    "iquestcoder": built_as("LlamaForCausalLM"),
    "jais2": family(),
    "jamba": family(
        {"num_experts": 1, "num_experts_per_tok": 1},
        {"attn_layer_period": 2, "attn_layer_offset": 0},
        {"expert_layer_period": 3},
        {"mamba_dt_rank": 7},
    ),
    "kimi_linear": family(MLP_TYPES, KIMI_PUBLISHED, FULL_QUERY, linear_head_dim=8, linear_num_heads=3, **LATENT),
    "laguna": family(
        LISTED, MLP_TYPES, {"num_attention_heads_per_layer": [6, 12, 6, 18, 6]}, {"gating": "per-element"}
    ),
    "lfm2_moe": family(
        {"num_dense_layers": 0}, layer_types=["conv", "full_attention", "conv", "conv", "full_attention"]
    ),
    "mamba": family({"time_step_rank": 7}, {"expand": 3}),
    "marian": family({"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 101}, decoder_start_token_id=1),
    "mbart": family(),
    "megatron-bert": family(),
    "mellum": family(LISTED, MLP_TYPES),
    "mimo_v2_flash": family(
        LISTED, MLP_TYPES, {"sliding_window_size": 4}, {"num_hidden_layers": 7}, num_key_value_heads=3, head_dim=12
    ),
    "minicpm5_moe": family(MLP_TYPES, {"first_k_dense_replace": 3}),
    "minimax": family({"layer_types": MIXED}, NO_WINDOW, block_size=8),
    "minimax_m3_vl_text": family(MLP_TYPES, M3_PUBLISHED, {"index_local_blocks": 2}, **M3),
    "modernbert-decoder": family({"global_attn_every_n_layers": 2}),
    "mpnet": family(),
    "mvp": family(),
    "nanochat": family(),
    "olmo_hybrid": family({"layer_types": MIXED}, {"num_hidden_layers": 3}),
    "openai-gpt": family(),
    "param2moe": built_as("Glm4MoeForCausalLM"),
    "pegasus": family(),
    "persimmon": family(),
    "plbart": family(),
    "rembert": family(input_embedding_size=21, output_embedding_size=27),
    "roberta-prelayernorm": family(),
    "roformer": family({"embedding_size": None}),
    "sarvam_mla": built_as("DeepseekV3ForCausalLM", FULL_QUERY, **LATENT),
    "sarvam_moe": built_as("Glm4MoeForCausalLM"),
    "siglip_text_model": built_as("SiglipTextModel", {"projection_size": 21}),
    "siglip_vision_model": Family(classes=["SiglipVisionModel"], images=RESIZED),
    "solar_open": family(),
    "wav2vec2": family({"num_conv_pos_embeddings": 5}, {"feat_extract_norm": "layer"}, **WAVEFORM),
    "whisper": family(max_source_positions=17, num_mel_bins=7, max_target_positions=29),
    "xlm-roberta-xl": family(),
    "youtu": family(FULL_QUERY, **LATENT),
}
FAMILIES = {
    **FURTHER,
    "apertus": family(),
    "arcee": family(),
    "bamba": family({"attn_layer_indices": None}, attn_layer_indices=[1, 4]),
    "bart": family(),
    "bert": family(),
    "biogpt": family(),
    "bitnet": family(),
    "bloom": family(),
    "camembert": family(),
    "codegen": family({"n_inner": None}, **ROTARY),
    "cohere": family(),
    "cohere2": family(LISTED, {"sliding_window_pattern": 2}),
    "deepseek_v2": family(*DEEPSEEK, FULL_QUERY, kv_lora_rank=14, qk_nope_head_dim=6, **LATENT),
    "deepseek_v3": family(*DEEPSEEK, FULL_QUERY, **LATENT),
    "distilbert": family(),
    "dots1": family(*DEEPSEEK, LISTED, {"max_window_layers": 2}),
    "electra": family({"embedding_size": 72, "hidden_size": 72}),
    "ernie4_5": family(),
    "ernie4_5_moe": family(
        {"moe_layer_interval": 2}, {"moe_layer_start_index": 0, "moe_layer_end_index": 2}, {"moe_num_shared_experts": 0}
    ),
    "esm": family({"position_embedding_type": "rotary"}, mask_token_id=2),
    "esmc": family(num_key_value_heads=6),
    "eurobert": family(),
    "exaone4": family(LISTED, {"sliding_window_pattern": 2}),
    "falcon": family({"new_decoder_architecture": True, "num_kv_heads": 2}, {"ffn_hidden_size": None}),
    "flex_olmo": family(),
    "gemma": family(),
    "gemma2": family(LISTED),
    "gemma3_text": family({"sliding_window_pattern": 2}, {"use_bidirectional_attention": True, "sliding_window": 8}),
    "gemma4_text": family(
        {"num_kv_shared_layers": 1, "use_double_wide_mlp": True, "layer_types": ["full_attention"] * 7},
        {"num_kv_shared_layers": 2, "num_hidden_layers": 8},
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        {"hidden_size_per_layer_input": 0},
        {"use_bidirectional_attention": "vision"},
        num_hidden_layers=7,
        global_head_dim=16,
    ),
    "glm": family(),
    "glm4": family(),
    "glm4_moe": family(*DEEPSEEK),
    "glm4_moe_lite": family(FULL_QUERY, {"mlp_layer_types": ["sparse", "dense"] * 2 + ["dense"]}, **LATENT),
    "gpt2": family({"n_inner": None}),
    "gpt_bigcode": family({"n_inner": None}),
    "gpt_neo": family({"intermediate_size": None}, attention_types=[[["global", "local"], 2]], num_layers=4),
    "gpt_neox": family(),
    "gpt_oss": family(LISTED),
    "gptj": family({"n_inner": None}, **ROTARY),
    "granite": family(),
    "granitemoe": family(),
    "granitemoehybrid": family({"num_local_experts": 0}, layer_types=MIXED),
    "granitemoeshared": family({"shared_intermediate_size": 0}),
    "helium": family(hidden_size=72, head_dim=12),
    "hunyuan_v1_dense": family(head_dim=12),
    "lfm2": family({"block_ffn_dim_multiplier": 1.5}, {"full_attn_idxs": None}, full_attn_idxs=[1, 4]),
    "llama": family(),
    "llama4_text": family({"interleave_moe_layer_step": 2}, {"moe_layers": [3]}, {"no_rope_layer_interval": 2}),
    "mamba2": family(hidden_size=48, num_heads=6, head_dim=16),
    "minicpm3": family(FULL_QUERY, {"v_head_dim": None}, **LATENT),
    "minimax_m2": family(),
    "ministral": family(LISTED, head_dim=12),
    "ministral3": family(NO_WINDOW),
    "mistral": family(NO_WINDOW, {"sliding_window": 64}),
    "mixtral": family(NO_WINDOW),
    "modernbert": family(LISTED, {"global_attn_every_n_layers": 2}),
    "mpt": family(),
    "mt5": family(*ENCODER_DECODER),
    "nemotron": family(),
    "nemotron_h": family({"moe_latent_size": 21}, hybrid_override_pattern="M*-EM"),
    "olmo": family(),
    "olmo2": family(),
    "olmo3": family(LISTED),
    "olmoe": family(),
    "opt": family({"word_embed_proj_dim": 21}),
    "phi": family(),
    "phi3": family(NO_WINDOW),
    "phimoe": family(NO_WINDOW, num_experts_per_tok=2),
    "qwen2": family(SWITCHED, {**SWITCHED, **LISTED}),
    "qwen2_moe": family(SWITCHED, *QWEN_SPARSE),
    "qwen3": family(SWITCHED),
    "qwen3_5_moe_text": family(*DELTA),
    "qwen3_5_text": family(*DELTA),
    "qwen3_moe": family(*QWEN_SPARSE),
    "qwen3_next": family(*DELTA, *QWEN_SPARSE),
    "roberta": family(),
    "seed_oss": family(),
    "smollm3": family({"use_sliding_window": True, "no_rope_layer_interval": 2}),
    "stablelm": family(),
    "starcoder2": family(NO_WINDOW),
    "t5": family(*ENCODER_DECODER),
    "umt5": family(*ENCODER_DECODER),
    "vaultgemma": family(LISTED),
    "vit": Family({}, [{"pooler_output_size": 9, "architectures": ["ViTModel"]}, {"num_labels": 11}], images=RESIZED),
    "xglm": family(),
    "xlm-roberta": family(),
    "clip": Family({}, [], "clip_text_model", PATCHES, [({"projection_dim": 21}, {})], ["CLIPModel"]),
    "siglip": Family({"projection_size": 16}, [], "siglip_text_model", PATCHES, [({}, {})], ["SiglipModel"]),
    "gemma3": Family(
        {},
        [],
        "gemma3_text",
        TOWER,
        [
            shown({**SIGLIP, "image_size": 16}, 4, config={"mm_tokens_per_image": 4}),
            shown({**SIGLIP, "image_size": 16, "vision_use_head": False}, 4, config={"mm_tokens_per_image": 4}),
        ],
    ),
    "gemma4": Family(
        {"num_hidden_layers": 7, "global_head_dim": 16},
        [],
        "gemma4_text",
        TOWER,
        [shown(GEMMA4_PATCHES, 6, size=[12, 18])],
    ),
    "kimi_k25": Family(
        LATENT,
        [],
        "deepseek_v3",
        TOWER,
        [
            shown(
                {**PATCHES, "pos_emb_height": 5, "pos_emb_width": 5},
                6,
                size=[16, 24],
                config={"projection_hidden_size": 16},
            )
        ],
    ),
    "llama4": Family(
        {},
        [],
        "llama4_text",
        {**TOWER, "projector_input_dim": 8, "projector_output_dim": 8},
        [shown(LLAMA4_PATCHES, 4)],
    ),
    "llava": Family(
        {},
        [],
        "llama",
        {**TOWER, "model_type": "clip_vision_model"},
        [
            shown(SIGLIP, 9, config={"vision_feature_select_strategy": "full", "vision_feature_layer": -1}),
            shown(CLIP, 10, config={"vision_feature_select_strategy": "full", "vision_feature_layer": [0, 1]}),
            shown(CLIP, 9),
            shown(CLIP, 9, config={"vision_feature_layer": -1}),
        ],
    ),
    "minimax_m3_vl": Family(M3, [], "minimax_m3_vl_text", TOWER),
    # Its eager attention spans all images of a batch, and masks all but each one's own patches.
    "mistral3": Family(
        {},
        [],
        "mistral",
        {**TOWER, "model_type": "pixtral"},
        [shown({**PIXTRAL, "image_size": 32}, 6, count=1, batch=1, size=[16, 24])],
    ),
    "qwen2_vl": Family(QWEN_VL, [SWITCHED], "qwen2_vl_text", QWEN_TOWER, QWEN2_IMAGES),
    "qwen2_5_vl": Family(
        QWEN_VL,
        [SWITCHED],
        "qwen2_5_vl_text",
        QWEN_TOWER,
        [shown(QWEN_WINDOWS, 15, count=1, size=[12, 20]), shown(QWEN_WINDOWS, 8, size=[8, 16])],
    ),
    "qwen3_vl": Family({"hidden_size": 72, "head_dim": 12, **SECTIONS}, [], "qwen3_vl_text", QWEN_TOWER, QWEN3_IMAGES),
    "qwen3_vl_moe": Family(QWEN_VL, list(QWEN_SPARSE), "qwen3_vl_moe_text", QWEN_TOWER, QWEN3_IMAGES),
    "qwen3_5": Family({"hidden_size": 72}, [], "qwen3_5_text", QWEN_TOWER, QWEN3_5_IMAGES),
    "qwen3_5_moe": Family({"hidden_size": 72}, [], "qwen3_5_moe_text", QWEN_TOWER, QWEN3_5_IMAGES),
}


def main_dimensions(draw):
    """What a config must state, under each name that transformers has for it."""
    values = {
        "hidden_size n_embd d_model dim": 6 * draw.choice([8, 16]),
        "num_hidden_layers n_layer n_layers num_layers encoder_layers": 5,
        "decoder_layers": 2,
        "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads": 6,
        "intermediate_size n_inner ffn_dim d_ff hidden_dim encoder_ffn_dim ffn_hidden_size dff": draw.randrange(
            71, 99, 2
        ),
        "intermediate_size_mlp decoder_ffn_dim": draw.randrange(101, 121, 2),
        "vocab_size": draw.randrange(131, 199, 2),
        "num_experts num_local_experts n_routed_experts moe_num_experts": draw.choice([5, 7]),
        "num_experts_per_tok moe_k moe_topk top_k_experts": 3,
        "moe_intermediate_size": draw.randrange(17, 29, 2),
        "shared_expert_intermediate_size moe_shared_expert_intermediate_size": draw.randrange(31, 39, 2),
        "image_size": 20,
        "patch_size": 4,
    }
    return {name: value for names, value in values.items() for name in names.split()}


def other_dimensions(draw):
    """What a config may leave to its class."""
    values = {
        "num_key_value_heads decoder_attention_heads": draw.choice([2, 3]),
        "d_kv": 13,
        "sliding_window window_size attention_chunk_size local_attention": draw.choice([5, 7, 9]),
        "max_position_embeddings n_positions max_seq_len": 41,
        "embedding_size hidden_size_per_layer_input q_lora_rank": 19,
        "kv_lora_rank shared_intermediate_size block_multiple_of": 11,
        "qk_nope_head_dim linear_key_head_dim mamba_head_dim": 7,
        "qk_rope_head_dim": 4,
        "v_head_dim linear_value_head_dim": 9,
        "state_size ssm_state_size mamba_d_state": 5,
        "n_groups mamba_n_groups linear_num_key_heads n_shared_experts": 2,
        "mamba_num_heads mamba_n_heads linear_num_value_heads": 6,
        "conv_kernel mamba_d_conv linear_conv_kernel_dim": 3,
        "chunk_size mamba_chunk_size": 8,
        "n_group topk_group first_k_dense_replace": 1,
        "vocab_size_per_layer_input": 211,
        "pad_token_id": 1,
    }
    return {name: value for names, value in values.items() for name in names.split()}


def class_defaults(model_type):
    fields = dataclasses.fields(transformers.CONFIG_MAPPING[model_type])
    common = {each.name for each in dataclasses.fields(transformers.PreTrainedConfig)}
    return {each.name: each.default for each in fields if each.name not in common}


def small_config(model_type, changes):
    draw, known = random.Random(model_type), class_defaults(model_type)
    drawn = {**main_dimensions(draw), **other_dimensions(draw)}
    if known.get("head_dim"):
        drawn["head_dim"] = draw.choice([12, 20])
    return {"model_type": model_type, **{key: drawn[key] for key in drawn if key in known}, **changes}


def default_config(model_type, changes):
    """The class's own size in four layers, with only the main dimensions stated."""
    small, known = small_config(model_type, changes), class_defaults(model_type)
    main = {key: known[key] or small[key] for key in main_dimensions(random.Random(0)) if key in known}
    layers = {key: 4 for key in main if key.endswith(("layer", "layers"))}
    kept = ("hybrid_override_pattern", "attention_types", "pad_token_id", "attn_config", "ffn_config")
    needed = {key: small[key] for key in kept if key in small}
    return {"model_type": model_type, **main, **layers, **needed}


def switches(model_type):
    """Each boolean of the config class the other way, and the settings that transformers reads in any class."""
    fields = dataclasses.fields(transformers.CONFIG_MAPPING[model_type])
    known = class_defaults(model_type)
    booleans = [each.name for each in fields if each.name in known and str(each.type).count("bool")]
    flipped = [{name: not known[name]} for name in booleans if name != "use_cache"]
    return [*flipped, {"head_dim": 24}, {"num_key_value_heads": 1}, {"is_causal": False}]
