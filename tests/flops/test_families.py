"""Every family against the oracle's counts of small models, which tests/oracle/regenerate.py writes."""

import json

import pytest
from oracle.records import DATA, exact_counts, family_lines, flags, flops, read_json, restored

from support.process import mfud

FAMILIES = sorted(path.stem for path in (DATA / "families").iterdir())
#: No class of transformers builds these on their own. The text models are counted inside their multimodal ones.
WITHOUT_A_CLASS = {
    "codonfm",
    "evo2",
    "nv_esm",
    "internlm",
    "internlm2",
    "mimo",
    "qwen2_vl_text",
    "qwen2_5_vl_text",
    "qwen3_vl_text",
    "qwen3_vl_moe_text",
}
#: What mfud may refuse by name instead of counting it, and where.
REFUSED = {
    "add_cross_attention": FAMILIES,
    "is_folding_model": ["esm"],
    "sparse_prediction": ["modernbert"],
    "use_bidirectional_attention": ["gemma", "gemma2"],
    "is_causal": ["gemma4_text", "llama4_text", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "minimax_m3_vl_text"],
    "use_prompt": ["mvp"],
    "add_adapter": ["wav2vec2"],
    "architectures": [
        "bart",
        "esmc",
        "eurobert",
        "gpt2",
        "mt5",
        "t5",
        "umt5",
        "mbart",
        "mvp",
        "plbart",
        "openai-gpt",
        "wav2vec2",
    ],
}


def with_adapters_unmerged(line, plain, on_experts):
    """The oracle's counts if the `on_experts` parameters of adapters on stacked experts ran for each token.

    That is how mfud charges them, whereas PEFT adds them to the experts' weights once a pass. `plain` is without LoRA.
    """
    config, everywhere = plain["saved"], line["lora"]["target_modules"] == "all-linear"

    def size(*names):
        return next(config[name] for name in names if name in config)

    experts = size("n_routed_experts", "moe_num_experts", "num_local_experts", "num_experts")
    hidden, inner = size("hidden_size"), size("moe_intermediate_size", "intermediate_size")
    # An adapter's size goes with its matrix's rows plus columns, and the fused gate and up matrix gets twice the rank.
    # The router's adapter runs for every token.
    router, expert = (hidden + experts) * everywhere, 2 * (hidden + 2 * inner) + (inner + hidden)
    in_use = (
        on_experts * (router + size("num_experts_per_tok", "moe_k", "moe_topk") * expert) // (router + experts * expert)
    )

    per_parameter = 2 * line["batch"] * line["seq_len"]
    frozen_and_dense = plain["forward"]["linear"] + per_parameter * (line["params"] - plain["params"] - on_experts)
    adapters = per_parameter * in_use
    forward, train = {**line["forward"], "linear": frozen_and_dense + adapters}, dict(line["train"])
    # The first two have their router under "linear"; the third's first experts need no gradient for their input.
    if everywhere and config["model_type"] not in ("afmoe", "hunyuan_v1_moe", "cohere2_moe"):
        # The oracle has filed all the experts' work under "other". A frozen matrix runs twice, and an adapter thrice.
        train["linear"] += 2 * (frozen_and_dense - line["forward"]["linear"]) + 3 * adapters
    else:
        del train["linear"]  # It includes gradients of the merged weights, which cannot be told from the rest.
    return {**line, "forward": forward, "train": train}


def check(model_type, line, config, path):
    path.write_text(json.dumps(config))
    done = mfud("flops", "--json", path, *flags(line), check=False)
    case = f"{line['written']} {line.get('lora', '')}"
    if done.returncode:
        allowed = [key for key, families in REFUSED.items() if model_type in families and key in line["written"]]
        assert any(f"`{key}`" in done.stderr for key in allowed), f"{case}: {done.stderr}"
        return False
    answer = json.loads(done.stdout)
    if "lora" in line:
        assert answer["trainable_parameters"] == line["params_with_grad"], case
        on_experts = sum(row["trainable_parameters"] for row in answer["blocks"] if row["block"].startswith("experts"))
        if on_experts and answer["forward"]["linear"] != line["forward"]["linear"]:
            line = with_adapters_unmerged(line, family_lines(model_type)[0], on_experts)
    elif answer["uncounted"][:1] == ["vision tower"]:
        assert answer["trainable_parameters"] == pytest.approx(line["params_with_grad"], rel=0.005), case
    # transformers builds mT5 tied whatever the config says, and unties it on loading. mfud counts the checkpoint.
    elif (model_type, config.get("tie_word_embeddings")) != ("mt5", False):
        assert answer["parameters"] == pytest.approx(line["params"], rel=0.005), case
    expected, ours = exact_counts(line, answer)
    assert ours == expected, case
    return True


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_matches_the_oracle_as_written_and_as_saved(model_type, tmp_path):
    lines = family_lines(model_type)
    counted = [
        check(model_type, line, restored(line[form], lines[0][form]), tmp_path / "config.json")
        for line in lines
        if "fails" not in line
        for form in ("written", "saved")
    ]
    assert counted[0] and sum(counted) >= 4


def test_every_family_is_proven_and_documented():
    listed = flops("--list")
    assert set(listed["families"]) == set(FAMILIES) | WITHOUT_A_CLASS
    assert len(FAMILIES) >= 170
    page = (DATA.parents[2] / "docs/models.md").read_text()
    assert [name for name in listed["families"] + listed["presets"] if f"`{name}`" not in page] == []


@pytest.fixture(scope="module")
def oracle():
    from oracle import regenerate

    regenerate.quieten()
    return regenerate


@pytest.mark.torch
def test_every_family_matches_as_a_live_config(oracle, tmp_path):
    for model_type in FAMILIES:
        line = family_lines(model_type)[0]
        assert check(model_type, line, oracle.parse(line["written"]).to_dict(), tmp_path / "config.json"), model_type


@pytest.mark.torch
def test_most_causal_types_of_transformers_are_proven():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    assert len(set(FAMILIES) & set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)) >= 140


@pytest.mark.torch
def test_an_empty_text_config_has_the_dimensions_of_its_class(oracle, written):
    wrapped = {family.text for family in oracle.cases.FAMILIES.values() if family.text} - {
        "clip_text_model",
        "siglip_text_model",
    }
    for model_type in wrapped | {"qwen2", "qwen3", "gemma", "gemma2", "phi3"}:
        empty = {"model_type": model_type}
        omitted, stated = (
            flops(written({"model_type": "llava", "text_config": text}), "--seq-len", 5000)
            for text in (empty, oracle.parse(empty).to_dict())
        )
        assert omitted["train"] == stated["train"], model_type
        assert any(note.startswith("text_config.hidden_size = ") for note in omitted["assumed"])


@pytest.mark.heavy
@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_oracle_still_counts_each_family_as_recorded(model_type, oracle):
    first_only = model_type in oracle.cases.FURTHER
    assert oracle.count_family(model_type, first_only) == family_lines(model_type)[: 1 if first_only else None]


@pytest.mark.heavy
def test_the_oracle_still_counts_the_small_reference_models_as_recorded(oracle):
    small = [record for record in read_json(DATA / "expected.json") if record["name"].startswith("small-")]
    assert len(small) >= 9 and [oracle.count_record(record) for record in small] == small
