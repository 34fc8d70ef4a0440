"""A training run that goes on until the file `stop` appears, or for as many steps as `STEPS` says.

Its one argument says who reports: `tracker`, or `plain` for nobody but `mfud run`.
Each rank writes its losses, bit for bit, and what it finds left of a trace.
"""

import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from torch import distributed

import mfud

RANK, STEPS = int(os.environ.get("RANK", "0")), int(os.environ.get("STEPS", "100000"))
DEVICE = os.environ.get("DEVICE", "cpu")


def is_tracing():
    return torch.autograd._profiler_enabled()


def should_stop():
    stop = torch.tensor([Path("stop").exists()], dtype=torch.int32)
    if distributed.is_initialized():
        distributed.broadcast(stop, 0)
    return bool(stop)


def train(tracker, in_step):
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 8)).to(DEVICE)
    if distributed.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    while len(losses) < STEPS and not should_stop():
        in_step(len(losses) + 1)
        loss = model(torch.randn(16, 32, device=DEVICE)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item().hex())
        tracker.add(tokens=16)
        tracker.step()
    return losses


def main(in_step=lambda step, tracker: None):
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
    torch.manual_seed(RANK)
    tracker = mfud.Tracker(flops_per_token=1e6, device={"peak_tflops": 1}, enabled=sys.argv[1] == "tracker")
    traced = []

    def each_step(step):
        time.sleep(float(os.environ.get("SLEEP", "0.02")))
        if is_tracing():
            traced.append(step)
            Path(f"tracing-{RANK}").touch()
            time.sleep(float(os.environ.get("TRACED_SLEEP", "0")))
        in_step(step, tracker)

    losses = train(tracker, each_step)
    left = {
        "profiler": is_tracing(),
        "threads": [each.name for each in threading.enumerate() if "mfud" in each.name],
        "files": [each.name for each in Path(tempfile.gettempdir()).glob("mfud-trace-*")],
        "open": [path for fd in Path("/proc/self/fd").iterdir() if "mfud-trace" in (path := os.path.realpath(fd))],
        "variables": [name for name in os.environ if "CUPTI" in name],
    }
    found = {"losses": losses, "traced": traced, "left": {what: it for what, it in left.items() if it}}
    Path(f"rank-{RANK}.json").write_text(json.dumps(found))
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
