"""What the detector has learnt outlasts daemons, deleted segments and launches, and can be overruled."""

import os
import sys

import pytest
from pytest import approx

from support.daemon import BASE_HELLO
from support.journal import only_run, segments
from support.process import eventually, mfud

SENDER = """
import json, os, pathlib, socket, sys, time
first, pace, steps = map(int, sys.argv[1:])
link = socket.socket(socket.AF_UNIX)
link.connect(os.environ["MFUD_SOCKET"])
send = lambda **message: link.sendall(json.dumps(message).encode() + b"\\n")
send(type="hello", v=1, run="r", first_step=first, flops_per_token=50e9, device={"peak_tflops": 1000})
while first and not any('"memory"' in path.read_text() for path in pathlib.Path().rglob("*.jsonl")):
    time.sleep(0.05)
for step in range(steps):
    send(type="step", step=first + step, t=4 * pace * step, tokens=32000 * step)
"""


def train(daemon, rank, steps, slow_from):
    """Steps of 4 s at 40%, and of 8 s after `slow_from`."""
    for step in steps:
        rank.report(step, 4 * (step + max(step - slow_from, 0)), 32_000 * step)
    daemon.until("mfud_rank_step", steps[-1])
    return daemon.runs()["r"]


def levels(run):
    return [(it["baseline"], it["mfu"], it["ended_step"]) for it in run["regressions"]]


def test_an_open_regression_outlasts_the_segments_in_which_it_began(serve, tmp_path):
    daemon = serve("--journal", tmp_path, "--journal-size", "100kB", "--accept-after", "0s")
    train(daemon, daemon.rank(attempt="a"), range(4001), slow_from=600)
    daemon.stop()
    assert not any('"report":{"step":1000,' in path.read_text() for path in segments(tmp_path))
    assert levels(only_run(tmp_path)) == [(approx(0.4), approx(0.2, rel=0.1), None)]

    daemon.start().until_logged("baselines recovered")
    run = train(daemon, daemon.rank(attempt="a"), range(4000, 4101), slow_from=600)
    assert (levels(run), run["since_step"]) == ([(approx(0.4), approx(0.2, rel=0.1), None)], 4000)
    assert "Since step 4,000" in mfud("status", "--listen", daemon.address).stdout


def test_a_requeued_job_is_judged_by_its_earlier_launch(tmp_path):
    mfud("run", "--", sys.executable, "-c", SENDER, 0, 1, 600, cwd=tmp_path)
    done = mfud("run", "--", sys.executable, "-c", SENDER, 500, 2, 600, cwd=tmp_path, timeout=60)
    assert "MFU fell from 40% to 20%" in done.stderr
    assert levels(only_run(tmp_path / ".mfud")) == [(approx(0.4), approx(0.2), None)]


def test_a_level_is_accepted_on_request_and_stays_on_record(serve, tmp_path):
    daemon = serve("--journal", tmp_path)
    rank = daemon.rank()
    train(daemon, rank, range(601), slow_from=600)
    for name, complaint in [("r", "in no regression"), ("other", "no run `other`")]:
        refusal = mfud("accept", name, "--socket", daemon.socket, check=False)
        assert (refusal.returncode, complaint in refusal.stderr) == (2, True)
    train(daemon, rank, range(601, 1001), slow_from=600)
    mfud("accept", "r", env={"MFUD_SOCKET": str(daemon.socket)})
    run = train(daemon, rank, range(1001, 1401), slow_from=600)
    assert run["mfu_baseline"] == approx(0.2, rel=0.05)
    assert [(it["baseline"], it["accepted"]) for it in run["regressions"]] == [(approx(0.4), True)]
    daemon.stop()
    assert only_run(tmp_path)["regressions"] == run["regressions"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as other users")
def test_only_the_runs_own_user_may_accept(serve):
    daemon = serve("--socket-mode", "0666")
    daemon.folder.chmod(0o755)

    def connect_as(user):
        os.seteuid(user)
        try:
            return daemon.connect()
        finally:
            os.seteuid(0)

    rank = connect_as(60_001)
    rank.send(BASE_HELLO)
    train(daemon, rank, range(1001), slow_from=600)
    replies = []
    for asker in map(connect_as, [60_002, 60_001]):
        asker.send({"type": "accept", "run": "r"})
        replies.append(asker.reply())
    assert (replies[0]["reason"], replies[1]) == ("forbidden", {"type": "done"})


def test_a_level_is_accepted_by_itself_after_the_set_time(serve):
    daemon = serve("--accept-after", "1h")
    rank = daemon.rank()
    assert not train(daemon, rank, range(1001), slow_from=600)["regressions"][0]["accepted"]
    train(daemon, rank, range(1001, 1401), slow_from=600)
    eventually(lambda: daemon.runs()["r"]["regressions"][0]["accepted"])
