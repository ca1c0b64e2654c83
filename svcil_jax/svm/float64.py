"""Fitting and evaluation in float64 on the host, for ill-conditioned, sparse or small problems."""

import numpy as np
from scipy.sparse import issparse
from scipy.spatial.distance import cdist

from svcil_jax.svm.config import SvmConfig
from svcil_jax.svm.parameters import SvmParameters, build_intercept_matrix, get_other_classes

# With fewer features, the kernel rows that libsvm computes on demand cost less than the matrix.
_MIN_PRECOMPUTED_FEATURE_COUNT = 128


def fit_svm_in_float64(
    x: np.ndarray,
    labels: np.ndarray,
    config: SvmConfig,
    weights: np.ndarray,
    *,
    precompute_kernel: bool = False,
) -> tuple[SvmParameters, np.ndarray]:
    """Fit a one-vs-one SVM with scikit-learn's libsvm.

    Args:
        x: Training rows, dense or CSR, of shape (rows, features).
        labels: The class index of each row, with no index skipped.
        config: `C`, `tol` and a numeric `gamma`.
        weights: The positive weight of each row.
        precompute_kernel: Whether to compute the whole kernel matrix by matrix multiplication.

    Returns:
        Parameters with float64 coefficients, and the row indices of their support vectors.
    """
    from sklearn.metrics.pairwise import rbf_kernel
    from sklearn.svm import SVC

    # libsvm expands ‖a − b‖² into dot products, which cancel under a large offset.
    centered = x if issparse(x) else np.subtract(x, np.median(x, axis=0), dtype=np.float64)
    kernel = "precomputed" if precompute_kernel else "rbf"
    inputs = rbf_kernel(centered, gamma=config.gamma) if precompute_kernel else centered
    estimator = SVC(C=config.C, kernel=kernel, gamma=config.gamma, tol=config.tol)
    fitted = estimator.fit(inputs, labels, weights)
    sign = -1 if len(fitted.classes_) == 2 else 1  # scikit-learn negates libsvm's binary decision.
    coefficients = sign * (fitted.dual_coef_.toarray() if issparse(x) else fitted.dual_coef_).T
    support, counts, gamma = fitted.support_, fitted.n_support_, np.asarray(config.gamma, float)
    return SvmParameters(x[support], counts, coefficients, sign * fitted.intercept_, gamma), support


def fit_small_svm(
    x: np.ndarray, labels: np.ndarray, config: SvmConfig, weights: np.ndarray
) -> tuple[SvmParameters, np.ndarray]:
    """Like `fit_svm_in_float64` for a small, well-conditioned `x`, with float32 parameters."""
    precompute_kernel = x.shape[1] >= _MIN_PRECOMPUTED_FEATURE_COUNT
    svm, rows = fit_svm_in_float64(x, labels, config, weights, precompute_kernel=precompute_kernel)
    return svm.cast_coefficients(np.float32), rows


def compute_decisions(svm: SvmParameters, x: np.ndarray, padded_class_count: int) -> np.ndarray:
    """Evaluate every pair of classes.

    Args:
        svm: The fitted parameters.
        x: Rows of shape (rows, features). May be sparse if the support vectors are.
        padded_class_count: The size of the result's class axes.

    Returns:
        Decisions of shape (classes, classes, rows). A positive [i, j] favors class i.
    """
    kernel = np.exp(-svm.gamma * _compute_squared_distances(svm.vectors, x))
    sums = np.zeros((padded_class_count, padded_class_count, x.shape[0]))
    other_classes = get_other_classes(np.arange(svm.class_count), svm.class_count)
    for label, end in enumerate(np.cumsum(svm.counts)):
        rows = slice(end - svm.counts[label], end)
        sums[label, other_classes[label]] = abs(svm.coefficients[rows]).T @ kernel[rows]
    intercepts = build_intercept_matrix(svm, padded_class_count, np.float64)
    return sums - sums.swapaxes(0, 1) + intercepts[..., None]


def _compute_squared_distances(vectors: np.ndarray, x: np.ndarray) -> np.ndarray:
    if not issparse(vectors):
        return cdist(vectors, x, "sqeuclidean")
    from sklearn.metrics.pairwise import euclidean_distances

    return euclidean_distances(vectors.astype(np.float64), x.astype(np.float64), squared=True)
