"""The whitening of a trained backbone's embeddings, in whose space the SVM works."""

from typing import NamedTuple, Self

import jax
import numpy as np
import scipy.linalg
from jax import Array

from svcil_jax.classifier.features import quantize_features
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree

_MAX_AXIS_COUNT = 128
_SHRINKAGE = 0.3  # as a fraction of the mean variance


class WhiteningTransform(NamedTuple):
    """Centers embeddings, and shrinks them along the principal axes of within-class scatter.

    Attributes:
        center: The mean embedding.
        axes: float16, one row for each principal axis.
        gains: The factor along each axis.
        scale: The root-mean-square norm of the result, which it is divided by.
    """

    center: np.ndarray
    axes: np.ndarray
    gains: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, embeddings: np.ndarray, labels: np.ndarray, sample_counts: np.ndarray) -> Self:
        """Fit to labelled `embeddings`, each of which is the mean of `sample_counts` samples."""
        weights = (sample_counts / sample_counts.sum()).astype(np.float32)
        size, residuals = embeddings.shape[1], embeddings.copy()
        for label in np.unique(labels):
            mask = labels == label
            residuals[mask] -= weights[mask] @ embeddings[mask] / weights[mask].sum()
        scatter = ((residuals.T * weights) @ residuals).astype(np.float64)
        largest = size - _count_axes(size), size - 1
        variances, axes = scipy.linalg.eigh(scatter, subset_by_index=largest)
        # The scatter of few samples is unreliable, and is shrunk more.
        degrees_of_freedom = max(sample_counts.sum() - len(np.unique(labels)), 1)
        ridge = np.trace(scatter) / size * (_SHRINKAGE + size / degrees_of_freedom) + 1e-9
        gains = np.sqrt((variances[0] + ridge) / (variances + ridge)).astype(np.float32)
        unscaled = cls(weights @ embeddings, axes.T.astype(np.float16), gains, np.ones((), "f4"))
        scale = np.sqrt(weights @ np.square(unscaled.transform(embeddings)).sum(1))
        return unscaled._replace(scale=np.array(max(scale, 1e-6), np.float32))

    @classmethod
    def from_arrays(cls, arrays: ArrayTree) -> Self:
        return cls(arrays["centre"], arrays["axes"], arrays["gains"], arrays["length"])

    def to_arrays(self) -> ArrayTree:
        return {"centre": self.center, "axes": self.axes, "gains": self.gains, "length": self.scale}

    def transform[T: (np.ndarray, Array)](self, embeddings: T) -> T:
        return self._scale_axes(embeddings - self.center, self.gains) / self.scale

    def inverse_transform(self, points: np.ndarray) -> np.ndarray:
        return self._scale_axes(points * self.scale, 1 / self.gains) + self.center

    def build_function(self) -> BatchedFunction:
        """Return the function from embeddings to quantized whitened features."""
        return BatchedFunction(_whiten_and_quantize, (), (self,), 256)

    def _scale_axes[T: (np.ndarray, Array)](self, points: T, gains: np.ndarray) -> T:
        axes = self.axes.astype(np.float32)
        return points + (points @ axes.T * (gains - 1)) @ axes


def count_whitening_bytes(embedding_size: int) -> int:
    """Return the size of a WhiteningTransform for embeddings of `embedding_size`."""
    return (2 * embedding_size + 4) * _count_axes(embedding_size) + 4 * embedding_size + 4


def _whiten_and_quantize(whitening: WhiteningTransform, embeddings: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return quantize_features(whitening.transform(embeddings))


def _count_axes(embedding_size: int) -> int:
    return min(embedding_size // 4, _MAX_AXIS_COUNT)
