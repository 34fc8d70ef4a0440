"""What the client puts on the wire, and a clock for it that the test moves."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import mfud
from mfud._totals import COUNTS
from support.process import ROOT

CLIENT_ENV = {**os.environ, "PYTHONPATH": f"{ROOT}/python:{ROOT}/tests"}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
# As BASE_HELLO: 8,000 tokens a second are an MFU of 40%.
BASE = {"run": "r", "flops_per_token": 50e9, "device": {"peak_tflops": 1000}}


class Recorder:
    """A socket that accepts connections and says nothing."""

    def __init__(self, folder):
        self.path = Path(folder) / "recorder.sock"
        self._server = socket.socket(socket.AF_UNIX)
        self._server.settimeout(30)
        self._server.bind(str(self.path))
        self._server.listen()

    def tracker(self, *model, **options):
        return mfud.Tracker(*model, socket=self.path, **options)

    def accept(self):
        connection = self._server.accept()[0]
        connection.settimeout(30)
        return connection

    def messages(self):
        """All of the next connection, to its end."""
        with self.accept() as connection, connection.makefile("rb") as lines:
            return [json.loads(line) for line in lines]

    def hello(self, *model, **options):
        self.tracker(*model, **options).close()
        return self.messages()[0]

    def totals(self, *batches, **options):
        """The counts in the last report, after one step over these micro-batches."""
        with self.tracker(**{"device": "cpu", **options}) as tracker:
            for batch in batches:
                tracker.add(batch)
            tracker.step()
        return {name: total for name, total in self.messages()[-2].items() if name in COUNTS or name == "parts"}

    def close(self):
        self._server.close()


class Clock:
    def __init__(self):
        self.now = 5000.0

    def steps(self, tracker, count, seconds=1.0, micro_batches=(8000,)):
        for _ in range(count):
            for tokens in micro_batches:
                tracker.add(tokens=tokens)
            self.now += seconds
            tracker.step()


def python(code, *, check=True, flags=(), **env):
    """Runs `code` in a process of its own."""
    env = {**CLIENT_ENV, **{name: str(value) for name, value in env.items()}}
    done = subprocess.run([sys.executable, *flags, "-c", code], env=env, capture_output=True, text=True, timeout=300)
    assert not check or done.returncode == 0, done.stderr
    return done


def torchrun(ranks, *arguments, check=True, **env):
    command = [sys.executable, *TORCHRUN, f"--nproc-per-node={ranks}", *map(str, arguments)]
    env = {**CLIENT_ENV, **{name: str(value) for name, value in env.items()}}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=560)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
