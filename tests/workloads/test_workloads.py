"""FLOPs of many kinds of training under `mfud run`, against PyTorch's own counter."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from frameworks.harness import ENVIRONMENT, per_rank, torchrun, under_mfud
from pytest import approx

from support.process import background, mfud

pytestmark = pytest.mark.torch
STEPS = 5
SOURCES = "\n".join(path.read_text() for path in sorted(Path(__file__).parent.glob("*.py")))
NAMES = re.findall(r"^@case.*\ndef (\w+)", SOURCES, re.MULTILINE)
ABSENT = {
    "own_kernels_without_a_config": "enter no recorded product",
    "without_a_config_and_not_recorded": "MFUD_RECORD=0",
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workloads")
    command = [sys.executable, "-m", "workloads"]
    with background(
        [*command, "alone.json", "--count"], folder / "log", cwd=folder, env=os.environ | ENVIRONMENT
    ) as alone:
        outcome = under_mfud([*command, "tracked.json"], folder, flags=("--peak-tflops", "1", "--journal", "journal"))
        assert alone.wait() == 0, (folder / "log").read_text()
    return outcome


@pytest.fixture(scope="module")
def reports(job):
    return {run["run"]: run for run in json.loads(mfud("report", "--json", job.folder / "journal").stdout)["runs"]}


def full_attention_flops(report):
    return report["model_flops"] * report["mfu_full_attention"] / report["mfu"]


@pytest.mark.parametrize("name", NAMES)
def test_flops_and_steps_are_right_and_losses_are_the_same_to_the_bit(job, reports, name):
    alone, report = job.read("alone.json")[name], reports[name]
    assert isinstance(alone["losses"], list), alone["losses"]
    assert job.read("tracked.json")[name]["losses"] == alone["losses"]
    assert (report["steps"], report["redone_steps"], report["state"]) == (len(alone["losses"]), 0, "finished")
    if name in ABSENT:
        (why,) = report["mfu_unavailable"]
        assert report["mfu"] is None
        assert ABSENT[name] in why["detail"] and "MFUD_DECLARE='{" in why["detail"]
    else:
        assert report["mfu_unavailable"] == []
        assert full_attention_flops(report) == approx(alone["flops"], rel=0.03 if alone["varies"] else 0.01)
        assert per_rank(job.runs[name], "model_flops") == [approx(report["model_flops"])]


@pytest.mark.parametrize(
    ("name", "source", "check"),
    [
        ("padded_llama", "config", "agrees"),
        ("gpt2_with_eager_attention", "config", "agrees"),
        ("reference_with_the_adapter_off", "config", "agrees"),
        ("padded_with_frozen_layers", "recorded", "differs"),
        ("pruned", "recorded", "differs"),
        ("convolutional", "recorded", None),
        ("own_kernels_with_a_config", "config", "unchecked"),
        ("adapter_on_frozen_weights_with_own_kernels", "config", "unchecked"),
        ("pruned_and_not_recorded", "config", "unchecked"),
        ("under_the_scripts_profiler", "config", "unchecked"),
    ],
)
def test_the_api_and_the_report_say_where_the_count_is_from(job, reports, name, source, check):
    for run in (job.runs[name], reports[name]):
        assert (run["flops_source"], run["flops_check"]) == (source, check)
        assert bool(run["unrecorded"]) == (check == "unchecked")
    assert any("not checked" in note for note in reports[name]["notes"]) == (check == "unchecked")


def test_attention_is_causal_where_the_call_says_so(job, reports):
    # Two layers, three rows, four steps: each hidden pair of 20 tokens spares two products of width 48, three times.
    hidden = 2 * 3 * 4 * (20 * 19 // 2) * 2 * 2 * 48 * 3
    assert reports["gpt"]["model_flops"] == approx(job.read("alone.json")["gpt"]["flops"] - hidden)


def test_recomputation_counts_in_hfu_alone(reports):
    assert reports["recomputed"]["model_flops"] == approx(reports["gpt"]["model_flops"])
    assert reports["recomputed"]["hfu"] > 1.1 * reports["recomputed"]["mfu"]
    assert reports["gpt"]["hfu"] == approx(reports["gpt"]["mfu"])


def test_samples_are_counted_and_no_tokens_are_invented(reports):
    for name, rows, tokens in [("convolutional", 2, 0), ("speech", 2, 0), ("perceptron", 6, 0), ("gpt", 3, 60)]:
        assert (reports[name]["samples"], reports[name]["tokens"]) == (STEPS * rows, STEPS * tokens)
        assert reports[name]["samples_per_second_per_device"] == approx(rows / reports[name]["step_seconds"])


def test_a_guess_at_how_work_scales_is_an_assumption(reports):
    assert "scaled_recording" in reports["transformer_on_features_of_any_length"]["assumptions"]
    assert "typical_recording" in reports["input_without_a_tensor"]["assumptions"]
    assert "scaled_recording" not in reports["transformer_of_pytorch"]["assumptions"]


def test_attention_that_may_have_been_missed_is_named(job, reports):
    for runs in (job.runs, reports):
        named = {name for name in NAMES if any("attention" in what for what in runs[name]["uncounted"])}
        assert named == {"attention_in_a_kernel_of_its_own"}


def test_recording_says_nothing_and_leaves_no_file(job):
    assert "execution_trace" not in job.output and "training goes on" not in job.output
    assert {path.name for path in job.folder.iterdir()} == {
        "alone.json",
        "tracked.json",
        "journal",
        "log",
        "output",
        "status",
    }


def test_two_ranks_give_the_job_the_flops_of_one_process(job, tmp_path):
    runs = under_mfud(torchrun(Path(__file__).with_name("two_ranks.py")), tmp_path).runs
    (alone,) = per_rank(job.runs["gpt"], "model_flops")
    for name, batches in [("ddp", 2), ("fsdp", 2), ("tensor-parallel", 1)]:
        assert sum(per_rank(runs[name], "model_flops")) == approx(batches * alone, rel=1e-6), name
        assert runs[name]["samples"] == batches * STEPS * 3


def test_the_flags_of_mfud_run_describe_the_job(tmp_path):
    flags = ("--peak-tflops", "1", "--flops-per-token", "1000", "--precision", "fp8", "--devices", "8")
    outcome = under_mfud([sys.executable, "-m", "workloads", "out.json", "gpt"], tmp_path, flags=flags)
    run = outcome.runs["gpt"]
    assert (run["flops_source"], run["precision"]) == ("declared", "fp8")
    assert per_rank(run, "model_flops") == [(STEPS - 1) * 60 * 1000]
    assert "--devices is not used" in outcome.output
