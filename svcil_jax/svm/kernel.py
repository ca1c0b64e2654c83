"""The RBF kernel, evaluated on points that are pre-scaled by √(2γ)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.sparse import csr_array, csr_matrix, issparse

# The default on GPUs and TPUs has ten mantissa bits or fewer, which is too few for distances.
HIGHEST_PRECISION = jax.lax.Precision.HIGHEST
# If ‖a‖²/2 and ‖b‖²/2 both exceed this, a matmul's rounding error reaches 1e-4 of the kernel.
_MAX_HALF_SQUARED_NORM = 500


class QuantizedPoints(NamedTuple):
    """Scaled points, as the product of int8 `values` and a factor for each point."""

    values: np.ndarray
    scales: np.ndarray
    half_norms: np.ndarray  # ‖point‖² / 2


def scale_directions(features: np.ndarray, gamma: float) -> QuantizedPoints:
    """Return the int8 rows `features` as unit vectors times √(2γ). A row of zeros stays 0."""
    squared_norms = np.einsum("ij,ij->i", features, features, dtype=np.int32)
    half_norms = gamma * np.sign(squared_norms)
    scales = np.sqrt(2 * half_norms / squared_norms.clip(1))
    return QuantizedPoints(features, scales.astype(np.float32), half_norms.astype(np.float32))


def scale_points(x: np.ndarray, center: np.ndarray, gamma: float) -> np.ndarray:
    """Convert rows to the input of `rbf`.

    Args:
        x: Rows of shape (rows, features).
        center: The offset to subtract. It affects only the kernel's rounding error.
        gamma: The RBF kernel's gamma.

    Returns:
        √(2γ)·(x − center), in float32.
    """
    points = np.subtract(x, center, out=np.empty(x.shape, np.float32), casting="same_kind")
    points *= np.float32(np.sqrt(2 * gamma))
    return points


def rbf(a: Float[Array, "*pairs m d"], b: Float[Array, "*pairs n d"]) -> Float[Array, "*pairs m n"]:
    """Compute exp(−‖a − b‖² / 2), which for scaled points `a` and `b` is exp(−γ‖x − y‖²)."""
    half_a, half_b = (jnp.square(points).sum(-1) / 2 for points in (a, b))
    use_matmul = jnp.minimum(half_a.max(), half_b.max()) < _MAX_HALF_SQUARED_NORM

    def compute_dots() -> Array:
        return jnp.einsum("...md,...nd->...mn", a, b, precision=HIGHEST_PRECISION)

    def sum_differences() -> Array:
        def add_feature(i: Array, total: Array) -> Array:
            return total - jnp.square(a[..., :, None, i] - b[..., None, :, i]) / 2

        zeros = jnp.zeros((*a.shape[:-1], b.shape[-2]), a.dtype)
        return jax.lax.fori_loop(0, a.shape[-1], add_feature, zeros)

    norms = (use_matmul * half_a)[..., :, None] + (use_matmul * half_b)[..., None, :]
    return jnp.exp(jnp.minimum(jax.lax.cond(use_matmul, compute_dots, sum_differences) - norms, 0))


def quantized_rbf(a: QuantizedPoints, b: QuantizedPoints) -> Array:
    """Compute `rbf` with a result that does not depend on the shapes of `a` and `b`.

    The shapes determine the order of a matmul's sum, but integers below 2²⁴ add exactly.
    """
    x, y = (points.values.astype(jnp.float32) for points in (a, b))
    dots = jnp.einsum("...md,...nd->...mn", x, y, precision=HIGHEST_PRECISION)
    dots *= a.scales[..., :, None] * b.scales[..., None, :]
    # The minimum also keeps the compiler from fusing the product and the sum in some shapes only.
    norms = a.half_norms[..., :, None] + b.half_norms[..., None, :]
    return jnp.exp(jnp.minimum(dots, norms) - norms)


def compute_scale_gamma(x: np.ndarray | csr_array | csr_matrix) -> float:
    """Compute scikit-learn's gamma="scale" for the rows `x`: 1 / (features · variance)."""
    if issparse(x):
        values, size = csr_array(x, dtype=np.float64), x.shape[0] * x.shape[1]
        sum_of_squares = values.multiply(values).sum() - values.sum() ** 2 / size
        return x.shape[0] / float(sum_of_squares) if sum_of_squares > 0 else 1.0
    mean = x.mean(dtype=np.float64)
    # Chunks avoid a float64 copy of the entire array.
    sum_of_squares = sum(np.square(x[i : i + 256] - mean).sum() for i in range(0, len(x), 256))
    return len(x) / float(sum_of_squares) if sum_of_squares else 1.0
