"""CPU time and memory of a running process, and comparisons that the machine's moods do not decide."""

from __future__ import annotations

import ctypes
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

Name = TypeVar("Name")
Trial = Callable[[], float]


class Scaled(Protocol):
    """Multiplies an amount of work by `--scale`."""

    def __call__(self, count: int, least: int = 1) -> int: ...


def cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    """Over all its threads, in user and kernel mode, to the nanosecond."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def cpu_spent(process: subprocess.Popen[bytes], work: Callable[[], object]) -> float:
    before = cpu_seconds(process)
    work()
    return cpu_seconds(process) - before


def mebibytes(process: subprocess.Popen[bytes], kind: str = "VmRSS") -> float:
    size = re.search(rf"{kind}:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    assert size, f"process {process.pid} has no {kind}"
    return int(size[1]) / 1024


def medians(trials: dict[Name, Trial], rounds: int) -> dict[Name, float]:
    """The median result of each of the named `trials`. They take turns, in an order that reverses with each round."""
    results: dict[Name, list[float]] = {name: [] for name in trials}
    for turn in range(rounds):
        for name in reversed(trials) if turn % 2 else trials:
            results[name].append(trials[name]())
    return {name: statistics.median(values) for name, values in results.items()}
