"""Sequential minimal optimization (SMO) for a batch of binary SVMs.

The working pair is selected with second-order information (Fan, Chen and Lin, 2005), as in libsvm.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Dual(NamedTuple):
    """The state of the dual problems, as host or device arrays of shape (pairs, points).

    `low` and `high` are the bounds of `beta`. Both are 0 for padding.
    """

    beta: np.ndarray
    gradient: np.ndarray  # y − Kβ
    low: np.ndarray
    high: np.ndarray


def initialize_dual(y: np.ndarray, costs: np.ndarray) -> Dual:
    """Return the state at β = 0 for the targets `y` and the per-point `costs`."""
    bound = y * costs
    return Dual(np.zeros_like(bound), y + 0 * bound, np.minimum(bound, 0), np.maximum(bound, 0))


def optimize_dual(
    dual: Dual, get_kernel_rows: Callable[[Array], Array], tol: Array, max_steps: Array
) -> tuple[Dual, Array]:
    """Run SMO steps until every problem of the batch has converged.

    Args:
        dual: The initial state.
        get_kernel_rows: Maps one point index for each pair to kernel rows (pairs, points).
        tol: The maximum violation of the optimality conditions.
        max_steps: The maximum number of steps.

    Returns:
        The final state, and whether `max_steps` was reached before convergence.
    """
    low, high, indices = dual.low, dual.high, jnp.arange(dual.low.shape[1])

    def take(values: Array, index: Array) -> Array:
        return jnp.take_along_axis(values, index[:, None], 1, mode="promise_in_bounds")

    def argmax(values: Array) -> Array:
        # A CPU vectorizes these two plain reductions, so they are faster than jnp.argmax.
        return jnp.where(values == values.max(1, keepdims=True), indices, indices[-1]).min(1)

    def take_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        beta, gradient, _, step_count = state
        up_gradient = jnp.where(beta < high, gradient, -jnp.inf)
        i = argmax(up_gradient)
        slope = jnp.where(beta > low, take(up_gradient, i) - gradient, 0)
        # A gap below float32's resolution would never converge.
        gap = slope.max(1, keepdims=True)
        is_active = gap > jnp.maximum(tol, 1e-6 * (1 + abs(take(gradient, i))))

        row_i = get_kernel_rows(i)
        curvature = jnp.maximum(2 - 2 * row_i, 1e-12)
        j = argmax(jnp.square(jnp.maximum(slope, 0)) / curvature)
        max_i, max_j = take(high, i) - take(beta, i), take(beta, j) - take(low, j)
        delta = jnp.minimum(take(slope, j) / take(curvature, j), jnp.minimum(max_i, max_j))
        delta = jnp.where(is_active, delta, 0)

        # A clipped step must reach its bound exactly, regardless of rounding.
        beta = jnp.where(indices == i[:, None], jnp.where(delta == max_i, high, beta + delta), beta)
        beta = jnp.where(indices == j[:, None], jnp.where(delta == max_j, low, beta - delta), beta)
        gradient -= delta * (row_i - get_kernel_rows(j))
        return beta, gradient, is_active.any(), step_count + 1

    state: tuple[Array, ...] = (dual.beta, dual.gradient, jnp.bool_(True), jnp.int32(0))
    state = jax.lax.while_loop(lambda state: state[2] & (state[3] < max_steps), take_step, state)
    return Dual(state[0], state[1], low, high), state[2]


def mask_gradient(dual: Dual) -> tuple[np.ndarray, np.ndarray]:
    """Return two gradients of `dual`: with −∞ at upper bounds, and with ∞ at lower bounds."""
    beta, gradient, low, high = dual
    return np.where(beta < high, gradient, -np.inf), np.where(beta > low, gradient, np.inf)


def compute_intercepts(dual: Dual) -> np.ndarray:
    """Compute the intercepts as libsvm does.

    Args:
        dual: A converged state, on the host.

    Returns:
        For each pair, the mean gradient of its free points. If there are none, the midpoint of
        the feasible interval.
    """
    free_mask = (dual.beta < dual.high) & (dual.beta > dual.low)
    # In float32, the rounding of the sum would depend on the padding.
    total = np.where(free_mask, dual.gradient, 0).sum(-1, dtype=np.float64)
    mean = total / np.maximum(free_mask.sum(-1), 1)
    up_gradient, down_gradient = mask_gradient(dual)
    return np.where(free_mask.any(-1), mean, (up_gradient.max(-1) + down_gradient.min(-1)) / 2)
