"""The FLOP/s that square matrix products sustain on one device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from time import perf_counter
from typing import Any, Callable

import torch

from mfud import _job, _torch

_DTYPES = {"fp32": "float32", "tf32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp8": "float8_e4m3fn"}
_CPU_SIZES = (256, 512, 1024, 2048, 4096)
_ACCELERATOR_SIZES = (2048, 4096, 8192, 16384)


def measure(named: Any, precision: str | None, size: int | None, seconds: float) -> dict[str, Any]:
    device = _device(named)
    precision = precision or ("fp32" if device.type == "cpu" else "bf16")
    if precision not in _DTYPES or (precision in ("tf32", "fp8") and device.type != "cuda"):
        raise ValueError(f"cannot measure {precision} on {device}")
    sides = (size,) if size else _CPU_SIZES if device.type == "cpu" else _ACCELERATOR_SIZES
    allowance = seconds / len(sides)
    sizes = []
    with _tf32(device, precision == "tf32"), torch.no_grad():
        for side in sides:
            each = _seconds_per_call(_product(device, precision, side), device, allowance)
            sizes.append({"size": side, "tflops": 2 * side**3 / each / 1e12})
            if 8 * each > allowance:  # twice the side is eight times the work
                break
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    threads = torch.get_num_threads() if device.type == "cpu" else None
    peak = max(row["tflops"] for row in sizes)
    return {"device": name, "threads": threads, "precision": precision, "peak_tflops": peak, "sizes": sizes}


def render(result: dict[str, Any]) -> str:
    threads = f" (threads: {result['threads']})" if result["threads"] else ""
    peak = f"{result['peak_tflops']:.4g}"
    return "\n".join(
        [
            f"{result['device']}{threads}, {result['precision']}",
            *(f"  {row['size']:>6} x {row['size']:<6} {row['tflops']:>9.4g} TFLOP/s" for row in result["sizes"]),
            f"Measured peak: {peak} TFLOP/s. MFU against it reads higher than against a datasheet's figure.",
            f'Use it as `mfud serve --peak-tflops {peak}`, or `Tracker(..., device={{"peak_tflops": {peak}}})`.',
        ]
    )


def _device(named: Any) -> Any:
    if named is None:
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return torch.device("cuda", (_job.local_rank() or 0) % gpus) if gpus else torch.device("cpu")
    device = torch.device(named)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no {device}: PyTorch sees {torch.cuda.device_count()} GPUs")
    if device.type != "cpu" and not hasattr(getattr(torch, device.type, None), "synchronize"):
        raise ValueError(f"cannot time work on {device}")
    return device


@contextlib.contextmanager
def _tf32(device: Any, allowed: bool) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, allowed
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def _product(device: Any, precision: str, side: int) -> Callable[[], Any]:
    # Random numbers, because zeros draw less power and let a GPU run faster than any training does.
    generator = torch.Generator(device).manual_seed(0)
    dtype = getattr(torch, _DTYPES[precision])
    left, right = (torch.randn(side, side, device=device, generator=generator).to(dtype) for _ in range(2))
    if precision == "fp8":
        one = torch.ones((), device=device)
        return functools.partial(_torch.get("scaled_mm"), left, right.T, one, one, out_dtype=torch.bfloat16)
    return functools.partial(torch.mm, left, right.T, out=torch.empty_like(left))


def _seconds_per_call(call: Callable[[], Any], device: Any, allowance: float) -> float:
    """Doubles the number of calls until they last a third of the allowance; the earlier rounds warm the device up."""
    _seconds(call, 1, device)
    calls = 1
    while (seconds := _seconds(call, calls, device)) < allowance / 3:
        calls *= 2
    return seconds / calls


def _seconds(call: Callable[[], Any], calls: int, device: Any) -> float:
    began = perf_counter()
    for _ in range(calls):
        call()
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(*(() if device.type == "mps" else (device,)))
    return perf_counter() - began
