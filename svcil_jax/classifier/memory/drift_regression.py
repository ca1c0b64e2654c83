"""Regression of an embedding's drift on its position before the backbone changed."""

from collections.abc import Sequence

import numpy as np
import scipy.linalg

from svcil_jax.classifier.features import normalize_rows

_LINEAR_RIDGE = 0.03  # as a fraction of the mean variance
_KERNEL_RIDGE, _KERNEL_GAMMA = 0.3, 1
_MAX_KERNEL_SIZE = 8192  # reference images; the time is cubic in it
# The distance ratio is below 1.3 between classes of CIFAR-100, where the prediction works, and
# above 1.8 between digits, where it loses whole classes.
_MAX_DISTANCE_RATIO = 1.5
_COVERAGE_SAMPLE_SIZE = 1024
_MIN_CORRELATION = 0.5


def is_drift_predictable(points: np.ndarray, references: np.ndarray) -> bool:
    """Return whether `references` are numerous and near enough to show how `points` drift.

    The points' mean squared distance to their nearest reference is compared with that between the
    references themselves. Both arguments are whitened embeddings.
    """
    if len(references) < references.shape[1]:
        return False
    points = normalize_rows(_sample_evenly(points, _COVERAGE_SAMPLE_SIZE))
    references = normalize_rows(_sample_evenly(references, _COVERAGE_SAMPLE_SIZE))
    cosines = references @ references.T
    np.fill_diagonal(cosines, -1)
    distance, spacing = (1 - x.max(1).mean() for x in (points @ references.T, cosines))
    return bool(distance <= _MAX_DISTANCE_RATIO * spacing)


def find_aligned_columns(
    before: np.ndarray, after: np.ndarray, part_starts: Sequence[int]
) -> np.ndarray:
    """Return the mask of the columns of each part that correlates between `before` and `after`.

    Both are embeddings of the same images, which `part_starts` divides by stage. The channels of a
    stage that was initialized again are unrelated to the old ones.
    """
    masks = []
    for old, new in zip(
        *(np.hsplit(x - x.mean(0), part_starts) for x in (before, after)), strict=True
    ):
        is_aligned = np.vdot(old, new) > _MIN_CORRELATION * np.linalg.norm(old) * np.linalg.norm(
            new
        )
        masks.append(np.full(old.shape[1], is_aligned))
    return np.concatenate(masks)


def predict_drift(points: np.ndarray, references: np.ndarray, drift: np.ndarray) -> np.ndarray:
    """Predict drift by ridge regression, plus RBF kernel ridge regression of its residuals.

    The linear term extrapolates to classes that have no reference image. The kernel term corrects
    it near the references, and vanishes far from them.

    Args:
        points: The whitened embeddings whose drift is unknown, under the old weights.
        references: Those of the available images.
        drift: The change of each reference's embedding.

    Returns:
        The float32 drift of each of `points`.
    """
    center, size = references.mean(0), references.shape[1]
    inputs = (references - center).astype(np.float64)
    # The constant term makes few images contribute little more than their mean drift.
    ridge = (_LINEAR_RIDGE * len(inputs) + size) * max(np.square(inputs).mean(), 1 / size)
    slopes = _solve_ridge(inputs.T @ inputs, ridge, inputs.T @ drift).astype(np.float32)

    def predict_linear(queries: np.ndarray) -> np.ndarray:
        return (queries - center) @ slopes + drift.mean(0)

    rows = _sample_evenly(np.arange(len(inputs)), _MAX_KERNEL_SIZE)
    basis, residuals = references[rows], drift[rows] - predict_linear(references[rows])
    coefficients = _solve_ridge(_compute_kernel(basis, basis), _KERNEL_RIDGE, residuals)
    chunks = np.array_split(points, len(points) // _MAX_KERNEL_SIZE + 1)
    corrections = [_compute_kernel(chunk, basis) @ coefficients for chunk in chunks]
    return predict_linear(points) + np.concatenate(corrections)


def _sample_evenly(rows: np.ndarray, max_count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), max_count)).astype(int)]


def _compute_kernel(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.exp(2 * _KERNEL_GAMMA * (normalize_rows(rows) @ normalize_rows(columns).T - 1))


def _solve_ridge(gram: np.ndarray, ridge: float, targets: np.ndarray) -> np.ndarray:
    gram[np.diag_indices_from(gram)] += ridge
    return scipy.linalg.solve(gram, targets, overwrite_a=True, assume_a="pos")
