"""Counts a batch's tokens, padding and document lengths.

Its shapes are read at once. Its mask, positions and boundaries are copied to the host, which on a GPU is one operator
each and no wait, and are counted later. The arithmetic is common to NumPy and PyTorch.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from mfud import _cuda
from mfud._guard import warn_once
from mfud._totals import COUNTS

_INPUT_KEYS = ("input_ids", "tokens", "input", "inputs", "inputs_embeds", "pixel_values")
_MASK_KEYS = ("attention_mask",)
_POSITION_KEYS = ("position_ids", "positions")
_BOUNDARY_KEYS = ("cu_seq_lens_q", "cu_seqlens_q", "cu_seqlens")
_IGNORED_LABEL = -100


class Layout(NamedTuple):
    """What a batch does not say about itself."""

    image_tokens: int | None = 1
    encoder_decoder: bool = False
    shards: int = 1
    """Into how many slices each sequence was cut before this rank got one."""


class Later(NamedTuple):
    """What is left to count of a batch once its shapes are read. It holds for any batch of the same shapes."""

    keys: tuple[str, ...] = ()
    """The fields whose values are needed."""
    shape: tuple[int, ...] = ()
    """Of the tokens, if they are to be counted."""
    shards: int = 1
    is_by_row: bool = False
    """Whether each of those fields has a row for each sample, so that batches can be joined."""

    def counts_of_all(self, batches: list[dict[str, Any]]) -> dict[str, Any]:
        """Counting many small batches as one costs little more than counting one."""
        if self.is_by_row and len(batches) > 1 and sum(map(len, batches)) == len(batches) * len(self.keys):
            join = sys.modules["torch"].cat
            shape = self.shape and (self.shape[0] * len(batches), *self.shape[1:])
            return self._replace(shape=shape).counts({key: join([each[key] for each in batches]) for key in self.keys})
        sums: Counter[str] = Counter()
        for values in batches:
            sums.update(self.counts(values))
        return sums

    def counts(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values` are the copies of those fields that could be read."""
        values = {key: _as_array(value) for key, value in values.items()}
        counts = _sequence_counts(values, self.shape, self.shards) if self.shape else {}
        if "decoder_attention_mask" in values:
            counts["decoder_tokens"] = int((values["decoder_attention_mask"] != 0).sum())
        elif "labels" in values:
            counts["decoder_tokens"] = int((values["labels"] != _IGNORED_LABEL).sum())
        return counts


def later(fields: Mapping[str, Any], shape: tuple[int, ...], shards: int = 1, has_decoder: bool = False) -> Later:
    keys = _find(fields, _BOUNDARY_KEYS) if shape else ()
    if shape and not keys:
        keys = _find(fields, _MASK_KEYS, shape) + _find(fields, _POSITION_KEYS, shape, (1, shape[-1]), shape[-1:])
    decoder = _find(fields, ("decoder_attention_mask", "labels")) if has_decoder else ()
    is_by_row = len(shape) != 1 and all(key not in _BOUNDARY_KEYS and fields[key].shape == shape for key in keys)
    return Later((*keys, *decoder), shape, shards, is_by_row)


def copy(fields: Mapping[str, Any], keys: tuple[str, ...]) -> tuple[dict[str, Any], Any]:
    """Copies on the host, and the event after which they hold their values, if any is from a GPU."""
    copies, gpu = {}, None
    for key in keys:
        value = fields[key]
        if getattr(value, "is_cpu", True):
            copies[key] = value.clone() if hasattr(value, "clone") else value.copy()  # the script may refill it
        elif _cuda.holds(value) and not _cuda.capturing():
            copies[key], gpu = _cuda.copy_to_host(value), value.get_device()
    return copies, None if gpu is None else _cuda.mark(gpu)


