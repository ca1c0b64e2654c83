"""PASS (Zhu et al., 2021): prototype augmentation and self-supervision. It stores no image.

Each rotation of a class is a class of its own. Noisy class means represent the old classes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from svcil_jax.classifier import inference
from svcil_jax.classifier.features import compute_class_means
from svcil_jax.classifier.method_config.classic import ProtoaugConfig
from svcil_jax.classifier.methods.prototype_replay import (
    OldClasses,
    PrototypeReplay,
)
from svcil_jax.classifier.methods.rotations import (
    add_rotations,
    check_square,
    compute_rotation_logits,
)
from svcil_jax.classifier.objectives import compute_cross_entropy
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, View
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.step import Metrics


@struct.dataclass
class PassLoss:
    """Cross-entropy over rotations and, with `old`, the prototype and distillation terms."""

    temperature: float
    old: OldClasses | None = None
    radius: float = 0

    def __call__(self, view: View) -> Metrics:
        params, features = view.params, view.outputs.features
        rows = jnp.hstack([params["head"][:, None], params["turned_head"]])
        biases = jnp.hstack([params["head_bias"][:, None], params["turned_bias"]])

        def cross_entropy(inputs: Array, labels: Array) -> Array:
            logits = compute_rotation_logits(inputs, rows, biases) / self.temperature
            return compute_cross_entropy(logits, labels, view.live.repeat(4))

        ce = view.mean(view.mix(lambda y: cross_entropy(features, 4 * y + view.batch["rotation"])))
        if self.old is None:
            return {"loss": ce}
        kd = self.old.compute_batch_distance(view)
        label_key, noise_key = jax.random.split(view.key)
        means, labels = self.old.sample_means(label_key, len(features))
        noise = self.radius * jax.random.normal(noise_key, features.shape)
        return self.old.combine_losses(ce, view.mean(cross_entropy(means + noise, 4 * labels)), kd)


class Pass(PrototypeReplay):
    """Stores each class's mean feature, and one radius for the prototypes' noise."""

    reads = ["loss.kd", "protoaug"]
    defaults = {"loss.kd": 10}
    ignored_augmentations = ["augment.rotate"]

    @property
    def settings(self) -> ProtoaugConfig:
        return self.config.protoaug

    def check_capacity(
        self, class_count: int, shape: tuple[int, ...], overhead_bytes: int = 0
    ) -> None:
        super().check_capacity(class_count, shape, overhead_bytes)
        check_square("pass", shape)

    def first_phases(self, task: Task) -> list[Phase]:
        shape = task.classes, 3, inference.get_feature_size(self.config.backbone)
        start = {"turned_head": np.zeros(shape), "turned_bias": np.zeros(shape[:2])}
        fields = {"transform": add_rotations, "start": start, "class_indexed": tuple(start)}
        return [self.build_phase(task, PassLoss(self.settings.temperature), **fields)]

    def phases(self, task: Task) -> list[Phase]:
        old = self.build_old_classes(task)
        loss = PassLoss(self.settings.temperature, old, task.kept["radius"])
        return [self.build_phase(task, loss, transform=add_rotations)]

    def compute_statistics(self, task: Task, features: np.ndarray) -> ArrayTree:
        class_indices = np.unique(task.labels, return_inverse=True)[1]
        # The first task's within-class deviation is used in all later tasks.
        squares = np.square(features - compute_class_means(features, task.labels)[class_indices])
        radius = np.asarray(np.sqrt(compute_class_means(squares, task.labels).mean()))
        statistics = super().compute_statistics(task, features)
        return statistics | {"radius": task.kept.get("radius", radius)}
