"""Reading from a GPU without waiting for it: queue the work, mark the stream with an event, and look again later."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, Callable


def holds(value: object) -> bool:
    return getattr(value, "is_cuda", False) is True


def capturing() -> bool:
    """Whether a CUDA graph is being recorded. Work queued now would run at each replay, and a query would end it."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def mark(device: object, timed: bool = False) -> Any:
    """An event at the present end of the device's stream."""
    cuda = sys.modules["torch"].cuda
    event = cuda.Event(enable_timing=timed)
    event.record(cuda.current_stream(device))
    return event


def fetch(counts: Mapping[str, Any]) -> tuple[Any, Callable[[], dict[str, Any]]]:
    """Starts to copy the tensors among `counts` to the host. The function gives numbers once the event is past."""
    names = [name for name, value in counts.items() if holds(value)]
    stacked = sys.modules["torch"].stack([counts[name].reshape(()).long() for name in names])
    copy = stacked.to("cpu", non_blocking=True)  # into pinned memory, which PyTorch pools
    known = {name: value for name, value in counts.items() if name not in names}
    return mark(stacked.device), lambda: {**known, **dict(zip(names, copy.tolist()))}
