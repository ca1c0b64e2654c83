"""What a method specifies of one run of the training loop, and what its loss receives."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, Protocol

import flax.linen as nn
import numpy as np
from jax import Array

from svcil_jax.classifier.network import Outputs
from svcil_jax.data.config import AugmentConfig
from svcil_jax.losses.classification import masked_mean
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.optimizers import OptimizerSource, Schedule
from svcil_jax.training.samplers import Batch, EpochSampler
from svcil_jax.training.step import Metrics, ParameterFilter

NO_AUGMENTATION = AugmentConfig(shift=0, flip=False, brightness=0)


class Teacher(NamedTuple):
    """A frozen network, padded like the one that trains, and the mask of its classes."""

    weights: ArrayTree
    class_mask: np.ndarray


class View(NamedTuple):
    """What a loss receives in a step. Batches and class rows are padded.

    Attributes:
        outputs: The network's outputs.
        batch: The columns of `augment_batch`, and those of the phase.
        live: The mask of the rows that belong to a class.
        params: The network's parameters.
        key: A random key.
        run: Applies a teacher to the same augmented images. An optional second argument is the
            teacher's module, if it is not the phase's.
    """

    outputs: Outputs
    batch: Batch
    live: Array
    params: ArrayTree
    key: Array
    run: Callable[..., Outputs]

    @property
    def labels(self) -> Array:
        return self.batch["label"]

    def mean(self, values: Array) -> Array:
        """Return the mean of one value for each row of the batch, without the padding."""
        return masked_mean(values, self.batch["sample_mask"])

    def mix(self, compute_losses: Callable[[Array], Array]) -> Array:
        """Return `compute_losses(labels)`, weighted over both labels of an image under CutMix."""
        losses = compute_losses(self.labels)
        if "mixed_label" not in self.batch:
            return losses
        mixed_losses = compute_losses(self.batch["mixed_label"])
        return losses + self.batch["mixed_fraction"] * (mixed_losses - losses)


class PhaseSampler(Protocol):
    """A sampler whose epoch length decides the step count."""

    @property
    def steps_per_epoch(self) -> int: ...

    def __call__(self, step: int, /) -> Batch: ...


@dataclass(frozen=True)
class Phase:
    """One run of the training loop.

    Attributes:
        images: uint8 images.
        labels: Their class indices.
        loss: A callable pytree. Its metric "loss" is minimized, and all are logged.
        columns: More arrays with one row for each image, which join each batch.
        transform: Is applied to each augmented batch.
        start: Parameters to add or overwrite before training.
        fixed: The parameters whose rows of old classes do not change.
        class_indexed: The names in `start` with one row for each class. None infers them.
        network: Replaces the method's network during this phase. The missing variables of a
            subclass of Network are initialized.
        optimizer: An Optax transformation, or a function that builds one or an Optimizer from the
            schedule. The default is `train.optimizer`.
        learning_rate: Replaces the configured learning rate.
        sampler: Builds the sampler from the columns, the batch size and a seed.
        is_trainable: Selects the parameters that train, by path. The default is all.
        use_running_statistics: Whether batch normalization is in inference mode.
        weights: Replace the weights that the phase would start from. `start` still applies.
        statistics: Batch statistics to add or overwrite before training, by top-level name.
        epochs: Replaces the configured epoch count. A fraction is rounded to at least one step.
        step_count: Replaces the epoch count. `train.max_steps` still applies.
        schedule: Builds the schedule from the learning rate and the step count.
        augment: Replaces the section `augment`.
        finalize: Maps the trained, unpadded weights to the phase's result.
        temporary: The top-level parameters and batch statistics to remove after `finalize`.
    """

    images: np.ndarray
    labels: np.ndarray
    loss: Callable[[View], Metrics]
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    transform: Callable[[Batch], Batch] | None = None
    start: ArrayTree = field(default_factory=dict)
    fixed: tuple[str, ...] = ()
    _: KW_ONLY
    class_indexed: tuple[str, ...] | None = None
    network: nn.Module | None = None
    optimizer: OptimizerSource | None = None
    learning_rate: float | None = None
    sampler: Callable[[dict[str, np.ndarray], int, int], PhaseSampler] = EpochSampler
    is_trainable: ParameterFilter | None = None
    use_running_statistics: bool = False
    weights: ArrayTree | None = None
    statistics: ArrayTree = field(default_factory=dict)
    epochs: float | None = None
    step_count: int | None = None
    schedule: Callable[[float, int], Schedule] | None = None
    augment: AugmentConfig | None = None
    finalize: Callable[[ArrayTree], ArrayTree] | None = None
    temporary: tuple[str, ...] = ()


# A generator receives the weights after each phase that it yields, and may return the final ones.
type PhaseGenerator = Generator[Phase, ArrayTree, ArrayTree | None]
type Phases = Iterable[Phase] | PhaseGenerator
