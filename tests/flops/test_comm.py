"""`mfud comm` against the collectives of real PyTorch, and against sums worked out here."""

import json

import pytest
from oracle.records import DATA
from training.wire import torchrun

from support.process import ROOT, mfud

LLAMA_8B = 8_030_261_248


def comm(*args):
    """Each strategy's collectives by name, and its total."""
    plans = json.loads(mfud("comm", "--json", *args).stdout)["strategies"]
    return {plan["strategy"]: {**{part["name"]: part for part in plan["collectives"]}, "total": plan} for plan in plans}


@pytest.mark.torch
def test_payloads_equal_what_pytorch_sends_on_two_ranks():
    config = DATA / "configs/small-llama.json"
    measured = json.loads(torchrun(2, ROOT / "tests/oracle/collectives.py", config, 3).stdout.splitlines()[-1])
    plans = comm(config, "--data-parallel", 2, "--grad-accum", 3, "--param-dtype", "bf16", "--grad-dtype", "fp32")
    payloads = {
        name: {it["name"]: it["payload_bytes"] for it in plan["total"]["collectives"]} for name, plan in plans.items()
    }
    assert payloads == measured


def test_a_ring_sends_all_but_the_own_part_and_an_all_reduce_twice_that():
    plans = comm("llama-3.1-8b", "--data-parallel", 8, "--grad-dtype", "bf16", "--bandwidth", "50GB/s")
    lap = 2 * LLAMA_8B * 7 // 8
    assert plans["ddp"]["total"]["bytes_per_rank"] == plans["fsdp-no-reshard"]["total"]["bytes_per_rank"] == 2 * lap
    assert plans["fsdp"]["forward_all_gather"]["seconds"] == pytest.approx(lap / 50e9)


def test_bandwidth_has_a_unit_and_no_default():
    layout = ["llama-3.1-8b", "--data-parallel", 8, "--strategy", "ddp"]
    assert comm(*layout, "--bandwidth", "400Gb/s") == comm(*layout, "--bandwidth", "50 GB/s")
    assert comm(*layout)["ddp"]["total"]["seconds"] is None
    assert "Seconds need --bandwidth" in mfud("comm", *layout).stdout
    for rate in ("50", "0GB/s", "50gb/s", "nanGB/s"):
        assert "unit" in mfud("comm", *layout, "--bandwidth", rate, check=False).stderr


def test_ring_attention_passes_the_grouped_keys_and_values():
    layout = ["--context-parallel", 4, "--data-parallel", 2, "--seq-len", 8192, "--micro-batch-size", 3]
    plan = comm("llama-3.1-8b", *layout, "--grad-accum", 5)["ddp"]
    shard = 3 * 2048 * 2 * 8 * 128 * 2
    assert plan["ring_attention_forward"]["bytes_per_rank"] == 5 * 32 * 3 * shard
    assert plan["ring_attention_backward"]["bytes_per_rank"] == 2 * 5 * 32 * 3 * shard
    assert plan["gradient_all_reduce"]["ranks"] == 8
    assert "Not counted: what recurrent" in mfud("comm", "evo2-7b", *layout).stdout


def test_lora_gathers_every_weight_and_reduces_only_the_adapters():
    plan = comm("llama-3.1-8b", "--data-parallel", 2, "--lora-rank", 16)["fsdp"]
    assert plan["gradient_reduce_scatter"]["payload_bytes"] == 4 * 6_815_744
    assert plan["forward_all_gather"]["payload_bytes"] == 2 * (LLAMA_8B + 6_815_744)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "--data-parallel"),
        (["--context-parallel", 2], "--seq-len"),
        (["--context-parallel", 3, "--seq-len", 8], "not a multiple"),
    ],
)
def test_an_incomplete_layout_says_what_it_lacks(args, words):
    done = mfud("comm", "llama-3.1-8b", *args, check=False)
    assert done.returncode == 2 and words in done.stderr
