"""The trainer interface, and the trainer of a frozen backbone."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.features import dequantize_features
from svcil_jax.classifier.task import Task
from svcil_jax.config.resolution import IgnoredKeys, collect_ignored_keys
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.config import TrainConfig
from svcil_jax.training.stage_cache import StageCache

# The keys of a backbone that trains from scratch.
FROM_SCRATCH_KEYS = ["forget", "backbone.width", "backbone.mean", "backbone.std"]
FROM_SCRATCH_KEYS += [f"backbone.{kind}_attention" for kind in ("channel", "spatial", "class")]
FROM_SCRATCH_KEYS += ["backbone.mirror", "backbone.stem"]


def get_ignored_schedule_keys(config: TrainConfig) -> IgnoredKeys:
    """Return the keys of `train` that its decay and its optimizer disable."""
    decay_rule = config.decay != "steps", "train.decay", ["train.milestones"]
    momentum_rule = config.optimizer != "sgd", "train.optimizer", ["train.momentum"]
    return collect_ignored_keys([decay_rule, momentum_rule])


@dataclass(frozen=True)
class BackboneTrainer(ABC):
    """Produces the weights after each task, and the features that they give."""

    config: ClassifierConfig

    is_trainable: ClassVar[bool]

    @abstractmethod
    def get_ignored_keys(self) -> IgnoredKeys:
        """Return the config keys that have no effect with this trainer."""

    @abstractmethod
    def check_example_shape(self, shape: tuple[int, ...]) -> None:
        """Raise InputError if examples of `shape` do not fit the config."""

    @abstractmethod
    def build_network(self, example_shape: tuple[int, ...]) -> ArrayTree:
        """Return the weights before the first task."""

    @abstractmethod
    def train(self, task: Task, cache: StageCache) -> ArrayTree:
        """Return the weights after learning `task`."""

    @abstractmethod
    def unlearn(self, task: Task, retained_class_mask: np.ndarray, cache: StageCache) -> ArrayTree:
        """Return the weights after forgetting the classes outside `retained_class_mask`."""

    @abstractmethod
    def build_feature_chain(self, weights: ArrayTree) -> list[BatchedFunction]:
        """Return the functions from examples to the features that a scorer takes."""

    @abstractmethod
    def extract_features(self, weights: ArrayTree, examples: np.ndarray) -> np.ndarray:
        """Return the float32 unit-length features of `examples`."""


class FrozenTrainer(BackboneTrainer):
    """A pretrained backbone. The examples are already its features.

    The weights are empty, or an adapter that trained before the first task's features.
    """

    is_trainable = False

    def get_ignored_keys(self) -> IgnoredKeys:
        if not self.config.backbone.has_adapter:
            return dict.fromkeys(["augment", "train", *FROM_SCRATCH_KEYS], "backbone.name")
        ignored = dict.fromkeys(FROM_SCRATCH_KEYS, "backbone.name")
        ignored |= dict.fromkeys(["train.later_epochs", "train.later_learning_rate"], "method")
        return ignored | get_ignored_schedule_keys(self.config.train)

    def check_example_shape(self, shape: tuple[int, ...]) -> None:
        pass

    def build_network(self, example_shape: tuple[int, ...]) -> ArrayTree:
        return {}

    def train(self, task: Task, cache: StageCache) -> ArrayTree:
        return task.old

    def unlearn(self, task: Task, retained_class_mask: np.ndarray, cache: StageCache) -> ArrayTree:
        return task.old

    def build_feature_chain(self, weights: ArrayTree) -> list[BatchedFunction]:
        return []

    def extract_features(self, weights: ArrayTree, examples: np.ndarray) -> np.ndarray:
        return dequantize_features(examples)
