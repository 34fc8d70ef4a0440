"""What a report costs the daemon."""

from __future__ import annotations

import contextlib
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from overhead import load, meter, table

ROUNDS, REPORTS_A_ROUND, PUSHES_A_ROUND = 9, 160_000, 400
# Longer than the journal waits between two writes.
JOURNAL_SECONDS = 0.25


def beside_peers(folder: Path, scaled: meter.Scaled) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        reports = scaled(REPORTS_A_ROUND)
        trials = {
            "mfud": daemon_trial(stack, folder / "usual", 8, reports),
            "windows": daemon_trial(stack, folder / "windows", 8, reports // 2, log_every=1),
            "bare": bare_trial(stack, *load.serve_bare(stack, folder), 8, reports),
            "gateway": gateway_trial(stack, folder, scaled(PUSHES_A_ROUND)),
        }
        rate = {name: 1 / seconds for name, seconds in meter.medians(trials, scaled(ROUNDS)).items()}

    def row(what: str, ours: str, peer: str, name: str, **target: float) -> str:
        beside = f"{name}: {table.number(rate[peer])}"
        return table.row(what, table.number(rate[ours]), beside, rate[ours] / rate[peer], **target)

    yield row("Reports ingested per CPU-second", "mfud", "bare", "bare tokio reader")
    yield row("", "mfud", "gateway", "Pushgateway", at_least=100)
    yield row("The same, every report closing a window", "windows", "bare", "bare tokio reader")


def by_ranks(folder: Path, scaled: meter.Scaled) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        reports, bare, trials = scaled(2 * REPORTS_A_ROUND), load.serve_bare(stack, folder), {}
        for ranks in (8, 1024):
            trials["mfud", ranks] = daemon_trial(stack, folder / str(ranks), ranks, reports)
            trials["bare", ranks] = bare_trial(stack, *bare, ranks, reports)
        cost = meter.medians(trials, scaled(ROUNDS // 2 + 1))
    many, few = (table.microseconds(cost["mfud", ranks]) for ranks in (1024, 8))
    ours, bare_ratio = (cost[name, 1024] / cost[name, 8] for name in ("mfud", "bare"))
    beside = f"at 8 ranks: {few} (the bare reader's ratio: {table.number(bare_ratio)}x)"
    yield table.row("CPU per report at 1,024 ranks", many, beside, ours, at_most=1.25)


def daemon_trial(stack: contextlib.ExitStack, journal: Path, ranks: int, reports: int, **hello: Any) -> meter.Trial:
    """Each trial sends a round of reports, and returns the server's CPU seconds for one of them."""
    daemon = load.serve(stack, "--journal", journal, "--journal-size", "256MB")
    job = stack.enter_context(contextlib.closing(load.Job(daemon.socket, ranks))).hello(**hello)
    job.settle()
    steps = max(20, reports // ranks)

    def work() -> None:
        job.send(steps)
        job.settle()
        time.sleep(JOURNAL_SECONDS)

    def trial() -> float:
        seconds = meter.cpu_spent(daemon.process, work)
        job.check_booked_by(daemon)
        return seconds / (steps * ranks)

    return trial


def bare_trial(
    stack: contextlib.ExitStack, process: subprocess.Popen[bytes], socket: Path, ranks: int, reports: int
) -> meter.Trial:
    job = stack.enter_context(contextlib.closing(load.Job(socket, ranks)))
    job.settle()
    steps = max(20, reports // ranks)

    def work() -> None:
        job.send(steps)
        assert job.settle() == [job.steps] * ranks

    return lambda: meter.cpu_spent(process, work) / (steps * ranks)


def gateway_trial(stack: contextlib.ExitStack, folder: Path, pushes: int) -> meter.Trial:
    process, address = load.serve_peer(stack, folder, "prometheus-pushgateway", "--persistence.file=")
    ranks = [load.Web(address) for _ in range(8)]

    def work() -> None:
        for push in range(pushes):
            step, rank = divmod(push, len(ranks))
            body = "".join(f"train_{name} {value}\n" for name, value in load.totals(step).items())
            ranks[rank].request("PUT", f"/metrics/job/llama-8b/rank/{rank}", body.encode())

    return lambda: meter.cpu_spent(process, work) / pushes
