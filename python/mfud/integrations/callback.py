"""What the callbacks of all frameworks have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mfud import _job, _torch
from mfud._rank import Owner
from mfud._tracker import Tracker, tracker_for
from mfud.integrations import setup
from mfud.integrations.session import Session

_LOGGED = ("step", "mfu", "mfu_full_attention", "hfu", "flops_per_second_per_device", "tokens_per_second_per_device")


class Callback:
    def __init__(self, model: Any = None, **options: Any) -> None:
        """Takes the arguments of `mfud.Tracker`. Each one that is given wins over what the callback finds."""
        given = setup.checked({"model": model, **options})
        self._given = {name: value for name, value in given.items() if value is not None}
        self._owner = Owner.CALLBACK
        self._unlogged_window: dict[str, Any] = {}
        self._session: Session | None = None

    def _as_injected(self) -> Callback:
        self._owner = Owner.INJECTED_CALLBACK
        return self

    @property
    def tracker(self) -> Tracker:
        """The tracker of the training under way, for `pause` and `latest`. At other times, one that does nothing."""
        return tracker_for(self._session.recorder) if self._session else Tracker(enabled=False)

    def _begin(self, model: Any, found: Mapping[str, Any], rank: int, world_size: int) -> Session | None:
        """Returns the session, unless it tracks nothing."""
        self._end(finished=False)
        # A process that trains alone may still be one task of a scheduler's many, which the tracker finds out.
        ranks = {"rank": rank, "world_size": world_size} if world_size > 1 else {}
        if not _job.disabled() and _torch.can_be_hooked():
            self._session, self._unlogged_window = Session(self._owner, model, {**found, **ranks}, self._given), {}
            self._session.recorder.link.on_reply("window", lambda window: setattr(self, "_unlogged_window", window))
        return self._live

    def _take_figures(self) -> dict[str, float]:
        """The newest window for a framework's log, once. It comes later than its step, which is `mfud/step`."""
        window, self._unlogged_window = self._unlogged_window, {}
        return {f"mfud/{name}": window[name] for name in _LOGGED if window.get(name) is not None}

    @property
    def _live(self) -> Session | None:
        return self._session if self._session and self._session.recorder.is_open else None

    def _end(self, finished: bool = True) -> None:
        session, self._session = self._session, None
        if session:
            session.recorder.close(finished)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}  # a copy is not this rank
