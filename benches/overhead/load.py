"""The servers under measurement, and the ranks and scrapers that keep them busy. All of it stays on this machine."""

# The harness of the tests has no types.
# mypy: disable-error-code="import-not-found"
from __future__ import annotations

import contextlib
import http.client
import os
import subprocess
from pathlib import Path

from support.daemon import Daemon, Rank
from support.hardware import gpu_uuid
from support.process import background, eventually, free_port
from support.tools import debian

TOKENS_PER_STEP = 30_000


def totals(step: int) -> dict[str, float]:
    """What a rank has to say when its tracker sees batches, the loader and forward passes."""
    tokens = TOKENS_PER_STEP * step
    counts = {"tokens": tokens, "slots": 32_768 * step, "length_squares": 4096 * tokens}
    seconds = {"data_wait": step * 0.0123456789, "forward": step * 1.23456789}
    return {"step": step, "t": round(step * 4.123456789, 9), **counts, **seconds}


def report(step: int) -> bytes:
    fields = ",".join(f'"{name}":{value}' for name, value in totals(step).items())
    return f'{{"type":"step",{fields}}}\n'.encode()


class Job:
    """Ranks that go through the same steps, each on a connection of its own."""

    def __init__(self, socket: str | Path, ranks: int) -> None:
        self.ranks = [eventually(lambda: Rank(socket)) for _ in range(ranks)]
        self.steps = 0
        for rank in self.ranks:
            rank.socket.settimeout(None)  # or Python would poll before each write

    def hello(self, run: str = "llama-8b", **fields: object) -> Job:
        for number, rank in enumerate(self.ranks):
            place = {"rank": number, "world_size": len(self.ranks)}
            device = {"name": "NVIDIA H100 80GB HBM3", "uuid": gpu_uuid(number)}
            workload = {"model": "llama-3.1-8b", "seq_len": 8192, "device": device}
            rank.send({"type": "hello", "v": 1, "run": run, **place, **workload, **fields})
        return self

    def send(self, steps: int, per_write: int = 1) -> None:
        lines = [report(step) for step in range(self.steps, self.steps + steps)]
        self.steps += steps
        writes = [rank.socket.sendall for rank in self.ranks]
        for first in range(0, steps, per_write):
            text = b"".join(lines[first : first + per_write])
            for write in writes:
                write(text)

    def settle(self) -> list[object]:
        """Returns once all has been read, which shows in the answers to a line that is no report."""
        for rank in self.ranks:
            rank.send(b"?\n")
        return [rank.reply() for rank in self.ranks]

    def check_booked_by(self, daemon: Daemon) -> None:
        scrape = daemon.scrape()
        assert scrape.sum("mfud_tokens_total") == len(self.ranks) * (self.steps - 1) * TOKENS_PER_STEP, daemon.log
        assert scrape.get("mfud_mfu_ratio"), daemon.log

    def close(self) -> None:
        for rank in self.ranks:
            rank.bye()


class Web:
    """A connection that is kept alive, as Prometheus keeps its own."""

    def __init__(self, address: str) -> None:
        self._connection = http.client.HTTPConnection(address, timeout=30)

    def request(self, method: str, path: str, body: bytes | None = None) -> bytes:
        self._connection.request(method, path, body)
        response = self._connection.getresponse()
        text = response.read()
        assert response.status == 200, text
        return text

    def scrape(self) -> bytes:
        return self.request("GET", "/metrics")


def serve(stack: contextlib.ExitStack, *flags: str | Path, env: dict[str, str] | None = None) -> Daemon:
    return stack.enter_context(contextlib.closing(Daemon(*flags, env=env))).start()


def serve_bare(stack: contextlib.ExitStack, folder: Path) -> tuple[subprocess.Popen[bytes], Path]:
    """The bare reader's process and socket."""
    command = [os.environ["MFUD_TEST_BARE_READER"], folder / "bare.sock"]
    return stack.enter_context(background(command, folder / "bare.log")), folder / "bare.sock"


def serve_peer(
    stack: contextlib.ExitStack, folder: Path, program: str, *flags: str
) -> tuple[subprocess.Popen[bytes], str]:
    """The process and address of one of Prometheus' programs."""
    address, log = f"127.0.0.1:{free_port()}", folder / f"{program}.log"
    command = [debian(program, program), f"--web.listen-address={address}", *flags]
    process = stack.enter_context(background(command, log))
    eventually(lambda: Web(address).scrape(), what=log.read_text)
    return process, address
