"""A batch for any model that the oracle runs: tokens, images, speech, or tokens with images among them."""

from __future__ import annotations

import inspect
import itertools
from typing import Any

import torch
from torch import Tensor, nn


def make_inputs(
    model: nn.Module, batch: int, seq_len: int | None, decoder_seq_len: int | None, images: dict[str, Any]
) -> dict[str, Any]:
    """`images` may have their `size`, and among text their `count` in a sequence and the `tokens` of each."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    with torch.device(model.device):
        if model.main_input_name == "pixel_values":
            resized = {"interpolate_pos_encoding": True} if images and "interpolate_pos_encoding" in takes else {}
            return {**pixels(config, batch, images), **resized}
        if "input_values" in takes:
            return {"input_values": torch.randn(batch, fewest_samples(model, seq_len))}
        if model.main_input_name == "input_features":
            inputs = {"input_features": torch.randn(batch, config.num_mel_bins, 2 * seq_len)}
        else:
            ids = tokens(config, batch, seq_len)
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        if "decoder_input_ids" in takes:
            ids = tokens(config, batch, decoder_seq_len or seq_len)
            inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
        if "return_loss" in takes:  # CLIP and SigLIP
            inputs |= pixels(config.vision_config, batch, images)
        elif images:
            inputs |= among_tokens(config, takes, inputs["input_ids"], images)
        return inputs


def tokens(config: Any, batch: int, length: int) -> Tensor:
    return torch.randint(5, min(config.get_text_config().vocab_size, 30), (batch, length))


def pixels(config: Any, number: int, images: dict[str, Any]) -> dict[str, Tensor]:
    height, width = images.get("size") or (config.image_size, config.image_size)
    return {"pixel_values": torch.randn(number, config.num_channels, height, width)}


def fewest_samples(model: nn.Module, frames: int) -> int:
    with torch.device("cpu"):
        lengths = model._get_feat_extract_output_lengths(torch.arange(400 * frames))
        return int((lengths < frames).sum())


def among_tokens(config: Any, takes: Any, ids: Tensor, images: dict[str, Any]) -> dict[str, Tensor]:
    """Marks the images' places in `ids`, and gives the images as the family's processor would."""
    for start in range(1, images["count"] * (images["tokens"] + 1), images["tokens"] + 1):
        ids[:, start : start + images["tokens"]] = config.image_token_id
    vision, number = config.vision_config, len(ids) * images["count"]
    if "size" not in images:
        return pixels(vision, number, images)
    patch = vision.patch_size
    rows, columns = (side // patch for side in images["size"])
    if "image_position_ids" in takes:
        places = torch.tensor([(x, y) for y, x in itertools.product(range(rows), range(columns))])
        values = torch.rand(number, rows * columns, 3 * patch**2)
        return {"pixel_values": values, "image_position_ids": places.repeat(number, 1, 1)}
    if "image_grid_thw" not in takes:
        return {**pixels(vision, number, images), "image_sizes": torch.tensor([images["size"]] * number)}
    frames = getattr(vision, "temporal_patch_size", None)
    values = torch.randn(number * rows * columns, *([3 * frames * patch**2] if frames else [3, patch, patch]))
    kinds = {"mm_token_type_ids": (ids == config.image_token_id).int()} if "mm_token_type_ids" in takes else {}
    return {"pixel_values": values, "image_grid_thw": torch.tensor([[1, rows, columns]] * number), **kinds}