def begin_count(batch: Any, given: Mapping[str, Any], layout: Layout) -> tuple[Any, Callable[[], dict[str, Any]]]:
    """An event to wait for, and a function for the counts of `batch`, if any, under those that are `given`."""
    if unknown := given.keys() - COUNTS:
        raise ValueError(f"{min(unknown)} is none of {', '.join(sorted(COUNTS))}")
    amounts = {name: _amount(name, value) for name, value in given.items() if value is not None}
    if batch is None and not amounts:
        raise ValueError("it needs a batch, tokens= or flops=")
    fields = {} if batch is None else fields_of(batch)
    known, rest = ({}, Later()) if batch is None else _from_shapes(fields, layout)
    numbers, numbers_event = copy(amounts, tuple(name for name in amounts if _cuda.holds(amounts[name])))
    values, event = copy(fields, rest.keys)

    def counts() -> dict[str, Any]:
        amounts.update((name, _amount(name, copied.item())) for name, copied in numbers.items())
        found = {**known, **rest.counts(values)}
        if "tokens" in amounts:
            found.pop("length_squares", None)  # they belong to another number of tokens
        return {name: COUNTS[name](value) for name, value in {**found, **amounts}.items()}

    return event or numbers_event, counts


def count(batch: Any) -> dict[str, Any]:
    """The protocol's totals for one micro-batch, outside of training, where a wait does no harm."""
    event, counts = begin_count(batch, {}, Layout())
    if event is not None:
        event.synchronize()
    return counts()


def _amount(name: str, value: Any) -> Any:
    if not isinstance(value, (int, float)) and (not readable(value) or (_cuda.holds(value) and _cuda.capturing())):
        raise ValueError(f"{name} must be a number that can be read without waiting, not a {type(value).__name__}")
    if _cuda.holds(value):
        return value
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} cannot be {value}")
    return COUNTS[name](value)


def _from_shapes(fields: Mapping[str, Any], layout: Layout) -> tuple[dict[str, Any], Later]:
    if (inputs := _input(fields)) is None:
        raise ValueError(f"a batch is a tensor, or holds one as {', '.join(_INPUT_KEYS)}; for others, pass tokens=")
    shape, dtype = tuple(inputs.shape), str(inputs.dtype)
    if "float" in dtype or ("uint8" in dtype and len(shape) > 3) or inputs is fields.get("pixel_values"):
        if len(shape) > 3:
            return _images(shape[0], layout), Later()
        shape = shape[:2] if len(shape) == 3 else (*shape[:1], 1)  # the last axis holds features
    known: dict[str, Any] = {"samples": (shape[0] if len(shape) > 1 else 1) / layout.shards}
    targets = (fields[key] for key in ("decoder_input_ids", "labels") if fields.get(key) is not None)
    if layout.encoder_decoder and (target := next(targets, None)) is not None:
        known["decoder_tokens"] = math.prod(target.shape)
    return known, later(fields, shape or (1,), layout.shards, layout.encoder_decoder)


def is_countable(batch: Any) -> bool:
    return _input(fields_of(batch)) is not None


def _input(fields: Mapping[str, Any]) -> Any:
    """The tensor whose shape gives the batch's size, or None."""
    return next((value for value in map(fields.get, _INPUT_KEYS) if getattr(value, "shape", None) is not None), None)


