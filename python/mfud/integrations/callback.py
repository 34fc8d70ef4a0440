"""What the callbacks of all frameworks have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from mfud import _job
from mfud._tracker import Tracker
from mfud.integrations import setup
from mfud.integrations.session import Session

Self = TypeVar("Self", bound="Callback")


class Callback:
    def __init__(self, model: Any = None, **options: Any) -> None:
        """Takes the arguments of `mfud.Tracker`. Each one that is given wins over what the callback finds."""
        given = setup.checked({"model": model, **options})
        self._given = {name: value for name, value in given.items() if value is not None}
        self._is_injected = False
        self._session: Session | None = None

    @classmethod
    def _injected(cls: type[Self]) -> Self:
        callback = cls()
        callback._is_injected = True
        return callback

    @property
    def tracker(self) -> Tracker:
        """The tracker of the training under way, for `pause` and `latest`. At other times, one that does nothing."""
        return self._session.tracker if self._session else Tracker(enabled=False)

    def _begin(self, model: Any, found: Mapping[str, Any], rank: int, world_size: int) -> Session | None:
        """Returns the session, unless it tracks nothing."""
        self._end(finished=False)
        # A process that trains alone may still be one task of a scheduler's many, which the tracker finds out.
        place = {"rank": rank, "world_size": world_size} if world_size > 1 else {}
        if not _job.disabled():
            session = Session(model, {**found, **place}, self._given, self._is_injected)
            if session.is_open:
                session.keep_windows()
                self._session = session
        return self._session

    @property
    def _live(self) -> Session | None:
        return self._session if self._session and self._session.is_open else None

    def _end(self, finished: bool = True) -> None:
        session, self._session = self._session, None
        if session:
            session.close(finished)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}  # a copy is not this rank
