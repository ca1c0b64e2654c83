"""Resampling of a vision transformer's position embeddings to another grid of patches."""

import math

import numpy as np
from PIL import Image

type Grid = tuple[int, int]  # the number of rows and columns of patches


def resample_positions(
    positions: np.ndarray, native_grid: Grid, target_grid: Grid, *, antialias: bool
) -> np.ndarray:
    """Resample position embeddings bicubically.

    Args:
        positions: One row for each patch of `native_grid`, or else of a square grid.
        native_grid: The grid at the publisher's input size.
        target_grid: The grid at the requested input size.
        antialias: Whether the publisher's interpolation has antialiasing.

    Returns:
        One row for each patch of `target_grid`.

    Raises:
        ValueError: If the number of `positions` fits neither grid.
    """
    count, width = positions.shape
    stored_grid = native_grid if math.prod(native_grid) == count else (math.isqrt(count),) * 2
    if math.prod(stored_grid) != count:
        raise ValueError(f"its {count} position embeddings are neither square nor {native_grid}.")
    row_weights, column_weights = (
        _resample_rows(np.eye(stored, dtype=np.float32), target)
        if antialias
        else build_interpolation_matrix(stored, native, target)
        for stored, native, target in zip(stored_grid, native_grid, target_grid, strict=True)
    )
    grid = row_weights @ positions.reshape(stored_grid[0], -1)
    return (column_weights @ grid.reshape(target_grid[0], stored_grid[1], -1)).reshape(-1, width)


def build_interpolation_matrix(stored_size: int, native_size: int, target_size: int) -> np.ndarray:
    """Return the (target_size, stored_size) matrix that resamples one axis of position embeddings.

    From `native_size`, the publisher's grid size, upward this is PyTorch's bicubic interpolation,
    as in the publisher's code. That has no antialiasing, which at 112 pixels costs DINOv2 ten
    points on CIFAR-100. So a smaller grid is an antialiased reduction of the native one.
    """
    if target_size < native_size:
        native = build_interpolation_matrix(stored_size, native_size, native_size)
        return _resample_rows(native, target_size)
    centers = (np.arange(target_size)[:, None] + 0.5) * stored_size / target_size - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    t, a = abs(taps - centers), -0.75  # the argument and parameter of the cubic convolution kernel
    inner, outer = ((a + 2) * t - a - 3) * t * t + 1, ((t - 5) * t + 8) * t * a - 4 * a
    one_hot_taps = np.clip(taps, 0, stored_size - 1)[..., None] == np.arange(stored_size)
    return (np.where(t <= 1, inner, outer)[..., None] * one_hot_taps).sum(1, dtype=np.float32)


def _resample_rows(matrix: np.ndarray, row_count: int) -> np.ndarray:
    # Pillow's filter is PyTorch's with antialias=True.
    size = matrix.shape[1], row_count
    return np.asarray(Image.fromarray(matrix).resize(size, Image.Resampling.BICUBIC))
