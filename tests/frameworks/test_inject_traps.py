"""The loops of frameworks/traps/, all in one process under `mfud run`."""

import sys

import pytest

from frameworks import plan
from frameworks.harness import per_rank, under_mfud

pytestmark = pytest.mark.torch
STEPS, TOKENS = 4, 4 * 2 * 24


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return under_mfud([sys.executable, "-m", "frameworks.traps"], tmp_path_factory.mktemp("traps"))


@pytest.fixture(scope="module")
def script(job):
    """What each trap returned, and what mfud said and Python warned of meanwhile."""
    results = job.read("results.json")

    def of(name):
        assert "crash" not in results[name], results[name]["crash"]
        return results[name]

    return of


def counts(run):
    return (*per_rank(run, "steps"), run["total"]["tokens"])


@pytest.mark.parametrize(
    "name",
    [
        "dictionary_batch",
        "keyword_of_its_own",
        "mask_by_position",
        "small_module_first",
        "two_optimizers",
        "optimizer_that_calls_its_base",
        "reference_pass",
        "evaluation_with_gradients",
        "never_in_training_mode",
        "whole_model_checkpointed",
        "whole_model_checkpointed_selectively",
        "traced_halfway",
        "reentrant_checkpointing",
        "other_checkpointing",
        "lora",
        "direct_forward",
        "older_lightning_package_with_a_batch_of_its_own",
        "lightning_with_two_optimizers",
        "fabric",
    ],
)
def test_counts_are_exact(job, script, name):
    assert script(name)["said"] == []
    assert counts(job.runs[name]) == (STEPS, TOKENS)


@pytest.mark.parametrize(
    ("name", "graphs"),
    [
        ("compiled_wrapper", 1),
        ("compiled_after_the_optimizer", 1),
        ("compiled_in_place", 1),
        ("compiled_halfway", 1),
        ("compiled_with_a_graph_break", 2),
        ("compiled_function_declared", 1),
        ("compiled_teacher_first", 1),
        ("lightning_compiled", 1),
    ],
)
def test_compiled_models_are_counted_and_compiled_once(job, script, name, graphs):
    assert (script(name)["result"], script(name)["said"]) == (graphs, [])
    assert not [warning for warning in script(name)["warned"] if "hook" in warning]
    assert counts(job.runs[name]) == (STEPS, TOKENS)


def test_a_compiled_model_under_trainer(job, script):
    assert script("trainer_compiled")["result"] == 1
    assert counts(job.runs["trainer_compiled"]) == (5, sum(plan.LENGTHS))


def test_an_input_without_a_tensor_has_flops_but_no_tokens(job, script):
    run = job.runs["input_without_a_tensor"]
    assert (script("input_without_a_tensor")["said"], counts(run)) == ([], (STEPS, 0))
    # Each of 24 tokens meets matrices of 8 x 8 and 8 x 32, forward and for two gradients, twice a step.
    assert per_rank(run, "model_flops") == pytest.approx([(STEPS - 1) * 2 * 24 * 6 * (64 + 256)])


def test_what_cannot_be_counted_has_steps_and_says_what_to_declare(job, script):
    name = "compiled_function"
    (said,) = script(name)["said"]
    assert "MFUD_DECLARE" in said
    assert "tokens_per_step" in said
    assert counts(job.runs[name]) == (STEPS, 0)
    assert "no_tokens" in [gap["reason"] for gap in job.runs[name]["mfu_unavailable"]]


def test_a_compiled_function_is_compiled_once_and_a_declared_cost_gives_it_an_mfu(job, script):
    assert script("compiled_function")["result"] == 1
    assert per_rank(job.runs["compiled_function_declared"], "model_flops") == [(STEPS - 1) * 48 * 1000]


def test_a_compiled_function_over_a_module_with_hooks_compiles_at_most_once_more(script):
    assert script("compiled_function_over_hooks")["result"] <= 2


def test_a_model_that_goes_out_of_sight_is_reported(job, script):
    outcome = script("compiled_function_halfway")
    assert outcome["result"] == 1
    assert "compiled function" in outcome["said"][0]
    assert per_rank(job.runs["compiled_function_halfway"], "step") == [14]


def test_a_compiled_optimizer_hides_the_steps_and_mfud_says_so(job, script):
    assert script("compiled_optimizer")["result"] == 1
    assert "no optimizer step can be seen" in job.output


def test_an_inner_loop_loses_none_of_the_models_tokens(job, script):
    script("inner_loop")
    assert job.runs["inner_loop"]["total"]["tokens"] == TOKENS


def test_an_update_that_the_scaler_skips_merges_two_steps_and_keeps_their_tokens(job):
    assert counts(job.runs["skipped_update"]) == (STEPS - 1, TOKENS)


def test_a_teachers_pass_is_training_time(job):
    assert "eval" not in job.runs["reference_pass"]["ranks"][0]["seconds"]


def test_the_model_is_described_however_it_is_called(job):
    whole, direct, lora = (
        per_rank(job.runs[name], "model_flops") for name in ("whole_llama", "direct_forward", "lora")
    )
    assert direct == whole  # the head is counted
    assert 0.5 * whole[0] < lora[0] < 0.75 * whole[0]  # two of three matrix products, and small adapters
    assert job.runs["other_checkpointing"]["recompute"] == "full"
    assert [job.runs[name]["precision"] for name in ("whole_llama", "autocast", "fabric")] == ["fp32", "bf16", "bf16"]
    assert per_rank(job.runs["fabric"], "model_flops") == lora


def test_a_misspelt_declaration_is_pointed_out(job, script):
    assert "log_evry" in script("misspelt_declaration")["said"][0]
    assert counts(job.runs["misspelt_declaration"]) == (STEPS, TOKENS)


def test_a_watched_model_can_be_saved_copied_and_exported(script):
    assert script("copied_and_exported")["result"] == {"mentions_mfud": False, "same": [True, True, True]}


@pytest.mark.parametrize(
    ("name", "steps"), [("own_tracker_first", STEPS), ("own_tracker_later", STEPS), ("trainer_with_own_tracker", 1)]
)
def test_a_script_with_its_own_tracker_is_not_counted_twice(job, script, name, steps):
    assert script(name)["said"] == []
    assert counts(job.runs[name]) == (steps, steps * 1000)


@pytest.mark.parametrize(
    ("name", "run"), [("trainer_callback", "named_by_the_callback"), ("lightning_callback", "named_by_lightning")]
)
def test_a_scripts_own_callback_is_the_only_one(job, script, name, run):
    assert script(name)["said"] == []
    assert name not in job.runs
    assert counts(job.runs[run]) == (5, sum(plan.LENGTHS))
    assert job.runs[run]["precision"] == "bf16"


def test_trainers_reporters_get_mfu_though_they_come_before_the_callback(job, script):
    logs = script("trainer_callback")["result"]
    assert any(row.get("mfud/mfu", 0) > 0 for row in logs)
    assert all("loss" in row for row in logs if "mfud/mfu" in row)


@pytest.mark.heavy
def test_trainers_evaluations_are_pauses(job):
    # One evaluation before the first step, and one after the last; one rank reads twice what each of two would.
    assert job.runs["named_by_the_callback"]["ranks"][0]["seconds"]["eval"] >= 2 * 2 * plan.EVAL_SECONDS


def test_the_accelerate_recipe(job, script):
    assert script("accelerate_recipe")["said"] == []
    assert counts(job.runs["accelerate_recipe"]) == (3, 20 * 32)
