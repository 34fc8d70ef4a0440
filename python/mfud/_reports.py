"""Lays out a report as a line of the protocol.

From one report to the next only the numbers change. So the JSON encoder writes the line once, with blanks, and each
report fills them in, which takes the trainer half the time.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple, Union

Group = tuple[str, str]
"""A field of a report that holds totals by name, `parts` or `calls`, and one such name."""
Key = Union[str, tuple[Group, str]]
"""A number's name in a report or, in a group such as one of the `parts`, the group and that name."""


class Form(NamedTuple):
    """`text % pick(numbers)` is the line for the numbers, by their keys."""

    text: bytes
    pick: itemgetter[Any]


def lay_out(fields: Mapping[str, Any], types: Mapping[Key, type]) -> Form:
    """For reports with these `fields`, and two or more numbers of these `types`."""
    blanks: dict[str, Any] = {}
    for key in types:
        if isinstance(key, str):
            blanks[key] = _Blank(key)
        else:
            (field, member), name = key
            blanks.setdefault(field, {}).setdefault(member, {})[name] = _Blank(key)
    order: list[Key] = []
    # Each blank becomes `null`. JSON has no line break within a string, so no name can be mistaken for one.
    text = json.dumps(
        {"type": "step", **blanks, **fields}, separators=(",", ":\n"), default=lambda blank: order.append(blank.key)
    )
    text = text.replace("%", "%%")
    for key in order:
        text = text.replace("\nnull", "%d" if types[key] is int else "%.9f", 1)
    return Form(text.replace("\n", "").encode() + b"\n", itemgetter(*order))


class _Blank:
    def __init__(self, key: Key) -> None:
        self.key = key
