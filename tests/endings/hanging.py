"""One of two gloo ranks: `hanging.py FOLDER RANK`. Rank 1 hangs in one way after another, until it is released."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

import mfud

FOLDER, RANK = Path(sys.argv[1]), int(sys.argv[2])


class Samples(torch.utils.data.Dataset):
    def __init__(self, blocks_at=None):
        self.blocks_at = blocks_at

    def __len__(self):
        return 64

    def __getitem__(self, index):
        while index == self.blocks_at and not (FOLDER / "loader").exists(): time.sleep(0.05)  # fmt: skip  # noqa: E701
        return torch.full((8,), index / 64)


def spin():
    while not os.access(f"{FOLDER}/spin", os.F_OK): pass  # fmt: skip  # noqa: E701


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def other_collective():
    dist.barrier()


def train(tracker, batches, hang=None):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for step, batch in enumerate(tracker.iterate(batches)):
        loss = (model(batch + RANK) - 1).square().mean()
        if step == 5 and RANK == 1 and hang:
            hang()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        tracker.add(tokens=8)
        tracker.step()
        losses.append(loss.item())
    return losses


def recurse(depth):
    return recurse(depth - 1) if depth else 0


def keep_busy(done):
    while not done.is_set():
        for _ in range(100):
            recurse(200)
        time.sleep(0.001)


def be_questioned():
    """Trains beside a busy thread and forked workers until released. Every round must give the undisturbed losses."""
    loader = torch.utils.data.DataLoader(Samples(), 4, num_workers=1, multiprocessing_context="fork")
    expected, done = train(mfud.Tracker(enabled=False), loader), threading.Event()
    threading.Thread(target=keep_busy, args=(done,), daemon=True).start()
    released = torch.zeros(1)
    with mfud.Tracker(run="questioned", log_every=1, socket=FOLDER / "s") as tracker:
        while not released:
            assert train(tracker, loader) == expected
            dist.all_reduce(released.fill_((FOLDER / "questioned").exists()))
    done.set()


signal.signal(signal.SIGPIPE, signal.SIG_DFL)
dist.init_process_group("gloo", init_method=f"file://{FOLDER}/store", rank=RANK, world_size=2)
be_questioned()
for name, hang in [("loader", None), ("spin", spin), ("stop", stop), ("other_collective", other_collective)]:
    with mfud.Tracker(run=name, log_every=2) as tracker:
        samples = Samples(blocks_at=40 if name == "loader" and RANK == 1 else None)
        train(tracker, torch.utils.data.DataLoader(samples, 8), hang)
