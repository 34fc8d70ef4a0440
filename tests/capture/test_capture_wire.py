"""The daemon's part in `mfud profile`, with ranks that speak the protocol line by line and so set their own clocks."""

import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.daemon import BASE_HELLO
from support.journal import only_run, until_written
from support.process import BINARY, ROOT, background, eventually, mfud


def trace_of(rank):
    """One element-wise kernel of 16 s, which is 0.8 s for each of 20 steps."""
    step = {"ph": "X", "cat": "user_annotation", "name": "ProfilerStep#1", "pid": 1, "tid": 1, "ts": 0, "dur": 2e8}
    kernel = {"ph": "X", "cat": "kernel", "name": "vectorized_elementwise_kernel", "pid": 0, "tid": 7, "ts": 10}
    events = [step, {**kernel, "dur": 16e6, "args": {"device": 0, "stream": 7, "correlation": 1}}]
    return json.dumps({"distributedInfo": {"rank": rank}, "traceEvents": events}).encode()


class Job:
    """Two ranks in lockstep, of which only rank 0 can trace. A usual step takes 1 s, at an MFU of 40%."""

    def __init__(self, daemon, folder):
        self.daemon, self.folder, self.step, self.t = daemon, folder, 0, 0.0
        self.ranks = [daemon.rank(rank=rank, world_size=2, log_every=1, traces=rank == 0) for rank in (0, 1)]
        self.train(1, seconds=0, advance=0)
        self.train(100)

    def train(self, steps, seconds=1.0, advance=1):
        for _ in range(steps):
            self.step, self.t = self.step + advance, self.t + seconds
            for rank in self.ranks:
                rank.report(self.step, self.t, 8000 * self.step)
        eventually(lambda: [rank["step"] for rank in self.run().get("ranks", [])] == [self.step] * 2)

    def run(self):
        return self.daemon.runs().get("r", {})

    def ask(self, *flags):
        """Starts the command, and trains up to the step at which the trace begins."""
        arguments = [BINARY, "profile", "--socket", self.daemon.socket, *map(str, flags)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = subprocess.Popen(arguments, cwd=self.folder, **pipes)
        order, tracer = self.ranks[0].reply(), self.daemon.connect()
        tracer.send({"type": "tracer", "run": "r", "id": order["id"], "rank": 0})
        plan = tracer.reply()
        self.train(plan["after_step"] - self.step)
        return command, tracer, plan

    def hand_over(self, tracer, plan, packed):
        tracer.send({"type": "traced", "first_step": plan["after_step"] + 2})
        tracer.send(packed)
        tracer.close()


def test_traced_steps_are_a_pause_also_for_a_peer_that_only_waits(serve, tmp_path):
    daemon = serve("--stall-after", "1s", "--journal", tmp_path / "journal")
    job = Job(daemon, tmp_path)
    command, tracer, plan = job.ask("--json", "--steps", 20, "--at-step", 110)
    assert plan == {"type": "plan", "after_step": 108, "steps": 20}
    silent_since = json.loads(daemon.get("/api/v1/runs"))["time"]
    eventually(lambda: json.loads(daemon.get("/api/v1/runs"))["time"] > silent_since + 1.5)
    assert [(rank["state"], rank["pause"]) for rank in job.run()["ranks"]] == [("paused", "profile")] * 2
    job.train(21, seconds=10)
    job.hand_over(tracer, plan, packed := gzip.compress(trace_of(0)))
    eventually(lambda: job.run()["profiles"])
    job.train(2, seconds=7)  # the peer waits for the trace to be written
    job.train(3, seconds=1.25)
    output, errors = command.communicate(timeout=60)

    assert command.returncode == 0, errors
    assert "no trace of rank 1: its client cannot trace" in errors and "25% slower" in errors
    (kept,) = tmp_path.glob("profile-r-*/*")
    assert kept.name == "rank-0.json.gz" and kept.read_bytes() == packed
    (rank,) = json.loads(output)["ranks"]
    assert (rank["step"]["compute"], rank["step"]["idle"]) == pytest.approx((0.8, 0.2))
    run = job.run()
    assert [rank["seconds"]["profile"] for rank in run["ranks"]] == [21 * 10 + 2 * 7] * 2
    assert run["total"]["mfu"] == pytest.approx(0.4 * 110 / (107 + 3 * 1.25))
    assert run["total"]["tokens"] == 2 * 8000 * 134 and run["regressions"] == []
    (profiled,) = run["profiles"]
    assert (profiled["step_seconds"], profiled["step_seconds_after"]) == (1, 1.25)
    assert [finding["kind"] for finding in profiled["findings"]][:1] == ["memory_bound"]
    assert "Slower after the trace" in daemon.get("/page/overview")

    until_written(tmp_path / "journal", '"step_seconds_after":1.25')
    replayed = only_run(tmp_path / "journal")
    assert replayed["profiles"] == [profiled] and replayed["regressions"] == []
    assert replayed["seconds"]["profile"] == 224 and replayed["mfu"] == pytest.approx(run["total"]["mfu"])
    assert [stall for stall in replayed["stalls"] if 108 <= stall["step"] < 129] == []


def test_a_large_trace_passes_through_the_daemon_without_staying(daemon, tmp_path):
    def peak_bytes():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[1]) << 10

    job = Job(daemon, tmp_path)
    before = peak_bytes()
    command, tracer, plan = job.ask()
    second = mfud("profile", "--socket", daemon.socket, cwd=tmp_path, check=False)
    assert "another `mfud profile` of run `r` is under way" in second.stderr
    job.hand_over(tracer, plan, packed := os.urandom(12 << 20))
    _, errors = command.communicate(timeout=120)
    assert command.returncode == 2 and "rank-0.json.gz" in errors
    assert [path.read_bytes() == packed for path in tmp_path.glob("profile-r-*/*")] == [True]
    assert peak_bytes() - before < 6 << 20


