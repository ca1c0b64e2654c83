"""Measurement of what a model retains of one class."""

import tempfile
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from svcil_jax.data.parallel_decode import ImageSources, select_sources
from svcil_jax.errors import InputError, find_closest_match
from svcil_jax.model.encoders import Encoder, encode_inputs
from svcil_jax.model.ingestion import Changes, TrainingData
from svcil_jax.model.labels import Label, normalize_label
from svcil_jax.model.learner import Learner
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.training.stage_cache import StageCache

RELEARNING_STEP_COUNT = 50
_SHOT_COUNTS = 2, 8, 32
_MIN_IMAGE_COUNT, _MAX_TARGET_COUNT, _MAX_OTHER_COUNT = 10, 500, 2000


@dataclass(frozen=True)
class AuditDataset:
    """Distinct examples of the audited class and of others, ordered by hash."""

    label: Label
    examples: np.ndarray
    hashes: np.ndarray
    target_mask: np.ndarray  # the examples of the audited class

    def exclude(self, indices: np.ndarray) -> Self:
        """Return this data set without the examples at `indices`."""
        columns = self.examples, self.hashes, self.target_mask
        return type(self)(self.label, *(np.delete(column, indices, 0) for column in columns))


class Auditor[Config, LearnerType: Learner](ABC):
    """The measurements that depend on the kind of model."""

    needs_other_classes: bool

    @abstractmethod
    def measure_traces(self, learner: LearnerType, data: AuditDataset) -> dict[str, float | None]:
        """Measure what remains of the class, whether or not the model knows it."""

    @abstractmethod
    def score_class(self, learner: LearnerType, data: AuditDataset) -> float | None:
        """Measure the model's performance on the class."""

    @abstractmethod
    def limit_training(self, config: Config) -> Config:
        """Return a config that trains for at most RELEARNING_STEP_COUNT steps."""


def audit_class[Config, LearnerType: Learner](
    learner: LearnerType,
    auditor: Auditor[Config, LearnerType],
    label: Label,
    sources: ImageSources,
    labels: list[Label],
    monitor: Monitor,
) -> dict[str, Any]:
    """Audit one class. If the model does not know it, copies of the model relearn it.

    Args:
        learner: The model, which does not change.
        auditor: The measurements for its kind.
        label: The audited class.
        sources: Images of that class and of others.
        labels: The label of each image.
        monitor: Receives the progress.

    Returns:
        The result of `Model.audit`.

    Raises:
        InputError: If there are too few distinct images, or one is unreadable.
    """
    state, relearning = learner.state, {}
    with tempfile.TemporaryDirectory() as directory:
        cache = StageCache(Path(directory), False, state.config.train, "relearning", monitor)
        encoder = learner.build_encoder(sources, cache)
        data = _sample_images(label, sources, labels, encoder, auditor.needs_other_classes, monitor)
        targets = np.flatnonzero(data.target_mask)
        subsets = [targets[:count] for count in _SHOT_COUNTS if 2 * count <= len(targets)]
        for indices in [] if label in state.classes else subsets:
            training_data = TrainingData(
                examples=data.examples[indices],
                labels=[label] * len(indices),
                hashes=data.hashes[indices],
                repeated_mask=np.zeros(len(indices), bool),
                learned=state.learned,
                changes=Changes(added={label: len(indices)}),
            )
            limited_state = replace(state, config=auditor.limit_training(state.config))
            update = replace(learner, state=limited_state).learn(training_data, cache)
            relearned, held_out = replace(learner, state=update.state), data.exclude(subsets[-1])
            relearning[str(len(indices))] = auditor.score_class(relearned, held_out)
    return {
        "class": label,
        "known": label in state.classes,
        "images": len(data.hashes),
        "learned_images": int((state.learned.find_rows(data.hashes) >= 0).sum()),
        **auditor.measure_traces(learner, data),
        "relearning": relearning,
    }


def _sample_images(
    label: Label,
    sources: ImageSources,
    labels: list[Label],
    encoder: Encoder,
    with_other_classes: bool,
    monitor: Monitor,
) -> AuditDataset:
    spellings = {other for other in set(labels) if normalize_label(other) == normalize_label(label)}
    target_mask = np.fromiter(map(spellings.__contains__, labels), bool, len(labels))
    if not target_mask.any():
        suggestion = find_closest_match(str(label), map(str, dict.fromkeys(labels)))
        raise InputError(f"There is no image of {label!r} to audit. Did you mean {suggestion!r}?")
    order = np.random.default_rng(0).permutation(len(labels))
    targets = order[target_mask[order]][:_MAX_TARGET_COUNT]
    others = order[~target_mask[order]][: _MAX_OTHER_COUNT if with_other_classes else 0]
    indices = np.concatenate([targets, others])
    inputs = encode_inputs(select_sources(sources, indices), encoder, monitor)
    # A copy on both sides of a cross-validation split would inflate the result.
    hashes, first_rows = np.unique(inputs.hashes, return_index=True)
    target_mask = target_mask[indices[first_rows]]
    counts = {repr(label): target_mask.sum()}
    if with_other_classes:
        counts["other classes"] = (~target_mask).sum()
    for name, count in counts.items():
        if count < _MIN_IMAGE_COUNT:
            raise InputError(
                f"An audit needs {_MIN_IMAGE_COUNT} distinct images of {name}, not {count}."
            )
    return AuditDataset(label, np.asarray(inputs.examples[first_rows]), hashes, target_mask)
