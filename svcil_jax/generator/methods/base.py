"""The interface of a generator's method, which builds a training phase for each task."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from svcil_jax.generator.architectures import Architecture
from svcil_jax.generator.config import GeneratorConfig
from svcil_jax.generator.prior import LatentPrior
from svcil_jax.generator.samplers import PriorSampler
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.samplers import Sampler
from svcil_jax.training.stage_cache import StageCache
from svcil_jax.training.step import Loss


@dataclass(frozen=True, kw_only=True)
class Task:
    """The inputs of one `learn` or `forget`. Labels are indices.

    Attributes:
        architecture: The VAE.
        weights: Its padded weights, in which new labels are already initialized.
        kept: The arrays that the method stored in the previous task.
        prior: The prior in `kept`.
        images: The examples to learn, or the surrogate of `forget`, where none means noise.
        label_count: The number of labels, including new and forgotten ones.
        active_labels: The classes before the task, except those that it initializes again.
        forgotten_labels: The labels that were forgotten before the task.
        rng: The source of the task's randomness. Results depend on the order of its draws.
        cache: Holds checkpoints and intermediate results.
    """

    architecture: Architecture
    weights: ArrayTree
    kept: ArrayTree
    prior: LatentPrior
    images: np.ndarray
    label_count: int
    active_labels: np.ndarray
    forgotten_labels: np.ndarray
    rng: np.random.Generator
    cache: StageCache

    def draw_seed(self) -> int:
        """Draw a seed from `rng`."""
        return int(self.rng.integers(2**31))


@dataclass(frozen=True, kw_only=True)
class Phase:
    """The training that performs a task.

    Attributes:
        loss: The loss to minimize.
        sampler: Supplies its batches.
        weights: The initial weights. None selects the task's weights.
        build_kept: Returns the arrays to store for the next task, given the trained weights.
    """

    loss: Loss
    sampler: Sampler
    weights: ArrayTree | None = None
    build_kept: Callable[[ArrayTree], ArrayTree] = lambda weights: {}


@dataclass(frozen=True)
class Method(ABC):
    """An algorithm that learns and forgets classes with any architecture.

    Attributes:
        config: The generator's settings.
        needs_old_images: Whether learning expects images of the old classes too.
        uses_large_label_weights: Whether a new label starts with larger weights than other inputs.
    """

    config: GeneratorConfig
    needs_old_images: ClassVar[bool]
    uses_large_label_weights: ClassVar[bool]

    @abstractmethod
    def initialize_weights(self, architecture: Architecture, images: np.ndarray) -> ArrayTree:
        """Create the weights of a new model, whose first task has these `images`."""

    @abstractmethod
    def build_learning_phase(self, task: Task, labels: np.ndarray) -> Phase:
        """Build the phase that learns `task.images`, given the label of each in `labels`."""

    @abstractmethod
    def build_forgetting_phase(self, task: Task, labels: np.ndarray) -> Phase:
        """Build the phase that trains the classes `labels` to generate the surrogate."""

    @abstractmethod
    def compute_surrogate_targets(self, images: np.ndarray) -> np.ndarray:
        """Return the training targets for the surrogate `images`. An empty array means noise."""

    def _build_prior_sampler(self, task: Task, labels: np.ndarray) -> PriorSampler:
        return PriorSampler(task.draw_seed(), labels, self.config.train.batch_size, task.prior)
