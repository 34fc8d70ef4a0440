"""The public Tracker, a thin layer over a `Recorder`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from mfud import _ending, _parts, _torch
from mfud._guard import guarded
from mfud._rank import Owner, recorders
from mfud._recorder import Recorder
from mfud._torch import is_compiling
from mfud.integrations import timing

Batch = TypeVar("Batch")


class Tracker:
    """Reports one rank's work to the daemon. No method raises, blocks, waits for a device or calls a collective.

    `model` is a module (however wrapped), a config, a dict, the path of a config.json, a preset's name, or the result
    of `mfud.measure`. `device` is a dict of the protocol's fields, a name, or a `torch.device`. `wandb` is a run, or
    True for the current one. The other keywords are the fields of the protocol's hello; those left out are found in
    the model and the environment, or take the protocol's defaults.
    """

    def __init__(
        self,
        model: Any = None,
        *,
        run: str | None = None,
        log_every: int = 10,
        warmup_steps: int = 1,
        first_step: int = 0,
        seq_len: int | None = None,
        decoder_seq_len: int | None = None,
        flops_per_token: float | None = None,
        mode: str | None = None,
        precision: str | None = None,
        lora: Any = None,
        recompute: str | None = None,
        parts: Mapping[str, Any] | None = None,
        parallel: Mapping[str, int] | None = None,
        token_scope: str | None = None,
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        attempt: str | None = None,
        group: str | None = None,
        replies: bool = True,
        wandb: Any = False,
        socket: str | os.PathLike[str] | None = None,
        enabled: bool = True,
    ) -> None:
        options = {name: value for name, value in locals().items() if name != "self"}
        self._recorder = Recorder(Owner.SCRIPT, **options)
        self._recorder.on_look = self._watch_pytorch
        self._watch_pytorch()

    @guarded
    def _watch_pytorch(self) -> None:
        if _torch.is_ready_for_tracker_hooks() and Owner.CALLBACK not in recorders.values():
            self._recorder.on_look = None
            timing.watch(self._recorder)

    def add(self, batch: Any = None, tokens: Any = None, **counts: Any) -> None:
        """Counts one micro-batch: a tensor, a dict of tensors, or plain numbers, which win over the batch's own.

        Beside `tokens`, the numbers are `slots`, `length_squares`, `decoder_tokens`, `samples` and `flops`. With
        `part=`, they go to that one of the tracker's `parts`. Inside a pause nothing is counted.
        """
        if batch is None and not counts and type(tokens) is int and tokens >= 0:
            # `Recorder.add`, without the cost of a call. It needs no further check, so torch.compile can trace it.
            if self._recorder.is_counting:
                sums = self._recorder.sums
                sums["tokens"] = sums["tokens"] + tokens if "tokens" in sums else tokens
        elif not is_compiling():
            self._recorder.add_batch(batch, tokens=tokens, **counts)

    def step(self) -> None:
        """Ends an optimizer step. Call it once after the update, however many micro-batches went into it."""
        self._recorder.step()

    def iterate(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the same batches, and times the wait for each."""
        parts, batch = self._recorder.parts, []
        source: Iterator[Batch] | None = None
        while True:
            has_begun = parts.begin(_parts.DATA)
            try:
                source = iter(batches) if source is None else source
                batch.append(next(source))
            except StopIteration:
                return
            finally:
                if has_begun:
                    parts.end()
            yield batch.pop()  # a variable would keep it alive while the next one is loaded

    def forward(self) -> contextlib.AbstractContextManager[None]:
        """Times a forward pass by the device's clock. Where that cannot be read without a wait, it does nothing."""
        return self._time(_parts.FORWARD)

    def generation(self) -> contextlib.AbstractContextManager[None]:
        """As `forward`, for sampling from a model by other means than transformers' `generate`."""
        return self._time(_parts.GENERATION)

    @contextlib.contextmanager
    def _time(self, part: str) -> Iterator[None]:
        has_begun = not is_compiling() and self._recorder.parts.begin(part)
        try:
            yield
        finally:
            if has_begun:
                self._recorder.parts.end()

    @contextlib.contextmanager
    def pause(self, name: str) -> Iterator[None]:
        """Keeps a block, such as "eval" or "checkpoint", out of training time. Of nested pauses the outermost wins."""
        self._recorder.begin_pause(name)
        try:
            yield
        finally:
            self._recorder.end_pause()

    @property
    def latest(self) -> dict[str, Any] | None:
        """The last window that the daemon sent back (`step`, `mfu` and more; an unknown figure is None), or None."""
        self._recorder.poll()
        return self._recorder.link.latest_window() or None

    def close(self) -> None:
        """Sends the last totals and says goodbye. It also happens at exit, and at the end of a `with` block.

        While an exception is being handled, as in a `finally` block, the rank has failed instead.
        """
        self._recorder.close(finished=_ending.failure_now() is None)

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._recorder.close(finished=_ending.describe(error) is None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _idle_tracker, ()  # a copy, in a checkpoint or a loader's worker, is not this rank


def tracker_for(recorder: Recorder) -> Tracker:
    """A Tracker through which a script can reach the recorder of a callback."""
    tracker = Tracker.__new__(Tracker)
    tracker._recorder = recorder
    return tracker


def _idle_tracker() -> Tracker:
    """Saved checkpoints refer to this function by its module and name."""
    return Tracker(enabled=False)
