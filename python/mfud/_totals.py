"""Running totals, some of whose terms are still being worked out on a GPU.

Terms, step ends and reports take effect in the order in which they were made. Whatever follows a term that the device
has not reached waits behind it, so a report may leave late, but holds exactly the steps that it names.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping
from typing import Any, Callable, Protocol

# A device that is this far behind has failed; its own launch queue stops the host much earlier.
_MOST_WAITING = 65_536


class Event(Protocol):
    def query(self) -> bool: ...


class Totals:
    def __init__(self, seq_len: int | None) -> None:
        self.waiting: deque[tuple[Event | None, Callable[[], None]]] = deque()
        self.in_use = False
        self._seq_len = seq_len or 0
        # Keyed by part (None for the model itself) and name.
        self._running: Counter[tuple[str | None, str]] = Counter()
        self._done: dict[tuple[str | None, str], int] = {}

    def add(self, terms: Mapping[str, Any], part: str | None = None) -> None:
        self.in_use = True
        self.in_order(lambda: self._apply(terms, part))

    def add_after(self, event: Event, read: Callable[[], Mapping[str, Any]], part: str | None = None) -> None:
        """Adds the terms that `read` gives, once the device has passed `event`."""
        self.in_use = True
        self.in_order(lambda: self._apply(read(), part), event)

    def end_step(self) -> None:
        self.in_order(lambda: self._done.update(self._running))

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

    def fields(self, plain_tokens: int) -> dict[str, Any]:
        """A report's totals over the completed steps. `plain_tokens` were counted elsewhere, with nothing else."""
        parts: dict[str | None, dict[str, Any]] = {None: {}}
        for (part, name), total in self._done.items():
            parts.setdefault(part, {})[name] = total
        fields = parts.pop(None)
        fields["tokens"] = fields.get("tokens", 0) + plain_tokens
        _fill_gaps(fields, self._seq_len)
        if parts:
            fields["parts"] = {name: _fill_gaps(totals, 0) for name, totals in parts.items()}
        return fields

    def _apply(self, terms: Mapping[str, Any], part: str | None) -> None:
        for name, amount in terms.items():
            self._running[part, name] += amount
            if name in ("slots", "length_squares"):
                self._running[part, f"tokens with {name}"] += terms.get("tokens", 0)


def _fill_gaps(totals: dict[str, Any], seq_len: int) -> dict[str, Any]:
    """Where only some batches showed their padding or lengths, gives the others the protocol's defaults."""
    for name, per_token in (("slots", 1), ("length_squares", seq_len)):
        if name in totals:
            totals[name] += (totals.get("tokens", 0) - totals.pop(f"tokens with {name}")) * per_token
    return totals
