"""Detection of SVM problems whose predictions float32 rounding would change."""

import numpy as np
from scipy.spatial.distance import cdist, pdist, squareform

_MAX_COST = 2**12  # A decision's rounding error is proportional to its coefficients.
_MAX_RANGE = 2**13  # In kernel widths. Float32 resolves about 1e-4 of a width at this range.
_MAX_GAMMA = 1e30  # Gamma and its reciprocal must stay far from float32 overflow.
_MIN_CONTRAST = 1e-4  # About 1,000 float32 rounding errors of a kernel value near 1.
_MAX_LOW_CONTRAST_FRACTION = 1 / 8
_MIN_NEIGHBOR_CONTRAST = 1e-6
_MAX_NEIGHBOR_EXPONENT = 8
_SAMPLE_SIZE = 256


def is_ill_conditioned(x: np.ndarray, labels: np.ndarray, costs: np.ndarray, gamma: float) -> bool:
    """Test whether a problem needs float64.

    Args:
        x: Training rows, of shape (rows, features).
        labels: The class index of each row.
        costs: C times the weight of each row. All are positive.
        gamma: The RBF kernel's gamma.

    Returns:
        True if the costs, the feature ranges or the kernel values exceed float32's resolution.
    """
    if costs.max() > _MAX_COST or not 1 / _MAX_GAMMA < gamma < _MAX_GAMMA:
        return True
    if np.subtract(x.max(0), x.min(0), dtype=np.float64).max() > _MAX_RANGE / np.sqrt(2 * gamma):
        return True
    # A fixed stride could alias with periodic labels.
    indices = np.random.default_rng(0).permutation(len(x))[:_SAMPLE_SIZE]
    exponents = gamma * squareform(pdist(x[indices], "sqeuclidean"))
    if _has_low_contrast(exponents, labels[indices], float(np.median(costs))):
        return True
    # A sample overestimates neighbor distances, so a positive result is confirmed on all rows.
    if not _has_vanishing_kernel(exponents):
        return False
    return _has_vanishing_kernel(gamma * cdist(x[indices[:32]], x, "sqeuclidean"))


def _has_low_contrast(exponents: np.ndarray, labels: np.ndarray, cost: float) -> bool:
    """Test whether cost · (1 − kernel) across classes is too small for float32 to add to 1."""
    contrasts = -np.expm1(-exponents) * min(cost, 1)
    pair_mask = (exponents > 0) & (labels[:, None] != labels)
    # A dominant discrete feature leaves the low contrasts among nearest neighbors only.
    if np.median(contrasts.min(1, where=pair_mask, initial=np.inf)) < _MIN_NEIGHBOR_CONTRAST:
        return True
    first, second = np.nonzero(pair_mask)
    is_low = contrasts[first, second] <= _MIN_CONTRAST
    pair_keys = labels[first] * (labels.max() + 1) + labels[second]
    _, pair_indices = np.unique(pair_keys, return_inverse=True)
    # Among thousands of class pairs, some have one or two close rows by chance.
    limits = np.maximum(_MAX_LOW_CONTRAST_FRACTION * np.bincount(pair_indices), 2)
    return bool((np.bincount(pair_indices, is_low) > limits).any())


def _has_vanishing_kernel(exponents: np.ndarray) -> bool:
    """Test whether most rows have a kernel near 0 with their nearest distinct row."""
    nearest = exponents.min(1, where=exponents > 0, initial=np.inf)
    return bool(np.median(nearest) > _MAX_NEIGHBOR_EXPONENT)
