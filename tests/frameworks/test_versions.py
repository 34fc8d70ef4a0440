"""Frameworks that mfud does not know. The later PyTorch is the installed one, with its version or a name changed."""

import pytest
from training.wire import python

from support.daemon import Daemon
from support.process import eventually

# Each case is a fork, so that PyTorch is imported only once.
CASES = """
import os, sys, torch, torch._dynamo
from mfud import inject

def later():
    torch.__version__ = "3.1.0+cpu"

def later_without_a_name():
    later()
    del torch._C._current_graph_task_id

def detached():
    before = torch.optim.Optimizer.__init__
    inject.attach("torch", torch)
    torch.optim.SGD([torch.ones(1, requires_grad=True)])
    inject.FRAMEWORKS[0].detach()
    assert torch.optim.Optimizer.__init__ is before and torch.nn.Module._compiled_call_impl is None

def known():
    pass

torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()  # imports the rest
for case in (later, later_without_a_name, detached, known):
    if os.fork() == 0:
        os.dup2(1, 2)
        os.environ["MFUD_RUN"] = case.__name__
        print("case", case.__name__, flush=True)
        case()
        inject.attach("torch", torch)
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            (loss := model(torch.zeros(2, 6, dtype=torch.long)).sum()).backward()
            optimizer.step()
        print("loss", loss.item())
        sys.exit()
    os.wait()
"""


@pytest.fixture(scope="module")
def outcome():
    """Each case's lines of output, and the runs that the daemon saw."""
    daemon = Daemon("--linger", "1h").start()
    try:
        cases = python(CASES, MFUD_SOCKET=daemon.socket).stdout.split("case ")[1:]
        eventually(lambda: [bool(run["ended"]) for run in daemon.runs().values()] == [True, True], what=lambda: cases)
        return {name: lines for name, *lines in map(str.splitlines, cases)}, daemon.runs()
    finally:
        daemon.close()


@pytest.mark.torch
def test_a_later_pytorch_costs_one_warning_and_is_still_tracked(outcome):
    output, runs = outcome
    warning, loss = output["later"]
    assert "torch 3.1.0+cpu is newer" in warning
    assert [loss] == output["known"] == output["detached"]
    assert (runs["later"]["step"], runs["later"]["total"]["tokens"]) == (5, 5 * 12)


@pytest.mark.torch
def test_a_missing_name_costs_one_warning_and_training_goes_on_untracked(outcome):
    output, runs = outcome
    warning, loss = output["later_without_a_name"]
    assert "_current_graph_task_id" in warning
    assert [loss] == output["detached"]
    assert sorted(runs) == ["known", "later"]


@pytest.mark.torch
def test_a_trainer_without_the_method_that_mfud_wraps_costs_one_warning():
    script = """
import types, torch
from mfud import inject
inject.attach("lightning.pytorch.trainer.trainer", types.SimpleNamespace(Trainer=type("Trainer", (), {})))
"""
    (warning,) = python(script).stderr.splitlines()
    assert "_run_stage" in warning
