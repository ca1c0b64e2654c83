"""The lower bound: training on the new images alone, with no memory."""

from svcil_jax.classifier.methods.trained import Trained
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phases


class Finetune(Trained):
    """Trains every task like the first."""

    reads = ["forget"]

    def phases(self, task: Task) -> Phases:
        return self.first_phases(task)
