"""What the methods that replay class means through a linear head have in common."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from svcil_jax.classifier.heads.network import LinearHead
from svcil_jax.classifier.methods.trained import Trained
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, Teacher, View
from svcil_jax.config.resolution import IgnoredKeys
from svcil_jax.losses import classification as losses
from svcil_jax.runtime.devices import pad_rows
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.optimizers import Adam
from svcil_jax.training.step import Metrics

_OPTIMIZER_KEYS = "optimizer", "learning_rate", "later_learning_rate", "momentum"


class PrototypeSettings(Protocol):
    """The keys in the config section of every `PrototypeReplay` method."""

    @property
    def weight(self) -> float: ...

    @property
    def learning_rate(self) -> float: ...

    @property
    def temperature(self) -> float: ...


@struct.dataclass
class OldClasses:
    """What a later task's loss knows of the old classes, and the weights of its terms.

    Attributes:
        teacher: The network before the task.
        means: The stored mean of each class, padded like the teacher.
        prototype_weight: The weight of the loss on the means.
        kd_weight: The weight of feature distillation.
    """

    teacher: Teacher
    means: np.ndarray
    prototype_weight: float
    kd_weight: float

    def sample_means(self, key: Array, count: int) -> tuple[Array, Array]:
        """Return the means and the indices of `count` uniformly drawn old classes."""
        labels = jax.random.randint(key, [count], 0, self.teacher.class_mask.sum())
        return jnp.asarray(self.means)[labels], labels

    def compute_batch_distance(self, view: View) -> Array:
        """Compute one Euclidean norm of the difference from the teacher's features."""
        old_features = view.run(self.teacher).features
        features, sample_mask = view.outputs.features, view.batch["sample_mask"]
        return losses.frobenius_distance(features, old_features, sample_mask)

    def combine_losses(self, ce: Array, prototypes: Array, kd: Array) -> Metrics:
        """Return the three terms, and their weighted sum as "loss"."""
        loss = ce + self.prototype_weight * prototypes + self.kd_weight * kd
        return {"loss": loss, "ce": ce, "prototypes": prototypes, "kd": kd}


class PrototypeReplay(Trained):
    """Trains with Adam on logits divided by a temperature, and stores each class's mean feature.

    Attributes:
        ignored_augmentations: The `augment.*` keys that the method's own augmentation replaces.
    """

    ignored_augmentations: ClassVar[list[str]] = []

    @property
    @abstractmethod
    def settings(self) -> PrototypeSettings:
        """The method's own config section."""

    @cached_property
    def head(self) -> LinearHead:
        return LinearHead(self.config, self.settings.temperature)

    def get_ignored_keys(self) -> IgnoredKeys:
        keys = *self.ignored_augmentations, *(f"train.{name}" for name in _OPTIMIZER_KEYS)
        return super().get_ignored_keys() | dict.fromkeys(keys, "method")

    def finish(self, task: Task, weights: ArrayTree) -> ArrayTree:
        return self.compute_statistics(task, self.to_features(weights, unit=False)(task.examples))

    def compute_statistics(self, task: Task, features: np.ndarray) -> ArrayTree:
        """Return the arrays to store, given the `features` of the examples of `task`."""
        return {"means": update_class_rows(task, "means", lambda mask: features[mask].mean(0))}

    def build_old_classes(self, task: Task) -> OldClasses:
        """Return the old classes of a later `task`, with the configured loss weights."""
        teacher = self.teacher(task)
        means = pad_rows(task.kept["means"], len(teacher.class_mask))
        return OldClasses(teacher, means, self.settings.weight, self.config.loss.kd)

    def build_phase(self, task: Task, loss: Callable[[View], Metrics], **fields: Any) -> Phase:
        """Return a phase of Adam on the examples of `task`. `fields` are those of `Phase`."""
        # The distillation norm's gradient does not shrink near its minimum, so at the published
        # weight SGD collapses the features.
        optimizer = partial(Adam, weight_decay=self.config.train.weight_decay)
        fields.setdefault("learning_rate", self.settings.learning_rate)
        return Phase(task.examples, task.labels, loss, optimizer=optimizer, **fields)


def update_class_rows(
    task: Task, name: str, compute_row: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return `task.kept[name]` with a row for each class that `task` adds or replaces.

    Other known classes retain their row, because the task may have only a few of their examples.

    Args:
        task: The task.
        name: The key of a stored array with one row for each class.
        compute_row: Maps the mask of one class's examples to its row.

    Returns:
        An array of `task.classes` rows.
    """
    rows = dict(enumerate(task.kept.get(name, ())))
    for label in np.unique(task.labels).tolist():
        if label not in rows or label in task.removal.classes:
            rows[label] = compute_row(task.labels == label)
    return np.stack([rows[label] for label in range(task.classes)])


def apply_head(params: ArrayTree, features: Array) -> Array:
    """Return the padded logits of the network's linear head."""
    return features @ params["head"].T + params["head_bias"]
