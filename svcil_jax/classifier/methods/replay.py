"""Training on the new images and on exemplars of the old classes."""

from svcil_jax.classifier.memory.exemplars import HerdingMemory
from svcil_jax.classifier.methods.trained import EXEMPLAR_KEYS, Trained
from svcil_jax.classifier.objectives import CrossEntropy
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, Phases
from svcil_jax.storage.store import ArrayTree


class Replay(Trained):
    """Rehearses a herded memory, and predicts with the linear head."""

    reads = EXEMPLAR_KEYS
    memory_class = HerdingMemory

    def phases(self, task: Task) -> Phases:
        images, labels = self.with_memory(task)
        return [Phase(images, labels, CrossEntropy.over(labels, task.classes))]

    def rebuild_memory(self, task: Task, weights: ArrayTree) -> ArrayTree:
        # Through `finish`, so that the arrays that a subclass adds there follow the new weights.
        return self.finish(task.select_examples(slice(0)), weights)
