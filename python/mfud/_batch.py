"""Counts a batch's tokens, padding and document lengths.

The arithmetic is common to NumPy and PyTorch. On a GPU it never looks at a value, so it only queues kernels, and its
results are tensors on that GPU.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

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


def checked_counts(batch: Any, given: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    """The counts of `batch`, if any, under those that the caller has `given`. Some may still be on a GPU."""
    if unknown := given.keys() - COUNTS:
        raise ValueError(f"{min(unknown)} is none of {', '.join(sorted(COUNTS))}")
    counts = {} if batch is None else count(batch, layout)
    if given.get("tokens") is not None:
        counts.pop("length_squares", None)  # they belong to another number of tokens
    counts.update((name, value) for name, value in given.items() if value is not None)
    if not counts:
        raise ValueError("it needs a batch, tokens= or flops=")
    return {name: _amount(name, value) for name, value in counts.items()}


def _amount(name: str, value: Any) -> Any:
    if not isinstance(value, (int, float)) and not readable(value):
        raise ValueError(f"{name} must be a number that can be read without waiting, not a {type(value).__name__}")
    if _cuda.holds(value):
        return value
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} cannot be {value}")
    return COUNTS[name](value)


def count(batch: Any, layout: Layout) -> dict[str, Any]:
    """The protocol's totals for one micro-batch. What cannot be seen without waiting for a device is left out."""
    fields = fields_of(batch)
    if (inputs := _input(fields)) is None:
        raise ValueError(f"a batch is a tensor, or holds one as {', '.join(_INPUT_KEYS)}; for others, pass tokens=")
    shape, dtype = tuple(inputs.shape), str(inputs.dtype)
    if "float" in dtype or ("uint8" in dtype and len(shape) > 3) or inputs is fields.get("pixel_values"):
        if len(shape) > 3:
            return _images(shape[0], layout)
        shape = shape[:2] if len(shape) == 3 else (*shape[:1], 1)  # the last axis holds features
    counts = sequence_counts(fields, shape or (1,), layout.shards)
    counts["samples"] = (shape[0] if len(shape) > 1 else 1) / layout.shards
    return {**counts, **decoder_counts(fields)} if layout.encoder_decoder else counts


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
    return getattr(value, "is_cpu", False) is True or (_cuda.holds(value) and not _cuda.capturing())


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


def _find(fields: Mapping[str, Any], keys: tuple[str, ...], *shapes: tuple[int, ...]) -> Any:
    """The first of these fields that can be read and, if `shapes` are given, has one of them."""
    for key in keys:
        value = fields.get(key)
        if value is not None and readable(value) and (not shapes or tuple(value.shape) in shapes):
            return value
    return None


def sequence_counts(fields: Mapping[str, Any], shape: tuple[int, ...], shards: int) -> dict[str, Any]:
    slots, width = math.prod(shape), shape[-1]
    if slots == 0:
        return {"tokens": 0}
    boundaries = _find(fields, _BOUNDARY_KEYS)
    if boundaries is not None:
        # Boundaries describe whole documents, even beside a slice of them. Some loaders pad them with -1.
        lengths = (_wide(boundaries[..., 1:]) - _wide(boundaries[..., :-1])).clip(min=0)
        squares = (lengths * lengths).sum()
        if shards > 1:
            return {"tokens": slots, "length_squares": squares // shards}
        return {"tokens": lengths.sum(), "slots": slots, "length_squares": squares}

    mask = _find(fields, _MASK_KEYS, shape)
    real = None if mask is None else (mask != 0).reshape(-1, width)
    positions = _find(fields, _POSITION_KEYS, shape, (1, width), (width,))
    if real is not None and positions is None and shards == 1 and _is_plain_on_host(mask):
        rows = real.sum(-1).tolist()
        return {"tokens": sum(rows), "slots": slots, "length_squares": sum(length * length for length in rows)}
    counts = {"tokens": slots} if real is None else {"tokens": real.sum(), "slots": slots}
    if positions is not None and (mask is None or _cuda.holds(mask) == _cuda.holds(positions)):
        depths = _sum_of_depths(positions.reshape(-1, width), real, slots // width, shards)
        counts["length_squares"] = 2 * depths + counts["tokens"]  # the first n odd numbers add up to n squared
    elif real is None:
        counts["length_squares"] = slots * width * shards
    elif shards == 1:
        counts["length_squares"] = 2 * _sum_of_masked_depths(mask.reshape(-1, width), real) + counts["tokens"]
    return counts


def _is_plain_on_host(mask: Any) -> bool:
    """Whether a look, which only the host can take for free, shows a document a row. That spares most operators."""
    return not _cuda.holds(mask) and mask.max().item() <= 1


def _sum_of_masked_depths(mask: Any, real: Any) -> Any:
    """As `_sum_of_depths`, from a mask. Some collators number a row's packed documents in it: 1, 1, 2, 2, 2, 0."""
    document = _running_maximum(_wide(mask))
    before = real[:, :-1].cumsum(-1)
    in_earlier_documents = _running_maximum(before * (document[:, 1:] > document[:, :-1]))
    return ((before - in_earlier_documents) * real[:, 1:]).sum()


def _sum_of_depths(positions: Any, real: Any, rows: int, shards: int) -> Any:
    """Adds up, over the real tokens, how many tokens of the same document come before each."""
    if shards > 1:
        depths = _wide(positions)  # a slice begins in the middle of a document, so only the ids can tell
    else:
        # Ids need not start at 0, so a document is taken to begin wherever they do not go up by one.
        follows = positions[:, 1:] == positions[:, :-1] + 1
        if real is not None:
            follows, real = follows & real[:, :-1], real[:, 1:]
        followers = follows.cumsum(-1)
        depths = followers - _running_maximum(followers * ~follows)
    return depths.sum() * (rows // len(depths)) if real is None else (depths * real).sum()


def decoder_counts(fields: Mapping[str, Any]) -> dict[str, Any]:
    if (mask := _find(fields, ("decoder_attention_mask",))) is not None:
        return {"decoder_tokens": (mask != 0).sum()}
    if (labels := _find(fields, ("labels",))) is not None:
        return {"decoder_tokens": (labels != _IGNORED_LABEL).sum()}
    shaped = (fields[key] for key in ("decoder_input_ids", "labels") if fields.get(key) is not None)
    return next(({"decoder_tokens": math.prod(value.shape)} for value in shaped), {})


def _wide(integers: Any) -> Any:
    """In 64 bits: the square of a length of 65,536 is 0 in 32."""
    return integers.long() if hasattr(integers, "long") else integers.astype("int64")


def _running_maximum(rows: Any) -> Any:
    return rows.cummax(-1).values if hasattr(rows, "cummax") else sys.modules["numpy"].maximum.accumulate(rows, -1)
