"""Weight aligning (Zhao et al., 2020), as in PyCIL."""

from functools import partial
from typing import Self

import numpy as np
from flax import struct

from svcil_jax.classifier import network
from svcil_jax.classifier.methods.replay import Replay
from svcil_jax.classifier.objectives import CrossEntropy, Distilled
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, Phases, Teacher, View
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.step import Metrics


@struct.dataclass
class InterpolatedLoss:
    """(1 − λ)·CE + λ·KD, where λ is `distilled.kd`."""

    distilled: Distilled

    @classmethod
    def from_teacher(cls, teacher: Teacher, class_count: int, temperature: float) -> Self:
        """Build the loss whose λ is the teacher's fraction of `class_count` classes."""
        cross_entropy = CrossEntropy(np.zeros(len(teacher.class_mask), np.float32))
        old_fraction = int(teacher.class_mask.sum()) / class_count
        # With no new class λ would be 1, and the labels would have no effect.
        weight = old_fraction if old_fraction < 1 else 0.5
        return cls(Distilled(cross_entropy, teacher, weight, temperature))

    def __call__(self, view: View) -> Metrics:
        metrics, weight = self.distilled(view), self.distilled.kd
        return metrics | {"loss": (1 - weight) * metrics["ce"] + weight * metrics["kd"]}


def align_head_norms(weights: ArrayTree, old_class_count: int) -> ArrayTree:
    """Scale the head's rows after `old_class_count` to the mean norm of the earlier rows."""
    old_rows, new_rows = np.split(weights["params"]["head"], [old_class_count])
    if not len(new_rows):
        return weights
    old_norm, new_norm = (np.linalg.norm(rows, axis=1).mean() for rows in (old_rows, new_rows))
    head = np.concatenate([old_rows, new_rows * (old_norm / new_norm)])
    return network.set_parameters(weights, {"head": head}, ())


class Wa(Replay):
    """Adds distillation to replay, and then removes the head's bias toward the new classes."""

    reads = [*Replay.reads, "loss.temperature"]

    def phases(self, task: Task) -> Phases:
        temperature = self.config.loss.temperature
        loss = InterpolatedLoss.from_teacher(self.teacher(task), task.classes, temperature)
        align = partial(align_head_norms, old_class_count=network.get_class_count(task.old))
        return [Phase(*self.with_memory(task), loss, finalize=align)]
