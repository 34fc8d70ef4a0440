"""Unmodified Trainer, Lightning, Accelerate and plain PyTorch scripts on two ranks, under `mfud run`."""

import csv
import json
import os
import subprocess
import sys

import pytest

from frameworks import plan
from frameworks.harness import ENVIRONMENT, SCRIPTS, per_rank, torchrun, under_mfud
from support.process import ROOT

pytestmark = pytest.mark.torch
WITH_CALLBACK = ["with_trainer", "with_lightning"]
PLAIN = ["with_accelerate", "with_torch"]
each_script = pytest.mark.parametrize("script", WITH_CALLBACK + PLAIN)
fresh_and_resumed = pytest.mark.parametrize("resume", [False, True])


def epochs(resume):
    return plan.EPOCHS - plan.RESUME_EPOCH * resume


def assert_exact(run, resume):
    assert per_rank(run, "steps") == [epochs(resume) * plan.STEPS_PER_EPOCH] * plan.RANKS
    assert per_rank(run, "step") == [plan.EPOCHS * plan.STEPS_PER_EPOCH] * plan.RANKS
    assert per_rank(run, "state") == ["finished"] * plan.RANKS
    assert run["total"]["tokens"] == epochs(resume) * sum(plan.LENGTHS)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    # Without a warm-up every step's FLOPs count, whichever samples the shuffling puts first.
    return under_mfud(torchrun("all_four.py", folder), folder, {"MFUD_DECLARE": '{"warmup_steps": 0}'})


@each_script
@fresh_and_resumed
def test_steps_and_real_tokens_are_exact(job, script, resume):
    assert_exact(job.runs[f"{script}-{resume}"], resume)


@each_script
def test_flops_follow_from_the_config_and_the_documents_lengths(job, script):
    run = job.runs[f"{script}-False"]
    weights = plan.LAYERS * (4 * plan.HIDDEN**2 + 3 * plan.HIDDEN * plan.INTERMEDIATE) + plan.HIDDEN * plan.VOCABULARY
    palm = sum(6 * weights * length + 12 * plan.LAYERS * plan.HIDDEN * length**2 for length in plan.LENGTHS)
    assert run["total"]["mfu_full_attention"] * sum(per_rank(run, "peak_flops")) == pytest.approx(plan.EPOCHS * palm)
    assert run["total"]["breakdown"]["padding"] > 0
    assert (run["precision"], run["assumptions"]) == ("fp32", [])


@pytest.mark.heavy
@each_script
def test_slow_evaluations_and_saves_lower_goodput_and_not_mfu(job, script):
    run = job.runs[f"{script}-False"]
    rank = run["ranks"][0]
    assert rank["seconds"]["eval"] >= plan.EPOCHS * plan.EVAL_SECONDS
    if script in WITH_CALLBACK:
        assert rank["seconds"]["checkpoint"] >= plan.EPOCHS * plan.SAVE_SECONDS
    assert rank["peak_flops"] <= 1.0001e12 * rank["seconds"]["train"]  # no pause is in MFU's denominator
    assert run["total"]["goodput"] < 1


@pytest.mark.heavy
@each_script
def test_a_slow_loader_is_training_time_and_shows_as_data_wait(job, script):
    rank = job.runs[f"{script}-False"]["ranks"][0]
    slept = plan.EPOCHS * len(plan.LENGTHS) / plan.RANKS * plan.SAMPLE_SECONDS
    # A plain loop's first batch is fetched before its model is found.
    assert rank["data_wait_seconds"] >= slept * (1 if script in WITH_CALLBACK else 0.9)
    assert rank["peak_flops"] >= 1e12 * slept
    assert rank["forward_seconds"] > 0
    assert rank["data_wait_seconds"] + rank["forward_seconds"] < rank["seconds"]["train"]


