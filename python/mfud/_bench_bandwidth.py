"""The bandwidth of sends and collectives between the ranks of a torchrun job.

Each figure is bus bandwidth: the bytes that one rank sends under a ring algorithm, over the seconds taken. It does not
depend on the number of ranks, and is the rate by which `mfud comm` divides its volumes.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from datetime import timedelta
from time import perf_counter
from typing import Any, Callable

import torch
from torch import distributed

from mfud import _job

_WARM_UP_ROUNDS = 2
_ADVICE = (
    "Check that every rank was started, with the same arguments, and that they can reach each other "
    "(NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME; NCCL_DEBUG=INFO says more). On slow links, raise --timeout."
)


def measure(backend: str | None, megabytes: float | None, rounds: int, timeout: float) -> dict[str, Any] | None:
    """The result on rank 0, and None on the others."""
    if _job.number("RANK") is None or _job.number("WORLD_SIZE") is None:
        raise ValueError("start this under torchrun, as in `torchrun --nproc-per-node 2 -m mfud.bench bandwidth`")
    backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
    device = _own_gpu() if backend == "nccl" else torch.device("cpu")
    with _stage("joining the other ranks", timeout):
        # Ours runs out first. PyTorch's own would end an NCCL job with an abort and no advice.
        distributed.init_process_group(backend, timeout=timedelta(seconds=2 * timeout))
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    slice_length = max(1, int((megabytes or (256 if backend == "nccl" else 16)) * 1e6) // 4 // ranks)
    buffer = torch.zeros(slice_length * ranks, dtype=torch.float32, device=device)
    rows = {}
    for name, (call, buffers_sent) in _operations(buffer, rank, ranks).items():
        with _stage(name, timeout):
            seconds = _seconds_per_call(call, rounds, device)
        sent = round(buffers_sent * buffer.nbytes)
        rows[name] = {"seconds": seconds, "bytes_sent": sent, "bytes_per_second": sent / seconds}
    with _stage("leaving", timeout):
        distributed.destroy_process_group()
    result = {"backend": backend, "world_size": ranks, "buffer_bytes": buffer.nbytes, "operations": rows}
    return result if rank == 0 else None


def render(result: dict[str, Any]) -> str:
    if not result["operations"]:
        return "One rank has nobody to send to, so there is no bandwidth to measure: start two or more."
    lines = [f"{result['world_size']} ranks on {result['backend']}, {result['buffer_bytes'] / 1e6:.4g} MB a buffer"]
    for name, row in result["operations"].items():
        lines.append(f"  {name:<15} {row['seconds'] * 1e3:>10.3f} ms {row['bytes_per_second'] / 1e9:>9.4g} GB/s")
    advice = "For `mfud comm --bandwidth`: all_reduce for DDP, all_gather for FSDP, point_to_point for ring attention."
    return "\n".join([*lines, advice])


def _own_gpu() -> Any:
    gpus, ranks = torch.cuda.device_count(), _job.number("LOCAL_WORLD_SIZE") or 1
    if gpus < ranks:
        raise ValueError(f"NCCL needs a GPU for each of this node's {ranks} ranks and has {gpus}: try --backend gloo")
    device = torch.device("cuda", (_job.local_rank() or 0) % gpus)
    torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def _stage(name: str, timeout: float) -> Iterator[None]:
    """Ends the process if the block hangs: a collective that waits for a missing rank cannot be interrupted."""

    def give_up() -> None:
        message = f"mfud.bench: rank {os.environ['RANK']} gave up on {name} after {timeout:g} s. {_ADVICE}"
        print(message, file=sys.stderr, flush=True)
        os._exit(1)

    watchdog = threading.Timer(timeout, give_up)
    watchdog.start()
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RuntimeError(f"rank {os.environ['RANK']} failed at {name}: {cause}\n{_ADVICE}") from error
    finally:
        watchdog.cancel()


def _operations(buffer: Any, rank: int, ranks: int) -> dict[str, tuple[Callable[[], Any], float]]:
    """Each operation, with how many times the buffer's size a rank sends in it."""
    if ranks == 1:
        return {}
    received, piece = torch.empty_like(buffer), torch.zeros_like(buffer[: len(buffer) // ranks])

    def pass_along() -> None:
        # As one batch, since a ring of blocking sends would wait for itself.
        send = distributed.P2POp(distributed.isend, buffer, (rank + 1) % ranks)
        receive = distributed.P2POp(distributed.irecv, received, (rank - 1) % ranks)
        for request in distributed.batch_isend_irecv([send, receive]):
            request.wait()

    # PyTorch has renamed these two.
    gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor
    scatter = getattr(distributed, "reduce_scatter_single", None) or distributed.reduce_scatter_tensor
    others = (ranks - 1) / ranks
    return {
        "all_reduce": (lambda: distributed.all_reduce(buffer), 2 * others),
        "all_gather": (lambda: gather(received, piece), others),
        "reduce_scatter": (lambda: scatter(piece, buffer), others),
        "point_to_point": (pass_along, 1.0),
    }


def _seconds_per_call(call: Callable[[], Any], rounds: int, device: Any) -> float:
    """The time that the slowest rank took."""
    for _ in range(_WARM_UP_ROUNDS):
        call()
    _longest(0.0, device)  # so that all start together
    began = perf_counter()
    for _ in range(rounds):
        call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return _longest(perf_counter() - began, device) / rounds


def _longest(seconds: float, device: Any) -> float:
    longest = torch.tensor([seconds], dtype=torch.float64, device=device)
    distributed.all_reduce(longest, distributed.ReduceOp.MAX)
    return float(longest)
