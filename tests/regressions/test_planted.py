"""Each slowdown that a CPU can have, planted in an unchanged loop under `mfud run`."""

import sys
from pathlib import Path

import pytest
from frameworks.harness import torchrun, under_mfud

# The slowdowns are real, so the verdicts rest on the wall clock.
pytestmark = [pytest.mark.heavy, pytest.mark.alone, pytest.mark.torch]
SCRIPT = Path(__file__).with_name("planted.py")
ALWAYS_SEEN = ["data_wait", "between_steps", "optimizer", "garbage_collection", "host_contention", "recomputation"]
ALWAYS_SEEN += ["recompilation", "padding"]
# A model whose passes are slow from the start is only a larger model.
CAUSES = [*ALWAYS_SEEN, "forward", "backward", "precision"]
OF_ONE_RANK = {"data_wait": "data_wait", "between_steps": "between_steps", "forward": "straggler"}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    names = [f"always:{kind}" for kind in ["nothing", *ALWAYS_SEEN]] + [f"later:{it}" for it in [*CAUSES, "checkpoint"]]
    return under_mfud([sys.executable, SCRIPT, *names], tmp_path_factory.mktemp("alone"))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return under_mfud(torchrun(SCRIPT, *(f"later:{kind}" for kind in OF_ONE_RANK)), tmp_path_factory.mktemp("two"))


@pytest.mark.parametrize("kind", CAUSES)
def test_a_slowdown_that_comes_later_is_a_regression_with_its_cause(alone, kind):
    regressions = alone.runs[f"later:{kind}"]["regressions"]
    assert [(it["cause"], it["ended_step"]) for it in regressions[-1:]] == [(kind, None)], regressions


@pytest.mark.parametrize("kind", OF_ONE_RANK)
def test_the_slow_rank_is_named_and_not_the_one_that_waits(two_ranks, kind):
    regressions = two_ranks.runs[f"later:{kind}"]["regressions"]
    assert [(it["cause"], it["rank"]) for it in regressions[-1:]] == [(OF_ONE_RANK[kind], 1)], regressions


@pytest.mark.parametrize("kind", ALWAYS_SEEN)
def test_a_slowdown_from_the_first_step_is_the_first_finding(alone, kind):
    findings = alone.runs[f"always:{kind}"]["findings"]
    assert [it["kind"] for it in findings[:1]] == [kind], findings
    assert findings[0]["advice"]


@pytest.mark.parametrize("kind", ["nothing", *ALWAYS_SEEN])
def test_the_parts_agree_with_a_stopwatch(alone, kind):
    seconds, parts = alone.read("stopwatch-0.json")[f"always:{kind}"], alone.runs[f"always:{kind}"]["step_parts"]
    shares = {part: each / sum(seconds.values()) for part, each in seconds.items()}
    assert {part: parts[part] for part in shares} == pytest.approx(shares, abs=0.05)


def test_a_healthy_run_has_no_finding(alone):
    assert alone.runs["always:nothing"]["findings"] == []


def test_saving_is_a_pause_and_no_regression(alone):
    run = alone.runs["later:checkpoint"]
    assert run["ranks"][0]["seconds"]["checkpoint"] > 2
    assert [it for it in run["regressions"] if it["ended_step"] is None] == []
