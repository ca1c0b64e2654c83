"""TrivialAugment (Müller and Hutter, 2021): one random operation at a random magnitude."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Images = Float[Array, "batch h w c"]
Magnitudes = Float[Array, " batch"]

_GEOMETRIC_OPERATIONS = "shear_x", "shear_y", "translate_x", "translate_y", "rotate"
_BLEND_OPERATIONS = "brightness", "color", "contrast", "sharpness"
_TONE_OPERATIONS = "posterize", "solarize", "autocontrast", "equalize"
OPERATIONS = "identity", *_GEOMETRIC_OPERATIONS, *_BLEND_OPERATIONS, *_TONE_OPERATIONS

# The ranges of RandAugment. Wider rotations would contradict the labels of `augment.rotate`.
_MAX_SHEAR, _MAX_TRANSLATION, _MAX_ANGLE, _MAX_BLEND, _MAX_DROPPED_BITS = (
    0.3,
    0.3,
    np.pi / 6,
    0.9,
    4,
)
FILL_VALUE = 128
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_HISTOGRAM_BIN_COUNT = 16


def apply_trivial_augment(images: Images, key: Array, probability: float) -> Images:
    """Apply a uniformly drawn operation to each image with `probability`. Values are 0 to 255."""
    selection, operation, magnitude = jax.random.uniform(key, (len(images), 3)).T
    operations = jnp.where(selection < probability, operation * len(OPERATIONS), 0)
    return apply_operations(images, operations.astype(jnp.int32), 2 * magnitude - 1)


def apply_operations(
    images: Images, operations: Int[Array, " batch"], magnitudes: Magnitudes
) -> Images:
    """Apply one operation to each image.

    Every operation is computed for the whole batch, at a magnitude of 0 where it is not selected,
    because a compiled program cannot branch by row.

    Args:
        images: Values from 0 to 255.
        operations: Indices into OPERATIONS.
        magnitudes: From −1 to 1.

    Returns:
        Values from 0 to 255.
    """
    masks = {name: operations == index for index, name in enumerate(OPERATIONS)}
    images = _warp(images, *(masks[name] * magnitudes for name in _GEOMETRIC_OPERATIONS))
    masks = {name: mask[:, None, None, None] for name, mask in masks.items()}
    magnitudes = magnitudes[:, None, None, None]

    is_rgb = images.shape[-1] == len(_LUMA_WEIGHTS)
    gray = (images * _LUMA_WEIGHTS).sum(-1, keepdims=True) if is_rgb else images
    origins = 0, gray, gray.mean((1, 2), keepdims=True), _smooth(images)
    results = {
        name: images + _MAX_BLEND * magnitudes * (images - origin)
        for name, origin in zip(_BLEND_OPERATIONS, origins, strict=True)
    }
    step = 2 ** jnp.round(_MAX_DROPPED_BITS * abs(magnitudes))
    results["posterize"] = jnp.floor(images / step) * step
    results["solarize"] = jnp.where(images >= 255 * (1 - abs(magnitudes)), 255 - images, images)
    low, high = images.min((1, 2), keepdims=True), images.max((1, 2), keepdims=True)
    stretched = (images - low) * (255 / jnp.maximum(high - low, 1))
    results["autocontrast"] = jnp.where(high > low, stretched, images)
    results["equalize"] = _equalize(images)
    for name, result in results.items():
        images = jnp.where(masks[name], result, images)
    return images.clip(0, 255)


def _warp(images: Images, *magnitudes: Magnitudes) -> Images:
    """Resample by nearest neighbor, for the magnitudes of _GEOMETRIC_OPERATIONS."""
    shear_x, shear_y, translate_x, translate_y, rotate = (m[:, None, None] for m in magnitudes)
    height, width = images.shape[1:3]
    center_y, center_x = (height - 1) / 2, (width - 1) / 2
    y, x = jnp.arange(height)[:, None] - center_y, jnp.arange(width) - center_x
    cos, sin = jnp.cos(_MAX_ANGLE * rotate), jnp.sin(_MAX_ANGLE * rotate)
    rows = cos * y + (sin + _MAX_SHEAR * shear_y) * x + _MAX_TRANSLATION * height * translate_y
    columns = cos * x + (_MAX_SHEAR * shear_x - sin) * y + _MAX_TRANSLATION * width * translate_x
    rows, columns = (jnp.round(v).astype(jnp.int32) for v in (rows + center_y, columns + center_x))
    inside_mask = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    sample = jax.vmap(lambda image, rows, columns: image.at[rows, columns].get(mode="clip"))
    return jnp.where(inside_mask[..., None], sample(images, rows, columns), FILL_VALUE)


def _smooth(images: Images) -> Images:
    """Filter with a 3×3 kernel of ones whose center is 5."""
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge")
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return (rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:] + 4 * images) / 13


def _equalize(images: Images) -> Images:
    """Map each channel through its cumulative histogram, which is linear within each bin."""
    # Few bins and no scatter, which is slow on a CPU and nondeterministic on a GPU.
    positions = images.transpose(0, 3, 1, 2) * (_HISTOGRAM_BIN_COUNT / 256)
    cumulative = jnp.zeros_like(positions)
    for index in range(_HISTOGRAM_BIN_COUNT):
        frequency = (jnp.floor(positions) == index).mean((2, 3), keepdims=True)
        cumulative += frequency * (positions - index).clip(0, 1)
    return 255 * cumulative.transpose(0, 2, 3, 1)
