"""The daemon's memory, and its CPU time for scrapes and at a usual load."""

# The harness of the tests has no types.
# mypy: disable-error-code="import-not-found"
from __future__ import annotations

import contextlib
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from overhead import load, meter, table
from support.daemon import Daemon, Scrape
from support.hardware import Nvml
from support.otlp import Receiver
from support.process import eventually
from support.wandb_server import WandbServer

COLLECTORS = ["cpu", "diskstats", "loadavg", "meminfo", "stat", "vmstat"]
ROUNDS, SCRAPES_A_ROUND = 15, 20
SCRAPE_SECONDS, IDLE_SCRAPES = 15, 3


class Node:
    """A daemon with eight ranks, and as many GPUs of the NVML double as asked for."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        folder: Path,
        gpus: int,
        every_sink: bool = False,
        otlp_milliseconds: int = 60_000,
    ) -> None:
        folder.mkdir()
        flags: list[str | Path]
        flags, env = [], Nvml(folder, gpus=gpus, installed=gpus > 0).env
        if every_sink:
            self.otlp, self.wandb = stack.enter_context(Receiver("grpc")), stack.enter_context(WandbServer())
            flags = ["--journal", folder / "journal", "--wandb-project", "bench"]
            env |= self.wandb.env(folder) | self.otlp.env(interval=otlp_milliseconds)
        self.daemon = load.serve(stack, *flags, env=env)
        self.process, self.web = self.daemon.process, load.Web(self.daemon.address)
        self.job = stack.enter_context(contextlib.closing(load.Job(self.daemon.socket, 8))).hello()
        self.job.send(21)
        self.job.settle()
        eventually(lambda: len(self.daemon.scrape().all("mfud_device_ofu_ratio")) == gpus, what="the GPUs' readings")

    def await_sinks(self) -> None:
        self.otlp.until(lambda export: export.metrics)
        eventually(lambda: self.wandb.run() and self.wandb.run().lines, 60, "rows in W&B")


def scraped(folder: Path, scaled: meter.Scaled) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        flags = ["--collector.disable-defaults", *(f"--collector.{name}" for name in COLLECTORS)]
        exporter, address = load.serve_peer(stack, folder, "prometheus-node-exporter", *flags)
        alone = Node(stack, folder / "alone", gpus=8)
        full = Node(stack, folder / "full", gpus=8, every_sink=True, otlp_milliseconds=1000)
        trials = {
            "alone": scrape_trial(alone.process, alone.web, alone.job),
            "full": scrape_trial(full.process, full.web, full.job),
            "peer": scrape_trial(exporter, load.Web(address)),
        }
        cost = meter.medians(trials, scaled(ROUNDS))
        full.await_sinks()

        peer = meter.mebibytes(exporter)
        for sinks, node, target in (("Prometheus alone", alone, 0.75), ("every sink on", full, 1)):
            node.job.check_booked_by(node.daemon)
            resident, own = meter.mebibytes(node.process), meter.mebibytes(node.process, "RssAnon")
            ours, beside = f"{resident:.1f} MiB, {own:.1f} of them not code", f"node_exporter: {peer:.1f} MiB"
            yield table.row(f"Resident memory, {sinks}", ours, beside, resident / peer, at_most=target)

        ours = f"{table.microseconds(cost['alone'])} ({series_of(alone.web)} series)"
        beside = f"node_exporter: {table.microseconds(cost['peer'])} ({series_of(load.Web(address))} series)"
        yield table.row("CPU per scrape and series", ours, beside, cost["alone"] / cost["peer"], at_most=0.25)


def series_of(web: load.Web) -> int:
    return len(Scrape(web.scrape().decode()).samples)


def scrape_trial(process: subprocess.Popen[bytes], web: load.Web, job: load.Job | None = None) -> meter.Trial:
    def trial() -> float:
        if job:
            job.send(SCRAPES_A_ROUND * SCRAPE_SECONDS)
            job.settle()
        seconds = meter.cpu_spent(process, lambda: [web.scrape() for _ in range(SCRAPES_A_ROUND - 1)])
        return seconds / (SCRAPES_A_ROUND - 1) / series_of(web)

    return trial


def idle(folder: Path, scaled: meter.Scaled) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        nodes = [
            Node(stack, folder / "alone", gpus=0),
            Node(stack, folder / "full", gpus=8, every_sink=True, otlp_milliseconds=1000 * SCRAPE_SECONDS),
        ]
        before, began = [meter.cpu_seconds(node.process) for node in nodes], time.monotonic()
        for second in range(scaled(IDLE_SCRAPES * SCRAPE_SECONDS)):
            for node in nodes:
                node.job.send(1)
                if second % SCRAPE_SECONDS == 0:
                    node.web.scrape()
            time.sleep(max(0, began + second + 1 - time.monotonic()))
        seconds = time.monotonic() - began
        alone, full = ((meter.cpu_seconds(node.process) - start) / seconds for node, start in zip(nodes, before))
        for node in nodes:
            node.job.settle()
            node.job.check_booked_by(node.daemon)
    what = "CPU at 8 ranks of 1 step/s, scraped every 15 s"
    yield table.cells(what, table.microseconds(alone) + " a second", "one core", f"{alone:.3%}", "")
    what = "The same, with 8 devices and every sink on"
    yield table.cells(what, table.microseconds(full) + " a second", "one core", f"{full:.3%}", "")


def growth(folder: Path, scaled: meter.Scaled) -> Iterator[str]:
    journal = ["--journal-size", "64MB", "--journal"]
    yield growth_row("reports", scaled(10_000_000), reports)
    yield growth_row("reports, journal on", scaled(10_000_000), reports, *journal, folder / "reports")
    yield growth_row("runs that come and go, journal on", scaled(10_000), runs, *journal, folder / "runs")


def growth_row(
    things: str, count: int, feed: Callable[[Daemon, Sequence[int]], Iterator[None]], *flags: str | Path
) -> str:
    """Compares the daemon's memory after `count` things with that after a tenth of them."""
    sizes = []
    with contextlib.ExitStack() as stack:
        daemon = load.serve(stack, *flags)
        for _ in feed(daemon, (count // 10, count)):
            time.sleep(1)  # the journal writes what it has queued
            sizes.append(meter.mebibytes(daemon.process))
    early, late = sizes
    what, beside = f"Resident memory after {count:,} {things}", f"after {count // 10:,}: {early:.1f} MiB"
    return table.row(what, f"{late:.1f} MiB", beside, late / early, at_most=1.1)


def reports(daemon: Daemon, marks: Sequence[int]) -> Iterator[None]:
    """Sends reports, and yields as their number reaches each mark."""
    with contextlib.closing(load.Job(daemon.socket, 8).hello()) as job:
        for mark in marks:
            while job.steps * len(job.ranks) < mark:
                job.send(1000, per_write=50)
                job.settle()
            job.check_booked_by(daemon)
            yield


def runs(daemon: Daemon, marks: Sequence[int]) -> Iterator[None]:
    for number in range(1, max(marks) + 1):
        with contextlib.closing(load.Job(daemon.socket, 2)) as job:
            job.hello(f"sweep-{number}").send(31, per_write=31)
            job.settle()
        if number in marks:
            daemon.until("mfud_tokens_total", 30 * load.TOKENS_PER_STEP, run=f"sweep-{number}")
            yield
