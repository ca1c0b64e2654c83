"""The balanced scorer for many classes, which evaluates the SVMs of a shortlist only.

The prototypes select a query's candidate classes. They also decide between two candidates that are
not neighbors, and give the logits of all other classes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from svcil_jax.classifier.heads.base import to_float_features
from svcil_jax.classifier.heads.familiarity import NEAREST_EXAMPLE_COUNT, compute_familiarity
from svcil_jax.classifier.heads.imbalance_correction import (
    compute_balanced_logits,
    compute_fallback_gain,
    compute_log_odds_scale,
    compute_prototype_scores,
)
from svcil_jax.classifier.memory.feature_bank import FeatureBank
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.runtime.devices import is_cpu_backend, pad_rows, round_up_to_bucket
from svcil_jax.svm.kernel import HIGHEST_PRECISION, scale_directions
from svcil_jax.svm.predict import round_up_class_count

CANDIDATE_COUNT = 16
_MIN_LOGIT_GAP = 1e-3  # between the first candidate and a class outside the shortlist


class PaddedBank(NamedTuple):
    """The arrays of a FeatureBank, with padded rows and classes.

    Attributes:
        scales: The factor that gives each row of `features` unit length, or 0 for a row of zeros.
        weights: The magnitudes of the coefficients.
        slots: 0, 1, …, at least up to the number of rows of any shortlist.
    """

    features: Array
    scales: Array
    weights: Array
    start_rows: Array
    row_counts: Array
    rivals: Array
    intercepts: Array
    slots: Array
    gamma: Array

    def find_rows(self, candidates: Array) -> tuple[Array, Array]:
        """Concatenate the rows of each query's `candidates`.

        Returns:
            Row indices of shape (queries, slots), and the mask of each candidate's slots, of shape
            (queries, candidates, slots).
        """
        counts = self.row_counts[candidates][..., None]
        offsets = self.slots - (jnp.cumsum(counts, axis=1) - counts)
        slot_mask = (offsets >= 0) & (offsets < counts)
        rows = jnp.where(slot_mask, self.start_rows[candidates][..., None] + offsets, 0)
        return rows.sum(1), slot_mask

    def compute_cosines(self, queries: Array, rows: Array) -> Array:
        """Return 1 − ‖query − row‖² / 2 for each query's `rows`: the cosine, unless one is 0."""
        scales = self.scales[rows]
        products = (self.features[rows] * queries[:, None]).sum(2) * scales
        return products + 1 - (jnp.square(queries).sum(1)[:, None] + jnp.sign(scales)) / 2

    def compute_decisions(self, candidates: Array, sums: Array) -> tuple[Array, Array]:
        """Combine each candidate's kernel `sums`, of shape (queries, candidates, columns).

        Returns:
            Decisions of shape (candidates, candidates, queries), and the mask of those with an SVM.
        """
        column_mask = self.rivals[candidates][:, :, None] == candidates[:, None, :, None]
        terms = jnp.where(column_mask, (sums + self.intercepts[candidates])[:, :, None], 0)
        terms, listed_mask = terms.sum(3).transpose(1, 2, 0), column_mask.any(3).transpose(1, 2, 0)
        return terms - terms.swapaxes(0, 1), listed_mask & listed_mask.swapaxes(0, 1)


