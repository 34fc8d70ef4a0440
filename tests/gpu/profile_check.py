"""Checks `mfud profile` against a live run on an NVIDIA GPU. `scripts/gpu-check` runs it too.

    python tests/gpu/profile_check.py PATH/TO/mfud

It needs PyTorch. Without a GPU the same steps run on the CPU, and the checks of the device fail.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAUNCHES = 2000
# With CUPTI attached a launch took 1.2 to 1.45 times as long on an H200, and at most 1.04 times once it was detached.
MOST_SLOWDOWN = 1.12


def train():
    """The tests' run, which times launches when the file `time` appears and makes a CUDA graph for `graph`."""
    from capture import train

    one, graphs = torch.ones(1, device=DEVICE), []

    def seconds_a_launch():
        began = time.perf_counter()
        for _ in range(LAUNCHES):
            one.neg_()
        one.item()
        return (time.perf_counter() - began) / LAUNCHES

    def in_step(step, tracker):
        if Path("time").exists():
            Path("time").unlink()
            Path("seconds").write_text(str(min(seconds_a_launch() for _ in range(20))))
            Path("timed").touch()
        if Path("graph").exists():
            Path("graph").unlink()
            if DEVICE == "cuda":
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    one.neg_()
                graphs.append(graph)
            Path("graphed").touch()
        for graph in graphs:
            graph.replay()

    train.main(in_step)


def main(binary):
    os.environ["MFUD_TEST_BINARY"] = binary
    from capture.job import Job

    failures = []

    def check(what, passed, detail):
        print(f"{'ok  ' if passed else 'FAIL'}  {what}: {detail}", flush=True)
        failures.extend([] if passed else [what])

    def seconds_a_launch():
        (job.folder / "time").touch()
        job.until_file("timed")
        return float((job.folder / "seconds").read_text())

    print("\n`mfud profile` against a plain loop under `mfud run`")
    with contextlib.ExitStack() as stack:
        launcher = [binary, "run", "--listen", "127.0.0.1:0", "--"]
        job = Job(stack).start(Path(__file__).resolve(), "plain", launcher=launcher, DEVICE=DEVICE)
        job.until(lambda: "r: step 20," in job.log)
        before = seconds_a_launch()
        for turn in ("first", "second"):
            (rank,) = json.loads(job.profile("--json").stdout)["ranks"]
            has_products = rank["steps"] == 3 and rank["kernels"].get("matmul", 0) > 0
            check(f"the {turn} trace has three steps with matrix products", has_products, rank["kernels"])
            after = seconds_a_launch()
            check("CUPTI is detached", after < MOST_SLOWDOWN * before, f"{after:.2e} s a launch, {before:.2e} s before")

        (job.folder / "graph").touch()
        job.until_file("graphed")
        refused = job.profile(check=False)
        check("CUDA graphs are refused", refused.returncode == 2 and "CUDA graphs" in refused.stderr, refused.stderr)
        forced = job.profile("--force", check=False)
        check("--force traces them", forced.returncode == 0 and "CUPTI stays attached" in forced.stderr, forced.stderr)

        (traced,) = job.finish()
        steps = str(len(traced["losses"]))
        (alone,) = Job(stack, "unused").start("train.py", "plain", DEVICE=DEVICE, STEPS=steps, SLEEP="0").finish(False)
        check("losses are bit-identical", traced["losses"] == alone["losses"], f"over {steps} steps")
    sys.exit(bool(failures))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    train() if sys.argv[1] == "plain" else main(str(Path(sys.argv[1]).resolve()))
