"""A decomposition solver for one class pair, in memory linear in its size (Joachims, 1999).

Each iteration solves a small working set, and then updates the gradient of every point.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from svcil_jax.runtime.devices import is_cpu_backend, jit, pad_rows
from svcil_jax.svm import smo
from svcil_jax.svm.kernel import HIGHEST_PRECISION, rbf
from svcil_jax.svm.problem import Problem, Solution

WORKING_SET_SIZE = 512


def solve_pair(problem: Problem, pair: np.ndarray, solution: Solution) -> None:
    """Solve `problem` for the two class indices in `pair`, and record the result in `solution`."""
    rows, y = problem.select_pair(*pair)
    # With fixed shapes, pairs of all sizes use the same two compiled programs.
    tile_size, chunk_size = (2048, 128) if is_cpu_backend() else (32768, WORKING_SET_SIZE)
    tile_rows = np.split(rows, range(tile_size, len(rows), tile_size))
    tiles = [jax.device_put(pad_rows(problem.x[indices], tile_size)) for indices in tile_rows]
    # In float64, so that small steps still change a large β.
    dual = smo.initialize_dual(y.astype(np.float64), problem.costs[rows])
    beta, gradient, low, high = dual
    active = np.zeros(0, int)  # The working set.
    while True:
        up_gradient, down_gradient = smo.mask_gradient(dual)
        if (gap := float(up_gradient.max() - down_gradient.min())) <= problem.tol:
            break
        free = active[(low[active] < beta[active]) & (beta[active] < high[active])]
        active = _select_working_set(up_gradient, down_gradient, free)
        points = problem.x[rows[active]]
        down, up = ((bound[active] - beta[active]).astype(np.float32) for bound in (low, high))
        subproblem = smo.Dual(np.zeros_like(up), gradient[active].astype(np.float32), down, up)
        padded = jax.tree.map(lambda values: pad_rows(values, WORKING_SET_SIZE)[None], subproblem)
        # An exact solution of the subproblem is unnecessary while the overall gap is large.
        delta = _solve_working_set(
            pad_rows(points, WORKING_SET_SIZE), padded, max(problem.tol, gap / 10)
        )
        delta = np.asarray(delta)[0, : len(active)]
        if not len(changed := np.flatnonzero(delta)):
            break  # The remaining gap is below float32's resolution.
        bounds = [high[active], low[active]]
        beta[active] = np.select([delta == up, delta == down], bounds, beta[active] + delta)
        for chunk in np.split(changed, range(chunk_size, len(changed), chunk_size)):
            terms = jax.device_put([pad_rows(part[chunk], chunk_size) for part in (points, delta)])
            gradient -= np.concatenate([_sum_kernels(tile, *terms) for tile in tiles])[: len(rows)]
    solution.record_pairs(pair[None], rows[None], beta[None], smo.compute_intercepts(dual))


def _select_working_set(up: np.ndarray, down: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Select the maximal violators in the masked gradients `up` and `down`.

    The `free` points of the previous working set are included, to prevent oscillation.
    """
    count = min(WORKING_SET_SIZE, len(up))

    def find_smallest(values: np.ndarray) -> np.ndarray:
        indices = np.argpartition(values, count - 1)[:count]
        return indices[np.argsort(values[indices], kind="stable")]

    violators = np.stack([find_smallest(-up), find_smallest(down)], axis=1).ravel()
    candidates = np.concatenate([violators[: count // 2], free, violators])
    return candidates[np.sort(np.unique(candidates, return_index=True)[1])][:count]


@jit
def _solve_working_set(points: Array, dual: smo.Dual, tol: Array) -> Array:
    kernel, max_steps = rbf(points, points), jnp.int32(20 * len(points))
    return smo.optimize_dual(dual, lambda index: kernel[index], tol, max_steps)[0].beta


@jit
def _sum_kernels(points: Array, centers: Array, weights: Array) -> Array:
    return jnp.matmul(rbf(points, centers), weights, precision=HIGHEST_PRECISION)