def build_shortlist_scorer(bank: FeatureBank, gamma: float) -> BatchedFunction:
    """Return the scorer of `bank`, to which `build_balanced_scorer` appends its arrays."""
    row_count = round_up_to_bucket(len(bank.features), 8)
    class_count = round_up_class_count(bank.class_count)
    candidate_count = min(CANDIDATE_COUNT, bank.class_count)
    slot_count = int(np.sort(bank.row_counts)[-candidate_count:].sum())
    slot_count = round_up_to_bucket(max(slot_count, NEAREST_EXAMPLE_COUNT), 2)
    scales = scale_directions(bank.features, gamma=0.5).scales  # √(2γ) = 1
    by_row = bank.features, scales, abs(bank.coefficients)
    by_class = bank.start_rows.astype(np.int32), bank.row_counts, bank.rivals, bank.intercepts
    arrays = [pad_rows(array, row_count) for array in by_row]
    arrays += [pad_rows(array, class_count) for array in by_class]
    padded = PaddedBank._make([*arrays, np.arange(slot_count, dtype=np.int32), np.float32(gamma)])
    # A single query pays for a whole batch.
    max_elements, max_batch_size = (2**22, 16) if is_cpu_backend() else (2**28, 256)
    query_elements = slot_count * bank.features.shape[1] + class_count
    batch_size = min(round_up_to_bucket(max_elements // query_elements + 1), max_batch_size)
    return BatchedFunction(_score_shortlist, (candidate_count,), (padded,), batch_size)


def _score_shortlist(
    candidate_count: int,
    bank: PaddedBank,
    prototypes: Array,
    logit_scale: Array,
    features: Array,
    left_out_rows: Array | None = None,
    left_out_cosines: Array | float = 0,
    decision_drops: Array | float = 0,
) -> tuple[Array, Array]:
    queries = to_float_features(features)
    left_out = jnp.reshape(-1 if left_out_rows is None else left_out_rows, (-1, 1))

    left_out_mask = (bank.start_rows <= left_out) & (left_out < bank.start_rows + bank.row_counts)
    # Transposing the product directly would make a CPU repack the prototypes in each call.
    class_cosines = jnp.matmul(prototypes, queries.T, precision=HIGHEST_PRECISION)
    class_cosines = jnp.where(left_out_mask.T, left_out_cosines, class_cosines).T
    # Outside the shortlist a left-out row still counts, so that all queries share these sizes.
    class_sizes = jnp.maximum(bank.row_counts, 1).astype(jnp.float32)
    scores = compute_prototype_scores(class_cosines, class_sizes)
    scores = jnp.where(bank.row_counts > left_out_mask, scores, -jnp.inf)
    top_scores, candidates = jax.lax.top_k(scores, candidate_count)

    rows, slot_mask = bank.find_rows(candidates)
    cosines = bank.compute_cosines(queries, rows)
    kernel = jnp.exp(2 * bank.gamma * jnp.minimum(cosines - 1, 0))
    class_kernels = jnp.where(slot_mask, kernel[:, None], 0)
    sums = jnp.matmul(class_kernels, bank.weights[rows], precision=HIGHEST_PRECISION)
    if left_out_rows is not None:
        own_mask = jnp.take_along_axis(left_out_mask, candidates, 1)
        sums -= own_mask[..., None] * jnp.asarray(decision_drops)[:, None, : sums.shape[2]]
        slot_mask &= (rows != left_out)[:, None]
    decisions, solved_mask = bank.compute_decisions(candidates, sums)
    sizes = jnp.where(slot_mask, 1, 0).sum(2)
    prototype_cosines = jnp.take_along_axis(class_cosines, candidates, 1)
    nearest_cosines = jnp.where(slot_mask, cosines[:, None], -1).max(2)
    top_logits = compute_balanced_logits(
        decisions, prototype_cosines.T, nearest_cosines.T, sizes.T, solved_mask
    )

    winner_mask = top_logits.argmax(1)[:, None] == jnp.arange(candidate_count)
    kernel = jnp.where(slot_mask & winner_mask[..., None], class_kernels, 0).max(1)
    familiarity = compute_familiarity(kernel, jnp.where(winner_mask, sizes, 0).sum(1))

    size_pairs = class_sizes, class_sizes[candidates[:, :1]]
    scale = compute_fallback_gain(*size_pairs) * compute_log_odds_scale(*size_pairs)
    logits = top_logits[:, :1] + jnp.minimum(scale * (scores - top_scores[:, :1]), -_MIN_LOGIT_GAP)
    # A scatter over a batch of unknown size does not convert to ONNX.
    indices = jnp.arange(len(class_sizes))
    for rank in range(candidate_count):
        logits = jnp.where(indices == candidates[:, rank, None], top_logits[:, rank, None], logits)
    return logit_scale * logits, familiarity
