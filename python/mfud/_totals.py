"""A rank's running totals, some of whose amounts are worked out later: for a whole report at once, or on a GPU.

Late amounts, step ends and reports take effect in the order in which they were made. Whatever follows an amount that
the device has not reached waits behind it, so a report may leave late, but holds exactly the steps that it names.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, Callable

from mfud import _cuda
from mfud._guard import warn_of

COUNTS = {"tokens": int, "slots": int, "length_squares": int, "decoder_tokens": int, "flops": float, "samples": float}
"""The totals that a script may give to `Tracker.add`, with their types."""
TOTALS = {
    *COUNTS,
    *("data_wait", "forward", "backward", "optimizer", "generation", "between_steps"),
    *("recomputed_steps", "precision_bits", "recorded_steps"),
}
"""Every total over steps, by its name in a report. To measure another, list it here and call `Recorder.add`."""

Group = tuple[str, str]
"""A field of a report that holds totals by name, `parts` or `calls`, and one such name."""

# Only some batches may show these. For each, a second sum holds the tokens of the batches that did.
_TOKENS_WITH = {"slots": "tokens with slots", "length_squares": "tokens with length_squares"}
_PLAIN = TOTALS - _TOKENS_WITH.keys()
# A device that is this far behind has failed; its own launch queue stops the host much earlier.
_MOST_WAITING = 65_536
# Copies of masks are held until they are counted.
_MOST_PUT_OFF = 32


class Totals:
    """A sum's key is the total's name or, in a group such as one of the `parts`, the group and that name.

    A step may also hold lists of calls that are alike. The key of each counts them, together with those of other steps.
    """

    def __init__(self) -> None:
        self.waiting: deque[tuple[Any, Callable[[], None]]] = deque()
        self.is_overdue = False
        """Whether something waits that should be done as soon as the device allows."""
        self.step: dict[Any, Any] = {}
        """The sums of the step under way."""
        self.ended: list[dict[Any, Any]] = []
        """Those of the steps since the last report. They are added up together, which costs each step less."""
        self._completed: dict[Any, Any] = defaultdict(int, tokens=0)

    def add(self, amounts: Mapping[str, float], group: Group | None, step: dict[Any, Any] | None = None) -> None:
        """Adds to the step under way, or to the sums of an earlier `step` that waits for these amounts."""
        sums = self.step if step is None else step
        for name, amount in amounts.items():
            key = name if group is None else (group, name)
            sums[key] = sums.get(key, 0) + amount
            if name in _TOKENS_WITH:
                key = _TOKENS_WITH[name] if group is None else (group, _TOKENS_WITH[name])
                sums[key] = sums.get(key, 0) + amounts.get("tokens", 0)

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

    def fields(self, steps: list[dict[Any, Any]], seq_len: int) -> dict[str, Any]:
        """A report's totals, once these further `steps` are added."""
        completed = self._completed
        piles: dict[Any, list[Any]] = {}
        for step in steps:
            for key in step:
                if type(key) is str or type(key) is tuple:
                    completed[key] += step[key]
                else:
                    piles.setdefault(key, []).extend(step[key])
        for key, pile in piles.items():
            try:
                key.add_to(self, pile, completed)
            except Exception as error:
                warn_of("counting", error)
        if completed.keys() <= _PLAIN:
            return completed
        fields = _reported(completed, seq_len)
        for key, total in completed.items():
            if type(key) is tuple and (key[1] not in _TOKENS_WITH.values() or key[0][0] == "parts"):
                (field, member), name = key
                fields.setdefault(field, {}).setdefault(member, {})[name] = total
        for part, sums in fields.get("parts", {}).items():
            fields["parts"][part] = _reported(sums, 0)
        return fields


def _reported(sums: Mapping[str, float], seq_len: int) -> dict[str, Any]:
    """Where only some batches showed their padding or lengths, gives the others the protocol's defaults."""
    totals = {name: total for name, total in sums.items() if name in TOTALS}
    for name, per_token in (("slots", 1), ("length_squares", seq_len)):
        if name in totals:
            totals[name] += (totals.get("tokens", 0) - sums[_TOKENS_WITH[name]]) * per_token
    return totals
