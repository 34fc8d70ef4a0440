"""CPU time and memory of a running process, and comparisons that the machine's moods do not decide."""

import ctypes
import re
import statistics
import time
from pathlib import Path


def cpu_seconds(process):
    """Over all its threads, in user and kernel mode, to the nanosecond."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def cpu_spent(process, work):
    before = cpu_seconds(process)
    work()
    return cpu_seconds(process) - before


def mebibytes(process, kind="VmRSS"):
    return int(re.search(rf"{kind}:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def medians(trials, rounds):
    """The median result of each of the named `trials`. They take turns, in an order that reverses with each round."""
    results = {name: [] for name in trials}
    for turn in range(rounds):
        for name in reversed(trials) if turn % 2 else trials:
            results[name].append(trials[name]())
    return {name: statistics.median(values) for name, values in results.items()}
