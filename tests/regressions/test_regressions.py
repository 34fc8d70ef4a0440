"""Regressions in real training, each with its cause and rank."""

import os
import subprocess
import sys

import pytest

from support.daemon import Daemon
from support.process import ROOT, eventually, free_port

# The faults are real sleeps, so the verdicts rest on the wall clock.
pytestmark = [pytest.mark.heavy, pytest.mark.alone, pytest.mark.torch]


@pytest.fixture(scope="module")
def daemon():
    daemon = Daemon("--linger", "1h").start()
    try:
        env = {**os.environ, "MFUD_SOCKET": str(daemon.socket), "PYTHONPATH": str(ROOT / "python")}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
        command = [sys.executable, ROOT / "tests/regressions/train.py"]
        ranks = [subprocess.Popen(command, env={**env, "RANK": str(rank)}) for rank in (0, 1)]
        try:
            assert [rank.wait(400) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
        eventually(lambda: daemon.runs()["padding"]["ended"])
        yield daemon
    finally:
        daemon.close()


@pytest.mark.parametrize(("cause", "rank"), [("data_wait", 1), ("straggler", 0), ("padding", None)])
def test_the_cause_and_the_rank_are_named(daemon, cause, rank):
    regressions = daemon.runs()[cause]["regressions"]
    assert regressions, daemon.log
    regression = regressions[-1]
    assert (regression["cause"], regression["rank"], regression["ended_step"]) == (cause, rank, None)
    # The fault begins at step 121, and half a second of steps is judged at a time. A busy machine may have slowed the
    # steps before it, which then belong to the drop; the detector's own tests check the onset under simulated time.
    assert regression["step"] <= 121 + 15, daemon.log
    assert f"{cause}: {regression['summary']}" in daemon.log
    assert daemon.scrape().get("mfud_regressions_total", run=cause, cause=cause) >= 1
