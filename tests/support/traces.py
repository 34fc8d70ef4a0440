"""Recorded traces of PyTorch's profiler, and made-up ones for what needs several GPUs or a fault."""

import contextlib
import json

from support.process import ROOT, mfud

RECORDED = ROOT / "tests/data/traces"
GEMM = "nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_TNT"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def recorded(name):
    return RECORDED / f"{name}.json.gz"


def profile(*args, **options):
    return json.loads(mfud("profile", "--json", *args, **options).stdout)


def findings(result):
    """By kind, in their order."""
    return {finding["kind"]: finding for finding in result["findings"]}


class Trace:
    """Times are milliseconds. `now` is the host's clock, and a kernel starts at its launch unless told otherwise."""

    def __init__(self, rank=None, world_size=2, epoch=0):
        self.events, self.now, self.epoch = [], 0, epoch
        self.header = {"deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]}
        if rank is not None:
            self.header["distributedInfo"] = {"rank": rank, "world_size": world_size}

    def add(self, category, name, start, length, thread=1, **args):
        times = {"ts": (self.epoch + start) * 1000, "dur": length * 1000}
        self.events.append({"ph": "X", "cat": category, "name": name, "pid": 0, "tid": thread, **times, "args": args})

    @contextlib.contextmanager
    def within(self, name, category="cpu_op", **args):
        start = self.now
        yield
        self.add(category, name, start, self.now - start, **args)

    def step(self, number):
        return self.within(f"ProfilerStep#{number}", "user_annotation")

    def host(self, name, length, category="cuda_runtime"):
        self.add(category, name, self.now, length)
        self.now += length

    def kernel(self, name, length, stream=7, category="kernel", **args):
        """The host goes on when it has ended."""
        correlation = len(self.events) + 1
        self.add("cuda_runtime", "cudaLaunchKernel", self.now, 0.005, correlation=correlation)
        self.add(category, name, self.now, length, stream, correlation=correlation, **args)
        self.now += length

    def write(self, path):
        path.write_text(json.dumps({**self.header, "traceEvents": self.events}))
        return path
