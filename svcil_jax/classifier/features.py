"""Operations on feature vectors, for NumPy and JAX arrays alike."""

import numpy as np
from jax import Array


def quantize_features[T: (np.ndarray, Array)](features: T, max_level: int = 127) -> T:
    """Return the directions of `features` as int8 rows whose largest magnitude is `max_level`."""
    largest = abs(features).max(1, keepdims=True).clip(1e-12)
    return (features * (max_level / largest)).round().astype(np.int8)


def dequantize_features[T: (np.ndarray, Array)](quantized: T) -> T:
    """Return the output of `quantize_features` as float32 rows of unit length."""
    features = quantized.astype(np.float32)
    features /= features.__array_namespace__().vecdot(features, features).clip(1)[:, None] ** 0.5
    return features


def normalize_rows(features: np.ndarray) -> np.ndarray:
    """Return `features` with rows of unit length."""
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


def compute_class_means(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the mean of `features` for each distinct value of `labels`, in ascending order."""
    return np.stack([features[labels == label].mean(0) for label in np.unique(labels)])
