"""iCaRL (Rebuffi et al., 2017).

The loss has a softmax where the paper has a sigmoid for each class, so that the first task's
training is shared with other methods.
"""

from svcil_jax.classifier.heads.network import NearestMeanHead
from svcil_jax.classifier.methods.replay import Replay
from svcil_jax.classifier.methods.trained import EXEMPLAR_KEYS
from svcil_jax.classifier.objectives import CrossEntropy, Distilled
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, Phases


class Icarl(Replay):
    """Adds distillation to replay, and predicts by the nearest mean of the exemplars."""

    reads = [*EXEMPLAR_KEYS, "loss.kd", "loss.temperature"]
    defaults = {"loss.kd": 1}
    head_class = NearestMeanHead

    def phases(self, task: Task) -> Phases:
        (images, labels), config = self.with_memory(task), self.config.loss
        cross_entropy = CrossEntropy.over(labels, task.classes)
        loss = Distilled(cross_entropy, self.teacher(task), config.kd, config.temperature)
        return [Phase(images, labels, loss)]
