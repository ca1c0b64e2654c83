"""Evaluation of a fitted SVM, independent of the solver backend."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.runtime.devices import is_cpu_backend, pad_rows, round_up_to_bucket
from svcil_jax.svm import float64
from svcil_jax.svm.kernel import HIGHEST_PRECISION, rbf, scale_points
from svcil_jax.svm.parameters import SvmParameters, build_intercept_matrix, sum_by_pair

# [i, j, row] is the decision between classes i and j. A positive value favors i.
PairwiseDecisions = Float[Array, "classes classes rows"]

_VECTORS_PER_STEP = 512
# The kernel underflows to 0 far below this, and a squared norm still fits in float32.
_MAX_COORDINATE = 1e12


class TiledSvm(NamedTuple):
    """An SVM whose support vectors are split into single-class tiles, for a compiled loop.

    The class and step axes are padded, so that SVMs of similar size use the same program.
    """

    vectors: Array  # (steps, tiles, tile size, features), scaled by `scale_points`
    weights: Array  # (steps, tiles, classes, tile size): |coefficient| / `units`
    units: Array  # (classes, classes): the fixed-point resolution of each pair
    tile_labels: Array  # (steps, tiles)
    step_count: Array | int  # excluding padding
    intercepts: Array  # (classes, classes), with the signs of PairwiseDecisions
    class_count: Array  # the number of classes, excluding padding
    center: Array
    gamma: Array

    def merge_steps(self) -> TiledSvm:
        """Return an equivalent SVM with a single step, for export formats that have no loop."""
        count, names = max(int(self.step_count), 1), ("vectors", "weights", "tile_labels")
        arrays = {name: getattr(self, name)[:count] for name in names}
        return self._replace(**{k: v.reshape(1, -1, *v.shape[2:]) for k, v in arrays.items()})

    def scale_points(self, x: Array) -> Array:
        """Apply `kernel.scale_points` on the device, to rows `x` that float32 can represent."""
        return (x - self.center) * jnp.sqrt(2 * self.gamma)


def predict_classes(svm: SvmParameters, x: np.ndarray) -> np.ndarray:
    """Return the class index that `svm` votes for in each row of `x`. See
    `select_majority_classes`."""
    if svm.class_count == 1:
        return np.zeros(len(x), int)
    return reduce_decisions(svm, select_majority_classes, x)


def count_votes(svm: SvmParameters, x: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the votes and the summed decisions of `svm` for `x`, both as (rows, classes)."""
    return tuple(values[:, : svm.class_count] for values in reduce_decisions(svm, _sum_votes, x))


def compute_pair_decisions(svm: SvmParameters, x: np.ndarray) -> np.ndarray:
    """Return the decisions of `svm` for `x` as (rows, pairs), in the order of its intercepts."""
    pair_mask = np.triu_indices(round_up_class_count(svm.class_count), 1)[1] < svm.class_count
    return reduce_decisions(svm, _select_upper_triangle, x)[:, pair_mask]


def reduce_decisions(
    svm: SvmParameters, reduce: Callable[..., PyTree], x: np.ndarray, *columns: np.ndarray
) -> PyTree:
    """Reduce the pairwise decisions batch by batch, as all of them may not fit in memory.

    Args:
        svm: The fitted parameters.
        reduce: Maps `(decisions, class_count, *columns)` to arrays with a leading row axis.
        x: Rows of shape (rows, features).
        *columns: Further arrays with one entry for each row of `x`.

    Returns:
        The outputs of `reduce`, concatenated on the host.
    """
    batch_size = choose_batch_size(svm)
    if svm.coefficients.dtype == np.float64:
        results = []
        for start in range(0, x.shape[0], batch_size):
            rows = slice(start, start + batch_size)
            decisions = float64.compute_decisions(
                svm, x[rows], round_up_class_count(svm.class_count)
            )
            results.append(
                reduce(decisions, svm.class_count, *(column[rows] for column in columns))
            )
        return jax.tree.map(lambda *batches: np.concatenate(batches), *results)
    tiled = build_tiled_svm(svm)
    with np.errstate(over="ignore"):
        points = scale_points(x, np.asarray(tiled.center), float(svm.gamma))
    points.clip(-_MAX_COORDINATE, _MAX_COORDINATE, out=points)
    return BatchedFunction(_reduce_batch, (reduce,), (tiled,), batch_size)(points, *columns)


