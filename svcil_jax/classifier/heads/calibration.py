"""Temperature scaling from the stored features alone, fitted to leave-one-out scores.

No SVM is solved again: leaving out a support vector lowers its decision by its coefficient times
its squared distance to the span of the others (Vapnik and Chapelle, 2000).
"""

from bisect import bisect_right

import numpy as np

from svcil_jax.classifier.features import dequantize_features
from svcil_jax.classifier.heads.prototypes import WhitenedPrototypes
from svcil_jax.classifier.heads.svm_scoring import build_balanced_scorer
from svcil_jax.classifier.memory.feature_bank import FeatureBank
from svcil_jax.svm.predict import round_up_class_count

_MAX_PROBE_COUNT = 768
# The span is that of the nearest rows of the class. The factor allows for the rival's vectors.
_NEIGHBOR_COUNT, _SPAN_FACTOR = 32, 0.8
# log(scale) has a normal prior around 0, for when probes are few or never misclassified.
_PRIOR_DEVIATION = 0.25
# A merged row is a large part of its class, and so scores worse when left out than a new example.
# The correction's form and size were fitted on images held out of CIFAR-100's training set.
_MERGE_CORRECTION = 2
_RANK_BIN_COUNT = 256  # in which a probe's sorted logits are pooled. The top ranks stay apart.
_MAX_LOG_SCALE, _GRID_SIZE = 5, 2**24  # of the search for log(scale)


def fit_logit_scale(bank: FeatureBank, prototypes: WhitenedPrototypes, gamma: float) -> float:
    """Return the factor that calibrates the balanced scorer's logits for `bank`."""
    rows = _select_probes(bank)
    if not len(rows) or bank.class_count < 2:
        return 1.0
    labels = bank.labels[rows]
    row_counts = bank.row_counts[labels]
    sample_counts = np.bincount(bank.labels, bank.sample_counts)[labels]
    merging = float(np.mean((1 - row_counts / sample_counts) ** 2 / np.sqrt(row_counts)))
    logits, _ = estimate_leave_one_out(bank, prototypes, rows, gamma)
    return _maximize_posterior(logits, labels) * (1 + _MERGE_CORRECTION * merging)


def estimate_leave_one_out(
    bank: FeatureBank, prototypes: WhitenedPrototypes, rows: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the prediction for each of `rows` by a model of `bank` that lacked that row.

    Args:
        bank: The features and their SVMs.
        prototypes: Those of `bank`.
        rows: Row indices. Memory grows with their number times that of the classes.
        gamma: The kernel's parameter.

    Returns:
        Uncalibrated logits of shape (rows, classes), and the familiarity of each row. A class has
        the logit −∞ for its only row.
    """
    points, labels = dequantize_features(bank.features[rows]), bank.labels[rows]
    cosines = prototypes.compute_left_out_cosines(points, labels)
    spans = np.array([_compute_squared_span(bank, row, gamma) for row in rows], np.float32)
    column_count = bank.rivals.shape[1]
    drops = np.zeros((len(rows), round_up_class_count(column_count)), np.float32)
    drops[:, :column_count] = abs(bank.coefficients[rows]) * _SPAN_FACTOR * spans[:, None]
    score = build_balanced_scorer(bank, gamma, prototypes.directions, 1)
    logits, familiarity = score(bank.features[rows], rows.astype(np.int32), cosines, drops)
    return logits[:, : bank.class_count], familiarity


def _select_probes(bank: FeatureBank) -> np.ndarray:
    """Select equally many rows of each class, by hash and not by the order of learning."""
    order = np.lexsort((bank.hashes, np.arange(len(bank.labels)) - bank.start_rows[bank.labels]))
    return order[bank.row_counts[bank.labels[order]] > 2][:_MAX_PROBE_COUNT]


def _compute_squared_span(bank: FeatureBank, row: int, gamma: float) -> float:
    """Return the squared distance, in kernel space, to the affine hull of the row's neighbors."""
    if not bank.coefficients[row].any() or bank.row_counts[bank.labels[row]] == 1:
        return 0
    group = bank.points[bank.get_class_rows(bank.labels[row])]
    nearest = np.argsort(-(group @ bank.points[row]), kind="stable")[: _NEIGHBOR_COUNT + 1]
    points = group[nearest].astype(np.float64)
    kernel = np.exp(2 * gamma * (points @ points.T - 1))
    gram = 1 - kernel[0, 1:, None] - kernel[0, 1:] + kernel[1:, 1:] + 1e-4 * np.eye(len(points) - 1)
    return 1 / np.linalg.solve(gram, np.ones(len(gram))).sum()


def _pool_by_rank(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's mean logit in geometrically growing bins of rank, and the bins' sizes."""
    ends = np.unique(np.geomspace(1, logits.shape[1], _RANK_BIN_COUNT).round().astype(int))
    sizes = np.diff(ends, prepend=0)
    descending = np.sort(logits, axis=1)[:, ::-1]
    return np.add.reduceat(descending, ends - sizes, axis=1, dtype=np.float64) / sizes, sizes


def _maximize_posterior(logits: np.ndarray, labels: np.ndarray) -> float:
    logits = logits - logits.max(1, keepdims=True)
    true_logit_sum = logits[np.arange(len(labels)), labels].sum(dtype=np.float64)
    logits, class_counts = _pool_by_rank(logits)

    def get_log_scale(index: int) -> float:
        return _MAX_LOG_SCALE * (2 * index / _GRID_SIZE - 1)

    def compute_slope(index: int) -> float:
        log_scale = get_log_scale(index)
        odds = class_counts * np.exp(np.exp(log_scale) * logits)
        expected_logit_sum = ((odds * logits).sum(1) / odds.sum(1)).sum()
        likelihood_slope = np.exp(log_scale) * (expected_logit_sum - true_logit_sum)
        return likelihood_slope + log_scale / _PRIOR_DEVIATION**2

    index = bisect_right(range(_GRID_SIZE), 0.0, lo=1, key=compute_slope) - 1
    return float(np.exp(get_log_scale(index)))
