"""Dynamically expandable representation (Yan et al., 2021), without pruning, as in PyCIL."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from flax import struct
from jax import Array

from svcil_jax.classifier import expansion, network
from svcil_jax.classifier.methods.replay import Replay
from svcil_jax.classifier.methods.wa import align_head_norms
from svcil_jax.classifier.objectives import CrossEntropy, compute_cross_entropy
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, Phases, View
from svcil_jax.training.step import Metrics


@struct.dataclass
class DerLoss:
    """Cross-entropy of the main head, and of an auxiliary head with one output for old classes."""

    cross_entropy: CrossEntropy
    old_class_count: int
    auxiliary_weight: float

    def __call__(self, view: View) -> Metrics:
        logits = expansion.compute_auxiliary_logits(view)
        shared_row = self.old_class_count - 1  # The last old class's row stands for all of them.
        output_mask = view.live & (jnp.arange(len(view.live)) >= shared_row)

        def compute_losses(labels: Array) -> Array:
            return compute_cross_entropy(logits, jnp.maximum(labels, shared_row), output_mask)

        ce, auxiliary = self.cross_entropy(view)["loss"], view.mean(view.mix(compute_losses))
        return {"loss": ce + self.auxiliary_weight * auxiliary, "ce": ce, "auxiliary": auxiliary}


class Der(Replay):
    """Adds a backbone for each task, and aligns the head's norms. It cannot forget."""

    reads = [*(key for key in Replay.reads if key != "forget"), "der"]
    network_class = expansion.ExpandedNetwork

    def first_phases(self, task: Task) -> Phases:
        # The default network computes the same, and shares its training with other methods.
        module = network.Network(self.config.backbone)
        return [replace(phase, network=module) for phase in super().first_phases(task)]

    def phases(self, task: Task) -> Phases:
        (images, labels), old_count = self.with_memory(task), network.get_class_count(task.old)
        cross_entropy = CrossEntropy.over(labels, task.classes)
        phase = Phase(
            images,
            labels,
            DerLoss(cross_entropy, old_count, self.config.der.auxiliary),
            weights=expansion.expand_weights(task, self.config.backbone.feature_size),
            is_trainable=expansion.is_unfrozen,
            finalize=partial(align_head_norms, old_class_count=old_count),
            temporary=expansion.AUXILIARY_HEAD_NAMES,
        )
        return [phase]
