"""Reading from a GPU without waiting for it: queue the work, mark the stream with an event, and look again later."""

from __future__ import annotations

import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from mfud._guard import warn_of

_MOST_POOLED = 1024
_pools: dict[int, deque[Any]] = defaultdict(lambda: deque(maxlen=_MOST_POOLED))
"""For each device, events that have been read. Making one costs more than recording it."""


def holds(value: object) -> bool:
    return getattr(value, "is_cuda", False) is True


def capturing() -> bool:
    """Whether a CUDA graph is being recorded. Work queued now would run at each replay, and a query would end it."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def mark(ordinal: int) -> Any:
    """An event at the present end of the device's stream."""
    cuda, pool = sys.modules["torch"].cuda, _pools[ordinal]
    event = pool.pop() if pool else cuda.Event(enable_timing=True)
    event.record(cuda.current_stream(ordinal))
    return event


def mark_time(ordinal: int) -> Any:
    """As `mark`, but None where it cannot be done. A device that has failed is the script's to find out about."""
    try:
        return None if capturing() else mark(ordinal)
    except Exception as error:
        return warn_of("timing on the GPU", error)


def reuse(ordinal: int, events: Iterable[Any]) -> None:
    _pools[ordinal].extend(events)


def copy_to_host(tensor: Any) -> Any:
    """One operator. The copy is in pinned memory, which PyTorch pools, and has its values after a later `mark`."""
    return tensor.detach().to("cpu", non_blocking=True) if tensor.requires_grad else tensor.to("cpu", non_blocking=True)