def test_what_cannot_be_traced_is_refused_with_the_reason(daemon, tmp_path):
    def refusal(*flags):
        done = mfud("profile", "--socket", daemon.socket, *flags, cwd=tmp_path, check=False, timeout=120)
        assert done.returncode == 2
        return done.stderr

    assert "has no live run" in refusal()
    rank = daemon.rank(run="old")
    eventually(daemon.runs)
    assert "still warming up" in refusal()
    rank.steady(range(21))
    daemon.until("mfud_steps_total", 20)
    assert "no trace of rank 0: its client cannot trace" in refusal()
    assert "rank 3 is not connected" in refusal("--rank", 3)
    assert "no live run is called `new`; there is `old`" in refusal("--run", "new")
    assert "give another --output" in refusal("--output", "/proc/traces")
    assert "at most 20" in refusal("--steps", 21)
    assert "--baseline" in refusal("--baseline", "missing.json")
    assert "cannot be used with" in refusal("trace.json")

    script = "import mfud, time\nt = mfud.Tracker(run='bare')\nwhile True: time.sleep(0.01); t.step(); t.latest"
    env = {**os.environ, "MFUD_SOCKET": str(daemon.socket), "PYTHONPATH": str(ROOT / "python")}
    with background([sys.executable, "-B", "-c", script], daemon.folder / "bare", env=env):
        eventually(lambda: daemon.runs().get("bare", {}).get("window"))
        assert "choose one with --run: `bare`, `old`" in refusal()
        assert "no trace of rank 0: it does not use PyTorch" in refusal("--run", "bare")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as other users")
def test_only_the_user_of_a_run_may_have_it_traced(serve):
    daemon = serve("--socket-mode", "0666")
    daemon.folder.chmod(0o755)

    def connect_as(user):
        os.seteuid(user)
        try:
            return daemon.connect()
        finally:
            os.seteuid(0)

    rank = connect_as(60_001)
    rank.send({**BASE_HELLO, "traces": True})
    rank.steady(range(21))
    daemon.until("mfud_steps_total", 20)
    stranger, owner = connect_as(60_002), connect_as(60_001)
    for asker in (stranger, owner):
        asker.send({"type": "profile", "run": "r"})
    assert (stranger.reply()["reason"], owner.reply()["type"]) == ("forbidden", "asked")
    answer = {"type": "tracer", "run": "r", "id": rank.reply()["id"], "rank": 0}
    stranger.send(answer)
    assert stranger.reply() is None
    (tracer := connect_as(60_001)).send(answer)
    assert tracer.reply()["type"] == "plan"
