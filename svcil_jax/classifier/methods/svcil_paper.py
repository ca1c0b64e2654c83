"""Support-vector-guided class-incremental learning, as Zhang, Wang and Cheng publish it."""

from functools import cached_property

import numpy as np

from svcil_jax.classifier.heads.network import SupportVectorHead
from svcil_jax.classifier.memory.base import Memory
from svcil_jax.classifier.memory.exemplars import SupportVectorMemory
from svcil_jax.classifier.memory.support_features import SupportFeatureMemory
from svcil_jax.classifier.methods.trained import Trained
from svcil_jax.classifier.objectives import CrossEntropy, Distilled, Svdl, get_ignored_svdl_keys
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase
from svcil_jax.config.resolution import IgnoredKeys, collect_ignored_keys


class SvcilPaper(Trained):
    """Trains with SVDL on the exemplars, which an SVM selects after each task.

    Under `memory.store: features` there are no exemplars, and SVDL uses the new task's images.
    """

    reads = ["loss", "memory", "svm", "forget"]
    head_class = SupportVectorHead

    @property
    def stores_images(self) -> bool:
        return self.config.memory.store == "images"

    @cached_property
    def memory(self) -> Memory:
        return (SupportVectorMemory if self.stores_images else SupportFeatureMemory)(self.config)

    @property
    def can_forget(self) -> bool:
        return self.stores_images  # Stored features would not follow the unlearned backbone.

    def get_ignored_keys(self) -> IgnoredKeys:
        config = self.config.loss
        rules = [
            (not self.stores_images, "memory.store", ["loss.classes", "forget"]),
            (config.alpha == 1, "loss.alpha", ["loss.feature_reduction"]),
            (not config.svdl, "loss.svdl", ["loss.feature_reduction"]),
        ]
        ignored = get_ignored_svdl_keys(config) | collect_ignored_keys(rules)
        return super().get_ignored_keys() | ignored

    def phases(self, task: Task) -> list[Phase]:
        (images, labels), config = self.with_memory(task), self.config.loss
        if self.stores_images and config.classes == "all":
            cross_entropy = CrossEntropy.over(labels, task.classes, config.balance)
        else:
            cross_entropy = CrossEntropy.within(task.labels, task.classes, config.balance)
        if not (config.kd or config.svdl):
            return [Phase(images, labels, cross_entropy)]
        distilled = Distilled(cross_entropy, self.teacher(task), config.kd, config.temperature)
        loss = Svdl(distilled, config.svdl, config.alpha, config.feature_reduction == "sum")
        first_svdl_row = len(task.labels) if self.stores_images else 0
        columns = {"exemplar_mask": np.arange(len(labels)) >= first_svdl_row}
        return [Phase(images, labels, loss, columns)]
