"""Detection of mislabelled samples from leave-one-out scores of the stored features.

A class's score sums the cosine to its prototype, a soft maximum of the cosines to its samples, and
a ridge regression of its indicator. The SVM is not used: a mislabelled sample is a dominant support
vector, which also distorts the scores of the samples near it.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from svcil_jax.classifier.heads.prototypes import WhitenedPrototypes
from svcil_jax.classifier.learner import ClassifierLearner
from svcil_jax.classifier.memory.feature_bank import FeatureBank
from svcil_jax.model.encoders import disable_backbone, encode_inputs, format_unreadable
from svcil_jax.model.sources import ImageInputs
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.training.stage_cache import StageCache

_SOFT_MAXIMUM_SCALE = 20
_COSINE_WEIGHT, _RIDGE_WEIGHT = 7.5, 10  # in a logit
_RIDGE_PENALTY = 1
_MAX_CHUNK_ELEMENTS = 2**24


class LabelSuspects(NamedTuple):
    """Rows of a bank, the most suspicious first.

    Attributes:
        rows: Their indices.
        suggested_labels: The index of the class that scores highest without the row.
        scores: The log odds against the row's label.
    """

    rows: np.ndarray
    suggested_labels: np.ndarray
    scores: np.ndarray


def list_label_errors(
    learner: ClassifierLearner, images: ImageInputs, cache: StageCache
) -> list[dict[str, Any]]:
    """Return the result of `Classifier.find_label_errors`."""
    bank, state = learner.feature_bank, learner.state
    paths = None if images is None else _map_hashes_to_paths(learner, images, cache)
    if merged_count := bank.sample_counts[bank.sample_counts > 1].sum():
        cache.monitor.notice(f"Skipped {merged_count:,} samples that the memory cap has merged.")
    suspects = find_label_suspects(bank, cache.monitor)
    ids = state.learned.get_ids(bank.hashes[suspects.rows])
    return [
        {
            "id": sample_id,
            "label": state.classes[bank.labels[row]],
            "suggested_label": state.classes[suggested_label],
            "score": round(float(score), 4),
            **({} if paths is None else {"path": paths.get(int(bank.hashes[row]))}),
        }
        for sample_id, row, suggested_label, score in zip(ids, *suspects, strict=True)
    ]


def find_label_suspects(bank: FeatureBank, monitor: Monitor) -> LabelSuspects:
    """Return the rows of `bank` for which another class scores higher than their own.

    Merged rows are not scored, nor is the only row of a class.
    """
    rows = np.flatnonzero((bank.sample_counts == 1) & (bank.row_counts[bank.labels] > 1))
    scorer = LeaveOneOutScorer(bank)
    suggested_labels, scores = np.zeros(len(rows), int), np.zeros(len(rows))
    chunk_size = max(_MAX_CHUNK_ELEMENTS // len(bank.labels), 64)
    for start in range(0, len(rows), chunk_size):
        monitor.progress("samples", start, len(rows))
        chunk = slice(start, start + chunk_size)
        logits = scorer.compute_logits(rows[chunk])
        suggested_labels[chunk] = logits.argmax(1)
        own_cells = np.arange(len(logits)), bank.labels[rows[chunk]]
        own_logits, logits[own_cells] = logits[own_cells], -np.inf
        scores[chunk] = logsumexp(logits, 1) - own_logits
    monitor.progress("samples", len(rows), len(rows))
    suspects = np.flatnonzero(suggested_labels != bank.labels[rows])
    order = suspects[np.argsort(-scores[suspects], kind="stable")]
    return LabelSuspects(rows[order], suggested_labels[order], scores[order])


class LeaveOneOutScorer:
    """Scores rows of a bank against every class, each as if it had not been learned."""

    def __init__(self, bank: FeatureBank) -> None:
        self._bank, self._prototypes = bank, WhitenedPrototypes.fit(bank)
        # The regression's last input is a constant 1.
        class_sums = np.column_stack([self._prototypes.class_sums, bank.row_counts])
        gram = np.pad((bank.points.T @ bank.points).astype(np.float64), (0, 1))
        gram[-1] = gram[:, -1] = class_sums.sum(0)
        self._inverse_gram = np.linalg.inv(gram + _RIDGE_PENALTY * np.eye(len(gram)))
        self._ridge_weights = self._inverse_gram @ class_sums.T

    def compute_logits(self, rows: np.ndarray) -> np.ndarray:
        """Return logits of shape (rows, classes). No row may be the only one of its class."""
        own_mask = np.arange(self._bank.class_count) == self._bank.labels[rows, None]
        cosines = self._score_prototypes(rows, own_mask) + self._score_samples(rows, own_mask)
        return _COSINE_WEIGHT * cosines + _RIDGE_WEIGHT * self._score_ridge(rows, own_mask)

    def _score_prototypes(self, rows: np.ndarray, own_mask: np.ndarray) -> np.ndarray:
        points, prototypes = self._bank.points[rows], self._prototypes
        own_cosines = prototypes.compute_left_out_cosines(points, self._bank.labels[rows])
        return np.where(own_mask, own_cosines[:, None], points @ prototypes.directions.T)

    def _score_samples(self, rows: np.ndarray, own_mask: np.ndarray) -> np.ndarray:
        bank = self._bank
        kernel = (_SOFT_MAXIMUM_SCALE * bank.points[rows]) @ bank.points.T
        np.exp(kernel, out=kernel)
        kernel[np.arange(len(rows)), rows] = 0
        sums = np.add.reduceat(kernel, bank.start_rows, axis=1)
        return np.log(sums / (bank.row_counts - own_mask)) / _SOFT_MAXIMUM_SCALE

    def _score_ridge(self, rows: np.ndarray, own_mask: np.ndarray) -> np.ndarray:
        inputs = np.column_stack([self._bank.points[rows], np.ones(len(rows))])
        leverages = np.vecdot(inputs @ self._inverse_gram, inputs)[:, None]
        return (inputs @ self._ridge_weights - leverages * own_mask) / (1 - leverages)


def _map_hashes_to_paths(
    learner: ClassifierLearner, images: ImageInputs, cache: StageCache
) -> dict[int, str | None]:
    monitor = cache.monitor
    listed = learner.reader.list_sources(images, monitor)
    encoder = disable_backbone(learner.build_encoder(listed.sources, cache))
    inputs = encode_inputs(listed.sources, encoder, monitor, skip_unreadable=True)
    if inputs.unreadable:
        monitor.notice(format_unreadable(inputs.unreadable))
    paths = [str(path) if path else None for path in listed.get_paths(inputs.indices)]
    return dict(zip(inputs.hashes.tolist(), paths, strict=True))
