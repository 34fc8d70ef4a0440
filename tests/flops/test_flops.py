"""`mfud flops` against counted, published and worked-out values."""

import pytest
from oracle.records import DATA, exact_counts, flags, flops, read_json, refusal

from support.process import mfud

RECORDS = read_json(DATA / "expected.json")
PUBLISHED = [run for run in read_json(DATA / "published_runs.json") if run["use_as_test"]]
EVO2_RUN = ["evo2-7b", "--seq-len", 8192, "--global-batch-size", 16, "--step-seconds", 4.93, "--devices", 4]
TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 200,
}


def record_named(name):
    return next(record for record in RECORDS if record["name"] == name)


@pytest.mark.parametrize("record", RECORDS, ids=lambda it: f"{it['name']}-{it['batch']}x{it['seq_len']}")
def test_counted_records_match_to_the_integer(record):
    answer = flops(DATA / record["config"], *flags(record))
    expected, ours = exact_counts(record, answer)
    assert ours == expected
    text_model = record["params_with_grad"] if "vision tower" in answer["uncounted"] else record["params"]
    assert answer["parameters"] == pytest.approx(text_model, rel=1e-4)
    assert answer["trainable_parameters"] == pytest.approx(record["params_with_grad"], rel=1e-4)


def test_presets_equal_the_counted_configs():
    presets = set(flops("--list")["presets"]) - {"evo2-7b", "esm3-small"}
    assert len(presets) >= 8
    for name in presets:
        record = record_named(name)
        assert flops(name, *flags(record))["train"] == flops(DATA / record["config"], *flags(record))["train"], name
        assert flops(name, *flags(record))["parameters"] == pytest.approx(record["params"], rel=1e-4), name


@pytest.mark.parametrize("run", PUBLISHED, ids=lambda run: run["name"])
def test_published_runs_are_reproduced(run, written):
    config = DATA / run["config"] if isinstance(run["config"], str) else written(run["config"])
    seconds = run["seq_len"] / run["tokens_per_second_per_device"]
    answer = flops(config, "--seq-len", run["seq_len"], "--step-seconds", seconds, "--peak-tflops", run["peak_tflops"])
    mfu = answer["mfu" if run["closest"] == "masked" else "mfu_full_attention"]
    published = run["published"]
    expected = published["mfu_percent"] or 100 * published["tflops_per_device"] / run["peak_tflops"]
    assert 100 * mfu == pytest.approx(expected, rel=0.005)


def test_evo2_on_four_h100():
    answer = flops(*EVO2_RUN, "--device", "h100-sxm")
    assert (round(100 * answer["mfu"], 1), round(100 * answer["mfu_full_attention"], 1)) == (26.8, 27.5)
    per_token = {name: count / answer["tokens"] for name, count in answer["forward"].items()}
    assert [per_token[name] for name in ("linear", "attention_full", "other")] == [12956205056, 671088640, 16736256]
    text = mfud("flops", *EVO2_RUN, "--device", "h100-sxm").stdout
    assert "MFU 26.8%" in text and "27.5% with full attention" in text
    assert "5,365,050,881,605,632" in text and "Hyena, filter 128" in text


def test_esm3_small_has_its_trunk_and_heads():
    rows = {row["block"]: row for row in flops("esm3-small", "--seq-len", 1)["blocks"]}
    assert rows["attention, bidirectional"]["parameters"] + rows["MLP"]["parameters"] == 1_358_954_496
    assert rows["head"]["forward"]["linear"] == 2 * 1536 * (64 + 4096 + 11 + 19 + 2080 + 1478)


@pytest.mark.parametrize(
    ("name", "per_token"),
    [
        ("mamba2-7b", 64 * (4 * 8192 * 128 + 2 * 4 * (8192 + 2 * 8 * 128))),
        ("nemotron-3-nano", 23 * (4 * 4096 * 128 + 2 * 4 * (4096 + 2 * 8 * 128))),
        ("qwen3-next-80b", 36 * (6 * 32 * 128 * 128 + 2 * 4 * (2 * 16 * 128 + 32 * 128))),
    ],
)
def test_recurrences_cost_their_multiply_adds_against_the_state(name, per_token):
    answer = flops(DATA / f"configs/{name}.json", "--seq-len", 100)
    assert (answer["forward"]["other"], answer["train"]["other"]) == (100 * per_token, 300 * per_token)


