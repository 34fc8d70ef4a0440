"""Sees PyTorch's loaders, backward passes, updates and saves, for the recorder that was opened last.

The wrappers go around inner functions where there are any. The public ones may have been imported by name before mfud
came, and stay what they were for pickle and for torch.compile.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from threading import get_ident
from typing import Any, Callable

from mfud import _cuda, _parts, _torch
from mfud._gpu_clock import GpuClock
from mfud._guard import guarded
from mfud._parts import BACKWARD, DATA
from mfud._rank import Owner, recorders
from mfud._recorder import Recorder
from mfud.integrations.patches import Patches

# By module, the functions and methods that are the pause `checkpoint`. For `torch.save`, see below.
SAVING = {
    "safetensors.torch": ("serialize_file", "_flatten", "_flatten_as_ptr"),
    "torch.distributed.checkpoint.state_dict_saver": ("_save_state_dict",),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
    "peft.peft_model": ("PeftModel.save_pretrained",),
    "diffusers.models.modeling_utils": ("ModelMixin.save_pretrained",),
    "accelerate.accelerator": ("Accelerator.save_state",),
    "deepspeed.runtime.engine": ("DeepSpeedEngine.save_checkpoint",),
}
_GENERATING = {"transformers.generation.utils": ("GenerationMixin.generate",)}

_current: Timing | None = None


def watch(recorder: Recorder) -> Timing | None:
    """The wrappers come off when the recorder is closed. Check first that PyTorch can be hooked."""
    global _current
    if not recorder.is_open:
        return None
    if _current:
        _current.close()
    _current = Timing(recorder)
    return _current


def look_again() -> None:
    """After the import of a library that may save."""
    if _current:
        _current.wrap_libraries(always=True)


class Timing:
    def __init__(self, recorder: Recorder) -> None:
        self.before_pass: Callable[[], None] | None = None
        """Called before a new pass over a DataLoader."""
        self.before_fetch: Callable[[], None] | None = None
        self.has_seen_loader = False
        self._recorder, self._parts = recorder, recorder.parts
        self._patches = patches = Patches()
        self._unwrapped = {**SAVING, **_GENERATING}
        self._modules_seen = 0
        recorder.on_abandon.append(self.close)
        recorder.on_look = self.wrap_libraries
        patches.wrap(sys.modules["torch"].utils.data.DataLoader, "__iter__", self._begin_pass)
        patches.replace(_torch.get("LoaderIterator"), "__next__", self._timed_fetch)
        if place := _torch.place_of("run_backward"):
            patches.replace(*place, self._timed_backward)
        for name, wrap, around in (
            ("recomputation", patches.wrap, _without_instance(self._recompute)),
            ("after_update", patches.wrap, self._after_update),
            ("open_saved_file", patches.wrap_function, self._open_saved_file),
        ):
            # A plain loop has a hook of its own on updates.
            if (place := _torch.place_of(name)) and (name, recorders[recorder]) != ("after_update", Owner.PLAIN_LOOP):
                wrap(*place, around)
        _torch.keep_all_eager(_parts.Parts, GpuClock, Timing, _cuda)
        self.wrap_libraries()

    def close(self) -> None:
        global _current
        self._unwrapped, self.before_fetch = {}, None
        self._patches.close()
        _current = None if _current is self else _current

    @guarded
    def wrap_libraries(self, always: bool = False) -> None:
        if len(sys.modules) == self._modules_seen and not always:
            return
        self._modules_seen = len(sys.modules)
        for name in self._unwrapped.keys() & sys.modules.keys():
            module, around = sys.modules[name], self._save if name in SAVING else self._generate
            for owner, _, function in (path.rpartition(".") for path in self._unwrapped.pop(name)):
                if owner and hasattr(getattr(module, owner, None), function):
                    self._patches.wrap(getattr(module, owner), function, _without_instance(around))
                elif not owner and hasattr(module, function):
                    self._patches.wrap_function(module, function, around)

    def _begin_pass(self, begin: Callable[..., Any], loader: Any, /) -> Any:
        if self.before_pass and not self._parts.part and get_ident() == self._parts.thread:
            self.before_pass()
        return self._timed_fetch(begin)()

    def _timed_fetch(self, fetch: Callable[..., Any]) -> Callable[..., Any]:
        parts, is_compiling = self._parts, _torch.asks_if_compiling()

        def timed(*args: Any) -> Any:
            if is_compiling():
                return fetch(*args)
            if self.before_fetch and not parts.part and get_ident() == parts.thread:
                self.before_fetch()
            if not parts.begin(DATA):
                return fetch(*args)
            self.has_seen_loader |= parts.is_on
            try:
                return fetch(*args)
            finally:
                parts.end()

        return timed

    def _timed_backward(self, run: Callable[..., Any]) -> Callable[..., Any]:
        parts, is_compiling = self._parts, _torch.asks_if_compiling()

        def timed(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return run(*args, **kwargs)
            if not parts.begin(BACKWARD):
                return self._recompute(run, *args, **kwargs)  # a reentrant checkpoint runs a backward pass of its own
            try:
                return run(*args, **kwargs)
            finally:
                parts.end()

        return timed

    def _recompute(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._parts.part == BACKWARD and self._parts.is_on:
            self._recorder.sums["recomputed_steps"] = 1
        return call(*args, **kwargs)

    def _after_update(self, call: Callable[..., Any], _: Any, /) -> Any:
        self._parts.mark(_parts.UPDATED)
        return call()

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        has_begun = self._parts.begin(_parts.GENERATION)
        try:
            return generate(*args, **kwargs)
        finally:
            if has_begun:
                self._parts.end()

    def _save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._saving():
            return save(*args, **kwargs)

    @contextlib.contextmanager
    def _open_saved_file(self, open_file: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """All that `torch.save` does, it does while this file is open."""
        with self._saving(), open_file(*args, **kwargs) as file:
            yield file

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """A save on another thread stops nothing, and one inside a part, as in a loader's cache, is that part's."""
        is_pause = get_ident() == self._parts.thread and not self._parts.part
        if is_pause:
            self._recorder.begin_pause("checkpoint")
        try:
            yield
        finally:
            if is_pause:
                self._recorder.end_pause()


def _without_instance(around: Callable[..., Any]) -> Callable[..., Any]:
    return lambda method, _, /, *args, **kwargs: around(method, *args, **kwargs)
