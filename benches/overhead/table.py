"""The results, as the Markdown of docs/benchmarks.md."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path


def heading() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    system = f"Linux {platform.release().split('-')[0]}, Python {platform.python_version()}"
    columns = "| What | mfud | Beside | Ratio | Target |\n|---|---|---|---|---|"
    return f"{cores}, {system}; load average {os.getloadavg()[0]:.1f} at the start.\n\n{columns}"


def row(
    what: str, ours: str, beside: str, ratio: float, at_most: float | None = None, at_least: float | None = None
) -> str:
    if at_most is not None:
        target = verdict(f"≤ {at_most:g}x", ratio <= at_most)
    elif at_least is not None:
        target = verdict(f"≥ {at_least:g}x", ratio >= at_least)
    else:
        target = ""
    return cells(what, ours, beside, f"{number(ratio)}x", target)


def cells(*texts: str) -> str:
    return f"| {' | '.join(texts)} |"


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def number(value: float) -> str:
    """Three significant digits."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:#.3g}"


def microseconds(seconds: float) -> str:
    return f"{number(seconds * 1e6)} µs"