def test_only_routed_experts_are_active():
    answer = flops("mixtral-8x7b", "--seq-len", 1)
    assert answer["parameters"] - answer["active_parameters"] == 32 * 6 * 3 * 4096 * 14336


def test_an_adapter_on_experts_costs_only_the_active_ones():
    plain = flops("mixtral-8x7b", "--seq-len", 1)
    adapted = flops("mixtral-8x7b", "--seq-len", 1, "--lora-rank", 8, "--lora-targets", "w2")
    assert adapted["forward"]["linear"] - plain["forward"]["linear"] == 32 * 2 * 2 * 8 * (14336 + 4096)
    assert adapted["trainable_parameters"] == 32 * 8 * 8 * (14336 + 4096)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("bert-base", "position_embedding_type", "relative_key"),
        ("bert-base", "architectures", ["BertForMultipleChoice"]),
        ("esm2-650m", "add_bias_fnn", False),
        ("nv-esm2-8m", "encoder_activation", "swiglu"),
        ("deepseek-v3", "moe_layer_freq", 2),
        ("small-llama", "per_layer_config", {"0": {"intermediate_size": 8}}),
        ("qwen3-next-80b", "layer_types", ["indexed_attention"] * 48),
    ],
)
def test_a_switch_that_is_not_modelled_is_refused_by_name(name, key, value, written):
    assert f"`{key}`" in refusal(written({**read_json(DATA / f"configs/{name}.json"), key: value}), "--seq-len", 8)


def test_tying_the_embedding_changes_parameters_and_no_flops():
    tied, untied = (flops("qwen3-4b", "--seq-len", 8, "--set", f"tie_word_embeddings={it}") for it in ("true", "false"))
    assert tied["train"] == untied["train"]
    assert untied["parameters"] - tied["parameters"] == 151936 * 2560


def test_a_window_leaves_few_pairs_visible():
    forward = flops("mistral-7b", "--seq-len", 8192, "--set", "sliding_window=128")["forward"]
    assert forward["attention_masked"] == 32 * 4 * 4096 * 1_040_448


def test_a_step_beyond_64_bits_stays_exact():
    record = next(it for it in RECORDS if it["name"] == "llama-3.1-405b" and it["seq_len"] == 131072)
    answer = flops("llama-3.1-405b", "--seq-len", 131072, "--global-batch-size", 100_001)
    assert answer["train"]["linear"] == 100_001 * record["train"]["linear"] > 2**64


def test_micro_batches_multiply_to_the_global_batch():
    split = flops("qwen3-4b", "--seq-len", 512, "--micro-batch-size", 2, "--grad-accum", 3, "--data-parallel", 5)
    assert split == flops("qwen3-4b", "--seq-len", 512, "--global-batch-size", 30, "--devices", 5)


def test_forward_mode_and_recomputation():
    record = record_named("small-llama")
    run = [DATA / record["config"], *flags(record), "--step-seconds", 1, "--peak-tflops", 1e-3]
    linear, attention = record["forward"]["linear"], record["forward"]["attention_visible"]
    head = 2 * 64 * 200 * record["batch"] * record["seq_len"]
    assert flops(*run, "--mode", "forward", "--recompute", "full")["hfu"] == pytest.approx((linear + attention) / 1e9)
    for recompute, again in [("none", 0), ("attention", attention), ("full", linear + attention - head)]:
        answer = flops(*run, "--recompute", recompute)
        assert answer["mfu"] == pytest.approx(3 * (linear + attention) / 1e9)
        assert answer["hfu"] - answer["mfu"] == pytest.approx(again / 1e9)


