"""The head interface, and heads that score features without an SVM."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.features import dequantize_features, normalize_rows
from svcil_jax.classifier.task import Task
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.runtime.devices import pad_rows
from svcil_jax.storage.store import ArrayTree
from svcil_jax.svm.predict import round_up_class_count

_COSINE_LOGIT_SCALE = 16  # It changes no label.


@dataclass(frozen=True)
class Head[MemoryState](ABC):
    """The classifier on top of the backbone, which is fitted to the memory after each operation."""

    config: ClassifierConfig

    def fit(self, memory: MemoryState, task: Task, weights: ArrayTree) -> ArrayTree:
        """Return the arrays to store beside those of `memory`."""
        return {}

    def count_bytes(self, class_count: int) -> int:
        """Return the part of `memory.bytes` to reserve for those arrays."""
        return 0

    @abstractmethod
    def build_predictor(self, kept: ArrayTree, weights: ArrayTree) -> list[BatchedFunction]:
        """Return a chain of functions from examples to their padded logits and familiarity."""


@dataclass(frozen=True)
class ScorerHead[MemoryState](Head[MemoryState]):
    """Applies a scorer, which is built from the stored arrays, to the backbone's features."""

    build_feature_chain: Callable[[ArrayTree], list[BatchedFunction]]
    build_scorer: Callable[[ArrayTree], BatchedFunction]

    def build_predictor(self, kept: ArrayTree, weights: ArrayTree) -> list[BatchedFunction]:
        return [*self.build_feature_chain(weights), self.build_scorer(kept)]


def scorer(
    function: Callable[..., Array], *rows: np.ndarray, shared: tuple[np.ndarray, ...] = ()
) -> BatchedFunction:
    """Build the last function of a predictor. Its familiarity is the highest probability.

    Args:
        function: Computes logits as `function(features, *rows, *shared)`.
        *rows: Arrays with one row for each class.
        shared: Other arrays.

    Returns:
        A function from features to logits and familiarity.
    """
    row_count = round_up_class_count(len(rows[0]))
    arrays = *(pad_rows(array.astype(np.float32), row_count) for array in rows), *shared
    return BatchedFunction(_score, (function,), (arrays, np.arange(row_count) < len(rows[0])), 128)


def by_cosine(means: np.ndarray) -> BatchedFunction:
    """Return a scorer of unit-length features by their cosine to each row of `means`."""
    return scorer(_compute_dot_products, _COSINE_LOGIT_SCALE * normalize_rows(means))


def to_float_features(features: Array | np.ndarray) -> Array:
    """Return `features` on the device, dequantized if they are int8."""
    features = jnp.asarray(features)
    return dequantize_features(features) if features.dtype == np.int8 else features


def _compute_dot_products(features: Array, rows: Array) -> Array:
    return features @ rows.T


def _score(
    function: Callable[..., Array], arrays: tuple[Array, ...], class_mask: Array, features: Array
) -> tuple[Array, Array]:
    with jax.default_matmul_precision("highest"):
        logits = jnp.where(class_mask, function(to_float_features(features), *arrays), -jnp.inf)
    return logits, jax.nn.softmax(logits).max(1)
