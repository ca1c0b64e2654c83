"""The base class of methods whose backbone trains in every task."""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

import flax.linen as nn
import numpy as np

from svcil_jax.classifier import inference, network
from svcil_jax.classifier.adapter_network import AdapterNetwork
from svcil_jax.classifier.heads.base import Head
from svcil_jax.classifier.heads.network import LinearHead, NetworkHead
from svcil_jax.classifier.methods.base import CODEC_KEYS, Method
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.trainers.adapter import AdapterTrainer
from svcil_jax.classifier.trainers.network import NetworkTrainer
from svcil_jax.classifier.training import Phases, Teacher
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree

EXEMPLAR_KEYS = [*CODEC_KEYS, "memory.store", "memory.size", "memory.bytes", "forget"]


class Trained(Method):
    """Trains the phases that a subclass supplies. By default it predicts with the linear head."""

    head_class: ClassVar[type[Head]] = LinearHead

    @cached_property
    def trainer(self) -> NetworkTrainer:
        trainer_class = AdapterTrainer if self.config.backbone.has_adapter else NetworkTrainer
        return trainer_class(self.config, self.first_phases, self.phases, self.network)

    @cached_property
    def network(self) -> nn.Module | None:
        if self.config.backbone.has_adapter and not self.network_class:
            return AdapterNetwork(self.backbone_loader)
        return super().network

    @cached_property
    def head(self) -> Head:
        if issubclass(self.head_class, NetworkHead):
            return self.head_class(self.config, network=self.network)
        return self.head_class(self.config)

    @abstractmethod
    def phases(self, task: Task) -> Phases:
        """Return the training of a later task, in order."""

    @staticmethod
    def with_memory(task: Task) -> tuple[np.ndarray, np.ndarray]:
        """Return the images of `task` followed by those in memory, and their labels."""
        return task.append_exemplars()

    @staticmethod
    def teacher(task: Task) -> Teacher:
        """Return the network as it was before `task`."""
        return Teacher(*network.pad_class_rows(task.old, task.classes))

    def to_features(self, weights: ArrayTree, unit: bool = True) -> BatchedFunction:
        """Return a function from images to features under `weights`, of length 1 if `unit`."""
        return inference.build_feature_extractor(self.config.backbone, weights, unit, self.network)

    def to_outputs(self, weights: ArrayTree, *names: str) -> BatchedFunction:
        """Return a function from images to "logits", "familiarity" or keys of `Outputs.extras`."""
        return inference.build_output_function(self.config.backbone, weights, self.network, *names)
