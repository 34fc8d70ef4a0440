"""A plain loop that knows nothing of mfud, with one slowdown planted in each run.

    planted.py WHEN:SLOWDOWN...      WHEN is `always` or `later`. Among several ranks, only the last is slowed.

It writes what its own stopwatch saw to `stopwatch-RANK.json`. Most of a healthy step is a fixed wait, as for a device,
since a shared CPU's own speed can swing more than any slowdown here.
"""

import collections
import contextlib
import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

# A baseline takes ten spans of 30 such steps, after the warm-up and the first span.
HEALTHY_STEPS, SLOW_SECONDS, WIDTH = 420, 4.0, 16
FORWARD, BACKWARD, EXTRA = 0.008, 0.010, 0.020
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
planted = None


def work(seconds, part=None):
    seconds += EXTRA * (part is not None and planted == part)
    if os.environ["MFUD_RUN"].endswith("host_contention"):  # which only a busy thread can suffer
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass
    elif seconds:
        time.sleep(seconds)


class Device(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        work(FORWARD + EXTRA * (not torch.is_autocast_enabled("cpu")), "forward")
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        work(BACKWARD, "backward")
        return gradient


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner, self.head = nn.Embedding(64, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 64)

    def block(self, values):
        return Device.apply(self.inner(values)).tanh()

    def forward(self, input_ids, attention_mask):
        values = self.table(input_ids)
        if planted == "recomputation":
            return self.head(checkpoint(self.block, values, use_reentrant=False))
        return self.head(self.block(values))


class Optimizer(torch.optim.Optimizer):
    def step(self):
        work(0, "optimizer")
        for weight in self.param_groups[0]["params"]:
            weight.data -= 0.01 * weight.grad


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            work(0, "data_wait")
            mask = (torch.arange(32) < (8 if planted == "padding" else 32)).expand(4, -1)
            yield {"input_ids": torch.randint(64, (4, 32)), "attention_mask": mask}


@torch.compile(backend="eager", dynamic=False)
def logged(loss, step):
    return loss * step


def between_steps(loss, step, model):
    work(0, "between_steps")
    if planted == "garbage_collection" and step % 4 == 0:
        gc.collect()
    if planted == "recompilation":
        logged(loss.detach(), step)
    if planted == "checkpoint" and step % 2 == 0:
        torch.save([model.state_dict(), SlowToSave()], f"weights-{RANK}.pt")


class SlowToSave:
    def __reduce__(self):
        time.sleep(4 * EXTRA)
        return tuple, ()


@contextlib.contextmanager
def neighbours():
    """Two busy processes on the trainer's core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    busy = [subprocess.Popen(["sh", "-c", "while kill -0 $PPID; do :; done"]) for _ in range(2)]
    try:
        yield
    finally:
        for process in busy:
            process.kill()
            process.wait()
        os.sched_setaffinity(0, cores)


def train(when, slowdown):
    """Returns the seconds of each part."""
    global planted
    planted, model, seconds = None, Model(), collections.Counter()
    optimizer = Optimizer(model.parameters(), {})
    whole = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    batches = iter(torch.utils.data.DataLoader(Batches(), batch_size=None))
    first_slow, step, last, end = HEALTHY_STEPS * (when == "later"), 0, time.monotonic(), None

    def lap(part):
        nonlocal last
        now = time.monotonic()
        seconds[part], last = seconds[part] + (now - last) * (step > 0), now

    with contextlib.ExitStack() as stack:
        # Ranks must agree on the number of steps, so they go by what a step should take.
        while step <= first_slow or (step < first_slow + 120 if RANKS > 1 else time.monotonic() < end):
            if step == first_slow:
                planted, end = slowdown if RANK == RANKS - 1 else None, time.monotonic() + SLOW_SECONDS
                if planted == "host_contention":
                    stack.enter_context(neighbours())
            lap("between_steps")
            batch = next(batches)
            lap("data")
            with torch.autocast("cpu", enabled=planted != "precision"):
                loss = nn.functional.cross_entropy(whole(**batch).flatten(0, 1), batch["input_ids"].flatten())
            lap("forward")
            loss.backward()
            lap("backward")
            optimizer.step()
            lap("optimizer")
            optimizer.zero_grad()
            step += 1
            between_steps(loss, step, model)
    return seconds


if __name__ == "__main__":
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    if RANKS > 1:
        distributed.init_process_group("gloo")
    stopwatches = {}
    for name in sys.argv[1:]:
        os.environ["MFUD_RUN"] = name
        stopwatches[name] = train(*name.split(":"))
    Path(f"stopwatch-{RANK}.json").write_text(json.dumps(stopwatches))
    if RANKS > 1:
        distributed.destroy_process_group()