def test_formulas_replace_the_count_and_show_their_error():
    b, s, h, layers, vocabulary = 2, 4096, 4096, 32, 128256
    run = ["llama-3.1-8b", "--seq-len", s, "--global-batch-size", b, "--step-seconds", 1, "--peak-tflops", 1000]
    exact = flops(*run)
    simplified = 3 * layers * (24 * b * s * h**2 + 4 * b * s**2 * h) + 6 * b * s * h * vocabulary
    for name, expected in [("6n", 6 * 8_030_261_248 * b * s), ("simplified", simplified)]:
        answer = flops(*run, "--formula", name)
        assert (answer["flops"], answer["mfu"]) == (expected, pytest.approx(expected / 1e15))
        assert answer["formula"]["error_ratio"] == pytest.approx(expected / exact["flops"] - 1)
        error = f"{100 * (expected / exact['flops'] - 1):+.1f}% from the exact count"
        assert error in mfud("flops", *run, "--formula", name).stdout


def test_mfu_is_absent_without_a_peak_or_a_time():
    assert flops(*EVO2_RUN)["mfu"] is None and "MFU needs --device" in mfud("flops", *EVO2_RUN).stdout
    assert flops("evo2-7b", "--seq-len", 8, "--device", "h100-sxm")["mfu"] is None
    assert "no-such-gpu" in refusal(*EVO2_RUN, "--device", "no-such-gpu")
    assert "no fp4 peak" in refusal(*EVO2_RUN, "--device", "h100-sxm", "--precision", "fp4")


def test_what_is_left_out_or_assumed_is_named(written):
    gemma = mfud("flops", DATA / "configs/gemma3-4b-sparse.json", "--seq-len", 8).stdout
    assert "Not counted: vision tower" in gemma and "text_config.head_dim = 256" in gemma
    assert flops("deepseek-v3", "--seq-len", 8)["uncounted"] == ["multi-token prediction"]
    subclass = flops(written({**TINY, "architectures": ["MyPolicy"]}), "--seq-len", 8)
    assert "MyPolicy" in subclass["assumed"][0]
    assert subclass["train"] == flops(written(TINY), "--seq-len", 8)["train"]


def test_overrides_come_before_what_is_derived(written):
    changed = flops(written(TINY), "--seq-len", 8, "--set", "hidden_size=128")
    assert changed["forward"]["attention_full"] == 2 * 4 * 128 * 8 * 8
    deeper = flops(DATA / "configs/gemma3-4b.json", "--seq-len", 8, "--set", "num_hidden_layers=48")
    layers = {row["block"]: row["count"] for row in deeper["blocks"]}
    assert (layers["attention, window 1024"], layers["attention, causal"]) == (40, 8)
    for spelling in ("n_layer", "num_hidden_layers"):
        shallow = flops(DATA / "configs/gpt2.json", "--seq-len", 8, "--set", f"{spelling}=1")
        assert shallow["forward"]["attention_full"] == 4 * 768 * 8 * 8
    assert "did you mean `hidden_size`" in refusal("qwen3-4b", "--seq-len", 8, "--set", "hiden_size=1")


def test_an_unknown_family_lists_the_ways_out(written):
    path = written({**TINY, "model_type": "orion"})
    message = refusal(path, "--seq-len", 8)
    assert all(way in message for way in ("orion", "--like", "blocks", "flops_per_token"))
    like = flops(path, "--seq-len", 8, "--like", "llama")
    assert like["forward"]["linear"] == 8 * 2 * (2 * (4 * 64 * 64 + 3 * 64 * 96) + 64 * 200)