def test_callbacks_find_the_logging_frequency_and_recomputation(job):
    assert [job.runs[f"{script}-False"]["log_every"] for script in WITH_CALLBACK] == [2, 2]
    assert [job.runs[f"{script}-False"]["recompute"] for script in WITH_CALLBACK] == ["full", "none"]


def test_mfu_is_in_the_trainers_history(job):
    rows = [row for row in job.read("with_trainer/log-False-0.json") if "mfud/mfu" in row]
    assert rows
    assert all(row["mfud/mfu"] > 0 and row["mfud/step"] <= row["step"] for row in rows)


def test_mfu_is_in_lightnings_logger_at_its_own_step(job):
    with (job.folder / "with_lightning/lightning_logs/resume-False/metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["mfud/mfu"]]
    assert rows
    assert all(float(row["mfud/mfu"]) > 0 and int(row["step"]) == int(row["mfud/step"]) - 1 for row in rows)


def test_fsdp_ranks_count_their_own_batches_at_the_policys_precision(job):
    run = job.runs["fsdp"]
    assert (run["total"]["tokens"], run["precision"], run["model_type"]) == (2 * 3 * 24, "bf16", "llama")


def test_tensor_parallel_ranks_share_a_batch_even_on_a_mesh_without_names(job):
    assert job.runs["tensor-parallel"]["total"]["tokens"] == 3 * 24


def test_a_possible_pipeline_is_not_counted_until_its_layout_is_declared(job):
    assert (job.runs["pipeline"]["total"]["tokens"], job.runs["pipeline"]["mfu"]) == (0, None)
    assert "torch.distributed.pipelining may have split the model" in job.output
    assert job.runs["pipeline-declared"]["total"]["tokens"] == 3 * 24


def test_only_ranks_report_and_nothing_else_is_said(job):
    assert len(job.runs) == 4 * 2 + 4
    assert [line for line in job.output.splitlines() if "mfud: " in line and "pipelining" not in line] == []


def test_the_jax_recipe(tmp_path):
    outcome = under_mfud([sys.executable, ROOT / "examples/jax_loop.py"], tmp_path, {"JAX_PLATFORMS": "cpu"})
    run = outcome.runs["jax_loop"]
    assert (run["step"], run["total"]["tokens"]) == (30, 30 * 8 * 32)
    assert per_rank(run, "model_flops") == [29 * 8 * 32 * 6 * 64 * 256]


@pytest.mark.heavy
@each_script
def test_each_script_alone_has_the_same_losses_with_and_without_mfud(tmp_path, script):
    def command(folder, resume):
        arguments = [folder, *["--resume"] * resume]
        if script == "with_lightning":  # it starts its second rank itself
            return [sys.executable, SCRIPTS / f"{script}.py", *arguments]
        return torchrun(f"{script}.py", *arguments)

    def losses(folder, resume):
        return [json.loads((folder / f"losses-{resume}-{rank}.json").read_text()) for rank in range(plan.RANKS)]

    bare, watched = tmp_path / "bare", tmp_path / "watched"
    for resume in (False, True):
        subprocess.run(command(bare, resume), env={**os.environ, **ENVIRONMENT}, cwd=tmp_path, check=True)
        (tmp_path / str(resume)).mkdir()
        assert_exact(under_mfud(command(watched, resume), tmp_path / str(resume)).runs[script], resume)
        assert all(losses(bare, resume))
        assert losses(watched, resume) == losses(bare, resume)


@pytest.mark.heavy
def test_ranks_that_are_spawned_or_forked(tmp_path):
    runs = under_mfud([sys.executable, SCRIPTS / "spawning.py"], tmp_path).runs
    assert per_rank(runs["spawned"], "steps") == [plan.STEPS_PER_EPOCH] * plan.RANKS
    assert per_rank(runs["forked"], "state") == ["finished"]
    assert [runs[name]["total"]["tokens"] for name in ("spawned", "forked")] == [sum(plan.LENGTHS)] * 2
