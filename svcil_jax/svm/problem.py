"""The input and the output that all solver backends have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from svcil_jax.svm.kernel import QuantizedPoints
from svcil_jax.svm.pair_table import PairTable


@dataclass(frozen=True, kw_only=True)
class Problem:
    """The dual of each class pair: maximize yᵀβ − ½ βᵀKβ, with Σβ = 0 and 0 ≤ yβ ≤ cost."""

    x: np.ndarray  # (rows, features): scaled by `scale_points`, and grouped by class
    counts: np.ndarray  # (classes,): the number of rows of each class
    costs: np.ndarray  # (rows,): C times the sample weight and the class weight
    tol: float
    quantized: QuantizedPoints | None = None  # `x` again, for an exactly reproducible kernel

    @cached_property
    def start_rows(self) -> np.ndarray:
        """The index of the first row of each class."""
        return np.cumsum(self.counts) - self.counts

    def select_pair(self, first: int, second: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the row indices of two classes, and y: 1 for class `first`, −1 for `second`."""
        rows = [self.start_rows[label] + np.arange(self.counts[label]) for label in (first, second)]
        return np.concatenate(rows), build_targets(self.counts[first], self.counts[second])


def build_targets(positive_count: int, negative_count: int) -> np.ndarray:
    """Return y: `positive_count` entries of 1, followed by `negative_count` entries of −1."""
    return np.repeat(np.array([1, -1], np.float32), [positive_count, negative_count])


class Solution:
    """The coefficients and intercepts of the class pairs in a table.

    Threads may record different pairs concurrently.

    Attributes:
        table: Gives the opposing class of each column.
        coefficients: β, of shape (rows, columns). It is positive in a pair's lower class.
        intercepts: Shape (classes, columns). A pair's intercept is in the row of its lower class.
    """

    def __init__(
        self, problem: Problem, table: PairTable, on_record: Callable[[int], None] = lambda _: None
    ) -> None:
        """Allocate zeros for `problem`. `on_record` receives the size of each recorded batch."""
        self.table, self._on_record = table, on_record
        self._labels = np.repeat(np.arange(len(problem.counts)), problem.counts)
        self.coefficients = np.zeros((len(problem.x), table.rivals.shape[1]), np.float32)
        self.intercepts = np.zeros(table.rivals.shape, np.float32)

    def record_pairs(
        self, pairs: np.ndarray, rows: np.ndarray, beta: np.ndarray, intercepts: np.ndarray
    ) -> None:
        """Store a batch of solved binary SVMs.

        Args:
            pairs: Class indices, of shape (pairs, 2). The first class of each pair has y = 1.
            rows: Indices into `Problem.x`, of shape (pairs, points).
            beta: The coefficient of each entry of `rows`.
            intercepts: The intercept of each pair.
        """
        sign = np.sign(pairs[:, 1] - pairs[:, 0])
        pair, point = np.nonzero(beta)
        support, columns = rows[pair, point], self.table.find_columns(pairs, pairs[:, ::-1])
        side = (self._labels[support] == pairs[pair, 1]).astype(int)
        self.coefficients[support, columns[pair, side]] = sign[pair] * beta[pair, point]
        self.intercepts[pairs.min(1), np.where(sign > 0, *columns.T)] = sign * intercepts
        self._on_record(len(pairs))
