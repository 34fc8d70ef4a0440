"""Measures what a datasheet does not say: a device's reachable FLOP/s, and the bandwidth between ranks.

python -m mfud.bench peak
torchrun --nproc-per-node 8 -m mfud.bench bandwidth
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import sys
from collections.abc import Sequence
from typing import Any

__all__ = ["peak_tflops"]


def peak_tflops(device: Any = None, precision: str | None = None, seconds: float = 3.0) -> float:
    """The TFLOP/s that large matrix products reach on `device`, for a Tracker's `device={"peak_tflops": ...}`.

    The default is this rank's GPU at bf16, or else the CPU at fp32 with the threads that PyTorch is set to use.
    """
    from mfud import _bench_peak

    return float(_bench_peak.measure(device, precision, None, seconds)["peak_tflops"])


def _measure_and_print(options: argparse.Namespace) -> None:
    from mfud import _bench_bandwidth, _bench_peak

    if options.command == "peak":
        result: Any = _bench_peak.measure(options.device, options.precision, options.size, options.seconds)
    else:
        result = _bench_bandwidth.measure(options.backend, options.megabytes, options.rounds, options.timeout)
    render = _bench_peak.render if options.command == "peak" else _bench_bandwidth.render
    if result is not None:
        print(json.dumps(result) if options.json else render(result))


def _positive(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and a million")
    return float(text)


def _count(text: str) -> int:
    return math.ceil(_positive(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m mfud.bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)

    peak = commands.add_parser("peak", help="the FLOP/s that matrix products reach on one device")
    peak.add_argument("--device", help="cpu, cuda:1, ... (default: a GPU if there is one)")
    precisions = ("fp32", "tf32", "bf16", "fp16", "fp8")
    peak.add_argument("--precision", choices=precisions, help="default: bf16, and fp32 on a CPU")
    peak.add_argument("--size", type=_count, help="side of the square matrices (default: the best of several)")
    peak.add_argument("--seconds", type=_positive, default=3.0, help="about how long to measure (default: 3)")

    bandwidth = commands.add_parser("bandwidth", help="the bandwidth between ranks; run it under torchrun")
    bandwidth.add_argument("--backend", choices=("nccl", "gloo"), help="default: nccl if there is a GPU")
    bandwidth.add_argument("--megabytes", type=_positive, help="size of the buffer (default: 256, and 16 on gloo)")
    bandwidth.add_argument("--rounds", type=_count, default=10, help="timed calls of each operation (default: 10)")
    bandwidth.add_argument("--timeout", type=_positive, default=120.0, help="seconds for each stage (default: 120)")

    for command in (peak, bandwidth):
        command.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    if importlib.util.find_spec("torch") is None:
        sys.exit("mfud.bench: PyTorch is needed, and this Python does not have it")
    try:
        _measure_and_print(options)
    except (RuntimeError, ValueError) as error:
        sys.exit(f"mfud.bench: {error}")


if __name__ == "__main__":
    _main()
