"""The class pairs that have a binary SVM, and the columns that hold their coefficients."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np


@dataclass(frozen=True)
class PairTable:
    """Two classes form a pair if each lists the other.

    Attributes:
        rivals: Shape (classes, columns): the class that each column opposes, or −1 for none.
    """

    rivals: np.ndarray

    @classmethod
    def create_complete(cls, class_count: int) -> Self:
        """Return the table of all pairs, in which column j opposes class j."""
        return cls(np.tile(np.arange(class_count, dtype=np.int32), (class_count, 1)))

    @cached_property
    def is_complete(self) -> bool:
        """Whether this is the table of `create_complete`."""
        class_count, column_count = self.rivals.shape
        return class_count == column_count and bool((self.rivals == np.arange(class_count)).all())

    @cached_property
    def pair_mask(self) -> np.ndarray:
        """The entries of `rivals` that belong to a pair."""
        return (self.find_columns(self.rivals, self._classes) >= 0) & (self.rivals != self._classes)

    def find_columns(self, classes: np.ndarray, rivals: np.ndarray) -> np.ndarray:
        """Return the column in which each of `classes` lists each of `rivals`, or −1."""
        keys, (sorted_keys, columns) = self._compute_keys(classes, rivals), self._index
        positions = np.searchsorted(sorted_keys, keys)
        return np.where((sorted_keys[positions] == keys) & (keys >= 0), columns[positions], -1)

    def list_pairs(self, mask: np.ndarray | bool = True) -> np.ndarray:
        """Return the pairs i < j among the entries in `mask`, as an array of shape (pairs, 2)."""
        classes, columns = np.nonzero(mask & self.pair_mask & (self._classes < self.rivals))
        return np.stack([classes, self.rivals[classes, columns]], axis=1)

    @property
    def _classes(self) -> np.ndarray:
        return np.arange(len(self.rivals))[:, None]

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted keys of all entries and of a final sentinel, and their columns."""
        keys = np.append(self._compute_keys(self._classes, self.rivals), len(self.rivals) ** 2)
        order = np.argsort(keys, kind="stable")
        return keys[order], order % max(self.rivals.shape[1], 1)

    def _compute_keys(self, classes: np.ndarray, rivals: np.ndarray) -> np.ndarray:
        keys = classes.astype(np.int64) * len(self.rivals) + rivals
        return np.where((classes >= 0) & (rivals >= 0), keys, -1)
