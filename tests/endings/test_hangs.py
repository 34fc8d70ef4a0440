"""The culprit of a stall: among real gloo ranks, and by what ranks report."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.journal import only_run
from support.process import ROOT, eventually

HANGING = Path(__file__).with_name("hanging.py")
PEER = """import mfud, sys, time
tracker = mfud.Tracker(run="r", rank=int(sys.argv[1]), world_size=2)
tracker.step()
time.sleep(600)
"""
SLEEPER = """
import mfud, signal, sys, time
tracker = mfud.Tracker(run="r", log_every=1)
tracker.step()
exec(sys.argv[1])
tracker.step()
time.sleep(600)
"""


@contextlib.contextmanager
def python(daemon, *args):
    env = {**os.environ, "MFUD_SOCKET": str(daemon.socket), "PYTHONPATH": str(ROOT / "python")}
    process = subprocess.Popen([sys.executable, *map(str, args)], env=env)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def stall_of(daemon, run, is_settled=lambda stall: True):
    def probe():
        stall = daemon.runs().get(run, {}).get("stall")
        return stall and is_settled(stall) and stall

    return eventually(probe, 120, lambda: daemon.runs().get(run, {}).get("stall"))


def line_of(text):
    return next(number for number, line in enumerate(HANGING.read_text().splitlines(), 1) if text in line)


def question(listener, times):
    """Stands in for a daemon, which asks only stalled ranks. It goes with a question open, as one that is killed."""
    with contextlib.ExitStack() as stack:
        pipes = []
        for _ in range(2):
            _, ends, *_ = socket.recv_fds(stack.enter_context(listener.accept()[0]), 1, 2)
            pipes.append(ends)
            for end in ends:
                stack.callback(os.close, end)
        for _ in range(times):
            for questions, _ in pipes:
                os.write(questions, b"?")
            for _, answers in pipes:
                text = b""
                while not text.endswith(b"in <module>\n"):
                    assert select.select([answers], [], [], 60)[0]
                    text += (more := os.read(answers, 1 << 16))
                    assert more, "the rank has died"
                assert b"keep_busy" not in text
        for questions, _ in pipes:
            os.write(questions, b"?")


@pytest.mark.torch
def test_questions_harm_no_rank_and_each_kind_of_hang_is_named(serve, tmp_path):
    daemon = serve("--stall-after", "1s", "--journal", tmp_path)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(folder / "s"))
            listener.listen()
            listener.settimeout(300)
            ranks = [stack.enter_context(python(daemon, HANGING, folder, rank)) for rank in range(2)]
            for _ in range(2):
                question(listener, 500)
        (folder / "questioned").touch()

        def named(run, evidence):
            return stall_of(daemon, run, lambda it: (it["rank"], it["evidence"], len(it["stacks"])) == (1, evidence, 2))

        stall = named("loader", "loading_data")
        assert (stall["part"], f"hanging.py:{line_of('== self.blocks_at')} in __getitem__" in stall["stack"]) == (
            "data",
            True,
        )
        assert daemon.scrape().get("mfud_stall_culprit", run="loader", rank=1, part="data") == 5
        (folder / "loader").touch()
        assert named("spin", "not_waiting")["stack"][0] == f"hanging.py:{line_of('os.F_OK')} in spin"
        (folder / "spin").touch()
        assert named("stop", "no_answer")["stack"] is None
        ranks[1].send_signal(signal.SIGCONT)
        summary = named("other_collective", "other_collective")["summary"]
        assert f"(barrier), at hanging.py:{line_of('dist.barrier')} in other_collective" in summary
    daemon.stop()
    assert only_run(tmp_path, "--run", "other_collective")["stalls"][-1]["summary"] == summary


@pytest.mark.parametrize(
    ("log_every", "steps", "blamed"),
    [(1, [21, 21, 20, 21], "rank 2 is behind"), (1, [21] * 4, "all ranks"), (10, [27, 24, 21, 24], "all ranks")],
)
def test_only_a_rank_that_owes_a_report_is_behind(serve, log_every, steps, blamed):
    daemon = serve("--stall-after", "300ms")
    for number, step in enumerate(steps):
        daemon.rank(rank=number, world_size=4, log_every=log_every).steady([0, 1, 10, 20, step])
    stall_of(daemon, "r", lambda stall: stall["summary"].startswith(blamed) and stall["step"] == max(steps))


def test_equal_stacks_are_merged_and_blame_nobody(serve):
    daemon = serve("--stall-after", "300ms")
    with python(daemon, "-c", PEER, 0), python(daemon, "-c", PEER, 1):
        stall = stall_of(daemon, "r", lambda stall: [it["ranks"] for it in stall["stacks"]] == [[0, 1]])
    assert (stall["rank"], stall["summary"]) == (None, "all ranks have stopped reporting, at <string>:4 in <module>")


def test_a_script_that_handles_the_signal_is_not_asked(serve):
    daemon = serve("--stall-after", "300ms")
    with python(daemon, "-c", SLEEPER, "signal.signal(signal.SIGURG, lambda *_: sys.exit(9))") as process:
        stall = stall_of(daemon, "r", lambda stall: stall["seconds"] > 3 and stall["step"] == 2)
        assert (stall["stacks"], process.poll()) == ([], None)
