"""Configs as their makers publish them, guessed families, and models that take more than tokens."""

import pytest
from oracle.records import exact_counts, family_lines, flags, flops, refusal, restored

from support.process import mfud


def recorded(model_type, *keys):
    """The family's first record that has these options, and its config."""
    lines = family_lines(model_type)
    line = next(line for line in lines if all(key in line for key in keys))
    return line, restored(line["written"], lines[0]["written"])


def config_of(model_type, *keys):
    return recorded(model_type, *keys)[1]


def assert_counts_as(model_type, path):
    line, _ = recorded(model_type)
    answer = flops(path, *flags(line))
    expected, ours = exact_counts(line, answer)
    assert ours == expected
    return answer


@pytest.mark.parametrize("model_type", ["deepseek_v3", "llama", "gpt2", "gemma3_text", "bert", "qwen3_vl"])
def test_an_unknown_type_is_read_as_the_class_that_it_names(model_type, written):
    answer = assert_counts_as(model_type, written({**config_of(model_type), "model_type": "ours"}))
    assert any(f"has the layers of `{model_type}" in note for note in answer["assumed"])


@pytest.mark.parametrize(
    ("model_type", "changes", "dropped"),
    [
        ("deepseek_v3", {"model_type": "kimi_k2"}, []),
        ("qwen2", {"model_type": "mimo", "architectures": ["MiMoForCausalLM"]}, []),
        ("llama", {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"], "bias": False}, []),
        ("minimax", {"model_type": "minimax_m1", "attn_type_list": [0, 1, 1, 1, 0]}, []),
        ("mimo_v2_flash", {"hybrid_layer_pattern": [1, 1, 0, 1, 1], "moe_layer_freq": [1, 1, 1, 0, 1]}, []),
        ("exaone", {"num_layers": 5}, ["num_hidden_layers"]),
        ("sarvam_moe", {"num_shared_experts": 2}, ["n_shared_experts"]),
    ],
)
def test_the_makers_own_names_count_the_same(model_type, changes, dropped, written):
    assert_counts_as(model_type, written(restored({**changes, "-": dropped}, config_of(model_type))))


def test_a_guessed_family_refuses_what_would_change_its_count(written):
    path = written(config_of("glm_moe_dsa"))
    message = refusal(path, "--seq-len", 8, "--like", "glm4_moe")
    assert all(f"`{key}`" in message for key in ("kv_lora_rank", "q_lora_rank", "index_topk"))
    assert flops(path, "--seq-len", 8, "--like", "deepseek_v3", "--set", "index_topk=null")["flops"]
    by_class = {**config_of("llama"), "model_type": "ours", "num_local_experts": 8}
    assert "`num_local_experts`" in refusal(written(by_class), "--seq-len", 8)


def test_a_guessed_family_names_the_other_keys_that_it_does_not_read(written):
    path = written({**config_of("llama"), "model_type": "ours", "loops": 2, "rms_norm_eps": 1e-5})
    note = flops(path, "--seq-len", 8, "--like", "gpt_neox")["assumed"][-1]
    assert "`loops`" in note and "`num_key_value_heads`" in note and "rms_norm_eps" not in note


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("kimi_linear", "routed_expert_hidden_size", 16),
        ("deepseek_v4", "compress_ratios", [8] * 5),
        ("deepseek_v4", "n_shared_experts", 2),
        ("glm_moe_dsa", "index_topk_pattern", "FS"),
        ("hunyuan_v1_moe", "moe_intermediate_size", [8] * 5),
        ("wav2vec2", "conv_stride", [5, 2]),
        ("clip", "architectures", ["CLIPForImageClassification"]),
    ],
)
def test_a_variant_with_other_matrices_is_refused_by_name(model_type, key, value, written):
    assert f"`{key}`" in refusal(written({**config_of(model_type), key: value}), "--seq-len", 8)


def test_scans_cost_their_multiply_adds_against_the_state(written):
    mamba = {"model_type": "mamba", "hidden_size": 100, "num_hidden_layers": 3, "vocab_size": 10}
    assert flops(written(mamba), "--seq-len", 7)["forward"]["other"] == 7 * 3 * (4 * 200 * 16 + 2 * 4 * 200)
    lightning = {**config_of("minimax"), "head_dim": 10, "layer_types": ["linear_attention"] * 5}
    assert flops(written(lightning), "--seq-len", 7)["forward"]["other"] == 7 * 5 * 4 * 6 * 10 * 10


def test_a_tower_is_counted_only_for_given_images(written):
    path = written(config_of("llava", "images"))
    without, one, three = (flops(path, "--seq-len", 40, *images) for images in ([], ["--images", 1], ["--images", 3]))
    assert (without["uncounted"], one["uncounted"]) == (["vision tower"], [])
    assert three["flops"] - without["flops"] == 3 * (one["flops"] - without["flops"]) > 0
    assert "vision MLP" in mfud("flops", path, "--seq-len", 40, "--images", 1).stdout


@pytest.mark.parametrize(
    ("model_type", "args", "words"),
    [
        ("llava", ["--images", 5], "become 45 tokens"),
        ("llava", ["--image-size", 24], "resized or cut to 12"),
        ("qwen2_vl", ["--images", 1], "give --image-size"),
        ("qwen2_vl", ["--image-size", "8x10"], "do not divide 8"),
        ("qwen2_vl", ["--image-size", "8,12"], "448x672"),
        ("dinov2", ["--images", 2], "batch size"),
    ],
)
def test_images_that_the_model_cannot_take_are_refused(model_type, args, words, written):
    assert words in refusal(written(config_of(model_type, "images")), "--seq-len", 23, *args)


def test_a_text_model_refuses_images():
    assert "no vision tower" in refusal("qwen3-4b", "--seq-len", 8, "--images", 1)


@pytest.mark.parametrize("model_type", ["whisper", "wav2vec2", "clip", "dinov2"])
def test_a_run_is_not_priced_from_tokens_that_do_not_tell_its_cost(model_type, serve):
    daemon = serve()
    daemon.rank(flops_per_token=None, model=config_of(model_type), seq_len=8, decoder_seq_len=8).steady(range(11))
    daemon.until("mfud_mfu_unavailable", 1, reason="unknown_model")
