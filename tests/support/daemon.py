"""The real daemon, and a rank that speaks the protocol to it line by line."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from support.process import BINARY, eventually

# A token costs 50 GFLOP and the device peaks at 1,000 TFLOP/s, so 8,000 tokens a second are an MFU of 40%.
BASE_HELLO = {"type": "hello", "v": 1, "run": "r", "flops_per_token": 50e9, "device": {"peak_tflops": 1000}}


class Scrape:
    """One answer of `/metrics`, read by Prometheus' own Python parser."""

    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def all(self, name, **labels):
        wanted = {(key, str(value)) for key, value in labels.items()}
        return [sample for sample in self.samples if sample.name == name and wanted <= sample.labels.items()]

    def get(self, name, **labels):
        """The value of the one matching series, or None where there is none."""
        found = self.all(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def sum(self, name, **labels):
        return sum(sample.value for sample in self.all(name, **labels))


class Rank:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(30)
        self.socket.connect(str(path))
        self._replies = self.socket.makefile("rb")

    def send(self, message):
        """Sends bytes as they are, or a dict as one line without its None values."""
        if isinstance(message, dict):
            message = json.dumps({key: value for key, value in message.items() if value is not None}).encode() + b"\n"
        self.socket.sendall(message)

    def report(self, step, t, tokens=None, **totals):
        self.send({"type": "step", "step": step, "t": t, "tokens": tokens, **totals})

    def steady(self, steps, tokens_per_step=8000, seconds_per_step=1.0):
        for step in steps:
            self.report(step, step * seconds_per_step, step * tokens_per_step)

    def reply(self):
        """The next line from the daemon, or None once it has closed the connection."""
        line = self._replies.readline()
        return json.loads(line) if line else None

    def bye(self):
        self.send({"type": "bye"})
        self.close()

    def close(self):
        self._replies.close()
        self.socket.close()


class Daemon:
    """`mfud serve` on a private socket and a loopback port. It can be stopped and started again in the same place."""

    def __init__(self, *flags, env=None, command="serve"):
        self.folder = Path(tempfile.mkdtemp(prefix="mfud-"))  # pytest's folders are too long for a socket
        self.socket = self.folder / "mfud.sock"
        self.address = "127.0.0.1:0"
        self.process = None
        self._arguments = [command, *map(str, flags)]
        self._env = {**os.environ, **{key: str(value) for key, value in (env or {}).items()}}
        self._log = self.folder / "log"
        self._log.touch()
        self._ranks = []

    def start(self):
        seen = len(self.log)
        with self._log.open("ab") as log:
            command = [BINARY, *self._arguments, "--socket", self.socket, "--listen", self.address]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self._env)

        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"http://(127\.0\.0\.1:\d+)/metrics", self.log[seen:])

        self.address = eventually(listening, what=lambda: self.log)[1]
        return self

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def url(self):
        return f"http://{self.address}"

    def get(self, path):
        with urllib.request.urlopen(self.url + path, timeout=30) as response:
            return response.read().decode()

    def scrape(self):
        return Scrape(self.get("/metrics"))

    def runs(self):
        return {run["run"]: run for run in json.loads(self.get("/api/v1/runs"))["runs"]}

    def until(self, name, value=None, timeout=30, **labels):
        """The first scrape with a matching series, which must have `value` if that is given."""

        def probe():
            scrape = self.scrape()
            return any(value is None or sample.value == value for sample in scrape.all(name, **labels)) and scrape

        return eventually(probe, timeout, lambda: f"{name}{labels} = {value} in\n{self.get('/metrics')}\n{self.log}")

    def until_logged(self, text, timeout=30):
        eventually(lambda: text in self.log, timeout, lambda: f"{text!r} in\n{self.log}")

    def connect(self):
        self._ranks.append(Rank(self.socket))
        return self._ranks[-1]

    def rank(self, **hello):
        """A connection that has said hello. Keywords change BASE_HELLO, and None removes a field."""
        rank = self.connect()
        rank.send({**BASE_HELLO, **hello})
        return rank

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def stop(self, how=signal.SIGTERM, timeout=30):
        self.process.send_signal(how)
        return self.process.wait(timeout)

    def kill(self):
        self.stop(signal.SIGKILL)

    def close(self):
        for rank in self._ranks:
            rank.close()
        if self.process:
            self.kill()
        log = self.log
        shutil.rmtree(self.folder, ignore_errors=True)
        assert "panicked" not in log, log