@pytest.mark.parametrize("key", [key for key in TINY if key != "model_type"])
def test_a_bad_or_missing_dimension_is_named(key, written):
    for value in (0, -1, 2.5, 10**12, 10**30, "64", None, [1], True, float("nan")):
        assert f"`{key}`" in refusal(written({**TINY, key: value}), "--seq-len", 8), value
    assert f"`{key}` is missing" in refusal(written({it: TINY[it] for it in TINY if it != key}), "--seq-len", 8)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["qwen3-4b"], "--seq-len"),
        (["qwen3-4b", "--seq-len", 0], "--seq-len"),
        (["qwen3-4b", "--seq-len", 8, "--step-seconds", "nan"], "--step-seconds"),
        (["qwen3-4b", "--seq-len", 8, "--global-batch-size", 8, "--grad-accum", 2], "--grad-accum"),
        (["qwen3-4b", "--seq-len", 8, "--decoder-seq-len", 8], "encoder-decoders"),
        (["qwen3-4b", "--seq-len", 2**26, "--global-batch-size", 2**64 - 1], "too large"),
        (["qwen3-4b", "--seq-len", 8, "--lora-rank", 8, "--lora-targets", "c_attn"], "down_proj, gate_proj, k_proj"),
        (["qwen3-4b", "--seq-len", 8, "--set", "num_key_value_heads=5"], "a divisor of 32"),
        (["mixtral-8x7b", "--seq-len", 8, "--set", "num_experts_per_tok=9"], "from 1 to 8"),
        (["evo2-7b", "--seq-len", 8, "--set", "num_hidden_layers=4"], "hybrid_override_pattern"),
        (["lama-3.1-8b", "--seq-len", 8], "did you mean `llama-3.1-8b`"),
        ([DATA / "configs/vit-base.json", "--seq-len", 8], "197 tokens"),
    ],
)
def test_bad_requests_say_what_to_change(args, words):
    assert words in refusal(*args)


def test_blocks_written_out_equal_the_counted_families(written):
    latent = {"heads": 128, "query_rank": 1536, "kv_rank": 512, "nope_dim": 128, "rope_dim": 64, "value_dim": 128}
    attention = {"type": "latent_attention", **latent}
    experts = {"type": "experts", "experts": 256, "active": 8, "width": 2048, "gated": True}
    deepseek = [
        {"repeat": 3, "blocks": [attention, {"type": "mlp", "width": 18432, "gated": True}]},
        {"repeat": 58, "blocks": [attention, experts, {"type": "mlp", "width": 2048, "gated": True}]},
    ]
    windowed = {"type": "attention", "heads": 4, "kv_heads": 2, "head_dim": 24, "mask": "window", "span": 16}
    mistral = [{"repeat": 6, "blocks": [windowed, {"type": "mlp", "width": 96, "gated": True}]}]
    mamba = [{"type": "mamba2", "heads": 128, "head_dim": 64, "state": 128, "groups": 8, "kernel": 4, "repeat": 64}]
    delta = {"key_heads": 16, "key_dim": 128, "value_heads": 32, "value_dim": 128, "kernel": 4}
    qwen = [
        {"type": "delta_net", **delta, "repeat": 24},
        {"type": "attention", "heads": 16, "kv_heads": 4, "head_dim": 256, "gated": True, "repeat": 8},
        {"type": "mlp", "width": 12288, "gated": True, "repeat": 32},
    ]
    models = {"deepseek-v3": deepseek, "small-mistral": mistral, "mamba2-7b": mamba, "qwen3.5-9b-text": qwen}
    for name, blocks in models.items():
        record = record_named(name)
        sizes = {key: read_json(DATA / record["config"])[key] for key in ("hidden_size", "vocab_size")}
        answer = flops(written({**sizes, "blocks": [*blocks, {"type": "head"}]}), *flags(record))
        expected, ours = exact_counts(record, answer)
        assert ours == expected, name


def test_hyena_blocks_follow_their_formula(written):
    model = {"hidden_size": 100, "blocks": [{"type": "hyena", "filter": 7}, {"type": "hyena", "filter": "long"}]}
    forward = flops(written(model), "--seq-len", 1024)["forward"]
    assert (forward["linear"], forward["other"]) == (1024 * 16 * 100**2, 1024 * 100 * (2 * 18 + 14 + 10 * 10))


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ({"type": "attention", "heads": 4, "kv_head": 2}, "unknown key `kv_head`"),
        ({"type": "mlp", "width": 8}, "`blocks[0].gated` is missing"),
        ({"type": "lstm"}, "one of attention"),
        ({"repeat": 10**6, "blocks": [{"repeat": 10**6, "type": "linear", "outputs": 1}]}, "check each `repeat`"),
        ({"repeat": 10**6, "blocks": []}, "`blocks[0].blocks`"),
    ],
)
def test_mistakes_in_blocks_are_named(block, words, written):
    assert words in refusal(written({"hidden_size": 64, "blocks": [block]}), "--seq-len", 8)
