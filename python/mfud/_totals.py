"""A rank's running totals, some of whose amounts are worked out later: for a whole report at once, or on a GPU.

Late amounts, step ends and reports take effect in the order in which they were made. Whatever follows an amount that
the device has not reached waits behind it, so a report may leave late, but holds exactly the steps that it names.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any, Callable

from mfud import _cuda
from mfud._guard import warn_of
from mfud._reports import Group, Key, lay_out

COUNTS = {"tokens": int, "slots": int, "length_squares": int, "decoder_tokens": int, "flops": float, "samples": float}
"""The totals that a script may give to `Tracker.add`, with their types."""

# Only some batches may show these. For each, a second sum holds the tokens of the batches that did.
_TOKENS_WITH = {"slots": "tokens with slots", "length_squares": "tokens with length_squares"}
# A device that is this far behind has failed; its own launch queue stops the host much earlier.
_MOST_WAITING = 65_536
# Copies of masks are held until they are counted.
_MOST_PUT_OFF = 32


class Totals:
    """Each sum is reported under its `Key`.

    A step may also hold lists of calls that are alike. The key of each counts them, together with those of other steps.
    """

    def __init__(self) -> None:
        self.seq_len = 0
        """The length of a sequence in a batch that does not show its own."""
        self.waiting: deque[tuple[Any, Callable[[], None]]] = deque()
        self.is_overdue = False
        """Whether something waits that should be done as soon as the device allows."""
        self._completed: dict[Any, Any] = {"step": 0, "t": 0.0, "tokens": 0}
        self._text, self._pick = lay_out({}, {"step": int, "t": float})
        self._fields_in_form: Mapping[str, Any] = {}
        self._sums_in_form = 0
        self._partly_shown: list[tuple[Key, Key, Key, int]] = []
        """For each of `_TOKENS_WITH`: its key, those of all tokens and of the ones that showed it, and its default."""

    def put_off(self, action: Callable[[], None], event: Any) -> None:
        """Has `action` done by the next report, once the device has passed `event`.

        Between a step's operators the CPU's caches are cold, so ten actions in a row cost little more than one.
        """
        self.waiting.append((event, action))
        if len(self.waiting) >= _MOST_PUT_OFF:
            self.catch_up()
            if len(self.waiting) > _MOST_WAITING:
                self.waiting.pop()
                raise RuntimeError("the device has stopped answering")

    def in_order(self, action: Callable[[], None], event: Any = None) -> None:
        """As `put_off`, but as soon as can be."""
        self.is_overdue = True
        self.put_off(action, event)
        self.catch_up()

    def catch_up(self) -> None:
        """Does all that waited, up to the first event which the device has yet to pass."""
        waiting = self.waiting
        while waiting:
            if (event := waiting[0][0]) is not None and (_cuda.capturing() or not event.query()):
                return
            try:
                waiting.popleft()[1]()
            except Exception as error:
                warn_of("counting", error)
        self.is_overdue = False

    def report(self, step: int, t: float, fields: Mapping[str, Any], steps: list[dict[Any, Any]]) -> bytes:
        """The line for the totals, once these further `steps` are added. `fields` is a new object if it has changed."""
        completed = self._completed
        piles: dict[Any, list[Any]] = {}
        for sums in steps:
            for key in sums:
                if key in completed:
                    completed[key] += sums[key]
                elif type(sums[key]) is not list:
                    completed[key] = sums[key]
                elif key in piles:
                    piles[key] += sums[key]
                else:
                    piles[key] = sums[key]
        for key in piles:
            try:
                key.add_to(piles[key], completed)
            except Exception as error:
                warn_of("counting", error)
        if fields is not self._fields_in_form or len(completed) != self._sums_in_form:
            self._lay_out(fields)
        # Where only some batches showed their padding or lengths, the others get the protocol's defaults.
        for key, tokens, tokens_with, per_token in self._partly_shown:
            if others := completed.get(tokens, 0) - completed[tokens_with]:
                completed[key] += others * per_token
                completed[tokens_with] += others
        completed["step"], completed["t"] = step, t
        line: bytes = self._text % self._pick(completed)
        return line

    def _lay_out(self, fields: Mapping[str, Any]) -> None:
        types: dict[Key, type] = {}
        self._partly_shown = []
        for key, total in self._completed.items():
            group, name = (None, key) if isinstance(key, str) else key
            if name not in _TOKENS_WITH.values():
                types[key] = COUNTS[key] if key in COUNTS else type(total)
            if name in _TOKENS_WITH and (tokens_with := _key(group, _TOKENS_WITH[name])) in self._completed:
                per_token = 1 if name == "slots" else 0 if group else self.seq_len
                self._partly_shown.append((key, _key(group, "tokens"), tokens_with, per_token))
        self._text, self._pick = lay_out(fields, types)
        self._fields_in_form, self._sums_in_form = fields, len(self._completed)


def add(amounts: Mapping[str, float], group: Group | None, sums: dict[Any, Any]) -> None:
    """Adds to the `sums` of a step, or of several."""
    for name, amount in amounts.items():
        key = _key(group, name)
        sums[key] = sums.get(key, 0) + amount
        if name in _TOKENS_WITH and (group is None or group[0] == "parts"):
            key = _key(group, _TOKENS_WITH[name])
            sums[key] = sums.get(key, 0) + amounts.get("tokens", 0)


def _key(group: Group | None, name: str) -> Key:
    return name if group is None else (group, name)
