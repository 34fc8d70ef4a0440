"""A rank's running totals, some of whose amounts are still being worked out on a GPU.

Late amounts, step ends and reports take effect in the order in which they were made. Whatever follows an amount that
the device has not reached waits behind it, so a report may leave late, but holds exactly the steps that it names.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, Callable

from mfud import _cuda

COUNTS = {"tokens": int, "slots": int, "length_squares": int, "decoder_tokens": int, "flops": float, "samples": float}
"""The totals that a script may give to `Tracker.add`, with their types."""
TOTALS = {**COUNTS, "data_wait": float, "forward": float, "recorded_steps": int}
"""Every total over steps, by its name in a report. To measure another, list it here and call `Recorder.add`."""

Group = tuple[str, str]
"""A field of a report that holds totals by name, `parts` or `calls`, and one such name."""

# Only some batches may show these. For each, a second sum holds the tokens of the batches that did.
_TOKENS_WITH = {"slots": "tokens with slots", "length_squares": "tokens with length_squares"}
# A device that is this far behind has failed; its own launch queue stops the host much earlier.
_MOST_WAITING = 65_536


class Totals:
    """A sum's key is the total's name or, in a group such as one of the `parts`, the group and that name."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[Any, Callable[[], None]]] = deque()
        self.step: dict[Any, float] = {}
        """The sums of the step under way."""
        self.ended: list[dict[Any, float]] = []
        """Those of the steps since the last report. They are added up together, which costs each step less."""
        self._completed: dict[Any, float] = defaultdict(int, tokens=0)

    def add(self, amounts: Mapping[str, float], group: Group | None, step: dict[Any, float] | None = None) -> None:
        """Adds to the step under way, or to the sums of an earlier `step` that waits for these amounts."""
        sums = self.step if step is None else step
        shown = {key: amounts.get("tokens", 0) for name, key in _TOKENS_WITH.items() if name in amounts}
        for name, amount in {**amounts, **shown}.items():
            key = name if group is None else (group, name)
            sums[key] = sums.get(key, 0) + amount

    def when_known(self, amounts: Mapping[str, Any], use: Callable[[Any, dict[Any, float]], None]) -> None:
        """Calls `use` with the amounts as numbers and the sums of the step now under way, once a GPU has them."""
        step = self.step
        if any(map(_cuda.holds, amounts.values())):
            event, read = _cuda.fetch(amounts)
            self.in_order(lambda: use(read(), step), event)
        else:
            use({name: each.item() if hasattr(each, "item") else each for name, each in amounts.items()}, step)
        self.catch_up()

    def add_later(self, event: Any, read: Callable[[], Mapping[str, float]]) -> None:
        """Adds the amounts that `read` gives to the step now under way, once the device has passed `event`."""
        step = self.step
        self.in_order(lambda: self.add(read(), None, step), event)

    def in_order(self, action: Callable[[], None], event: Any = None) -> None:
        if event is None and not self.waiting:
            action()
        elif len(self.waiting) < _MOST_WAITING:
            self.waiting.append((event, action))
        else:
            raise RuntimeError("the device has stopped answering")

    def catch_up(self) -> None:
        """Does all that waited for events which the device has now passed."""
        if self.waiting and not _cuda.capturing():
            while self.waiting and (self.waiting[0][0] is None or self.waiting[0][0].query()):
                self.waiting.popleft()[1]()

    def fields(self, steps: list[dict[Any, float]], seq_len: int) -> dict[str, Any]:
        """A report's totals, once these further `steps` are added."""
        for step in steps:
            for key in step:
                self._completed[key] += step[key]
        fields = _reported(self._completed, seq_len)
        for key, total in self._completed.items():
            if type(key) is tuple:
                (field, member), name = key
                fields.setdefault(field, {}).setdefault(member, {})[name] = total
        for part, sums in fields.get("parts", {}).items():
            fields["parts"][part] = _reported(sums, 0)
        for sums in fields.get("calls", {}).values():
            for helper in _TOKENS_WITH.values():
                sums.pop(helper, None)
        return fields


def _reported(sums: Mapping[str, float], seq_len: int) -> dict[str, Any]:
    """Where only some batches showed their padding or lengths, gives the others the protocol's defaults."""
    totals = {name: total for name, total in sums.items() if name in TOTALS}
    for name, per_token in (("slots", 1), ("length_squares", seq_len)):
        if name in totals:
            totals[name] += (totals.get("tokens", 0) - sums[_TOKENS_WITH[name]]) * per_token
    return totals
