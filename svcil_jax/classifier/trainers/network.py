"""Trainers of a network from scratch."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn
import numpy as np

from svcil_jax.classifier import inference, network
from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.initialization import adapt_to_module
from svcil_jax.classifier.objectives import CrossEntropy
from svcil_jax.classifier.phase_runner import train_phase
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.trainers.base import BackboneTrainer, get_ignored_schedule_keys
from svcil_jax.classifier.trainers.unlearning import unlearn_classes
from svcil_jax.classifier.training import Phase, Phases
from svcil_jax.config.resolution import IgnoredKeys
from svcil_jax.data.augmentation.batch import check_augmentable
from svcil_jax.errors import InputError
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.stage_cache import StageCache


def build_base_phases(config: ClassifierConfig, task: Task) -> list[Phase]:
    """Return the default training of a first task. Methods that use it share it in a sweep."""
    loss = CrossEntropy.over(task.labels, task.classes, config.loss.balance)
    return [Phase(task.examples, task.labels, loss)]


@dataclass(frozen=True)
class NetworkTrainer(BackboneTrainer):
    """Trains the phases of each task in order.

    Attributes:
        build_first_phases: Returns the phases of the first task.
        build_later_phases: Returns those of a later task. With None, the network stays fixed.
        module: Replaces the default network, in training and in inference.
    """

    build_first_phases: Callable[[Task], Phases]
    build_later_phases: Callable[[Task], Phases] | None
    module: nn.Module | None = None

    is_trainable = True

    def get_ignored_keys(self) -> IgnoredKeys:
        ignored = dict.fromkeys(["backbone.revision", "backbone.precision"], "backbone.name")
        ignored |= get_ignored_schedule_keys(self.config.train)
        if self.build_later_phases is None:
            ignored |= dict.fromkeys(["train.later_epochs", "train.later_learning_rate"], "method")
        return ignored

    def check_example_shape(self, shape: tuple[int, ...]) -> None:
        check_augmentable(shape, self.config.augment)
        for name, values in ("mean", self.config.backbone.mean), ("std", self.config.backbone.std):
            if len(values) not in (1, shape[-1]):
                raise InputError(
                    f"backbone.{name} has {len(values)} values, for images of {shape[-1]} "
                    "channels. Give one value, or one for each channel."
                )

    def build_network(self, example_shape: tuple[int, ...]) -> ArrayTree:
        seed = self.config.seed
        weights = network.initialize_network(self.config.backbone, example_shape[-1], seed)
        if self.module is None:
            return weights
        return adapt_to_module(weights, self.module, example_shape, seed)

    def expand_network(self, task: Task) -> ArrayTree:
        """Return the weights before `task`, with rows for its new classes."""
        return network.add_class_rows(task.old, task.classes, task.rng)

    def train(self, task: Task, cache: StageCache) -> ArrayTree:
        old_class_count = network.get_class_count(task.old)
        build_phases = self.build_later_phases if old_class_count else self.build_first_phases
        if build_phases is None:
            return task.old
        weights = self.expand_network(task)
        phases = build_phases(task)
        generator: Generator[Phase, Any, Any] = (
            phases if isinstance(phases, Generator) else (phase for phase in phases)
        )
        trained: ArrayTree | None = None
        while True:
            try:
                phase = generator.send(trained)
            except StopIteration as stop:
                weights = stop.value or weights
                break
            phase = replace(phase, network=phase.network or self.module)
            seed = int(task.rng.integers(2**31))
            weights = trained = train_phase(
                phase, weights, old_class_count, self.config, seed, cache
            )
        self.extract_features(weights, task.examples[:1])  # It raises if the weights overflow.
        return weights

    def unlearn(self, task: Task, retained_class_mask: np.ndarray, cache: StageCache) -> ArrayTree:
        shape = task.exemplars.images.shape[1:] if task.exemplars else task.examples.shape[1:]
        initial = self.build_network(shape)
        return unlearn_classes(self.config, task, retained_class_mask, initial, cache)

    def build_feature_chain(self, weights: ArrayTree) -> list[BatchedFunction]:
        return [inference.build_feature_extractor(self.config.backbone, weights, True, self.module)]

    def extract_features(self, weights: ArrayTree, examples: np.ndarray) -> np.ndarray:
        (extract,) = self.build_feature_chain(weights)
        return inference.require_finite(extract(examples))
