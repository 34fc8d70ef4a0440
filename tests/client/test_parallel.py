"""Real trainings on two gloo ranks: under each kind of parallelism, and beside a daemon in trouble."""

import contextlib
import json
import types

import pytest
from training import llama, scenarios
from training.wire import torchrun

from support.daemon import Daemon

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    output = tmp_path_factory.mktemp("scenarios")
    with contextlib.ExitStack() as stack:
        daemons = {
            name: stack.enter_context(contextlib.closing(Daemon("--linger", "1h"))).start()
            for name in ("healthy", "frozen", "killed")
        }
        places = {name: {"socket": str(daemon.socket), "pid": daemon.process.pid} for name, daemon in daemons.items()}
        torchrun(2, scenarios.__file__, json.dumps({"output": str(output), **places}))
        yield types.SimpleNamespace(output=output, **daemons)


def work(daemon, run, ranks=2):
    """The job's tokens and model FLOPs."""
    for rank in range(ranks):
        scrape = daemon.until("mfud_rank_state", 1, run=run, rank=rank, state="finished")
    return scrape.sum("mfud_tokens_total", run=run), scrape.sum("mfud_model_flops_total", run=run)


def test_one_process_gets_the_independent_counts(jobs):
    documents = llama.documents(batch for batches in scenarios.steps() for batch in batches)
    # PyTorch counts the whole square of attention: take off the pairs that the causal mask hides.
    per_pair = 12 * llama.example.SHAPE["num_hidden_layers"] * llama.example.SHAPE["hidden_size"]
    hidden = sum(len(ids) * (len(ids) - 1) // 2 for ids in documents)
    expected = (sum(map(len, documents)), llama.counted_flops(documents) - per_pair * hidden)
    assert work(jobs.healthy, "alone", ranks=1) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("run", ["fsdp2", "tensor", "pipeline"])
def test_two_ranks_do_the_work_of_one_process(jobs, run):
    assert work(jobs.healthy, run) == pytest.approx(work(jobs.healthy, "alone", ranks=1), rel=1e-12)


def test_the_example_gives_the_same_flops_under_fsdp2(jobs):
    tokens, flops = work(jobs.healthy, "example-fsdp2")
    assert (tokens, flops) == pytest.approx(work(jobs.healthy, "tracked"), rel=1e-12)
    assert flops > 0


@pytest.mark.parametrize("run", ["tracked", "absent", "frozen", "killed"])
def test_the_examples_losses_are_bit_identical_to_those_without_a_tracker(jobs, run):
    def losses(run):
        return [json.loads((jobs.output / run / f"rank{rank}.json").read_text())["losses"] for rank in range(2)]

    assert losses(run) == losses("untracked")
    assert len(losses(run)[0]) == llama.STEPS


def test_the_daemons_were_really_harmed_and_the_frozen_one_lost_nothing(jobs):
    assert jobs.killed.process.wait(30) == -9
    with open(f"/proc/{jobs.frozen.process.pid}/status") as status:
        assert "T (stopped)" in status.read()
    jobs.frozen.thaw()
    assert work(jobs.frozen, "frozen") == pytest.approx(work(jobs.healthy, "tracked"), rel=1e-12)
    assert "untracked" not in jobs.healthy.runs()
