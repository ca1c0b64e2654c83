"""TEEN (Wang et al., 2023): a later class's mean moves toward the similar base classes."""

import numpy as np
from scipy.special import softmax

from svcil_jax.classifier.features import normalize_rows
from svcil_jax.classifier.heads.base import by_cosine
from svcil_jax.classifier.methods.settled import Settled
from svcil_jax.classifier.task import Task
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.runtime.devices import pad_rows
from svcil_jax.storage.store import ArrayTree


class Teen(Settled):
    """Records which classes are base classes, and calibrates the others when it scores."""

    reads = ["teen"]

    def finish(self, task: Task, weights: ArrayTree) -> ArrayTree:
        base_mask = task.kept.get("base", np.ones(task.classes, bool))
        return super().finish(task, weights) | {"base": pad_rows(base_mask, task.classes)}

    def scorer(self, kept: ArrayTree) -> BatchedFunction:
        config, means, base_mask = self.config.teen, normalize_rows(kept["sums"]), kept["base"]
        if base_mask.any():
            base_means, later_means = means[base_mask], means[~base_mask]
            similarities = softmax(config.sharpness * later_means @ base_means.T, axis=1)
            targets = normalize_rows(similarities @ base_means)
            means[~base_mask] += config.shift * (targets - later_means)
        return by_cosine(means)
