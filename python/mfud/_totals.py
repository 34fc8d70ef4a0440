"""Running totals, some of whose terms are still being worked out on a GPU.

Terms, step ends and reports take effect in the order in which they were made. Whatever follows a term that the device
has not reached waits behind it, so a report may leave late, but holds exactly the steps that it names.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, Callable, Protocol

# A device that is this far behind has failed; its own launch queue stops the host much earlier.
_MOST_WAITING = 65_536
# For each total that only some batches may show, the total of their tokens.
_TOKENS_WITH = {"slots": "tokens with slots", "length_squares": "tokens with length_squares"}


class Event(Protocol):
    def query(self) -> bool: ...


class Totals:
    def __init__(self, seq_len: int | None) -> None:
        self.waiting: deque[tuple[Event | None, Callable[[], None]]] = deque()
        self.in_use = False
        self._seq_len = seq_len or 0
        self._running: dict[str, Any] = defaultdict(int)
        self._running_parts: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(int))
        self._done: dict[str, Any] = {}
        self._done_parts: dict[str, dict[str, Any]] = {}

    def add(self, terms: Mapping[str, Any], part: str | None = None) -> None:
        self.in_use = True
        self.in_order(lambda: self._apply(terms, part))

    def add_after(self, event: Event, read: Callable[[], Mapping[str, Any]], part: str | None = None) -> None:
        """Adds the terms that `read` gives, once the device has passed `event`."""
        self.in_use = True
        self.in_order(lambda: self._apply(read(), part), event)

    def end_step(self) -> None:
        self.in_order(self._complete)

    def in_order(self, action: Callable[[], None], event: Event | None = None) -> None:
        if event is None and not self.waiting:
            action()
        elif len(self.waiting) < _MOST_WAITING:
            self.waiting.append((event, action))
        else:
            raise RuntimeError("the device has stopped answering")

    def catch_up(self) -> None:
        while self.waiting:
            event, action = self.waiting[0]
            if event is not None and not event.query():
                return
            self.waiting.popleft()
            action()

    def fields(self, elsewhere: Mapping[str, Any]) -> dict[str, Any]:
        """A report's totals over the completed steps, with the sums that were kept `elsewhere`."""
        fields = dict(elsewhere)
        for name, total in self._done.items():
            fields[name] = fields.get(name, 0) + total
        _fill_gaps(fields, self._seq_len)
        if self._done_parts:
            fields["parts"] = {name: _fill_gaps(dict(totals), 0) for name, totals in self._done_parts.items()}
        return fields

    def _apply(self, terms: Mapping[str, Any], part: str | None) -> None:
        running = self._running if part is None else self._running_parts[part]
        for name, amount in summands(terms):
            running[name] += amount

    def _complete(self) -> None:
        self._done.update(self._running)
        self._done_parts = {name: dict(totals) for name, totals in self._running_parts.items()}


def summands(terms: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """What to add to which sum for these terms."""
    amounts = list(terms.items())
    for name in terms:
        if name in _TOKENS_WITH:
            amounts.append((_TOKENS_WITH[name], terms.get("tokens", 0)))
    return amounts


def _fill_gaps(totals: dict[str, Any], seq_len: int) -> dict[str, Any]:
    """Where only some batches showed their padding or lengths, gives the others the protocol's defaults."""
    for name, per_token in (("slots", 1), ("length_squares", seq_len)):
        if name in totals:
            totals[name] += (totals.get("tokens", 0) - totals.pop(_TOKENS_WITH[name])) * per_token
    return totals
