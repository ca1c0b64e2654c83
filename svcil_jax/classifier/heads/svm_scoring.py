"""Compiled functions from features to the logits and familiarity of an SVM head."""

from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from svcil_jax.classifier.heads.base import to_float_features
from svcil_jax.classifier.heads.familiarity import compute_familiarity
from svcil_jax.classifier.heads.imbalance_correction import compute_balanced_logits
from svcil_jax.classifier.heads.shortlist_scoring import build_shortlist_scorer
from svcil_jax.classifier.memory.feature_bank import FeatureBank
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.runtime.devices import is_cpu_backend, pad_rows, round_up_to_bucket
from svcil_jax.svm import predict
from svcil_jax.svm.kernel import HIGHEST_PRECISION
from svcil_jax.svm.parameters import SvmParameters

_MARGIN_LOG_ODDS = 4  # of a decision of 1, which is a point on the margin
_MAX_SQUARED_DISTANCE = 4  # between unit vectors


class ReferenceExamples(NamedTuple):
    """Stored features, grouped by class, with padded rows and classes.

    Attributes:
        features: Quantized or not.
        labels: The class index of each row.
        counts: The number of rows of each class.
        offsets: 0, 1, …, at least up to the size of the largest class.
    """

    features: np.ndarray
    labels: np.ndarray
    counts: np.ndarray
    offsets: np.ndarray

    @classmethod
    def create(cls, features: np.ndarray, counts: np.ndarray) -> Self:
        row_count = round_up_to_bucket(max(len(features), 256), 8)
        class_count = predict.round_up_class_count(len(counts))
        labels = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        labels = np.pad(labels, (0, row_count - len(features)), constant_values=class_count)
        offsets = np.arange(round_up_to_bucket(max(int(counts.max()), 128)), dtype=np.int32)
        counts = pad_rows(counts.astype(np.int32), class_count)
        return cls(pad_rows(features, row_count), labels, counts, offsets)

    def compute_squared_distances(self, queries: Array) -> Array:
        """Return the squared distances to `queries`, of shape (examples, queries)."""
        features = to_float_features(self.features)
        products = jnp.matmul(features, queries.T, precision=HIGHEST_PRECISION)
        return jnp.square(features).sum(1)[:, None] + jnp.square(queries).sum(1) - 2 * products

    def compute_class_kernel(self, distances: Array, labels: Array, gamma: Array) -> Array:
        """Return each query's kernel with the examples of its class in `labels`, padded with 0."""
        counts = jnp.asarray(self.counts)[labels]
        rows = (jnp.cumsum(self.counts)[labels] - counts) + self.offsets[:, None]
        rows = jnp.minimum(rows, len(distances) - 1)  # The ONNX converter ignores `mode`.
        distances = jnp.take_along_axis(distances, rows, 0, mode="clip")
        kernel = jnp.exp(-gamma * jnp.maximum(distances, 0))
        return jnp.where(self.offsets[:, None] < counts, kernel, 0).T


def build_voting_scorer(
    svm: SvmParameters, rows: np.ndarray, counts: np.ndarray
) -> BatchedFunction:
    """Return a scorer whose highest logit is libsvm's class. The others are not calibrated.

    Familiarity is measured against `rows`, which are grouped by class into `counts`.
    """
    examples = ReferenceExamples.create(rows, counts)
    max_elements = 2**22 if is_cpu_backend() else 2**28
    batch_size = round_up_to_bucket(max(max_elements // len(examples.features), 16))
    batch_size = min(predict.choose_batch_size(svm), batch_size)
    return BatchedFunction(_score_votes, (), (predict.build_tiled_svm(svm), examples), batch_size)


def build_balanced_scorer(
    bank: FeatureBank, gamma: float, prototypes: np.ndarray, logit_scale: float
) -> BatchedFunction:
    """Build a scorer that corrects for class imbalance.

    Args:
        bank: The features and their SVMs.
        gamma: The kernel's parameter.
        prototypes: The direction of each class's linear score.
        logit_scale: The calibration factor.

    Returns:
        A function of quantized features. To leave rows of `bank` out, it also takes their indices,
        their cosines to their own class's prototype, and the drops of their decisions in the
        layout of `bank.coefficients`.
    """
    class_count = predict.round_up_class_count(bank.class_count)
    arrays = pad_rows(prototypes, class_count), np.float32(logit_scale)
    if bank.pairs.is_complete:
        scorer = build_voting_scorer(bank.to_svm(gamma), bank.features, bank.row_counts)
        scorer = replace(scorer, function=_score_balanced)
    else:
        scorer = build_shortlist_scorer(bank, gamma)
    # Leaving out no row lets prediction use the program that calibration has compiled.
    no_drops = np.zeros(predict.round_up_class_count(bank.rivals.shape[1]), np.float32)
    no_row = np.array(-1, np.int32), np.zeros((), np.float32), no_drops
    return replace(scorer, arrays=(*scorer.arrays, *arrays), default_rows=no_row)


def _score_votes(
    svm: predict.TiledSvm, examples: ReferenceExamples, features: Array
) -> tuple[Array, Array]:
    queries = to_float_features(features)
    decisions = predict.compute_decisions(svm, svm.scale_points(queries))
    indices = jnp.arange(len(decisions))
    winners = predict.select_majority_classes(decisions, svm.class_count)
    worst = jnp.where((indices < svm.class_count)[:, None], decisions, 0).min(1).T
    logits = jnp.where(indices == winners[:, None], 0, jnp.minimum(_MARGIN_LOG_ODDS * worst, -1e-6))
    distances = examples.compute_squared_distances(queries)
    kernel = examples.compute_class_kernel(distances, winners, svm.gamma)
    return logits, compute_familiarity(kernel, jnp.asarray(examples.counts)[winners])


def _score_balanced(
    svm: predict.TiledSvm,
    examples: ReferenceExamples,
    prototypes: Array,
    logit_scale: Array,
    features: Array,
    left_out_rows: Array | None = None,
    left_out_cosines: Array | float = 0,
    decision_drops: Array | float = 0,
) -> tuple[Array, Array]:
    queries, class_count = to_float_features(features), len(prototypes)
    decisions = predict.compute_decisions(svm, svm.scale_points(queries))
    distances = examples.compute_squared_distances(queries)
    cosines = jnp.matmul(prototypes, queries.T, precision=HIGHEST_PRECISION)
    sizes = jnp.asarray(examples.counts)[:, None]
    if left_out_rows is not None:
        class_mask = jnp.arange(class_count)[:, None] == jnp.asarray(examples.labels)[left_out_rows]
        class_mask &= left_out_rows >= 0
        row_mask = jnp.arange(len(distances))[:, None] == left_out_rows
        distances = jnp.where(row_mask, jnp.inf, distances)
        cosines, sizes = jnp.where(class_mask, left_out_cosines, cosines), sizes - class_mask
        drops = jnp.transpose(decision_drops)
        decisions += drops[:, None] * class_mask - class_mask[:, None] * drops
    nearest = jax.ops.segment_min(distances, examples.labels, class_count, indices_are_sorted=True)
    nearest_cosines = 1 - jnp.minimum(nearest, _MAX_SQUARED_DISTANCE) / 2
    logits = compute_balanced_logits(decisions, cosines, nearest_cosines, sizes)
    winners = logits.argmax(1)
    kernel = examples.compute_class_kernel(distances, winners, svm.gamma)
    winner_sizes = jnp.where(jnp.arange(class_count)[:, None] == winners, sizes, 0).sum(0)
    return logit_scale * logits, compute_familiarity(kernel, winner_sizes)