def readable(value: Any) -> bool:
    """Whether the values are on the host, or on a device from which they can be fetched without a wait."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
        return True
    if hasattr(value, "device_mesh"):  # arithmetic on a DTensor may call a collective
        return False
    return getattr(value, "is_cpu", False) is True or _cuda.holds(value)


def fields_of(batch: Any) -> Mapping[str, Any]:
    while isinstance(batch, (tuple, list)) and batch and not hasattr(batch, "_asdict"):
        batch = batch[0]  # (inputs, targets)
    if isinstance(batch, Mapping):
        return batch
    if hasattr(batch, "shape"):
        return {"input": batch}
    return batch._asdict() if hasattr(batch, "_asdict") else getattr(batch, "__dict__", {})


def _images(images: int, layout: Layout) -> dict[str, Any]:
    if layout.image_tokens is None:
        warn_once("images are counted as samples only: give the Tracker seq_len=, the number of tokens in an image")
        return {"samples": images}
    tokens = images * layout.image_tokens
    return {"tokens": tokens, "slots": tokens, "length_squares": tokens * layout.image_tokens, "samples": images}


def _find(fields: Mapping[str, Any], keys: tuple[str, ...], *shapes: tuple[int, ...]) -> tuple[str, ...]:
    """The first of these fields that can be read and, if `shapes` are given, has one of them. Or none."""
    for key in keys:
        value = fields.get(key)
        if value is not None and readable(value) and (not shapes or tuple(value.shape) in shapes):
            return (key,)
    return ()


def _as_array(value: Any) -> Any:
    """NumPy is several times faster on small arrays, and starts no threads. PyTorch can be installed without it."""
    if not hasattr(value, "numpy") or "numpy" not in sys.modules:
        return value
    return (value.detach().float() if value.is_floating_point() else value).numpy()


def _sequence_counts(values: Mapping[str, Any], shape: tuple[int, ...], shards: int) -> dict[str, Any]:
    slots, width = math.prod(shape), shape[-1]
    if slots == 0 or not values:
        return {"tokens": slots, "length_squares": slots * width * shards} if slots else {"tokens": 0}
    boundaries, mask, positions = (
        next((values[key] for key in keys if key in values), None)
        for keys in (_BOUNDARY_KEYS, _MASK_KEYS, _POSITION_KEYS)
    )
    if boundaries is not None:
        # Boundaries describe whole documents, even beside a slice of them. Some loaders pad them with -1.
        lengths = (_wide(boundaries[..., 1:]) - _wide(boundaries[..., :-1])).clip(min=0)
        squares = int((lengths * lengths).sum())
        if shards > 1:
            return {"tokens": slots, "length_squares": squares // shards}
        return {"tokens": int(lengths.sum()), "slots": slots, "length_squares": squares}

    real = None if mask is None else (mask != 0).reshape(-1, width)
    rows = [width] * (slots // width) if real is None else real.sum(-1).tolist()
    counts = {"tokens": slots} if real is None else {"tokens": sum(rows), "slots": slots}
    if positions is not None and shards > 1:
        # A slice begins in the middle of a document, so only the ids can tell. The first n odd numbers add up to n².
        depths = _wide(positions).reshape(-1, width)
        depth = depths.sum() * (len(rows) // len(depths)) if real is None else (depths * real).sum()
        counts["length_squares"] = 2 * int(depth) + counts["tokens"]
    elif positions is not None:
        # Ids need not start at 0, so a document is taken to begin wherever they do not go up by one.
        positions = positions.reshape(-1, width)
        follows = positions[:, 1:] == positions[:, :-1] + 1
        squares = _squares(follows if real is None else follows & real[:, :-1], real)
        counts["length_squares"] = squares * (len(rows) // len(positions) if real is None else 1)
    elif mask is None or (shards == 1 and mask.max() <= 1):
        counts["length_squares"] = sum(length * length for length in rows) * shards
    elif shards == 1:
        # Some collators number a row's packed documents in the mask: 1, 1, 2, 2, 2, 0.
        document = _running_maximum(_wide(mask).reshape(-1, width))
        counts["length_squares"] = _squares(document[:, 1:] == document[:, :-1], real)
    return counts


def _squares(follows: Any, real: Any) -> int:
    """Adds up the documents' squared lengths. `follows` says of all but a row's first token if it continues one."""
    library = sys.modules["torch" if hasattr(follows, "cummax") else "numpy"]
    first_column = follows[:, :0].all(-1)[:, None]  # true in every row, as all of nothing is
    begins = library.concatenate([first_column, ~follows], 1)
    begins = begins.reshape(-1) if real is None else begins[real]
    starts = [*library.where(begins)[0].tolist(), len(begins)]
    return sum((end - start) ** 2 for start, end in zip(starts, starts[1:]))


def _wide(integers: Any) -> Any:
    """In 64 bits: the square of a length of 65,536 is 0 in 32."""
    return integers.long() if hasattr(integers, "long") else integers.astype("int64")


def _running_maximum(rows: Any) -> Any:
    return rows.cummax(-1).values if hasattr(rows, "cummax") else sys.modules["numpy"].maximum.accumulate(rows, -1)
