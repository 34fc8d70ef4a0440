"""One job over 32 real daemons under a real Prometheus, through a daemon's restart and the loss of a node.

    PYTHONPATH=tests MFUD_TEST_BINARY=target/release/mfud "$(scripts/venv)"/bin/python benches/fleet.py

Each daemon has 8 ranks that report every second, and 8 GPUs of the NVML double. It exits with 1 if a check fails.
"""

# The harness of the tests has no types.
# mypy: disable-error-code="import-not-found"
from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from support.daemon import Daemon
from support.hardware import Nvml, gpu_uuid
from support.job import Job
from support.prometheus import prometheus
from support.rules import failing_rules, hurried_config

RANKS_PER_NODE = 8
MFU, COVERAGE = "run:mfud_mfu:ratio_rate5m", "run:mfud_coverage:ratio"
TOLERANCE = 0.001
RESTART_SECONDS = 10  # a kubelet's first back-off


def rank_mfu(rank: int) -> float:
    """The first node is the slow one, so that leaving it out would raise the job's MFU."""
    return 0.30 if rank < RANKS_PER_NODE else 0.40 + 0.01 * (rank % 5)


def hello(rank: int) -> dict[str, Any]:
    return {"log_every": 10, "device": {"peak_tflops": 1000, "uuid": gpu_uuid(rank % RANKS_PER_NODE)}}


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def watch(server: Any, phase: str, seconds: float, truth: float) -> bool:
    """Waits, and says whether every MFU that was recorded meanwhile was true."""
    time.sleep(seconds)
    span = f"[{round(seconds)}s]"
    given, evaluations = (server.value(f"count_over_time({series}{span})") or 0 for series in (MFU, COVERAGE))
    extremes = [server.value(f"{which}_over_time({MFU}{span})") for which in ("min", "max")]
    error = max(abs(value - truth) for value in extremes) if given else float("nan")
    print(f"{phase}: MFU in {given:.0f} of {evaluations:.0f} evaluations, off by at most {100 * error:.4f} points")
    return bool(error <= TOLERANCE)


def measure(daemons: list[Any], server: Any, minute: float) -> bool:
    truth = statistics.mean(map(rank_mfu, range(len(daemons) * RANKS_PER_NODE)))
    print(f"{len(daemons)} daemons, true MFU {100 * truth:.3f}%")
    began, cpu_before = time.monotonic(), sum(cpu_seconds(daemon.process.pid) for daemon in daemons)
    passed = watch(server, "Steady", 6 * minute, truth)
    cpu = sum(cpu_seconds(daemon.process.pid) for daemon in daemons) - cpu_before
    millicores = 1000 * cpu / len(daemons) / (time.monotonic() - began)
    memory = max(peak_mib(daemon.process.pid) for daemon in daemons)
    series = len(daemons[0].scrape().samples)
    print(f"A daemon: {millicores:.1f} millicores, at most {memory:.1f} MiB, {series} series")

    daemons[0].kill()
    time.sleep(RESTART_SECONDS * minute / 60)
    daemons[0].start()
    passed &= watch(server, "After the slow node's daemon restarts", 6 * minute, truth)

    daemons[0].kill()
    time.sleep(2 * minute)
    coverage, mfu, failing = server.value(COVERAGE), server.value(MFU), failing_rules(server)
    print(f"Without the slow node: coverage {coverage}, MFU {mfu or 'withheld'}; rules that fail: {failing or 'none'}")
    return passed and coverage == 1 - 1 / len(daemons) and mfu is None and not failing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=32)
    parser.add_argument("--speed", type=float, default=1, help="shorten all intervals of Prometheus by this factor")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gpus = Nvml(folder, gpus=RANKS_PER_NODE)
        daemons = [stack.enter_context(contextlib.closing(Daemon(env=gpus.env))).start() for _ in range(args.nodes)]
        stack.enter_context(Job(daemons, RANKS_PER_NODE, 1.0, rank_mfu, hello))
        server = stack.enter_context(prometheus(folder, daemons, **hurried_config(folder, args.speed)))
        passed = measure(daemons, server, 60 / args.speed)
    print("Passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
