"""PRAKA (Shi and Ye, 2023): prototype reminiscence and asymmetric knowledge aggregation.

A joint head classifies each class and rotation, and is distilled into the network's own head. Class
means, shifted along their difference from a new image's feature, represent the old classes.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from svcil_jax.classifier import inference
from svcil_jax.classifier.method_config.exemplar_free import PrakaConfig
from svcil_jax.classifier.methods.prototype_replay import (
    OldClasses,
    PrototypeReplay,
    apply_head,
)
from svcil_jax.classifier.methods.rotations import (
    add_rotations,
    check_square,
    compute_rotation_logits,
)
from svcil_jax.classifier.objectives import compute_cross_entropy
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, View
from svcil_jax.losses.classification import distillation_loss, masked_mean
from svcil_jax.training.step import Metrics

_MAX_STEP = 0.6


def sample_prototypes(
    old: OldClasses, features: Array, sample_mask: Array, key: Array
) -> tuple[Array, Array]:
    """Draw μ ± λ·(f − μ), for an old class's mean μ and a row f of `features`.

    Args:
        old: Supplies the means.
        features: Four rows for each image. They get no gradient.
        sample_mask: The rows that are not padding, which come first.
        key: A random key.

    Returns:
        One prototype for each image, and its class index.
    """
    count, (label_key, row_key, step_key, sign_key) = len(features) // 4, jax.random.split(key, 4)
    means, labels = old.sample_means(label_key, count)
    rows = jax.random.randint(row_key, [count], 0, sample_mask.sum())
    # The inverse CDF of Beta(½, ½). jax.random.beta would compile two rejection loops.
    steps = jnp.square(jnp.sin(jnp.pi / 2 * jax.random.uniform(step_key, [count])))
    steps = jnp.where(steps > _MAX_STEP, _MAX_STEP * steps, steps)
    steps *= jax.random.rademacher(sign_key, [count])
    return means + steps[:, None] * (jax.lax.stop_gradient(features)[rows] - means), labels


@struct.dataclass
class PrakaLoss:
    """Both heads' cross-entropy and their KL divergence, on images and, with `old`, prototypes."""

    temperature: float
    old: OldClasses | None = None

    def __call__(self, view: View) -> Metrics:
        params, features, batch = view.params, view.outputs.features, view.batch
        upright_mask = batch["sample_mask"] & (batch["rotation"] == 0)

        def apply_heads(inputs: Array) -> tuple[Array, Array]:
            joint = compute_rotation_logits(inputs, params["joint_head"], params["joint_bias"])
            return joint, apply_head(params, inputs)

        def joint_loss(logits: Array, labels: Array) -> Array:
            return compute_cross_entropy(logits / self.temperature, labels, view.live.repeat(4))

        def single_loss(logits: Array, labels: Array, targets: Array) -> Array:
            kl = distillation_loss(logits, jax.lax.stop_gradient(targets), view.live, 1.0)
            return compute_cross_entropy(logits / self.temperature, labels, view.live) + kl

        joint, single = apply_heads(features)
        # The mean over k of output 4c + k on rotation k.
        aggregate = jnp.einsum("nkck->nc", joint.reshape(-1, 4, len(view.live), 4)) / 4
        targets = aggregate.repeat(4, axis=0)
        ce = view.mean(view.mix(lambda y: joint_loss(joint, 4 * y + batch["rotation"])))
        ce += masked_mean(view.mix(lambda y: single_loss(single, y, targets)), upright_mask)
        if self.old is None:
            return {"loss": ce}
        prototypes, labels = sample_prototypes(self.old, features, batch["sample_mask"], view.key)
        joint, single = apply_heads(prototypes)
        values = joint_loss(joint, 4 * labels) + single_loss(single, labels, joint[:, ::4])
        kd = self.old.compute_batch_distance(view)
        return self.old.combine_losses(ce, masked_mean(values, upright_mask[::4]), kd)


class Praka(PrototypeReplay):
    """Stores each class's mean feature. The joint head trains in every task, so it is stored."""

    reads = ["loss.kd", "praka"]
    defaults = {"loss.kd": 15, "train.weight_decay": 2e-4}
    ignored_augmentations = ["augment.rotate"]

    @property
    def settings(self) -> PrakaConfig:
        return self.config.praka

    def check_capacity(
        self, class_count: int, shape: tuple[int, ...], overhead_bytes: int = 0
    ) -> None:
        super().check_capacity(class_count, shape, overhead_bytes)
        check_square("praka", shape)

    def first_phases(self, task: Task) -> list[Phase]:
        shape = task.classes, 4, inference.get_feature_size(self.config.backbone)
        bound = shape[2] ** -0.5
        start = {
            "joint_head": task.rng.uniform(-bound, bound, shape),
            "joint_bias": task.rng.uniform(-bound, bound, shape[:2]),
        }
        fields = {"transform": add_rotations, "start": start, "class_indexed": tuple(start)}
        return [self.build_phase(task, PrakaLoss(self.settings.temperature), **fields)]

    def phases(self, task: Task) -> list[Phase]:
        loss = PrakaLoss(self.settings.temperature, self.build_old_classes(task))
        return [self.build_phase(task, loss, transform=add_rotations)]
