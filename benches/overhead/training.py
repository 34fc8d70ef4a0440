"""How much slower a training script runs under `mfud run`.

A machine drifts by more than the effect, so the two sides of a pair take short turns. Two processes also differ by
chance, for as long as they live, and by several times the target. So one process is paired with itself, and goes past
mfud's hooks in every other step. Pairs of processes then show that nothing large lies outside the hooks.
"""

# The harness of the tests has no types.
# mypy: disable-error-code="import-not-found"
from __future__ import annotations

import contextlib
import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from overhead import meter, table
from support.process import BINARY, mfud

STEP_SECONDS, TARGET = 0.02, 0.005
PAIRS, WINDOWS_WITH_ITSELF, WINDOWS_WITH_ANOTHER = 10, 50, 10
LOG_EVERY, WARMUP_STEPS = 10, 20
MICRO_BATCH_SIZE, MOST_SEQ_LEN = 3, 256
# The 97.5% point of Student's t, for 2 pairs and more.
STUDENT = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262]
ENVIRONMENT = {
    # Whether the allocator happens to hand memory back after each step would decide the comparison.
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
}

OWN_MEASURE = re.compile(r'"step":(\d+),.*"overhead":([-\d.e]+)')

Trainer = Callable[..., list[float]]
"""Takes the words of a line for `trainer.py`, and returns its answer."""
Steps = list[tuple[float, float]]
"""The seconds of each step with mfud, and of its partner without."""


class Pair(NamedTuple):
    with_itself: Steps
    with_another: Steps
    operators: tuple[float, float]
    """In a step with mfud, and in one without."""
    own_seconds: float
    """What the client measured of itself, in seconds a step."""


def measure(folder: Path, scaled: meter.Scaled) -> Iterator[str]:
    with trainer([], [], folder / "calibration.log") as plain:
        seq_len = calibrated(plain)
    windows = scaled(WINDOWS_WITH_ITSELF, least=2), scaled(WINDOWS_WITH_ANOTHER, least=2)
    for batches, mask in (("without a mask", []), ("with a mask", ["mask"])):
        pairs = [pair(folder / f"{batches} {n}", mask, seq_len, *windows) for n in range(scaled(PAIRS, least=2))]
        with_itself, with_another, operators, own_seconds = zip(*pairs)
        yield row(f"Training under `mfud run`, {batches}", "the same process, past the hooks", with_itself, TARGET)
        yield row("", "another process, without mfud", with_another)
        ours, plain_ones = map(statistics.mean, zip(*operators))
        yield table.cells(
            "", f"{ours:,.1f} operators a step", f"past the hooks: {plain_ones:,.1f}", f"{ours - plain_ones:+.1f}", ""
        )
        yield table.cells("", f"{statistics.mean(own_seconds) * 1e6:.0f} µs by the client's own measure", "", "", "")


def ratio(steps: Steps) -> float:
    """One median over all steps would leave out the report, so each place in a window has its own."""
    places = (steps[place::LOG_EVERY] for place in range(LOG_EVERY))
    return statistics.mean(statistics.median(ours / plain for ours, plain in place) for place in places)


def row(what: str, beside: str, pairs: Sequence[Steps], target: float | None = None) -> str:
    ratios = [ratio(steps) for steps in pairs]
    slowdown = statistics.mean(ratios) - 1
    margin = STUDENT[min(len(ratios) - 2, len(STUDENT) - 1)] * statistics.stdev(ratios) / math.sqrt(len(ratios))
    low, high = slowdown - margin, slowdown + margin
    plain = statistics.median(plain for steps in pairs for _, plain in steps) * 1e3
    verdict = ""
    if target:
        bound = f"≤ {target:+.1%}"
        verdict = f"{bound}: undecided" if low <= target < high else table.verdict(bound, high <= target)
    ours, interval = f"{plain * (1 + slowdown):.2f} ms", f"{slowdown:+.2%} (95%: {low:+.2%} to {high:+.2%})"
    return table.cells(what, ours, f"{beside}: {plain:.2f} ms", interval, verdict)


def calibrated(train: Trainer) -> int:
    """The sequence length at which a step takes `STEP_SECONDS` on this machine."""
    seq_len = 64
    for _ in range(6):
        seconds = statistics.median(train(seq_len, "1" * 15))
        seq_len = min(max(round(seq_len * STEP_SECONDS / seconds), 1), MOST_SEQ_LEN)
    return seq_len


def pair(folder: Path, mask: list[str], seq_len: int, windows_with_itself: int, windows_with_another: int) -> Pair:
    folder.mkdir()
    under_mfud = [BINARY, "run", "--listen", "127.0.0.1:0", "--peak-tflops", "0.1", "--journal", folder / "journal"]
    with trainer([*under_mfud, "--"], mask, folder / "ours.log") as ours, trainer([], mask, folder / "log") as plain:
        for train in (ours, plain):
            train(seq_len, "1" * WARMUP_STEPS)
        with_another = beside_another(ours, plain, seq_len, windows_with_another)
        with_itself = beside_itself(ours, seq_len, windows_with_itself)
        counted = [statistics.mean(ours("count", seq_len, kind * LOG_EVERY)) for kind in "10"]
    # mfud saw every step that went through its hooks, and no other. A batch has one token of padding.
    steps = WARMUP_STEPS + len(with_itself) + len(with_another) + LOG_EVERY
    (run,) = json.loads(mfud("report", "--json", folder / "journal").stdout)["runs"]
    assert run["mfu"] and run["windows"][-1]["step"] == steps, run
    assert run["tokens"] == steps * (MICRO_BATCH_SIZE * seq_len - len(mask)), run
    return Pair(with_itself, with_another, (counted[0], counted[1]), own_seconds(folder / "journal", steps - LOG_EVERY))


def own_seconds(journal: Path, last_step: int) -> float:
    """Between the warm-up and `last_step`, after which the profiler ran."""
    lines = (line for file in journal.rglob("*.jsonl") for line in file.read_text().splitlines())
    totals = {int(found[1]): float(found[2]) for line in lines if (found := OWN_MEASURE.search(line))}
    return (totals[last_step] - totals[WARMUP_STEPS]) / (last_step - WARMUP_STEPS)


def beside_itself(train: Trainer, seq_len: int, windows: int) -> Steps:
    orders = random.choices(("10", "01"), k=windows * LOG_EVERY)
    seconds = train(seq_len, "".join(orders))
    return [(a, b) if order == "10" else (b, a) for order, a, b in zip(orders, seconds[::2], seconds[1::2])]


def beside_another(ours: Trainer, plain: Trainer, seq_len: int, windows: int) -> Steps:
    """They take turns of a whole window, since a process that has waited finds the CPU's caches cold."""
    steps: Steps = []
    for window in range(windows):
        taken = {train: train(seq_len, "1" * LOG_EVERY) for train in ((ours, plain) if window % 2 else (plain, ours))}
        steps += zip(taken[ours], taken[plain])
    return steps


@contextlib.contextmanager
def trainer(launcher: Sequence[str | Path], arguments: list[str], log: Path) -> Iterator[Trainer]:
    command = [*launcher, sys.executable, Path(__file__).with_name("trainer.py"), *arguments]
    # As for a user, only `mfud run` puts the client on the path.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | ENVIRONMENT
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as errors, subprocess.Popen(command, env=env, stderr=errors, **pipes) as process:

        def train(*words: object) -> list[float]:
            assert process.stdin and process.stdout
            print(*words, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, log.read_text()
            return [float(seconds) for seconds in answer.split()]

        yield train
        process.communicate()
