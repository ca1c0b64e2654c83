"""Elastic weight consolidation (Kirkpatrick et al., 2017), with one penalty for all tasks."""

import jax
import numpy as np
from flax import struct

from svcil_jax.classifier import network
from svcil_jax.classifier.fisher import compute_fisher
from svcil_jax.classifier.methods.trained import Trained
from svcil_jax.classifier.objectives import CrossEntropy, EwcPenalty
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, View
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.step import Metrics


@struct.dataclass
class EwcLoss:
    """Cross-entropy plus the EWC penalty."""

    cross_entropy: CrossEntropy
    penalty: EwcPenalty

    def __call__(self, view: View) -> Metrics:
        ce, penalty = self.cross_entropy(view)["loss"], self.penalty(view.params)
        return {"loss": ce + penalty, "ce": ce, "penalty": penalty}


class Ewc(Trained):
    """Anchors the parameters to the previous task's, weighted by the summed Fisher information."""

    reads = ["ewc"]

    def phases(self, task: Task) -> list[Phase]:
        scale, rate = self.config.ewc.weight, self.config.train.effective_later_learning_rate
        penalty = EwcPenalty.from_fisher(task.old, task.kept["fisher"], scale, rate, task.classes)
        loss = EwcLoss(CrossEntropy.within(task.labels, task.classes), penalty)
        return [Phase(task.examples, task.labels, loss)]

    def finish(self, task: Task, weights: ArrayTree) -> ArrayTree:
        rows = task.rng.permutation(len(task.labels))[: self.config.ewc.samples]
        images = np.asarray(task.examples[rows])
        fisher = compute_fisher(self.config.backbone, weights, images, task.rng)
        if task.kept:
            previous = network.resize_parameter_tree(task.kept["fisher"], task.classes, weights)
            fisher = jax.tree.map(np.add, fisher, previous)
        return {"fisher": fisher}
