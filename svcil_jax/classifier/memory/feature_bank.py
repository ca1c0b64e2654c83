"""Stored features, and the binary SVM of each pair of neighboring classes.

A pair's SVM depends only on the features of its two classes, and the choice of pairs only on the
class means. The bank is therefore a function of its samples, whatever operations led to them.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from svcil_jax.classifier.features import dequantize_features, quantize_features
from svcil_jax.classifier.memory import quantization
from svcil_jax.classifier.memory.class_neighbors import ClassNeighborSearch
from svcil_jax.classifier.memory.merging import assign_clusters
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.storage.store import ArrayTree
from svcil_jax.svm.config import SvmConfig
from svcil_jax.svm.fit import solve_pairs
from svcil_jax.svm.pair_table import PairTable
from svcil_jax.svm.parameters import SvmParameters

ALL_PAIRS_LIMIT = 128  # Up to so many classes, every pair has an SVM.
NEIGHBOR_COUNT = 32  # of each class beyond that, including itself


@dataclass(frozen=True, kw_only=True)
class FeatureBank:
    """Rows are sorted by class and then by hash, which hides the order of learning.

    Attributes:
        features: int8, of shape (rows, feature size).
        hashes: The hash of each row's first sample.
        sample_counts: The number of samples that each row is the mean of.
        exemplar_mask: False for the rows that remain only as support vectors.
        row_counts: The number of rows of each class.
        rivals: Shape (classes, columns): each class's neighbors, as in PairTable.
        coefficients: Shape (rows, columns): against each rival, and 0 where there is no SVM.
        intercepts: Shape (classes, columns), in the row of each pair's lower class.
        stale_classes: The mask of the classes whose rows have changed since `refit_pairs`. It is
            not stored.
    """

    features: np.ndarray
    hashes: np.ndarray
    sample_counts: np.ndarray
    exemplar_mask: np.ndarray
    row_counts: np.ndarray
    rivals: np.ndarray
    coefficients: np.ndarray
    intercepts: np.ndarray
    stale_classes: np.ndarray

    @classmethod
    def create_empty(cls, feature_size: int) -> Self:
        rows = {"features": np.zeros((0, feature_size), np.int8), "hashes": np.zeros(0, np.uint64)}
        pairs = dict.fromkeys(["coefficients", "intercepts"], np.zeros((0, 0), np.float32))
        return cls.from_arrays(rows | pairs | {"counts": np.zeros(0, np.int32)})

    @classmethod
    def from_arrays(cls, arrays: ArrayTree) -> Self:
        features, coefficients = arrays["features"], arrays["coefficients"]
        counts = arrays["counts"]
        rivals = arrays.get("rivals")
        if rivals is None:
            rivals = PairTable.create_complete(len(counts)).rivals
        if "powers" in arrays:
            features = quantization.unpack_features(features)
            powers = arrays["powers"]
            coefficients = quantization.unpack_coefficients(coefficients, powers, counts, rivals)
        return cls(
            features=features,
            hashes=arrays["hashes"],
            sample_counts=arrays.get("weights", np.ones(len(features), np.int32)),
            exemplar_mask=arrays.get("remembered", np.ones(len(features), bool)),
            row_counts=counts,
            rivals=rivals,
            coefficients=coefficients,
            intercepts=arrays["intercepts"],
            stale_classes=np.zeros(len(counts), bool),
        )

    def to_arrays(self, packed: bool) -> ArrayTree:
        """Serialize the bank. To be `packed`, it must have passed through `reduce_precision`."""
        arrays = {"features": self.features, "coefficients": self.coefficients}
        if packed:
            steps, powers = quantization.pack_coefficients(self.coefficients, self.row_counts)
            features = quantization.pack_features(self.features)
            arrays = {"features": features, "coefficients": steps, "powers": powers}
        if (self.sample_counts > 1).any():
            arrays["weights"] = self.sample_counts
        if not self.exemplar_mask.all():
            arrays["remembered"] = self.exemplar_mask
        if not self.pairs.is_complete:
            arrays["rivals"] = self.rivals
        arrays |= {"hashes": self.hashes, "counts": self.row_counts}
        return arrays | {"intercepts": self.intercepts}

    @property
    def class_count(self) -> int:
        return len(self.row_counts)

    @cached_property
    def labels(self) -> np.ndarray:
        """The class index of each row."""
        return np.repeat(np.arange(self.class_count), self.row_counts)

    @cached_property
    def points(self) -> np.ndarray:
        """The features as float32 rows of unit length."""
        return dequantize_features(self.features)

    @cached_property
    def support(self) -> np.ndarray:
        """The indices of the support vectors."""
        return np.flatnonzero(self.coefficients.any(1))

    @cached_property
    def pairs(self) -> PairTable:
        """The pairs of classes that have an SVM."""
        return PairTable(self.rivals)

    @cached_property
    def start_rows(self) -> np.ndarray:
        """The index of the first row of each class."""
        return np.cumsum(self.row_counts) - self.row_counts

    def get_class_rows(self, class_index: int) -> slice:
        start = self.start_rows[class_index]
        return slice(start, start + self.row_counts[class_index])

    def sum_by_class(self, values: np.ndarray, dtype: type) -> np.ndarray:
        """Return each class's sum of `values`, which have a row for each row of the bank."""
        return np.array([group.sum(0, dtype) for group in np.split(values, self.start_rows[1:])])

    def to_svm(self, gamma: float) -> SvmParameters:
        """Return the SVMs in libsvm's layout. `pairs` must be complete."""
        class_count, labels = self.class_count, self.labels[self.support]
        coefficients = self.coefficients[self.support][self.rivals[labels] != labels[:, None]]
        return SvmParameters(
            vectors=dequantize_features(self.features[self.support]),
            counts=np.bincount(labels, minlength=class_count),
            coefficients=coefficients.reshape(len(labels), class_count - 1),
            intercepts=self.intercepts[np.triu_indices(class_count, 1)],
            gamma=np.asarray(gamma),
        )

    def select_rows(self, mask: np.ndarray) -> Self:
        """Keep the rows in `mask`. The classes that lose a row become stale."""
        if mask.all():
            return self
        row_counts = np.bincount(self.labels[mask], minlength=self.class_count).astype(np.int32)
        stale_classes = self.stale_classes | (row_counts < self.row_counts)
        return replace(self._take_rows(mask), row_counts=row_counts, stale_classes=stale_classes)

    def select_classes(self, mask: np.ndarray) -> Self:
        """Keep the classes in `mask`. `refit_pairs` replaces the others as neighbors."""
        bank = self._take_rows(mask[self.labels])
        rivals = np.append(np.where(mask, np.cumsum(mask) - 1, -1), -1)[self.rivals[mask]]
        return replace(
            bank,
            row_counts=self.row_counts[mask],
            rivals=rivals.astype(np.int32),
            coefficients=np.where(
                (rivals >= 0).repeat(self.row_counts[mask], 0), bank.coefficients, 0
            ),
            intercepts=np.where(rivals >= 0, self.intercepts[mask], 0),
            stale_classes=self.stale_classes[mask],
        )

    def insert_classes(self, positions: np.ndarray) -> Self:
        """Insert a class with no rows before each of the ascending class indices `positions`."""
        shifts = np.searchsorted(positions, self.rivals, side="right").astype(np.int32)
        return replace(
            self,
            row_counts=np.insert(self.row_counts, positions, 0),
            rivals=np.insert(self.rivals + shifts, positions, -1, axis=0),
            intercepts=np.insert(self.intercepts, positions, 0, axis=0),
            stale_classes=np.insert(self.stale_classes, positions, True),
        )

    def append_samples(
        self,
        features: np.ndarray,
        hashes: np.ndarray,
        labels: np.ndarray,
        sample_counts: np.ndarray | int = 1,
    ) -> Self:
        """Add rows to known or new classes, which become stale."""
        all_labels = np.concatenate([self.labels, labels])
        row_counts = np.bincount(all_labels, minlength=self.class_count).astype(np.int32)
        bank = self.insert_classes(np.full(len(row_counts) - self.class_count, self.class_count))
        row_padding = 0, len(features)
        bank = replace(
            bank,
            features=np.concatenate([self.features, features]),
            hashes=np.concatenate([self.hashes, hashes]),
            sample_counts=np.append(self.sample_counts, np.full(len(labels), sample_counts, "i4")),
            exemplar_mask=np.pad(self.exemplar_mask, row_padding, constant_values=True),
            row_counts=row_counts,
            coefficients=np.pad(self.coefficients, [row_padding, (0, 0)]),
            stale_classes=bank.stale_classes | (row_counts > bank.row_counts),
        )
        return bank._take_rows(np.lexsort((bank.hashes, all_labels)))

    def merge_samples(self, quota: int) -> Self:
        """Merge the nearest rows of each class that exceeds `quota`, which becomes stale."""
        features, sample_counts = self.features.copy(), self.sample_counts.copy()
        for class_index in np.flatnonzero(self.row_counts > quota):
            rows = self.get_class_rows(class_index)
            points, weights = dequantize_features(features[rows]), self.sample_counts[rows]
            roots, sums = assign_clusters(points, weights, quota), np.zeros_like(points)
            np.add.at(sums, roots, points * weights[:, None].astype(points.dtype))
            features[rows] = quantize_features(sums)
            sample_counts[rows] = np.bincount(roots, weights, len(points))
        bank = replace(self, features=features, sample_counts=sample_counts)
        return bank.select_rows(sample_counts > 0)

    def reduce_precision(self) -> Self:
        """Quantize the features to four bits. Those that already have four do not change."""
        features = self.features.astype(np.float32)
        return replace(self, features=quantize_features(features, quantization.MAX_PACKED_LEVEL))

    def mark_stale(self) -> Self:
        """Make every class stale."""
        return replace(self, stale_classes=np.ones(self.class_count, bool))

    def refit_pairs(self, config: SvmConfig, monitor: Monitor, neighbor_count: int) -> Self:
        """Update the neighbors, and solve the SVMs of new pairs and of stale classes.

        Args:
            config: The solver's settings, with a numeric `gamma`.
            monitor: Receives the progress.
            neighbor_count: Two classes form a pair if each is among so many nearest of the other.

        Returns:
            A bank with no stale class.
        """
        table, stale = self._select_pairs(neighbor_count, monitor), self.stale_classes
        columns = self.pairs.find_columns(np.arange(self.class_count)[:, None], table.rivals)
        solved_mask = table.pair_mask & _take_columns(self.pairs.pair_mask, columns)
        solved_mask &= ~stale[:, None] & ~stale[table.rivals]
        columns = np.where(solved_mask, columns, -1)
        coefficients = _take_columns(self.coefficients, columns[self.labels])
        intercepts = _take_columns(self.intercepts, columns)
        if len(pairs := table.list_pairs(~solved_mask)):
            solution = solve_pairs(self.features, self.row_counts, pairs, table, config, monitor)
            coefficients += solution.coefficients
            intercepts += solution.intercepts
        return replace(
            self,
            rivals=table.rivals,
            coefficients=coefficients,
            intercepts=intercepts,
            stale_classes=np.zeros_like(stale),
        )

    def _select_pairs(self, neighbor_count: int, monitor: Monitor) -> PairTable:
        if self.class_count <= neighbor_count:
            return PairTable.create_complete(self.class_count)
        sums, keys = self.sum_by_class(self.features, np.int32), self.hashes[self.start_rows]
        search = ClassNeighborSearch(sums, keys)
        rivals = search.update_neighbors(self.rivals, self.stale_classes, neighbor_count, monitor)
        return PairTable(rivals)

    def _take_rows(self, rows: np.ndarray) -> Self:
        names = "features", "hashes", "sample_counts", "exemplar_mask", "coefficients"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})


def _take_columns(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Select `columns` in each row of `values`, and 0 for a column of −1."""
    return np.take_along_axis(np.pad(values, [(0, 0), (0, 1)]), columns, axis=1)


def choose_neighbor_count(class_count: int, *, has_byte_cap: bool = False) -> int:
    """Return the `neighbor_count` of `refit_pairs` for a bank of `class_count` classes."""
    if class_count <= ALL_PAIRS_LIMIT:
        return class_count
    # Under a byte cap, forgetting a class must not add columns.
    return ALL_PAIRS_LIMIT if has_byte_cap else NEIGHBOR_COUNT


def get_unit_gamma(config: SvmConfig) -> float:
    """Return `svm.gamma` for features of unit length, for which "scale" means 1."""
    return 1.0 if config.gamma == "scale" else float(config.gamma)
