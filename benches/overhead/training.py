"""How much slower an unchanged training script runs under `mfud run`.

A machine drifts by more than the effect, so the two trainers of a pair live side by side and take short turns. Two
processes also differ by chance, for as long as they live, so the interval is taken over several pairs.
"""

# The harness of the tests has no types.
# mypy: disable-error-code="import-not-found"
from __future__ import annotations

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from overhead import meter, table
from support.process import BINARY, mfud

PAIRS, TURNS = 10, 16
# A turn holds one report, so that a median over turns leaves none of the tracker's work out.
STEPS_A_TURN, WARMUP_STEPS = 10, 20
# The 97.5% point of Student's t, for 2 pairs and more.
STUDENT = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262]
ENVIRONMENT = {
    "MFUD_DECLARE": json.dumps({"flops_per_token": 3e6}),
    # Whether the allocator happens to hand memory back after each step would decide the comparison.
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
}


def measure(folder: Path, scaled: meter.Scaled) -> Iterator[str]:
    pairs = [pair(folder / str(number), scaled(TURNS, least=2)) for number in range(scaled(PAIRS, least=2))]
    for clock, what in enumerate(("Training under `mfud run`, time per step", "The same, in the trainer's CPU time")):
        ratios = [statistics.median(ours[clock] / plain[clock] for ours, plain in turns) for turns in pairs]
        slowdown = statistics.mean(ratios) - 1
        margin = STUDENT[min(len(ratios) - 2, len(STUDENT) - 1)] * statistics.stdev(ratios) / math.sqrt(len(ratios))
        low, high = slowdown - margin, slowdown + margin
        plain = statistics.median(plain[clock] for turns in pairs for _, plain in turns) / STEPS_A_TURN * 1e3
        target = "≤ +0.5%: undecided" if low <= 0.005 < high else table.verdict("≤ +0.5%", high <= 0.005)
        ours, interval = f"{plain * (1 + slowdown):.2f} ms", f"{slowdown:+.2%} (95%: {low:+.2%} to {high:+.2%})"
        yield table.cells(what, ours, f"without: {plain:.2f} ms", interval, target if clock == 0 else "")


def pair(folder: Path, turns: int) -> list[tuple[list[float], list[float]]]:
    """For each turn, the wall and CPU seconds under mfud, and those without."""
    folder.mkdir()
    under_mfud = [BINARY, "run", "--listen", "127.0.0.1:0", "--peak-tflops", "0.1", "--journal", folder / "journal"]
    with trainer([*under_mfud, "--"], folder / "ours.log") as ours, trainer([], folder / "plain.log") as plain:
        for train in (ours, plain):
            train(WARMUP_STEPS)
        seconds = []
        for turn in range(turns):
            taken = {train: train(STEPS_A_TURN) for train in ((ours, plain) if turn % 2 else (plain, ours))}
            seconds.append((taken[ours], taken[plain]))
    (run,) = json.loads(mfud("report", "--json", folder / "journal").stdout)["runs"]
    assert run["mfu"] and run["windows"][-1]["step"] == WARMUP_STEPS + turns * STEPS_A_TURN, run
    return seconds


@contextlib.contextmanager
def trainer(launcher: Sequence[str | Path], log: Path) -> Iterator[Callable[[int], list[float]]]:
    command = [*launcher, sys.executable, Path(__file__).with_name("trainer.py")]
    # As for a user, only `mfud run` puts the client on the path.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | ENVIRONMENT
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as errors, subprocess.Popen(command, env=env, stderr=errors, **pipes) as process:

        def train(steps: int) -> list[float]:
            assert process.stdin and process.stdout
            print(steps, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, log.read_text()
            return [float(seconds) for seconds in answer.split()]

        yield train
        process.communicate()
