"""What one call of a model was fed: tokens, or else so many numbers."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from mfud import _batch

_TOKEN_KEYS = ("input_ids", "tokens", "inputs_embeds")
# Beside tokens, only these are another input. Other tensors are masks, targets or weights of the loss.
_MEDIA_KEYS = ("pixel_values", "pixel_values_videos", "input_features", "input_values", "images")
_DECODER_KEYS = ("decoder_input_ids", "labels")
_TOTALS = ("tokens", "slots", "length_squares")
_MOST_ARGUMENTS = 64
_LOGIT_GRADES = 8


class Fed(NamedTuple):
    counts: dict[str, Any]
    """As in the `calls` of a report, as far as shapes tell."""
    totals: tuple[str, ...]
    """Those that are measured, not assumed, and so enter the rank's own totals in a training call."""
    size: int
    """Of one sample: its length, or its numbers."""
    keys: int
    """The length that its tokens attend to, with any cache."""
    form: tuple[Any, ...]
    """What else changes the work: which inputs there are, and the call's switches."""
    is_cached: bool = False
    later: _batch.Later = _batch.Later()
    """The counts that take a look at the values. They are all measured."""


def argument_names(module: Any) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def signature(fields: Mapping[str, Any], tensor: type[Any]) -> list[Any]:
    """All that `read` goes by, but for a cache."""
    forms: list[Any] = [kept] if type(kept := fields.get("logits_to_keep")) is int else []
    for key, value in fields.items():
        if isinstance(value, tensor) and not value.is_nested:
            forms += key, value.shape, value.dtype, value.requires_grad
    return forms


def read(fields: Mapping[str, Any], config: Any) -> Fed:
    """`config` is the model's, if it has one."""
    tensors = {name: value for name, value in fields.items() if _is_tensor(value) and value.ndim}
    main = next((tensors[key] for key in _TOKEN_KEYS if key in tensors), next(iter(tensors.values()), None))
    if main is None:
        return Fed({"calls": 1}, (), 1, 0, ())
    form = (main.requires_grad, main.ndim, _kept_logits(fields.get("logits_to_keep"), main))
    decoder = next((tensors[key] for key in _DECODER_KEYS if key in tensors), None)
    counts: dict[str, Any] = {"calls": 1, "samples": main.shape[0]}
    has_decoder = False
    if decoder is not None and getattr(config, "is_encoder_decoder", False) is True:
        has_decoder = True
        counts.update(decoder_tokens=decoder.numel(), decoder_slots=decoder.numel())
    if not _holds_tokens(main, tensors):
        counts["elements"] = main.numel()
        if length := _patches(main, config):
            slots = len(main) * length
            counts.update(tokens=slots, slots=slots, length_squares=slots * length)
        totals, later = ("samples", *(_TOTALS if length else ())), _batch.later(tensors, (), 1, has_decoder)
        return Fed(counts, totals, math.prod(main.shape[1:]), length, form, False, later)

    shape = tuple(main.shape[:2] if main.is_floating_point() else main.shape)
    slots, length, past = math.prod(shape), shape[-1], _cached_length(fields.get("past_key_values"))
    counts.update(samples=slots // max(length, 1), tokens=slots, slots=slots, length_squares=slots * (past + length))
    if elements := sum(tensors[key].numel() for key in _MEDIA_KEYS if key in tensors):
        counts["elements"] = elements
    # With a cache the mask covers the past too, and generation makes too many calls to look at each.
    later = _batch.later(tensors, () if past else shape, 1, has_decoder)
    totals = ("samples", "decoder_tokens", *(("tokens", "length_squares") if past else ()))
    return Fed(counts, totals, length, past + length, (*form, bool(elements)), bool(past), later)


def batch_of(names: list[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """A call's input as `Tracker.add` takes it, for a model whose cost the user has declared for each token."""
    fields = {**dict(zip(names, args)), **kwargs}
    if _batch.is_countable(fields):
        return fields
    first = args[0] if args else fields.get(names[0]) if names else None
    return {**fields, "input": first} if hasattr(first, "shape") else first


def _kept_logits(kept: Any, tokens: Any) -> Any:
    """A few logits by their number. Many, as of completions that differ in every batch, by their share of a row."""
    if not isinstance(kept, int) or tokens.ndim < 2:
        return None
    return kept if kept <= _LOGIT_GRADES else ("share", round(_LOGIT_GRADES * kept / max(tokens.shape[1], kept)))


def _patches(images: Any, config: Any) -> int:
    """The tokens of one image in a ViT, with the class token. In any other model, 0."""
    patch = getattr(config, "patch_size", None)
    if getattr(config, "model_type", None) != "vit" or not isinstance(patch, int) or images.ndim != 4:
        return 0
    return int((images.shape[2] // patch) * (images.shape[3] // patch) + 1)


def fields_of(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, with the members of a batch among them. `names` are the model's positional parameters."""
    if "input_ids" in kwargs and not args and kwargs["input_ids"] is not None:
        return kwargs  # the usual call, for which the order does not matter
    fields = dict(zip(names if len(args) <= len(names) else [*names, *map(str, range(_MOST_ARGUMENTS))], args))
    if kwargs:
        fields = {**fields, **{name: kwargs[name] for name in names if name in kwargs}, **kwargs}
    first = next(iter(fields.values()), None)
    if first is not None and not _is_tensor(first) and not any(_is_tensor(fields.get(key)) for key in _TOKEN_KEYS):
        return {**_batch.fields_of(first), **fields}
    return fields


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "requires_grad") and hasattr(value, "ndim") and not getattr(value, "is_nested", False)


def _holds_tokens(main: Any, tensors: Mapping[str, Any]) -> bool:
    """Whole numbers in rows are ids. Floats may be mel bins or pixels, and are tokens only under their name."""
    if main.is_floating_point() or main.is_complex():
        return main.ndim == 3 and main is tensors.get("inputs_embeds")
    return main.ndim <= 3 and str(main.dtype) not in ("torch.uint8", "torch.bool")


def _cached_length(cache: Any) -> int:
    length = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
    # A static cache keeps its length on the device, and attention runs over all of it.
    return length if isinstance(length, int) else int(cache.get_max_cache_shape()) - 1
