"""The cost of a model that the daemon has no formula for, counted by running it once."""

from __future__ import annotations

from typing import Any, NamedTuple

from mfud import _batch


class Measurement(NamedTuple):
    """What `measure` counted for its example. A `Tracker` takes it in place of a model."""

    flops: int
    flops_full_attention: int
    """The same with attention over the whole square, where `flops` leaves out what a causal kernel skips."""
    tokens: int

    @property
    def flops_per_token(self) -> float:
        return self.flops / self.tokens


def measure(model: Any, example: Any, *, mode: str = "train", tokens: int | None = None) -> Measurement:
    """Counts the FLOPs of a PyTorch module on one micro-batch: forward and backward, or with mode="forward" only that.

    `example` is what the module is called with: a tensor, a tuple of arguments or a dict of keywords. Its tokens are
    counted as `Tracker.add` counts them, unless `tokens` says otherwise. The module and the random state stay as
    they are. Unlike the tracker, this raises when it cannot do its job.
    """
    from mfud import _flop_count  # imports PyTorch

    if mode not in ("train", "forward"):
        raise ValueError(f'mode must be "train" or "forward", not {mode!r}')
    if tokens is None:
        counts = _batch.count(example)
        tokens = int(counts.get("slots", counts["tokens"]))  # the model computes the padding too
    if tokens < 1:
        raise ValueError("the example holds no tokens")
    tally = _flop_count.count(model, example, train=mode == "train")
    if not tally.full:
        raise ValueError("the model ran no matrix product or convolution that PyTorch can see")
    return Measurement(tally.full - tally.masked, tally.full, tokens)
