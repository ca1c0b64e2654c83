"""Metrics of whether images are copies of training images, in pixel space."""

import math

import numpy as np

from svcil_jax.experiment.evaluation.diversity import compute_squared_distances

MAX_QUERY_COUNT = 1000
_CHUNK_VALUE_COUNT = 2**23  # of the training images in memory at one time
_MAX_COPY_DISTANCE_RATIO = 1 / 3


def compute_memorization_metrics(images: np.ndarray, train_images: np.ndarray) -> dict[str, float]:
    """Compare images with their nearest training images.

    Args:
        images: uint8 images, of which the first MAX_QUERY_COUNT are used.
        train_images: uint8 images of the same shape.

    Returns:
        "neighbor_distance", the median root-mean-square difference from the nearest training image,
        for pixels in 0..1. Blur lowers it too, so "copy_fraction" is the fraction of images that
        are at least three times closer to the nearest training image than to the second nearest.
    """
    queries, pixel_count = _flatten(images[:MAX_QUERY_COUNT]), math.prod(images.shape[1:])
    nearest = np.full((len(queries), 2), np.inf, np.float32)
    chunk_size = _CHUNK_VALUE_COUNT // max(pixel_count, MAX_QUERY_COUNT)
    for start in range(0, len(train_images), chunk_size):
        chunk = _flatten(train_images[start : start + chunk_size])
        candidates = np.hstack([nearest, compute_squared_distances(queries, chunk)])
        nearest = np.partition(candidates, 1, axis=1)[:, :2]
    first, second = np.sqrt(np.maximum(nearest, 0) / pixel_count).T
    return {
        "neighbor_distance": float(np.median(first)),
        "copy_fraction": float(np.mean(first <= _MAX_COPY_DISTANCE_RATIO * second)),
    }


def _flatten(images: np.ndarray) -> np.ndarray:
    return np.asarray(images).reshape(len(images), -1) / np.float32(255)
