"""Predictions for encoded inputs, computed in chunks so that many classes fit in memory."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from svcil_jax.classifier.learner import ClassifierLearner
from svcil_jax.classifier.rejection import get_threshold
from svcil_jax.model.encoders import EncodedInputs
from svcil_jax.model.labels import Label
from svcil_jax.model.sources import SourceList
from svcil_jax.model.state import ModelState

_LOGITS_PER_CHUNK = 2**24


class Predictions(NamedTuple):
    """The result of `Classifier.assess`, with an entry for each readable image.

    Attributes:
        rows: The image's index among those given, with directories expanded.
        paths: Its path, if it has one.
        labels: The predicted label, or None if a calibrated model rejects the image.
        probabilities: One column for each of `classes`.
        familiarity: From 0 to 1. It is low for an image that is unlike every class.
        learned: Whether the model has learned from the image.
        unreadable: The name and cause of each other image.
        classes: The labels of the model's generation that made these predictions.
        neighbors: On request, the `id`, `label` and `similarity` of its nearest stored samples.
    """

    rows: np.ndarray
    paths: list[Path | None]
    labels: np.ndarray
    probabilities: np.ndarray
    familiarity: np.ndarray
    learned: np.ndarray
    unreadable: list[str]
    classes: list[Label]
    neighbors: list[list[dict[str, Any]]] | None = None


class TopPredictions(NamedTuple):
    """For each example: its most probable class, that class's probability, and its familiarity."""

    indices: np.ndarray
    probabilities: np.ndarray
    familiarity: np.ndarray


def assess_inputs(
    learner: ClassifierLearner, listed: SourceList, inputs: EncodedInputs
) -> Predictions:
    """Return the predictions of `learner` for `inputs`, which encode the sources of `listed`."""
    state = learner.state
    probabilities = np.empty((len(inputs.indices), len(state.classes)))
    top = predict_top_classes(learner, inputs.examples, probabilities)
    return Predictions(
        rows=inputs.indices,
        paths=listed.get_paths(inputs.indices),
        labels=select_labels(state, top),
        probabilities=probabilities,
        familiarity=top.familiarity,
        learned=state.learned.find_rows(inputs.hashes) >= 0,
        unreadable=inputs.unreadable,
        classes=list(state.classes),
    )


def predict_top_classes(
    learner: ClassifierLearner, examples: np.ndarray, out: np.ndarray | None = None
) -> TopPredictions:
    """Predict `examples`. If given, `out` receives the probabilities of all classes."""
    count, chunk_size = len(examples), max(_LOGITS_PER_CHUNK // len(learner.state.classes), 1)
    top = TopPredictions(np.empty(count, int), np.empty(count), np.empty(count, np.float32))
    for start in range(0, count, chunk_size):
        rows = slice(start, start + chunk_size)
        logits, top.familiarity[rows] = learner.predictor(examples[rows])
        odds = np.exp(logits - logits.max(1, keepdims=True).astype(np.float64))
        top.indices[rows], top.probabilities[rows] = logits.argmax(1), 1 / odds.sum(1)
        if out is not None:
            out[rows] = odds * top.probabilities[rows, None]
    return top


def select_labels(state: ModelState, top: TopPredictions) -> np.ndarray:
    """Return the labels of `top`. A calibrated model's are objects, with None for a rejection."""
    labels = state.class_array[top.indices]
    if threshold := get_threshold(state):
        return np.where(top.familiarity < threshold, None, labels)
    return labels
