"""The base class of methods that continue their base task with few-shot episodes."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from flax import struct
from jax import Array

from svcil_jax.classifier.methods.settled import Settled
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.trainers.network import build_base_phases
from svcil_jax.classifier.training import Phase, Phases, View
from svcil_jax.losses.classification import l2_normalize_smooth
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.optimizers import Sgd
from svcil_jax.training.samplers import Batch, RandomSampler, RowSelection
from svcil_jax.training.step import Metrics

MOMENTUM = 0.9  # of the authors' SGD, which their learning rates assume


def scale_to_unit_rms[T: (np.ndarray, Array)](features: T) -> T:
    """Scale unit-length `features` to a root mean square of 1, the usual scale of an activation."""
    return features * features.shape[-1] ** 0.5


@struct.dataclass
class EpisodeLayout:
    """The rows of an episode: class by class, each with its support images before its queries."""

    way_count: int = struct.field(pytree_node=False)
    shot_count: int = struct.field(pytree_node=False)
    query_count: int = struct.field(pytree_node=False)

    @property
    def row_count(self) -> int:
        return self.way_count * (self.shot_count + self.query_count)

    def split_features(self, view: View) -> tuple[Array, Array, np.ndarray]:
        """Return each class's mean support feature, the queries' features, and their targets."""
        features = scale_to_unit_rms(l2_normalize_smooth(view.outputs.features[: self.row_count]))
        groups = features.reshape(self.way_count, -1, features.shape[1])
        queries = groups[:, self.shot_count :].reshape(-1, features.shape[1])
        targets = np.arange(self.way_count).repeat(self.query_count)
        return groups[:, : self.shot_count].mean(1), queries, targets


class EpisodeLoss(Protocol):
    """A loss on batches that have its `layout`."""

    @property
    def layout(self) -> EpisodeLayout: ...

    def __call__(self, view: View) -> Metrics: ...


class EpisodeSampler(RandomSampler):
    """Samples episodes. An image repeats in one only if its class has too few."""

    images: np.ndarray
    labels: np.ndarray
    class_rows: list[np.ndarray]
    layout: EpisodeLayout

    @classmethod
    def create(cls, layout: EpisodeLayout, columns: Batch, batch_size: int, seed: int) -> Self:
        """Build the sampler of a phase. `layout` replaces `batch_size`."""
        labels = columns["label"]
        class_rows = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        return cls(seed, columns["image"], labels, class_rows, layout)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.labels) / self.layout.row_count)

    def draw_batch(self, rng: np.random.Generator) -> Batch:
        rows = self.draw_rows(rng, self.layout.way_count)
        return {"image": RowSelection(self.images, rows), "label": self.labels[rows]}

    def draw_rows(self, rng: np.random.Generator, way_count: int) -> np.ndarray:
        """Return the rows of `way_count` distinct classes, in the order of `layout`."""
        size = self.layout.shot_count + self.layout.query_count
        groups = (self.class_rows[i] for i in rng.permutation(len(self.class_rows))[:way_count])
        return np.concatenate([np.resize(rng.permutation(rows), size) for rows in groups])


class Episodic(Settled):
    """Trains the common base task and then episodes. Later tasks only add to the class means."""

    supports_frozen_backbone = False
    sampler_class: ClassVar[type[EpisodeSampler]] = EpisodeSampler

    def first_phases(self, task: Task) -> Phases:
        for phase in build_base_phases(self.config, task):  # noqa: UP028 (a list has no `send`)
            yield phase
        # It is built afterward, because an earlier draw from `task.rng` would change the seed of
        # the common phase, which a sweep could then not share.
        return (yield self.build_episode_phase(task))

    @abstractmethod
    def build_episode_phase(self, task: Task) -> Phase:
        """Return the phase that follows the common training of the base task."""

    def sums(self, features: np.ndarray) -> ArrayTree:
        return super().sums(features) | {"counts": len(features)}

    def predictor(self, tree: ArrayTree) -> list[BatchedFunction]:
        # The scorer's parameters are stored with the network's.
        return super().predictor(tree | {"kept": tree["kept"] | tree["weights"]["params"]})

    @staticmethod
    def compute_means(kept: ArrayTree) -> np.ndarray:
        """Return each class's mean feature, on the scale of `scale_to_unit_rms`."""
        return scale_to_unit_rms(kept["sums"] / kept["counts"][:, None])

    def _build_phase(self, task: Task, loss: EpisodeLoss, length: float, **fields: Any) -> Phase:
        """Return episodes of `length` × `train.epochs` passes. `fields` are those of Phase."""
        train, layout = self.config.train, loss.layout
        return Phase(
            task.examples,
            task.labels,
            loss,
            class_indexed=(),
            optimizer=partial(Sgd, momentum=MOMENTUM, weight_decay=train.weight_decay),
            sampler=partial(self.sampler_class.create, layout),
            step_count=math.ceil(length * train.epochs * len(task.labels) / layout.row_count),
            # These would change the class of an image within its episode.
            augment=replace(self.config.augment, cutmix=0, rotate=0, permute=0),
            **fields,
        )
