"""The base class of methods whose backbone is frozen, or trains on the first task only."""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from svcil_jax.classifier.heads.base import ScorerHead
from svcil_jax.classifier.memory.base import ClassSumMemory, Memory
from svcil_jax.classifier.methods.base import Method
from svcil_jax.classifier.trainers.base import BackboneTrainer, FrozenTrainer
from svcil_jax.classifier.trainers.network import NetworkTrainer
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree


class Settled(Method):
    """Accumulates sums of each class's features, from which a subclass builds its scorer."""

    supports_frozen_backbone = True

    @cached_property
    def trainer(self) -> BackboneTrainer:
        if self.config.backbone.frozen:
            return FrozenTrainer(self.config)
        return NetworkTrainer(self.config, self.first_phases, None, self.network)

    @cached_property
    def memory(self) -> Memory:
        return ClassSumMemory(self.config, self.trainer.extract_features, self.sums)

    @cached_property
    def head(self) -> ScorerHead:
        return ScorerHead(self.config, self.trainer.build_feature_chain, self.scorer)

    def sums(self, features: np.ndarray) -> ArrayTree:
        """Return the statistics that add up over the unit-length `features` of one class."""
        return {"sums": features.sum(0, dtype=np.float64)}

    @abstractmethod
    def scorer(self, kept: ArrayTree) -> BatchedFunction:
        """Return the function from features to logits and familiarity, for the arrays `kept`."""
