"""Learning without forgetting (Li and Hoiem, 2016): logit distillation on the new images."""

from svcil_jax.classifier.methods.trained import Trained
from svcil_jax.classifier.objectives import CrossEntropy, Distilled
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase


class Lwf(Trained):
    """Combines cross-entropy over the task's classes with distillation over the old ones."""

    reads = ["loss.kd", "loss.temperature", "forget"]
    defaults = {"loss.kd": 3}

    def phases(self, task: Task) -> list[Phase]:
        config, cross_entropy = self.config.loss, CrossEntropy.within(task.labels, task.classes)
        loss = Distilled(cross_entropy, self.teacher(task), config.kd, config.temperature)
        return [Phase(task.examples, task.labels, loss)]
