"""Checks, on a machine with an NVIDIA GPU, what the client's tests cannot check on a CPU. It takes about two minutes.

    python tests/gpu/client_check.py [CHECK...]

It needs PyTorch and transformers; `jax` needs JAX, and `example` the daemon ($MFUD_TEST_BINARY, or a debug build).
Each check runs in a process of its own, since some are about what happens before CUDA starts.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "python"))

from training.wire import Recorder, torchrun

import mfud
from support.process import BINARY, ROOT, background, eventually, free_port

CUDA_ERROR_NOT_INITIALIZED = 3
SECOND = 2_000_000_000  # in cycles of torch.cuda._sleep, roughly


def first_gpu():
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,uuid", "--format=csv,noheader"]
    return dict(zip(("name", "uuid"), subprocess.check_output(query, text=True).strip().split(", ")))


def identity(recorder):
    import torch

    assert recorder.hello()["device"] == first_gpu()
    assert not torch.cuda.is_initialized()
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == CUDA_ERROR_NOT_INITIALIZED
    torch.zeros(8).pin_memory()
    with recorder.tracker() as tracker:
        tracker.step()
    assert [recorder.messages()[0]["device"] for _ in range(2)] == [first_gpu(), {"name": "cpu"}]
    model = torch.nn.Linear(8, 8).cuda()
    assert recorder.hello(model)["device"] == recorder.hello()["device"] == first_gpu()
    return f"{first_gpu()['name']} and its UUID, with CUDA not even initialised; a run on the CPU says so"


def gpu_batches(torch):
    """Batches in each form, and the totals of all of them."""
    ids = torch.zeros(2, 4096, dtype=torch.long, device="cuda")
    mask = torch.arange(4096, device="cuda") < torch.tensor([[4096], [1000]], device="cuda")
    positions = torch.arange(4096, device="cuda").expand(2, -1) % 1024
    boundaries = torch.tensor([0, 5000, 8000], dtype=torch.int32, device="cuda")
    forms = [{"attention_mask": mask}, {"attention_mask": mask, "position_ids": positions}, {"cu_seqlens": boundaries}]
    lengths = [4096, 1000, *[1024] * 4, 1000, 5000, 3000]
    totals = {"tokens": sum(lengths), "slots": 3 * 8192, "length_squares": sum(n * n for n in lengths)}
    return [{"input_ids": ids, **form} for form in forms], totals


def counting(recorder):
    import torch

    batches, totals = gpu_batches(torch)
    tracker = recorder.tracker(log_every=2)

    def steps(count):
        began = time.perf_counter()
        for _ in range(count):
            for batch in batches:
                tracker.add(batch)
                with tracker.forward():
                    pass
            tracker.step()
        return time.perf_counter() - began

    torch.cuda._sleep(SECOND)
    first = steps(1)  # PyTorch makes its pool of pinned memory
    torch.cuda.synchronize()
    torch.cuda._sleep(3 * SECOND)
    busy = torch.cuda.Event()
    busy.record()
    torch.cuda.set_sync_debug_mode("error")
    behind = steps(9)
    with tracker.pause("eval"):
        assert not busy.query(), "the client waited for the GPU"
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    idle = steps(200)
    tracker.close()
    reports = recorder.messages()[1:-1]
    for report in reports:
        assert {name: report.get(name, 0) for name in totals} == {n: report["step"] * t for n, t in totals.items()}
    assert [report["t"] for report in reports] == sorted(report["t"] for report in reports)
    assert reports[-1]["step"] == 210 and next(report for report in reports if "pause" in report)["step"] < 10
    return (
        f"exact in {len(reports)} reports. Host time for add and forward: {idle / 600 * 1e6:.0f} us, "
        f"{behind / 27 * 1e6:.0f} us behind a busy GPU; the first step, also behind one, took {first:.3f} s"
    )


def parts(recorder):
    import torch

    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)

    def work():
        for _ in range(10):
            matrix @ matrix

    work()
    weight, truth = torch.ones(1, device="cuda", requires_grad=True), {"forward": 0.0, "backward": 0.0}
    weight.register_hook(lambda _: (work(), work())[0])
    optimizer = torch.optim.SGD([weight], lr=0)

    def stopwatch(part, action):
        torch.cuda.synchronize()
        began = time.perf_counter()
        action()
        torch.cuda.synchronize()
        truth[part] += (time.perf_counter() - began) * (step > 0)  # the first step has no clock yet

    with recorder.tracker() as tracker:
        for step in range(100):  # noqa: B007
            with tracker.forward():
                stopwatch("forward", work)
            stopwatch("backward", weight.sum().backward)
            optimizer.step()
            tracker.step()
    timed = {part: total for part, total in recorder.messages()[-2].items() if part in truth}
    assert all(abs(timed[part] / truth[part] - 1) < 0.03 for part in truth), (timed, truth)
    return f"{timed} s by events, {truth} s by a synchronised stopwatch"


def graphs(recorder):
    import torch

    batch = gpu_batches(torch)[0][0]
    graph, value = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    value += 1
    with recorder.tracker() as tracker:
        tracker.add(batch)
        with torch.cuda.graph(graph), tracker.forward():
            tracker.add(batch)
            value += 1
            tracker.step()
        graph.replay()
    assert value.item() == 2 and recorder.messages()[-2]["tokens"] == 5096 + 8192
    return "calls during a capture count shapes, and leave the graph whole"


def measure(_):
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=2, vocab_size=512, use_cache=False)
    ids = torch.randint(512, (2, 128), device="cuda")

    def build(attention, experts):
        options = {"attn_implementation": attention, "experts_implementation": experts, "dtype": torch.bfloat16}
        return transformers.AutoModelForCausalLM.from_config(config, **options).cuda()

    with FlopCounterMode(display=False) as counter:
        build("eager", "eager")(ids).logits.sum().backward()
    for experts in ("eager", "grouped_mm"):  # the first needs values, and so runs the GPU's fused attention
        measured = mfud.measure(build("sdpa", experts), ids)
        assert measured.flops_full_attention == counter.get_total_flops(), (measured, counter.get_total_flops())
    return "fused attention and grouped experts equal PyTorch's count of the eager model"


def bench(_):
    from mfud.bench import peak_tflops

    peaks = {precision: peak_tflops(precision=precision) for precision in ("bf16", "fp8", "tf32", "fp32")}
    assert peaks["fp8"] > peaks["bf16"] > peaks["tf32"] > peaks["fp32"], peaks
    assert json.loads(torchrun(1, "-m", "mfud.bench", "bandwidth", "--json").stdout)["backend"] == "nccl"
    return ", ".join(f"{precision} {peak:.0f} TFLOP/s" for precision, peak in peaks.items())


def jax(recorder):
    import jax.numpy

    jax.numpy.ones(1)
    device = recorder.hello()["device"]
    assert device == {**first_gpu(), "count": jax.local_device_count()}, device
    return "the same name and UUID"


def example(recorder):
    folder, address = recorder.path.parent, f"127.0.0.1:{free_port()}"

    def metrics():
        with urllib.request.urlopen(f"http://{address}/metrics", timeout=30) as response:
            return response.read().decode()

    with background([BINARY, "serve", "--socket", folder / "mfud.sock", "--listen", address], folder / "log"):
        eventually(metrics)
        done = torchrun(1, ROOT / "examples/train_llama.py", "--cuda", "--steps=50", MFUD_SOCKET=folder / "mfud.sock")
        lines = [line for line in metrics().splitlines() if line.startswith(("mfud_mfu_ratio", "mfud_rank_info"))]
    assert len(lines) == 2 and first_gpu()["uuid"] in "".join(lines) and "mfud:" not in done.stderr, (lines, done)
    return next(line for line in lines if "ratio" in line)


CHECKS = {check.__name__: check for check in (identity, counting, parts, graphs, measure, bench, jax, example)}


def main(names):
    if len(names) != 1:
        failed = [name for name in names or CHECKS if subprocess.run([sys.executable, __file__, name]).returncode]
        sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
    os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES="0", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory(prefix="mfud-") as folder:
        print(f"{names[0]}: {CHECKS[names[0]](Recorder(folder))}", flush=True)
    assert not mfud._guard._warned, "the client swallowed an error"


if __name__ == "__main__":
    main(sys.argv[1:])
