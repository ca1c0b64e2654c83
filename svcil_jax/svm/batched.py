"""A solver for batches of class pairs whose kernel matrices fit in memory.

The kernel within each class is computed once. A batch adds only the kernel between its classes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from svcil_jax.runtime.devices import is_cpu_backend, jit, round_up_to_bucket
from svcil_jax.svm import decomposed, smo
from svcil_jax.svm.kernel import QuantizedPoints, quantized_rbf, rbf
from svcil_jax.svm.problem import Problem, Solution, build_targets

MAX_CLASS_SIZE = 1280
# Smaller problems take far longer to compile than to solve, so all are padded to one shape.
_MIN_CLASS_SIZE, _MIN_ROW_COUNT, _MIN_FEATURE_COUNT = 64, 1024, 32

type _Points = Array | QuantizedPoints


class _ClassGroup(NamedTuple):
    """Classes that are padded to the same size."""

    rows: np.ndarray  # (classes, size): indices into Problem.x
    costs: np.ndarray  # (classes, size); 0 for padding
    points: _Points  # (classes, size, features)
    kernels: Array  # (classes, size, size)


def build_jobs(problem: Problem, pairs: np.ndarray, solution: Solution) -> Iterator[partial[None]]:
    """Split class pairs into batches of equal padded shape.

    Args:
        problem: The training points and their costs.
        pairs: Class indices, of shape (pairs, 2). No class may exceed `MAX_CLASS_SIZE`.
        solution: Receives the coefficients and intercepts when the jobs run.

    Yields:
        One callable for each batch. They may run in any order and on any thread.
    """
    classes = np.unique(pairs)
    sizes, index_in_group = np.zeros((2, len(problem.counts)), int)
    density = len(pairs) / max(len(classes) * (len(classes) - 1) / 2, 1)
    sizes[classes] = _choose_padded_sizes(problem.counts[classes], problem.x.shape[1], density)
    groups, feature_count = {}, max(problem.x.shape[1], _MIN_FEATURE_COUNT)
    for size in np.unique(sizes[classes]).tolist():
        members = np.flatnonzero(sizes == size)
        index_in_group[members] = np.arange(len(members))
        groups[size] = _build_group(problem, members, size)

    def solve_batch(a: _ClassGroup, b: _ClassGroup, batch: np.ndarray, batch_size: int) -> None:
        # Padding with repeated pairs adds no SMO step.
        first, second = index_in_group[np.resize(batch, (batch_size, 2))].T
        y = build_targets(a.rows.shape[1], b.rows.shape[1])
        dual = smo.initialize_dual(y, np.hstack([a.costs[first], b.costs[second]]))
        # A large pair that converges slowly is solved faster by decomposition.
        can_decompose = batch_size == 1 and len(y) > decomposed.WORKING_SET_SIZE
        max_steps = 10 * len(y) if can_decompose else 2**31 - 1
        operands = (a.points, a.kernels, first), (b.points, b.kernels, second)
        dual, is_unconverged = _run_batched_smo(*operands, dual, problem.tol, max_steps)
        if is_unconverged:
            for pair in batch:
                decomposed.solve_pair(problem, pair, solution)
            return
        dual = jax.tree.map(lambda values: np.asarray(values)[: len(batch)], dual)
        rows = np.hstack([a.rows[first], b.rows[second]])
        solution.record_pairs(batch, rows, dual.beta, smo.compute_intercepts(dual))

    # Ordering each pair by size halves the number of compiled shapes. SMO's path depends on the
    # order, so it must not follow the padded sizes, which depend on the other pairs.
    first_counts, second_counts = problem.counts[pairs].T
    pairs = np.where((first_counts < second_counts)[:, None], pairs[:, ::-1], pairs)
    for (m, a), (n, b) in product(groups.items(), repeat=2):
        if len(group_pairs := pairs[(sizes[pairs] == (m, n)).all(1)]):
            padded_count = round_up_to_bucket(max(len(group_pairs), _MIN_ROW_COUNT // m))
            size = min(_choose_max_batch_size(m, n, feature_count), padded_count)
            for start in range(0, len(group_pairs), size):
                yield partial(solve_batch, a, b, group_pairs[start : start + size], size)


def _choose_max_batch_size(first_size: int, second_size: int, feature_count: int) -> int:
    if is_cpu_backend() and first_size + second_size >= 512:
        return 1  # Long kernel rows saturate a core, and a batch would wait for its slowest pair.
    # In elements. A batch should fit in a CPU's cache, or saturate an accelerator.
    capacity = 2**22 if is_cpu_backend() else 2**29
    pair_elements = first_size * second_size + (first_size + second_size) * feature_count
    return max(capacity // pair_elements, 1)


def _choose_padded_sizes(counts: np.ndarray, feature_count: int, density: float = 1) -> np.ndarray:
    """Choose each class's padded size, trading padded computation against compilation time.

    `density` is the fraction of all class pairs that will be solved.
    """
    # With many small classes, padding to _MIN_CLASS_SIZE would cost more than compiling.
    floor = np.clip(_MIN_ROW_COUNT // max(len(counts), 1), 4, _MIN_CLASS_SIZE)
    min_sizes = np.array([round_up_to_bucket(int(n), 4) for n in np.maximum(counts, floor)], int)
    flops_per_compile = 4e10 if is_cpu_backend() else 2e13

    def assign_sizes(buckets: list[int]) -> np.ndarray:
        return np.sort(buckets)[np.searchsorted(np.sort(buckets), min_sizes)]

    def estimate_cost(buckets: list[int]) -> float:
        kernel_entries = density * float(assign_sizes(buckets).sum()) ** 2 / 2
        program_count = len(buckets) * (len(buckets) + 1) / 2
        return kernel_entries * (2 * feature_count + 300) + program_count * flops_per_compile

    buckets = [min_sizes.max(initial=0)]
    while True:
        best = min(([*buckets, size] for size in {0, *min_sizes}), key=estimate_cost)
        if estimate_cost(best) >= estimate_cost(buckets):
            return assign_sizes(buckets)
        buckets = best


def _build_group(problem: Problem, members: np.ndarray, size: int) -> _ClassGroup:
    members = np.resize(members, round_up_to_bucket(max(len(members), _MIN_ROW_COUNT // size), 2))
    sample_mask = np.arange(size) < problem.counts[members, None]
    rows = problem.start_rows[members, None] + np.arange(size) * sample_mask
    points = _select_points(problem.quantized or problem.x, rows)
    padding = [(0, 0), (0, 0), (0, max(_MIN_FEATURE_COUNT - problem.x.shape[1], 0))]
    points = jax.device_put(jax.tree.map(lambda a: np.pad(a, padding[: a.ndim]), points))
    return _ClassGroup(rows, problem.costs[rows] * sample_mask, points, _compute_kernels(points))


def _select_points(points: _Points, indices: Array | np.ndarray) -> _Points:
    return jax.tree.map(lambda values: values[indices], points)


def _compute_kernel(a: _Points, b: _Points) -> Array:
    kernel: Callable[..., Array] = quantized_rbf if isinstance(a, QuantizedPoints) else rbf
    return kernel(a, b)


@jit
def _compute_kernels(points: _Points) -> Array:
    return jax.lax.map(lambda class_points: _compute_kernel(class_points, class_points), points)


@jit
def _run_batched_smo(
    a: tuple[Array, ...], b: tuple[Array, ...], dual: smo.Dual, tol: Array, max_steps: Array
) -> tuple[smo.Dual, Array]:
    """Run SMO. `a` and `b` hold a group's points and kernels, and each pair's index into them."""
    (points_a, kernels_a, first), (points_b, kernels_b, second) = a, b
    kernels_ab = _compute_kernel(_select_points(points_a, first), _select_points(points_b, second))
    pair_indices, (m, n) = jnp.arange(len(first)), kernels_ab.shape[1:]
    kernels_ba = kernels_ab.mT

    def get_kernel_rows(index: Array) -> Array:
        i, j = jnp.minimum(index, m - 1), jnp.clip(index - m, 0, n - 1)
        is_first = (index < m)[:, None]
        left = jnp.where(is_first, kernels_a[first, i], kernels_ba[pair_indices, j])
        right = jnp.where(is_first, kernels_ab[pair_indices, i], kernels_b[second, j])
        return jnp.hstack([left, right])

    return smo.optimize_dual(dual, get_kernel_rows, tol, max_steps)
