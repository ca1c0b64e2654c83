"""Metrics of how well samples cover real images, in a feature space."""

import numpy as np

_NEIGHBOR_COUNT = 5
# Recall depends on the number of samples, so it is a mean over subsets of a fixed size.
_SUBSET_SIZE, _MAX_SUBSET_COUNT = 1000, 4


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Compute ‖μa − μb‖² + tr(A + B − 2·(AB)^½) (Heusel et al., 2017).

    Args:
        a: Features of shape (count, width), with mean μa and covariance A.
        b: Features of the same width, with mean μb and covariance B.

    Returns:
        The squared Fréchet distance between the two Gaussians.
    """
    (mean_a, root_a), (mean_b, root_b) = _fit_gaussian(a), _fit_gaussian(b)
    # tr (AB)^½ is the sum of the singular values of A^½·B^½, which is stable for singular A and B.
    cross_term = np.linalg.svd(root_a.T @ root_b, compute_uv=False).sum()
    squared_norms = (np.square(term).sum() for term in (mean_a - mean_b, root_a, root_b))
    return float(sum(squared_norms) - 2 * cross_term)


def compute_recall(reference: np.ndarray, samples: np.ndarray) -> float:
    """Compute the recall of Kynkäänniemi et al. (2019).

    Args:
        reference: Features of real images, of shape (count, width).
        samples: Features of generated images, of the same width.

    Returns:
        The fraction of `reference` inside some sample's ball. A ball extends to the sample's fifth
        nearest neighbor, so identical samples cover nothing.
    """
    subset_count = min(max(len(samples) // _SUBSET_SIZE, 1), _MAX_SUBSET_COUNT)
    recalls = []
    for subset in np.split(samples[: subset_count * _SUBSET_SIZE], subset_count):
        k = min(_NEIGHBOR_COUNT, len(subset) - 1)
        squared_radii = np.partition(compute_squared_distances(subset, subset), k, axis=1)[:, k]
        recalls.append(
            (compute_squared_distances(reference, subset) <= squared_radii).any(1).mean()
        )
    return float(np.mean(recalls))


def _fit_gaussian(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean, and a matrix R such that RRᵀ is the covariance."""
    mean = points.mean(0, dtype=np.float64)
    centered = points - mean
    eigenvalues, eigenvectors = np.linalg.eigh(centered.T @ centered / max(len(points) - 1, 1))
    return mean, eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))


def compute_squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the squared Euclidean distance from each row of `a` to each row of `b`."""
    distances = a @ (-2 * b.T)
    distances += np.square(a).sum(1)[:, None]
    distances += np.square(b).sum(1)
    return distances
