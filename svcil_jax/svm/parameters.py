"""The parameters of a fitted SVM as plain arrays, independent of the solver backend."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

_STORED_KEYS = "vectors", "counts", "coefficients", "intercepts", "gamma"  # In field order.


class SvmParameters(NamedTuple):
    """One binary SVM for each pair of classes i < j, in libsvm's layout.

    f(x) = Σ coefficient · exp(−γ‖x − vector‖²) + intercept, over the support vectors of both
    classes. f > 0 is a vote for class i. The predictor computes in the dtype of `coefficients`.
    """

    vectors: np.ndarray  # (vectors, features), grouped by class
    counts: np.ndarray  # (classes,): the number of support vectors of each class
    coefficients: np.ndarray  # (vectors, classes − 1): a column for each other class, in order
    intercepts: np.ndarray  # (pairs,), in the order (0, 1), (0, 2), …, (1, 2), …
    gamma: np.ndarray  # ()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> SvmParameters:
        """Build the parameters from the `arrays` that `to_arrays` returned."""
        return cls(*(arrays[key] for key in _STORED_KEYS))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by their stored keys."""
        return dict(zip(_STORED_KEYS, self, strict=True))

    def cast_coefficients(self, dtype: type[np.floating]) -> SvmParameters:
        """Return these parameters with coefficients of `dtype`, which selects the predictor."""
        return self._replace(coefficients=self.coefficients.astype(dtype, copy=False))

    @property
    def class_count(self) -> int:
        """The number of classes."""
        return len(self.counts)

    @property
    def labels(self) -> np.ndarray:
        """The class index of each support vector."""
        return np.repeat(np.arange(self.class_count), self.counts)


def get_coefficient_column(labels: np.ndarray, other_labels: np.ndarray) -> np.ndarray:
    """Return the coefficient column of a vector of class `labels` against class `other_labels`."""
    return other_labels - (other_labels > labels)


def get_other_classes(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Invert `get_coefficient_column`.

    Args:
        labels: Class indices, of any shape.
        class_count: The number of classes.

    Returns:
        The other class of each coefficient column, of shape (*labels.shape, class_count − 1).
    """
    columns = np.arange(class_count - 1)
    return columns + (columns >= labels[..., None])


def sum_by_pair(svm: SvmParameters, values: np.ndarray, size: int) -> np.ndarray:
    """Sum values over the support vectors of each class pair.

    Args:
        svm: The fitted parameters.
        values: An array with the layout of `svm.coefficients`.
        size: The number of classes, including any padding.

    Returns:
        A symmetric float64 matrix of shape (size, size).
    """
    sums, classes = np.zeros((size, size)), np.arange(svm.class_count)
    groups = np.split(values, np.cumsum(svm.counts)[:-1])
    class_sums = [group.sum(0, dtype=np.float64) for group in groups]
    sums[classes[:, None], get_other_classes(classes, svm.class_count)] = class_sums
    return sums + sums.T


def build_intercept_matrix(svm: SvmParameters, size: int, dtype: type) -> np.ndarray:
    """Return the intercepts of `svm` as an antisymmetric (size, size) matrix of `dtype`."""
    upper = np.zeros((size, size), dtype)
    upper[np.triu_indices(svm.class_count, 1)] = svm.intercepts
    return upper - upper.T


def insert_empty_classes(svm: SvmParameters, class_mask: np.ndarray) -> SvmParameters:
    """Add classes that have no support vectors and get no vote against a fitted class.

    Args:
        svm: The parameters of the fitted classes.
        class_mask: For each class of the result, whether it is one of the fitted classes.

    Returns:
        Parameters with `len(class_mask)` classes.
    """
    class_count, fitted = len(class_mask), np.flatnonzero(class_mask)
    counts = np.zeros(class_count, svm.counts.dtype)
    counts[fitted] = svm.counts
    other_classes = fitted[get_other_classes(np.arange(svm.class_count), svm.class_count)]
    columns = get_coefficient_column(fitted[:, None], other_classes)
    coefficients = np.zeros((counts.sum(), class_count - 1), svm.coefficients.dtype)
    np.put_along_axis(coefficients, columns[svm.labels], svm.coefficients, axis=1)
    first, second = np.triu_indices(class_count, 1)
    intercepts = np.where(class_mask[first], 1, -1).astype(svm.intercepts.dtype)
    intercepts[class_mask[first] & class_mask[second]] = svm.intercepts
    return svm._replace(counts=counts, coefficients=coefficients, intercepts=intercepts)


def count_svm_bytes(vector_count: int, class_count: int, feature_count: int) -> int:
    """Return the size in bytes of float32 `SvmParameters` with the given dimensions."""
    fixed_bytes = 4 * (class_count + class_count * (class_count - 1) // 2 + 1)
    return vector_count * count_vector_bytes(class_count, feature_count) + fixed_bytes


def count_vector_bytes(class_count: int, feature_count: int) -> int:
    """Return the size in bytes of one float32 support vector and its coefficients."""
    return 4 * (feature_count + class_count - 1)
