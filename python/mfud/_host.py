"""What the trainer suffered on its host, from counters that others keep. Reading them takes a moment."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import sys
from functools import partial
from itertools import accumulate
from pathlib import Path
from threading import get_native_id
from time import monotonic_ns

from mfud import _torch

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_THROTTLED = re.compile(rb"throttled_(usec|time) (\d+)")


class Host:
    def __init__(self) -> None:
        self.gpu: int | None = None
        self._collector = _Collector()
        self._schedstat = _open(f"/proc/self/task/{get_native_id()}/schedstat")
        self._cpu_stat = _open(_stat_of_limited_cgroup())
        self._last = self._read()

    def since_last(self) -> dict[str, float]:
        """The counters that have grown, and by how much."""
        last, self._last = self._last, self._read()
        return {name: total - last[name] for name, total in self._last.items() if total > last.get(name, total)}

    def _read(self) -> dict[str, float]:
        compilations = _torch.compile_seconds()
        totals = {"compilations": len(compilations), "compiling": sum(compilations)}
        if (seconds := self._collector.seconds()) is not None:
            totals["garbage_collection"] = seconds
        with contextlib.suppress(OSError, IndexError, ValueError):  # the thread or the cgroup may be gone
            if self._schedstat is not None:
                totals["cpu_wait"] = int(os.pread(self._schedstat, 128, 0).split()[1]) / 1e9
            if self._cpu_stat is not None and (found := _THROTTLED.search(os.pread(self._cpu_stat, 1024, 0))):
                totals["cpu_throttled"] = int(found[2]) / (1e6 if found[1] == b"usec" else 1e9)
        if self.gpu is not None:
            with contextlib.suppress(RuntimeError, KeyError):  # a custom allocator keeps no statistics
                stats = sys.modules["torch"].cuda.memory_stats_as_nested_dict(self.gpu)
                totals["allocator_retries"] = stats["num_alloc_retries"]
                totals["allocator_calls"] = stats["num_device_alloc"] + stats["num_device_free"]
        return totals

    def close(self) -> None:
        self._collector.close()
        files, self._schedstat, self._cpu_stat = (self._schedstat, self._cpu_stat), None, None
        for file in files:
            if file is not None:
                with contextlib.suppress(OSError):
                    os.close(file)


class _Collector:
    """Times Python's garbage collector, with a callback in which no Python code runs.

    A signal that comes during a collection is handled in the next Python code. Were that a callback's, the collector
    would swallow what the handler raises, and the script would miss its Ctrl-C or its preemption.
    """

    def __init__(self) -> None:
        self._sums = {"start": 0, "stop": 0}
        """Of the times at which collections started, and of those at which they stopped."""
        # The collector calls `callback(phase, info)`. This one gets the property `phase`, which adds the time.
        phases = {
            phase: property(
                partial(next, map(partial(self._sums.__setitem__, phase), accumulate(iter(monotonic_ns, 0))))
            )
            for phase in self._sums
        }
        self._callback = partial(getattr, type("Phases", (), phases)())
        self._began = monotonic_ns()
        gc.callbacks.append(self._callback)

    def seconds(self) -> float | None:
        """None in the middle of a collection."""
        nanoseconds = self._sums["stop"] - self._sums["start"]
        return nanoseconds / 1e9 if 0 <= nanoseconds <= monotonic_ns() - self._began else None

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)


def _open(path: str | Path | None) -> int | None:
    try:
        return None if path is None else os.open(path, os.O_RDONLY)
    except OSError:
        return None


def _stat_of_limited_cgroup() -> Path | None:
    """The `cpu.stat` of the nearest cgroup around this process that has a quota of CPU time, in either version."""
    with contextlib.suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # A container may see its own cgroup as the root, under the host's name for it.
            for inner in (Path(path), *Path(path).parents):
                folder = _CGROUPS / ("cpu" if controllers else "") / inner.relative_to("/")
                quota = folder / ("cpu.cfs_quota_us" if controllers else "cpu.max")
                if quota.exists() and quota.read_text()[:1].isdigit():
                    return folder / "cpu.stat"
    return None
