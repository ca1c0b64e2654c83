"""The publishers' descriptions of a backbone's preprocessing."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from svcil_jax.data.resize import ResizeSpec
from svcil_jax.pretrained.files import JsonObject

# A timm model trained below this resolution is meant to be evaluated at its `test_input_size`.
_STANDARD_IMAGE_SIZE = 224
_MIN_UNCROPPED_CONVNEXT_SIZE = 384


class Preprocessing(NamedTuple):
    """The first fields of a BackboneFamily."""

    resize_spec: ResizeSpec
    mean: tuple[float, ...]
    std: tuple[float, ...]


def parse_timm_preprocessing(inputs: JsonObject, *, legacy: bool) -> Preprocessing:
    """Parse timm's pretrained_cfg, `inputs`. With `legacy`, always use the training resolution."""
    _, height, width = inputs["input_size"]
    crop_fraction = inputs.get("crop_pct") or 0.875
    if not legacy and min(height, width) < _STANDARD_IMAGE_SIZE:
        _, height, width = inputs.get("test_input_size") or inputs["input_size"]
        crop_fraction = inputs.get("test_crop_pct") or crop_fraction
    cover = math.floor(height / crop_fraction), math.floor(width / crop_fraction)
    resample = Image.Resampling[inputs["interpolation"].upper()]
    spec = ResizeSpec(height, width, cover_size=cover, resample=resample, round_crop_offset=True)
    return Preprocessing(spec, tuple(inputs["mean"]), tuple(inputs["std"]))


def parse_image_processor(processor: JsonObject, defaults: JsonObject) -> Preprocessing:
    """Parse the settings of an image processor of transformers.

    Args:
        processor: The content of preprocessor_config.json, which may be empty.
        defaults: The values of missing or null keys. A crop_pct selects ConvNeXt's resizing.

    Returns:
        The preprocessing.

    Raises:
        ValueError: If pixels are not scaled to [0, 1].
    """
    processor = defaults | {name: value for name, value in processor.items() if value is not None}
    if not math.isclose(factor := processor.get("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-3):
        raise ValueError(f"rescale_factor must be 1/255, got {factor}.")
    if not processor.get("do_normalize", True):
        processor |= {"image_mean": 0, "image_std": 1}
    mean, std = (tuple(np.ravel(processor[k]).tolist()) for k in ("image_mean", "image_std"))
    (height, width), cover = _parse_size(processor["size"]), None
    if "crop_size" in processor and processor.get("do_center_crop", True):
        crop_height, crop_width = _parse_size(processor["crop_size"])
        cover = max(height, crop_height), max(width, crop_width)
        height, width = crop_height, crop_width
    elif "crop_pct" in defaults and height < _MIN_UNCROPPED_CONVNEXT_SIZE:
        cover = int(height / processor["crop_pct"]), int(width / processor["crop_pct"])
    spec = ResizeSpec(height, width, cover_size=cover, resample=processor["resample"])
    return Preprocessing(spec, mean, std)


def _parse_size(size: int | dict[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    shortest_edge = size.get("shortest_edge")
    return (shortest_edge, shortest_edge) if shortest_edge else (size["height"], size["width"])
