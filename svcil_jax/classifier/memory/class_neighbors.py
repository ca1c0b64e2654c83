"""The nearest classes of each class, by the cosine between their mean features.

All dot products are exact integers, and ties go to the lower key. The result therefore depends
neither on the order of the classes nor on which of them are computed together.
"""

from collections.abc import Iterator
from math import isqrt

import numpy as np

from svcil_jax.classifier.features import quantize_features
from svcil_jax.runtime.monitor import Monitor

_MAX_EXACT_INTEGER = 2**24  # in float32
_MAX_CHUNK_ELEMENTS = 2**22


class ClassNeighborSearch:
    """An exact search among the classes of a feature bank."""

    def __init__(self, class_sums: np.ndarray, keys: np.ndarray) -> None:
        """Take each class's integer feature sum, and a key that does not depend on its index."""
        max_level = min(isqrt(_MAX_EXACT_INTEGER // class_sums.shape[1]), 127)
        self._directions = quantize_features(class_sums, max_level).astype(np.float32)
        self._scales = 1 / np.sqrt(np.vecdot(self._directions, self._directions).clip(1))
        self._keys = keys

    def update_neighbors(
        self, previous: np.ndarray, changed_mask: np.ndarray, count: int, monitor: Monitor
    ) -> np.ndarray:
        """List the nearest classes, searching again only where the list may have changed.

        Args:
            previous: An earlier result, with −1 for each entry that is unknown or was removed.
            changed_mask: The classes whose features have changed since.
            count: The length of a list, which includes the class itself. At most the class count.
            monitor: Receives the progress.

        Returns:
            Class indices of shape (classes, count), ascending in each row.
        """
        class_count = len(previous)
        if previous.shape[1] == count:
            neighbors, classes = previous.copy(), self._find_outdated(previous, changed_mask)
        else:
            neighbors, classes = np.zeros((class_count, count), np.int32), np.arange(class_count)
        done_count = 0
        for chunk in _split_into_chunks(classes, class_count):
            neighbors[chunk] = self._find_nearest(chunk, count)
            done_count += len(chunk)
            monitor.progress("neighboring classes", done_count, len(classes))
        return neighbors

    def _find_outdated(self, neighbors: np.ndarray, changed_mask: np.ndarray) -> np.ndarray:
        """Return the classes whose list has lost a class, or has or may gain a changed one."""
        outdated_mask = ((neighbors < 0) | changed_mask[neighbors]).any(1)
        if changed_mask.any():
            changed, changed_scales = self._directions[changed_mask], self._scales[changed_mask]
            row_size = neighbors.shape[1] * changed.shape[1] + len(changed)
            for chunk in _split_into_chunks(np.flatnonzero(~outdated_mask), row_size):
                directions, listed = self._directions[chunk], neighbors[chunk]
                current = np.matvec(self._directions[listed], directions) * self._scales[listed]
                offered = directions @ changed.T * changed_scales
                outdated_mask[chunk] = offered.max(1) >= current.min(1)
        return np.flatnonzero(outdated_mask)

    def _find_nearest(self, classes: np.ndarray, count: int) -> np.ndarray:
        similarities = self._directions[classes] @ self._directions.T
        similarities *= self._scales
        similarities[np.arange(len(classes)), classes] = np.inf
        thresholds = np.partition(similarities, -count, axis=1)[:, -count, None]
        indices = np.flatnonzero(similarities >= thresholds)
        rows, columns = np.divmod(indices, len(self._keys))
        order = np.lexsort((self._keys[columns], -similarities.flat[indices], rows))
        starts = np.searchsorted(rows, np.arange(len(classes)))
        return np.sort(columns[order][starts[:, None] + np.arange(count)], axis=1)


def _split_into_chunks(indices: np.ndarray, row_size: int) -> Iterator[np.ndarray]:
    chunk_size = max(_MAX_CHUNK_ELEMENTS // row_size, 128)
    return (indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size))
