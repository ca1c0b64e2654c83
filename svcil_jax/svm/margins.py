"""Distances from the support vectors to the decision boundaries."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from svcil_jax.svm.parameters import SvmParameters, get_other_classes, sum_by_pair
from svcil_jax.svm.predict import PairwiseDecisions, reduce_decisions


def compute_boundary_distances(svm: SvmParameters, tol: float) -> tuple[np.ndarray, np.ndarray]:
    """Measure each support vector's distance to the nearest boundary of its class.

    Args:
        svm: The fitted parameters.
        tol: The solver's tolerance, within which |f| is rounded to 1.

    Returns:
        For each support vector, the minimum of |f| / ‖w‖ over the binary SVMs of its class, and
        its absolute coefficient in the SVM that attains the minimum.
    """
    if not len(svm.vectors):
        return np.zeros(0), np.zeros(0)
    labels, alpha = svm.labels, abs(svm.coefficients)
    other_classes = get_other_classes(labels, svm.class_count)
    decisions = reduce_decisions(svm, _select_by_label, svm.vectors, labels)
    decisions = np.take_along_axis(decisions, other_classes, 1).astype(np.float64)

    # ‖w‖² = aᵀKa = Σ a·(f − b), in which b cancels because Σa = 0.
    squared_norms = sum_by_pair(svm, alpha * decisions, svm.class_count)
    norms = np.sqrt(np.maximum(squared_norms, 1e-24))[labels[:, None], other_classes]

    # Every free support vector has |f| = 1. Without rounding, the solver's error would rank them.
    distances = np.where(abs(abs(decisions) - 1) <= tol + 1e-5, 1, abs(decisions)) / norms
    nearest = np.arange(len(labels)), distances.argmin(1)
    return distances[nearest], alpha[nearest]


def _select_by_label(decisions: PairwiseDecisions, class_count: Array, labels: Array) -> Array:
    return decisions[labels, :, jnp.arange(len(labels))]
