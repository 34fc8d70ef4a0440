"""One use of PyTorch's profiler, which leaves the process as it found it. All of it runs on the training thread."""

from __future__ import annotations

import functools
import gc
import json
import os
import shutil
import sys
import tempfile
import warnings
from typing import Any, BinaryIO, Callable

from mfud import _job, _torch
from mfud.integrations.patches import Patches

# Three steps of a small model take tens of MB, and the trainer may need the folder too.
_LEAST_FREE_BYTES = 256 << 20
# CUPTI takes one subscriber, and these are set where Nsight or an agent is it.
_OTHER_PROFILERS = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH")
_TEARDOWN = "TEARDOWN_CUPTI"
_OWN_PROFILER = "the script's own profiler is running"
_running: list[Profiler] = []


class RefusalError(Exception):
    """Why there is no trace, as a clause for the person who asked."""


def check_process(force: bool) -> None:
    """Raises unless this process can be traced, as far as that takes no time to find out."""
    torch = sys.modules.get("torch")
    if torch is None:
        raise RefusalError("it does not use PyTorch")
    if "torch_xla" in sys.modules or (_job.started_jax() and not torch.cuda.is_initialized()):
        raise RefusalError("it trains with XLA, whose kernels PyTorch's profiler does not see")
    if missing := _torch.missing_for_tracing():
        raise RefusalError(f"its PyTorch has no {missing}")
    if _torch.get("is_profiling")():
        raise RefusalError(_OWN_PROFILER)
    if not force and (variable := next(filter(os.environ.get, _OTHER_PROFILERS), None)):
        raise RefusalError(f"another profiler is attached ({variable} is set); --force traces all the same")
    try:
        with tempfile.TemporaryDirectory(prefix="mfud-trace-") as folder:
            free = shutil.disk_usage(folder).free
    except OSError as error:
        raise RefusalError(f"it cannot write to its temporary folder: {error}") from None
    if free < _LEAST_FREE_BYTES:
        where, least = tempfile.gettempdir(), _LEAST_FREE_BYTES >> 20
        raise RefusalError(f"its temporary folder {where} has {free >> 20} MiB free, and a trace wants {least}")


class Profiler:
    """Begins with a step that warms up and is not kept. `on_rival` is called before the script starts a profiler."""

    def __init__(self, rank: int, force: bool, on_rival: Callable[[], None]) -> None:
        self._torch = torch = sys.modules["torch"]
        self._rank, self._uses_gpu = rank, torch.cuda.is_initialized()
        self._is_collecting = self._has_set_teardown = False
        self._marker: Any = None
        self._patches = Patches()
        self.stays_attached: str | None = None
        """Why CUPTI was not detached, if so."""

        # No flag shows a profiler that is still warming up, and a second one would cancel it without a word.
        own = _instances(torch.autograd.profiler.profile)
        if _torch.get("is_profiling")() or any(map(_is_prepared, own)):
            raise RefusalError(_OWN_PROFILER)
        if not force and _instances(torch.cuda.CUDAGraph):
            raise RefusalError("it uses CUDA graphs, which a profiler can crash or hang; --force takes that risk")
        kinds = torch.profiler.ProfilerActivity
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch's advice is not for the script, which may make errors of warnings
            self._profile = torch.profiler.profile(
                activities=[kinds.CPU, kinds.CUDA] if self._uses_gpu else [kinds.CPU], record_shapes=True
            )
            self._profile.prepare_trace()
        _watch_forks()
        _running.append(self)
        for cls, method in _torch.profiler_starts():
            self._patches.notify(cls, method, before=lambda _: on_rival())

    def begin_step(self, number: int) -> None:
        self._end_step()
        if not self._is_collecting:
            if self._uses_gpu:
                self._torch.cuda.synchronize()  # or the trace would begin with what is left of the step before
            self._collect()
        self._marker = self._torch.profiler.record_function(f"ProfilerStep#{number}")
        self._marker.__enter__()

    def _end_step(self) -> None:
        marker, self._marker = self._marker, None
        if marker is not None:
            marker.__exit__(None, None, None)

    def _collect(self) -> None:
        self._is_collecting = True
        self._profile.start_trace()
        distributed = self._torch.distributed
        if not (distributed.is_available() and distributed.is_initialized()):
            self._profile.add_metadata_json("distributedInfo", json.dumps({"rank": self._rank}))

    def stop(self, detach: bool) -> None:
        """Waits for the device. CUPTI makes every later launch slower unless it is detached."""
        if self not in _running:
            return
        _running.remove(self)
        self._patches.close()
        self._end_step()
        if not self._is_collecting:
            self._collect()  # a profiler that is only prepared cannot be stopped
        if detach and self._uses_gpu and not self._torch.version.hip:
            self._ask_for_teardown()
        self._profile.stop_trace()

    def _ask_for_teardown(self) -> None:
        if _instances(self._torch.cuda.CUDAGraph):
            self.stays_attached = "detaching it can crash CUDA graphs"
        elif _TEARDOWN not in os.environ:
            os.environ[_TEARDOWN], self._has_set_teardown = "1", True
        elif os.environ[_TEARDOWN] != "1":
            self.stays_attached = f"{_TEARDOWN} is not 1"

    def export(self) -> BinaryIO:
        """The trace's JSON, in a file that has no name any more and so is gone with the process."""
        try:
            with tempfile.TemporaryDirectory(prefix="mfud-trace-") as folder:
                self._profile.export_chrome_trace(path := os.path.join(folder, "trace.json"))
                return open(path, "rb", buffering=0)
        except (OSError, RuntimeError) as error:
            raise RefusalError(f"its trace could not be written to its temporary folder: {error}") from None
        finally:
            self._profile = None

    def finish_detaching(self) -> None:
        """For a while after `stop`: a thread of PyTorch's detaches CUPTI in the next CUDA call, by that variable."""
        if self._has_set_teardown:
            self._has_set_teardown = False
            self._torch.cuda.current_stream().query()  # if training is over, no other call may come
            os.environ.pop(_TEARDOWN, None)


def _instances(cls: type) -> list[Any]:
    """It looks at every object of the process. Only by `type`, since `isinstance` would wake lazy objects."""
    classes = (cls, *cls.__subclasses__())
    return [each for each in gc.get_referrers(*classes) if issubclass(type(each), cls)]


def _is_prepared(profile: Any) -> bool:
    return bool(getattr(profile, "entered", False)) and getattr(profile, "kineto_results", None) is None


@functools.cache
def _watch_forks() -> None:
    # A loader's worker that is forked during a trace would else collect events for the rest of its life.
    os.register_at_fork(after_in_child=lambda: _running and _torch.get("set_operator_callbacks")(False))
