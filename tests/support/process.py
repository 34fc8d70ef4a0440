"""Paths, ports, waiting, and child processes that end with their test."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("MFUD_TEST_BINARY") or ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/mfud")


def mfud(*args, check=True, env=None, **options):
    """Runs the real binary to its end."""
    command = [BINARY, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})}, **options)
    assert not check or done.returncode == 0, done.stderr
    return done


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(probe, timeout=30, what=None):
    """Returns the first true result of `probe`. A refused connection counts as not yet."""
    deadline = time.monotonic() + timeout
    while True:
        with contextlib.suppress(OSError):
            if result := probe():
                return result
        assert time.monotonic() < deadline, f"waited {timeout} s for {what() if callable(what) else what or probe}"
        time.sleep(0.03)


@contextlib.contextmanager
def background(command, log, **options):
    """Runs a server for the length of a `with` block, its output going to the file `log`."""
    with open(log, "wb") as output:
        process = subprocess.Popen([*map(str, command)], stdout=output, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
