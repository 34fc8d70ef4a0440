"""What a step costs the trainer's process: the tracker, and what people call in its place."""

# The harness of the tests has no types.
# mypy: disable-error-code="import-not-found"
from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from unittest import mock

import prometheus_client

import mfud
from overhead import load, meter, table
from support.wandb_server import WandbServer

TOKENS, LOG_EVERY = 4096, 10
# A burst's reports fit in the socket, so that none of the work is put off or left out.
BURSTS, STEPS_A_BURST = 101, 2000
ROUNDS, STEPS_A_ROUND, STEP_SECONDS = 5, 100, 0.02
PEERS = {"gauges": "five `Gauge.set`", "lightning": "Lightning's `Throughput.update`", "wandb": "offline `wandb.log`"}

Step = Callable[[], object]


def measure(folder: Path, scaled: meter.Scaled) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        daemon = load.serve(stack, "--journal", folder / "journal")
        tracker = mfud.Tracker("llama-3.1-8b", seq_len=TOKENS, device="h100-sxm", socket=daemon.socket)
        steps = {"mfud": tracker_step(tracker), "gauges": gauges_step(), "lightning": lightning_step()}
        bursts, paced = costs(steps, scaled(BURSTS), scaled(ROUNDS))
        tracker.close()
        daemon.stop()
        check_every_report_arrived(folder / "journal")
        # Last and alone, since its threads would be counted against the others.
        wandb_costs = costs({"wandb": wandb_step(stack, folder)}, scaled(3), 1)
    target: float | None
    for pace, cost, wandb_cost in zip(("in bursts", "20 ms apart"), (bursts, paced), wandb_costs):
        cost |= wandb_cost
        what, target = f"Client, CPU per step, {pace}", 1
        for peer, name in PEERS.items():
            ours, beside = table.microseconds(cost["mfud"]), f"{name}: {table.microseconds(cost[peer])}"
            yield table.row(what, ours, beside, cost["mfud"] / cost[peer], at_most=target)
            what, target = "", None


def costs(steps: Mapping[str, Step], bursts: int, rounds: int) -> tuple[dict[str, float], dict[str, float]]:
    """CPU seconds per step in bursts and at a pace, less those of a step that does nothing."""

    def by(trial: Callable[[Step], float], turns: int) -> dict[str, float]:
        trials: dict[str, meter.Trial]
        trials = {name: functools.partial(trial, step) for name, step in {**steps, "nothing": lambda: None}.items()}
        seconds = meter.medians(trials, turns)
        return {name: seconds[name] - seconds["nothing"] for name in steps}

    return by(burst, bursts), by(at_a_pace, rounds)


def burst(step: Step) -> float:
    began = time.process_time()
    for _ in range(STEPS_A_BURST):
        step()
    seconds = time.process_time() - began
    time.sleep(STEP_SECONDS)  # the daemon catches up
    return seconds / STEPS_A_BURST


def at_a_pace(step: Step) -> float:
    """Counts this thread inside each step, where the sleep does not blur it, and other threads all the time."""
    seconds = time.thread_time() - time.process_time()
    for _ in range(STEPS_A_ROUND):
        time.sleep(STEP_SECONDS)
        began = time.thread_time()
        step()
        seconds += time.thread_time() - began
    return (seconds + time.process_time() - time.thread_time()) / STEPS_A_ROUND


def tracker_step(tracker: mfud.Tracker) -> Step:
    def step() -> None:
        tracker.add(tokens=TOKENS)
        tracker.step()

    return step


def gauges_step() -> Step:
    a, b, c, d, e = (prometheus_client.Gauge(name, "", registry=None) for name in "abcde")

    def step() -> None:
        a.set(1.0)
        b.set(2.0)
        c.set(3.0)
        d.set(4.0)
        e.set(5.0)

    return step


def lightning_step() -> Step:
    from lightning.fabric.utilities.throughput import Throughput  # takes seconds, which other parts need not spend

    throughput, numbers = Throughput(available_flops=989e12), itertools.count(1)

    def step() -> None:
        done = next(numbers)
        throughput.update(time=time.monotonic(), batches=done, samples=done, lengths=done * TOKENS, flops=10**14)

    return step


def wandb_step(stack: contextlib.ExitStack, folder: Path) -> Step:
    stack.enter_context(mock.patch.dict(os.environ, stack.enter_context(WandbServer()).env(folder)))
    import wandb  # reads its variables as it is imported

    stack.callback(wandb.teardown)
    run = stack.enter_context(wandb.init(mode="offline"))
    return lambda: run.log({"a": 1.0, "b": 2.0, "c": 3.0, "d": 4.0, "e": 5.0})


def check_every_report_arrived(journal: Path) -> None:
    records = (json.loads(line) for path in journal.iterdir() for line in path.read_bytes().splitlines())
    steps = {record["report"]["step"] for record in records if record["type"] == "step"}
    assert max(steps) > STEPS_A_BURST
    missing = set(range(0, max(steps), LOG_EVERY)) - steps
    assert not missing, f"{len(missing)} reports did not arrive"
