"""A linear score for each class: the cosine to its mean, under whitened within-class scatter.

It needs only one example of a class, because the scatter is shared by all classes.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from svcil_jax.classifier.memory.feature_bank import FeatureBank

_CHUNK_SIZE = 8192


@dataclass(frozen=True)
class WhitenedPrototypes:
    """The inverse scatter, scaled so that whitened rows have a norm near 1, and the class sums."""

    precision: np.ndarray
    class_sums: np.ndarray

    @classmethod
    def fit(cls, bank: FeatureBank) -> Self:
        points, counts, size = bank.points, bank.row_counts, bank.points.shape[1]
        sums = bank.sum_by_class(points, np.float64)
        scatter, means = np.zeros((size, size)), (sums / counts[:, None]).astype(points.dtype)
        for start in range(0, len(points), _CHUNK_SIZE):
            rows = slice(start, start + _CHUNK_SIZE)
            residuals = points[rows] - means[bank.labels[rows]]
            scatter += residuals.T @ residuals
        # The scatter of few rows is unreliable, and is shrunk more toward the identity.
        degrees_of_freedom = max(len(points) - len(counts), 1)
        ridge = np.trace(scatter) / size * (0.5 + 2 * size / degrees_of_freedom) + 1e-9
        precision = np.linalg.inv(scatter + ridge * np.eye(size))
        squares = (precision * scatter).sum() + ((sums @ precision) * sums).sum(1) @ (1 / counts)
        return cls(precision * len(points) / max(squares, 1e-30), sums)

    @cached_property
    def directions(self) -> np.ndarray:
        """For each class, the vector whose dot product with a feature is its score."""
        return self.compute_directions(self.class_sums)

    def compute_left_out_cosines(self, points: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return each stored point's score for its class in `labels`, without that point."""
        return (points * self.compute_directions(self.class_sums[labels] - points)).sum(1)

    def compute_directions(self, sums: np.ndarray) -> np.ndarray:
        """Return the `directions` of classes with these feature `sums`."""
        whitened = sums @ self.precision
        norms = np.sqrt(np.maximum((whitened * sums).sum(1, keepdims=True), 1e-30))
        return (whitened / norms).astype(np.float32)