def choose_batch_size(svm: SvmParameters) -> int:
    """Return a batch size at which the pairwise decisions of `svm` fit in the device's memory."""
    capacity, max_size = (2**23, 256) if is_cpu_backend() else (2**27, 4096)
    row_count = max(capacity // round_up_class_count(svm.class_count) ** 2, 16)
    return min(round_up_to_bucket(row_count), max_size)


def round_up_class_count(class_count: int) -> int:
    """Return the padded size of a class axis that holds `class_count` classes."""
    return round_up_to_bucket(max(class_count, 8), 4)


def build_tiled_svm(svm: SvmParameters) -> TiledSvm:
    """Convert `svm` to the padded layout of `compute_decisions`, on the host."""
    padded_class_count, feature_count = round_up_class_count(svm.class_count), svm.vectors.shape[1]
    center = svm.vectors.sum(0, dtype=np.float64) / max(len(svm.vectors), 1)
    tile_size = 32 if len(svm.vectors) > 64 * svm.class_count else 8
    tile_counts = -(-svm.counts // tile_size)
    step_count = -(-int(tile_counts.sum()) * tile_size // _VECTORS_PER_STEP)
    shape = round_up_to_bucket(max(step_count, 4)), _VECTORS_PER_STEP // tile_size
    offsets = (np.cumsum(tile_counts) - tile_counts) * tile_size

    # A decision is a small difference of two large sums, which would cancel in float32. They are
    # accumulated in fixed point, with a unit for each pair that lets them reach 2**30.
    alpha = abs(svm.coefficients)
    totals = sum_by_pair(svm, alpha, padded_class_count)
    units = np.exp2(np.ceil(np.log2(np.maximum(totals, 1e-25))) - 31).astype(np.float32)
    vectors = np.zeros((shape[0] * _VECTORS_PER_STEP, feature_count), np.float32)
    weights = np.zeros((len(vectors), padded_class_count), np.float32)
    for label, (count, end) in enumerate(zip(svm.counts, np.cumsum(svm.counts), strict=True)):
        source, target = slice(end - count, end), slice(offsets[label], offsets[label] + count)
        vectors[target] = scale_points(svm.vectors[source], center, float(svm.gamma))
        class_alpha = np.insert(alpha[source], label, 0, axis=1)
        weights[target, : svm.class_count] = class_alpha / units[label, : svm.class_count]
    tile_labels = pad_rows(np.repeat(np.arange(svm.class_count), tile_counts), shape[0] * shape[1])
    return TiledSvm(
        vectors=vectors.reshape(*shape, tile_size, feature_count),
        weights=weights.reshape(*shape, tile_size, -1).swapaxes(2, 3),
        units=units,
        tile_labels=tile_labels.reshape(shape),
        step_count=step_count,
        intercepts=build_intercept_matrix(svm, padded_class_count, np.float32),
        class_count=cast(Array, svm.class_count),
        center=center,
        gamma=np.float32(svm.gamma),
    )


def compute_decisions(svm: TiledSvm, x: Array) -> PairwiseDecisions:
    """Evaluate every class pair of `svm` on points `x` that `scale_points` has scaled."""

    def accumulate_step(step: Array | int, sums: Array) -> Array:
        vectors = svm.vectors[step]
        kernel = rbf(vectors.reshape(-1, x.shape[1]), x).reshape(*vectors.shape[:2], x.shape[0])
        tile_sums = jnp.matmul(svm.weights[step], kernel, precision=HIGHEST_PRECISION)
        return sums.at[svm.tile_labels[step]].add(jnp.rint(tile_sums).astype(jnp.int32))

    # sums[i, j] is the contribution of the support vectors of class i to its decision against j.
    sums = jnp.zeros((*svm.intercepts.shape, x.shape[0]), jnp.int32)
    if len(svm.vectors) == 1:
        sums = accumulate_step(0, sums)
    else:
        sums = jax.lax.fori_loop(0, svm.step_count, accumulate_step, sums)
    return (sums - sums.swapaxes(0, 1)) * svm.units[..., None] + svm.intercepts[..., None]


def select_majority_classes(decisions: PairwiseDecisions, class_count: Array) -> Array:
    """Select the class with the maximum vote count. Ties go to the lowest index, as in libsvm.

    Args:
        decisions: The output of `compute_decisions`.
        class_count: The number of classes, excluding padding.

    Returns:
        The class index of each row.
    """
    return _sum_votes(decisions, class_count)[0].argmax(1)


def _reduce_batch(reduce: Callable[..., PyTree], svm: TiledSvm, x: Array, *args: Array) -> PyTree:
    return reduce(compute_decisions(svm, x), svm.class_count, *args)


def _sum_votes(decisions: PairwiseDecisions, class_count: Array) -> tuple[Array, Array]:
    # NumPy's indices keep host arrays on the host, where nothing compiles.
    i, j, _ = np.indices((len(decisions), len(decisions), 1), sparse=True)
    votes = (decisions > 0) | ((decisions == 0) & (i > j))
    return (votes & (i < class_count) & (j < class_count)).sum(1).T, decisions.sum(1).T


def _select_upper_triangle(decisions: PairwiseDecisions, class_count: Array) -> Array:
    return decisions[np.triu_indices(len(decisions), 1)].T
