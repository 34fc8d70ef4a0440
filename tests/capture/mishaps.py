"""The run of `train.py`, to which that happens which the file `mishap` names. It answers with a file of that name."""

import contextlib
import multiprocessing
import resource
import tempfile
from pathlib import Path

import torch
from capture import train
from torch.profiler import profile, schedule


@contextlib.contextmanager
def own_profiler(**options):
    with profile(**options) as profiler:
        yield profiler
        for _ in range(2):
            profiler.step()
            torch.ones(2, 2) @ torch.ones(2, 2)
    assert "aten::mm" in [event.name for event in profiler.events()]


@contextlib.contextmanager
def cuda_graph():
    """There is no GPU to make one on, so this is the object alone."""
    graph = torch._C._CUDAGraph.__new__(torch.cuda.CUDAGraph)
    yield graph


@contextlib.contextmanager
def read_only_folder():
    tempfile.tempdir = "/proc"
    yield
    tempfile.tempdir = None


@contextlib.contextmanager
def full_folder():
    """Files take 1,000 bytes and no more."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20


def work_in_child():
    before, one = resident_megabytes(), torch.ones(1)
    for _ in range(100_000):
        one.neg_()
    assert resident_megabytes() - before < 10  # a profiler would keep over 100 bytes of each


@contextlib.contextmanager
def forked_worker():
    worker = multiprocessing.get_context("fork").Process(target=work_in_child)
    worker.start()
    yield
    worker.join()
    assert worker.exitcode == 0


@contextlib.contextmanager
def evaluation(tracker):
    with tracker.pause("eval"):
        pass
    yield


AT_ONCE = {
    "own_profiler": own_profiler,
    "own_profiler_warming_up": lambda: own_profiler(schedule=schedule(wait=0, warmup=1, active=5)),
    "cuda_graph": cuda_graph,
    "cuda_graph_and_fork": cuda_graph,
    "read_only_folder": read_only_folder,
    "full_folder": full_folder,
}
MIDWAY = {
    "own_profiler_midway": lambda _: own_profiler(),
    "evaluation_midway": evaluation,
    "cuda_graph_and_fork": lambda _: forked_worker(),
}
going_on, current, due = contextlib.ExitStack(), [], []


def in_step(step, tracker):
    _ = tracker.latest  # reads the daemon's order sooner
    name = Path("mishap").read_text()
    if current != [name]:
        going_on.close()
        current[:], due[:] = [name], [MIDWAY[name]] if name in MIDWAY else []
        going_on.enter_context(AT_ONCE.get(name, contextlib.nullcontext)())
        Path(f"began-{name}").touch()
    if due and train.is_tracing():
        going_on.enter_context(due.pop()(tracker))


train.main(in_step)
