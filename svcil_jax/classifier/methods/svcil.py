"""The default method for a backbone that trains.

The SVM's vectors are the memory, and follow the backbone's drift. Images serve training, and
measure that drift.
"""

import numpy as np

from svcil_jax.classifier.heads.network import WhitenedSvmHead
from svcil_jax.classifier.inference import build_embedding_extractor
from svcil_jax.classifier.memory.drift import DriftCompensatedMemory, DriftState
from svcil_jax.classifier.memory.drift_regression import is_drift_predictable
from svcil_jax.classifier.methods.trained import Trained
from svcil_jax.classifier.objectives import CrossEntropy, Distilled, Svdl, get_ignored_svdl_keys
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase
from svcil_jax.config.resolution import IgnoredKeys

# By memory.store, the fraction of all earlier examples that a task needs to train the backbone.
# Fewer would overfit it, and could not show how the old classes drift.
_MIN_TASK_FRACTION = {"images": 0.01, "features": 0.05}


class Svcil(Trained):
    """Trains on each task, with distillation that grows with the number of missing images."""

    reads = ["loss.temperature", "loss.alpha", "memory", "svm", "forget"]
    defaults = {
        "loss.kd": 2,
        "loss.svdl": 2,
        "loss.balance": True,
        "memory.rule": "merge",
        "memory.packed": True,
        "svcil.vectors_per_image": 4,
        "svm.gamma": 1,
        "svm.refit": True,
    }
    memory_class = DriftCompensatedMemory
    head_class = WhitenedSvmHead

    def get_ignored_keys(self) -> IgnoredKeys:
        return super().get_ignored_keys() | get_ignored_svdl_keys(self.config.loss)

    def phases(self, task: Task) -> list[Phase]:
        if not self._can_train_backbone(task):
            return []
        (images, labels), config = self.with_memory(task), self.config.loss
        cross_entropy = CrossEntropy.within(labels, task.classes, config.balance)
        missing_count = max(task.memory.example_count + len(task.labels) - len(labels), 0)
        scale = (missing_count / len(labels)) ** 0.5
        teacher = self.teacher(task)
        distilled = Distilled(cross_entropy, teacher, scale * config.kd, config.temperature)
        loss = Svdl(distilled, scale * config.svdl, config.alpha)
        # The drift is estimated on every image, so SVDL constrains every image.
        return [Phase(images, labels, loss, {"exemplar_mask": np.ones(len(labels), bool)})]

    def _can_train_backbone(self, task: Task) -> bool:
        state: DriftState = task.memory
        if len(task.labels) < _MIN_TASK_FRACTION[self.config.memory.store] * state.example_count:
            return False
        if task.exemplars or not len(state.bank.labels):
            return True
        embeddings = build_embedding_extractor(self.config.backbone, task.old)(task.examples)
        return is_drift_predictable(state.bank.points, state.whitening.transform(embeddings))
