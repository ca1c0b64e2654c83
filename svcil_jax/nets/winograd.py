"""Convolution by Winograd's method (Lavin and Gray, 2016), as five matmuls.

With a 3×3 kernel, a tile of 4×4 outputs takes 36 products for each pair of channels instead of
144. One banded matrix transforms an entire spatial axis, including its padding and the overlap of
its tiles. Both gradients have the same saving. In HWNC layout, no transpose is required.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_TILE_SIZE = 4
# The product of two polynomials is interpolated from its values at these points and at infinity.
_POINTS = np.array([0, 1, -1, 2, -0.5])

_einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


class _AxisTransforms(NamedTuple):
    """The transform matrices of one spatial axis."""

    inputs: np.ndarray  # (points, tiles, input pixels)
    outputs: np.ndarray  # (points, tiles, output pixels)
    kernel: np.ndarray  # (points, taps)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve(x: Array, kernel: Array, stride: int, image_shape: tuple[int, ...]) -> Array:
    """Convolve with symmetric padding.

    Args:
        x: Feature maps of shape (height, width, batch, inputs).
        kernel: Weights of shape (3, 3, inputs, outputs).
        stride: The stride along both spatial axes.
        image_shape: The height and width of `x`, which the backward pass requires.

    Returns:
        Feature maps of shape (⌈height / stride⌉, ⌈width / stride⌉, batch, outputs).
    """
    return _convolve_fwd(x, kernel, stride, image_shape)[0]


def _convolve_fwd(
    x: Array, kernel: Array, stride: int, image_shape: tuple[int, ...]
) -> tuple[Array, tuple[Array, Array]]:
    rows, columns = (_build_transforms(size, len(kernel), stride) for size in image_shape)
    points = _transform_to_points(x, rows.inputs, columns.inputs)
    y = _transform_to_pixels(_apply_kernel(points, kernel, rows), rows.outputs, columns.outputs)
    return y, (points, kernel)


def _convolve_bwd(
    stride: int, image_shape: tuple[int, ...], residuals: tuple[Array, Array], grad: Array
) -> tuple[Array, Array]:
    # Autodiff would compute the same products, but with a transposed copy before most of them.
    points, kernel = residuals
    rows, columns = (_build_transforms(size, len(kernel), stride) for size in image_shape)
    grad = _transform_to_points(grad, rows.outputs, columns.outputs)
    x_grad = _transform_to_pixels(_apply_kernel(grad, kernel.mT, rows), rows.inputs, columns.inputs)
    transform = _build_kernel_transform(rows).transpose(3, 4, 0, 1, 2)
    kernel_grad = _einsum("abcdni,abcdno->abcio", points, grad)
    return x_grad, _einsum("uvabc,abcio->uvio", transform, kernel_grad)


convolve.defvjp(_convolve_fwd, _convolve_bwd)


def _apply_kernel(points: Array, kernel: Array, rows: _AxisTransforms) -> Array:
    kernel = _einsum("abcuv,uvio->abcio", _build_kernel_transform(rows), kernel)
    return _einsum("abcdni,abcio->abcdno", points, kernel)


def _build_kernel_transform(rows: _AxisTransforms) -> np.ndarray:
    """Build the map from a kernel to its value at each pair of points, for each row of tiles."""
    return np.einsum("au,b,cv->abcuv", rows.kernel, np.ones(rows.inputs.shape[1]), rows.kernel)


def _transform_to_points(x: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    y = _einsum("abh,hwni->abwni", rows, x)
    batched_columns = jnp.broadcast_to(columns, (*rows.shape[:2], *columns.shape))
    return _einsum("abcdw,abwni->abcdni", batched_columns, y)


def _transform_to_pixels(points: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    rows, columns = rows.transpose(2, 0, 1), columns.transpose(2, 0, 1)
    batched_columns = jnp.broadcast_to(columns, (*rows.shape[1:], *columns.shape))
    return _einsum("hab,abwni->hwni", rows, _einsum("abwcd,abcdni->abwni", batched_columns, points))


def _build_transforms(input_size: int, kernel_size: int, stride: int) -> _AxisTransforms:
    """Build one axis's transforms. A stride splits the taps into phases of unit stride."""
    output_size = -(-input_size // stride)
    starts = range(0, output_size, _TILE_SIZE)
    padded_size = stride * (output_size + _TILE_SIZE) + kernel_size
    padded = np.eye(padded_size, input_size, -(kernel_size // 2))
    tiles = np.stack([np.eye(_TILE_SIZE, output_size, start) for start in starts], 1)
    phases = []
    for phase in range(stride):
        taps = np.eye(kernel_size)[phase::stride]
        count = _TILE_SIZE + len(taps) - 1
        windows = np.stack([padded[phase::stride][start : start + count] for start in starts], 1)
        inputs = np.tensordot(np.linalg.inv(_build_vandermonde(count, count)).T, windows, 1)
        outputs = np.tensordot(_build_vandermonde(count, _TILE_SIZE), tiles, 1)
        phases.append((inputs, outputs, _build_vandermonde(count, len(taps)) @ taps))
    return _AxisTransforms(*map(np.concatenate, zip(*phases, strict=True)))


def _build_vandermonde(point_count: int, term_count: int) -> np.ndarray:
    finite_rows = np.vander(_POINTS[: point_count - 1], term_count, increasing=True)
    return np.vstack([finite_rows, np.eye(term_count)[-1]])
