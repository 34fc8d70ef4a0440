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
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from overhead import meter, table
from support.process import BINARY, mfud

STEP_SECONDS, TARGET = 0.02, 0.005
PAIRS, WINDOWS_WITH_ITSELF, WINDOWS_WITH_ANOTHER = 10, 50, 10
LOG_EVERY, WARMUP_STEPS = 10, 20
MICRO_BATCH_SIZE, MOST_SEQ_LEN = 3, 256
# The 97.5% point of Student's t, for 2 pairs and more.
STUDENT = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262]
ENVIRONMENT = {
    "MFUD_DECLARE": json.dumps({"flops_per_token": 3e6}),
    # Whether the allocator happens to hand memory back after each step would decide the comparison.
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
}

Trainer = Callable[[int, str], list[float]]
"""Takes a sequence length and the kinds of some steps, as `trainer.py` does, and returns their seconds."""
Steps = list[tuple[float, float]]
"""The seconds of each step with mfud, and of its partner without."""


def measure(folder: Path, scaled: meter.Scaled) -> Iterator[str]:
    with trainer([], folder / "calibration.log") as plain:
        seq_len = calibrated(plain)
    windows = scaled(WINDOWS_WITH_ITSELF, least=2), scaled(WINDOWS_WITH_ANOTHER, least=2)
    with_itself, with_another = zip(*(pair(folder / str(n), seq_len, *windows) for n in range(scaled(PAIRS, least=2))))
    yield row("Training under `mfud run`, time per step", "the same process, past the hooks", with_itself, TARGET)
    yield row("", "another process, without mfud", with_another)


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


def pair(folder: Path, seq_len: int, windows_with_itself: int, windows_with_another: int) -> tuple[Steps, Steps]:
    folder.mkdir()
    under_mfud = [BINARY, "run", "--listen", "127.0.0.1:0", "--peak-tflops", "0.1", "--journal", folder / "journal"]
    with trainer([*under_mfud, "--"], folder / "ours.log") as ours, trainer([], folder / "plain.log") as plain:
        for train in (ours, plain):
            train(seq_len, "1" * WARMUP_STEPS)
        # In this order, since the time of a step depends on the weights.
        with_another = beside_another(ours, plain, seq_len, windows_with_another)
        with_itself = beside_itself(ours, seq_len, windows_with_itself)
    # mfud saw every step that went through its hooks, and no other.
    steps = WARMUP_STEPS + len(with_itself) + len(with_another)
    (run,) = json.loads(mfud("report", "--json", folder / "journal").stdout)["runs"]
    assert run["mfu"] and run["windows"][-1]["step"] == steps, run
    assert run["tokens"] == steps * MICRO_BATCH_SIZE * seq_len, run
    return with_itself, with_another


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
def trainer(launcher: Sequence[str | Path], log: Path) -> Iterator[Trainer]:
    command = [*launcher, sys.executable, Path(__file__).with_name("trainer.py")]
    # As for a user, only `mfud run` puts the client on the path.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | ENVIRONMENT
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as errors, subprocess.Popen(command, env=env, stderr=errors, **pipes) as process:

        def train(seq_len: int, kinds: str) -> list[float]:
            assert process.stdin and process.stdout
            print(seq_len, kinds, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, log.read_text()
            return [float(seconds) for seconds in answer.split()]

        yield train
        process.communicate()
