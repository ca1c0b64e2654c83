"""Metrics of a classifier's predictions on labelled images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from svcil_jax.classifier.assessment import TopPredictions, predict_top_classes
from svcil_jax.classifier.learner import ClassifierLearner
from svcil_jax.errors import InputError, format_list
from svcil_jax.model.ingestion import index_labels
from svcil_jax.model.labels import Label, LabelInputs, find_label_indices, normalize_label
from svcil_jax.model.sources import ImageInputs, SourceList
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.training.stage_cache import StageCache

UNKNOWN_CLASS = -1  # the index of a true label that the model lacks


def evaluate_sources(
    learner: ClassifierLearner,
    listed: SourceList,
    threshold: float,
    cache: StageCache,
    skip_unreadable: bool,
) -> dict[str, Any]:
    """Return the result of `Classifier.evaluate`."""
    state = learner.state
    indices, unknown_classes = _match_labels(listed.labels, state.classes)
    # Without a threshold, no metric depends on the images of unknown classes.
    rows = np.flatnonzero((indices != UNKNOWN_CLASS) | (threshold > 0))
    inputs = learner.encode(listed.select_rows(rows), cache, skip_unreadable=skip_unreadable)
    rows = rows[inputs.indices]
    if (indices[rows] == UNKNOWN_CLASS).all():
        raise InputError("\n  ".join(["None of the images can be read:", *inputs.unreadable]))
    top = predict_top_classes(learner, inputs.examples)
    names = [path or row for path, row in zip(listed.get_paths(rows), rows.tolist(), strict=True)]
    hashes = inputs.hashes[indices[rows] != UNKNOWN_CLASS]
    return {
        **compute_metrics(top, indices[rows], names, state.classes, threshold),
        "learned_images": int((state.learned.find_rows(hashes) >= 0).sum()),
        "unknown_images": int((indices == UNKNOWN_CLASS).sum()),
        "unknown_classes": unknown_classes,
        "unreadable": inputs.unreadable,
    }


def score_held_out_sources(
    learner: ClassifierLearner, listed: SourceList, cache: StageCache
) -> np.ndarray:
    """Return the familiarity of each source in `listed` that the model has not learned."""
    inputs = learner.encode(listed, cache)
    learned_mask = learner.state.learned.find_rows(inputs.hashes) >= 0
    if learned_count := learned_mask.sum():
        cache.monitor.notice(f"Excluded {learned_count:,} images that the model has learned.")
    return predict_top_classes(learner, inputs.examples).familiarity[~learned_mask]


def list_known_sources(
    learner: ClassifierLearner, images: ImageInputs, labels: LabelInputs, monitor: Monitor
) -> tuple[SourceList, np.ndarray]:
    """Return the images of known classes and their class indices, or raise InputError if none."""
    listed = learner.reader.list_labelled_sources(images, labels, [], monitor)
    indices, _ = _match_labels(listed.labels, learner.state.classes)
    rows = np.flatnonzero(indices != UNKNOWN_CLASS)
    return listed.select_rows(rows), indices[rows]


def _match_labels(labels: list[Label], classes: list[Label]) -> tuple[np.ndarray, list[str]]:
    """Return the index in `classes` of each of `labels`, and the distinct unknown labels.

    Raises:
        InputError: If every label is unknown.
    """
    distinct_labels, groups = index_labels(labels, [])
    names = np.array([*map(normalize_label, distinct_labels)], object)
    known_names = {*map(normalize_label, classes)}
    known_mask = np.array([name in known_names for name in names])
    if not known_mask.any():
        raise InputError(
            "None of the images belongs to a class of the model. Their classes are "
            f"{format_list(sorted(names))}, and the model's are {format_list(classes)}."
        )
    indices = np.full(len(names), UNKNOWN_CLASS, np.int32)
    indices[known_mask] = find_label_indices(names[known_mask], classes)
    return indices[groups], sorted(set(names[~known_mask]))


def compute_metrics(
    top: TopPredictions,
    expected: np.ndarray,
    names: Sequence[Path | int],
    classes: Sequence[Label],
    threshold: float,
) -> dict[str, Any]:
    """Compute the metrics that docs/commands.md defines. Rates are percentages.

    Args:
        top: The prediction for each image.
        expected: Its true class index, or UNKNOWN_CLASS. At least one is known.
        names: Its path or, without one, its index among the inputs.
        classes: The model's labels.
        threshold: The familiarity below which an image is rejected.

    Returns:
        A JSON object. A rejected image of a known class counts as an error.
    """
    class_count, labels = len(classes), [*classes, None]
    known_mask, rejected_mask = expected != UNKNOWN_CLASS, top.familiarity < threshold
    answers = np.where(rejected_mask, class_count, top.indices)
    pairs = np.stack([expected, answers], 1)[known_mask]
    true_counts, answer_counts = (np.bincount(c, minlength=class_count) for c in pairs.T)
    correct_counts = np.bincount(pairs[pairs[:, 0] == pairs[:, 1], 0], minlength=class_count)

    def compute_class_rates(totals: np.ndarray) -> dict[Label, float]:
        indices = np.flatnonzero(totals[:class_count])
        return {
            classes[index]: 100 * float(correct_counts[index] / totals[index]) for index in indices
        }

    def compute_rejection_rate(mask: np.ndarray) -> float | None:
        return 100 * float(rejected_mask[mask].mean()) if threshold and mask.any() else None

    recalls, (cells, counts) = (
        compute_class_rates(true_counts),
        np.unique(pairs, axis=0, return_counts=True),
    )
    error_rows = np.flatnonzero(known_mask & (answers != expected))
    order = np.lexsort((-top.probabilities[error_rows], rejected_mask[error_rows]))
    return {
        "accuracy": float(np.mean([*recalls.values()])),
        "per_class": recalls,
        "precision": compute_class_rates(answer_counts),
        "images": len(pairs),
        "threshold": threshold,
        "known_rejection_rate": compute_rejection_rate(known_mask),
        "unknown_rejection_rate": compute_rejection_rate(~known_mask),
        "confusion": [
            {"label": labels[true_index], "predicted_label": labels[answer], "count": count}
            for (true_index, answer), count in zip(cells.tolist(), counts.tolist(), strict=True)
        ],
        "errors": [
            {
                **(
                    {"path": str(name)} if isinstance(name := names[row], Path) else {"index": name}
                ),
                "label": labels[expected[row]],
                "predicted_label": labels[answers[row]],
                "probability": round(float(top.probabilities[row]), 6),
                "familiarity": round(float(top.familiarity[row]), 6),
            }
            for row in error_rows[order].tolist()
        ],
    }
