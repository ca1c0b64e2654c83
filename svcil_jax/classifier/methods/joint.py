"""The upper bound: training on every image so far, in every task."""

from dataclasses import replace
from functools import cached_property

from svcil_jax.classifier.memory.exemplars import HerdingMemory
from svcil_jax.classifier.methods.base import CODEC_KEYS
from svcil_jax.classifier.methods.trained import Trained
from svcil_jax.classifier.objectives import CrossEntropy
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase


class Joint(Trained):
    """Replays an uncapped memory."""

    reads = [*CODEC_KEYS, "memory.store", "forget"]

    @cached_property
    def memory(self) -> HerdingMemory:
        uncapped = replace(self.config.memory, size=None, bytes=None)
        return HerdingMemory(replace(self.config, memory=uncapped))

    def phases(self, task: Task) -> list[Phase]:
        images, labels = self.with_memory(task)
        return [Phase(images, labels, CrossEntropy.over(labels, task.classes))]
