"""Traces from real GPUs, against independent counts and the slowdowns that were planted in them."""

import functools
import json
import os
from pathlib import Path

import pytest
from pytest import approx

from support.process import mfud
from support.traces import RECORDED, findings, profile, recorded

EXPECTED = json.loads((RECORDED / "expected.json").read_text())
PUBLIC = Path(os.environ.get("MFUD_TEST_PUBLIC_TRACES", os.devnull))
PUBLIC_EXPECTED = json.loads((PUBLIC / "expected.json").read_text()) if PUBLIC.is_dir() else {}
PLANTED = {
    "healthy": set(),
    "slow_loader": {"data_wait"},
    "hidden_loader": set(),
    "sync_per_layer": {"synchronization"},
    # A trace without Python's functions shows the pause, but not that the collector makes it.
    "garbage_collection": {"between_steps"},
    "math_attention": {"unfused_attention"},
    "slow_optimizer": {"optimizer"},
    "host_offload": {"copies"},
}


@functools.cache
def traced(name):
    return profile(recorded(name))


def flops(rank, *classes):
    return sum(rate["flops_per_second"] * rate["seconds"] for rate in rank["rates"] if rate["class"] in classes)


def assert_partition(rank, span, **microseconds):
    assert {part: seconds * 1e6 for part, seconds in rank["traced"].items()} == approx(microseconds, abs=span * 1e-4)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_partition_equals_an_independent_count(name):
    (rank,), count = traced(name)["ranks"], EXPECTED[name]
    parts = {part: count[f"{part}_us"] for part in ("compute", "exposed_copies", "idle")}
    assert_partition(rank, count["span_us"], exposed_communication=0, **parts)
    assert (rank["steps"], rank["step"]) == (3, None)
    assert any("idle time is overstated" in note for note in traced(name)["notes"])


@pytest.mark.parametrize("name", PLANTED)
def test_each_trace_gives_what_was_planted_in_it(name):
    assert set(findings(traced(name))) - {"memory_bound"} == PLANTED[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANTED)
def test_the_untraced_step_gives_the_idle_time_and_the_same_findings(name):
    # The stopwatch's host was too slow to hide the loader. In a longer run it did, at 83 ms a step.
    seconds = 0.083 if name == "hidden_loader" else EXPECTED[name]["step_seconds_untraced"]
    result = profile(recorded(name), "--step-seconds", seconds)
    busy = (EXPECTED[name]["compute_us"] + EXPECTED[name]["exposed_copies_us"]) / 3e6
    assert result["ranks"][0]["step"]["idle"] == approx(seconds - busy, abs=1e-4)
    assert set(findings(result)) - {"launch_bound", "memory_bound"} == PLANTED[name]
    shares = [finding["share"] for finding in result["findings"]]
    assert shares == sorted(shares, reverse=True) and sum(shares) <= 1
    assert result["notes"] == []
    if name == "healthy":
        assert list(findings(result)) == ["memory_bound"]


def test_the_healthy_step_by_class():
    assert list(findings(traced("healthy"))) == ["memory_bound"]
    kernels = traced("healthy")["ranks"][0]["kernels"]
    counted = {"memory_bound": 0.042, "matmul": 0.025, "attention": 0.005}
    assert {name: kernels[name] for name in counted} == approx(counted, abs=0.001)


def test_the_products_of_the_healthy_step_are_those_of_its_model():
    (rank,), tokens, layers, width = traced("healthy")["ranks"], 4 * 2048, 12, 1536
    weights = layers * (4 * width * width + 3 * width * 4096) + width * 32000
    assert flops(rank, "matmul") == approx(6 * tokens * weights, rel=1e-6)
    assert flops(rank, "attention") == approx(12 * tokens * layers * width * 2049 / 2)
    assert rank["rates"][0]["peak_flops_per_second"] == approx(989e12, rel=1e-3)


def test_convolutions_have_the_flops_that_pytorch_counts():
    assert flops(traced("resnet50")["ranks"][0], "convolution", "matmul") == approx(1555140968448)
    assert "channels_last" in findings(traced("resnet50"))["memory_bound"]["advice"]


def test_an_odd_vocabulary_is_named_with_the_size_to_pad_it_to():
    first = traced("llama_odd_vocabulary")["findings"][0]
    assert (first["kind"], first["seconds"]) == ("unaligned", approx(0.0103, abs=1e-4))
    assert "50,257 to 50,304" in first["advice"]


def test_compiled_kernels_are_not_classed_by_the_operators_in_their_names():
    compiled, replayed = traced("llama_compiled")["ranks"][0], traced("llama_graphs")["ranks"][0]
    assert {kernel["class"] for kernel in compiled["largest"] if kernel["name"].startswith("triton")} <= {
        "memory_bound"
    }
    # The same model, whose graph shows kernels but no operators.
    assert replayed["kernels"]["matmul"] == approx(compiled["kernels"]["matmul"], rel=0.1)
    assert replayed["rates"] == [] and any("CUDA graphs" in note for note in traced("llama_graphs")["notes"])


def test_a_baseline_shows_what_grew():
    arguments = recorded("host_offload"), "--baseline", recorded("healthy")
    changes = profile(*arguments, "--step-seconds", "114ms", "--baseline-step-seconds", 0.083)["changes"]
    assert (changes["step"]["before"], changes["step"]["after"]) == approx((0.083, 0.114))
    grown = changes["parts"][0]
    assert (grown["name"], grown["after"] - grown["before"]) == ("exposed_copies", approx(0.0196, abs=1e-4))
    assert changes["kernels"][0]["name"] == "Memcpy DtoH (Device -> Pinned)"
    assert (changes["new_findings"], changes["gone_findings"]) == (["copies"], [])


def test_the_text_begins_with_the_verdict():
    lines = mfud("profile", recorded("llama_odd_vocabulary"), "--step-seconds", 0.02).stdout.splitlines()
    assert lines[0] == "Rank 0, NVIDIA H200, 1 step"
    assert lines[1].startswith("A step takes 20 ms: 18")
    assert lines[3].startswith("1. Unaligned shapes, 51")


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC_EXPECTED)
def test_public_traces(name):
    result, count = profile(PUBLIC / name), PUBLIC_EXPECTED[name]
    (rank,) = result["ranks"]
    if count is None:
        assert (rank["traced"], result["findings"]) == (None, [])
        return
    # The count takes an all-reduce outside NCCL for compute.
    moved = 2120 if name.startswith("tl-b200") else 0
    parts = {"compute": count["compute"] - moved, "exposed_communication": count["exposed_comm"] + moved}
    assert_partition(rank, count["total"], exposed_copies=count["exposed_copy"], idle=count["idle"], **parts)
    assert ("recomputation" in findings(result)) == ("recompute" in name)
