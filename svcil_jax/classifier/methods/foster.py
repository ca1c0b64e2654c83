"""FOSTER (Wang et al., 2022): feature boosting, and compression to one backbone."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from flax import struct

from svcil_jax.classifier import expansion, network
from svcil_jax.classifier.methods.replay import Replay
from svcil_jax.classifier.objectives import CrossEntropy
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, PhaseGenerator, Teacher, View
from svcil_jax.losses import classification as losses
from svcil_jax.training.optimizers import build_optimizer
from svcil_jax.training.step import Metrics


def compute_class_weights(labels: np.ndarray, class_count: int, beta: float) -> np.ndarray:
    """Return (1 − β) / (1 − βⁿ) for each class of n `labels`, with mean 1 and padded with ones."""
    weights = (1 - beta) / (1 - beta ** np.bincount(labels, minlength=class_count).clip(1))
    padding = np.ones(network.round_up_row_count(class_count) - class_count)
    return np.concatenate([weights / weights.mean(), padding], dtype=np.float32)


@struct.dataclass
class BoostingLoss:
    """CE(z / class_weights) + CE of the auxiliary head + kd·KD from the previous network."""

    cross_entropy: CrossEntropy
    class_weights: np.ndarray
    teacher: Teacher
    kd: float
    temperature: float

    def __call__(self, view: View) -> Metrics:
        new, old = view.outputs.logits, view.run(self.teacher).logits
        ce, auxiliary = (
            self.cross_entropy(view._replace(outputs=view.outputs._replace(logits=logits)))["loss"]
            for logits in (new / self.class_weights, expansion.compute_auxiliary_logits(view))
        )
        class_mask = jnp.asarray(self.teacher.class_mask)
        kd = view.mean(losses.distillation_loss(new, old, class_mask, self.temperature))
        return {"loss": ce + auxiliary + self.kd * kd, "ce": ce, "auxiliary": auxiliary, "kd": kd}


@struct.dataclass
class CompressionLoss:
    """KD from the teacher's probabilities, multiplied by `class_weights` and normalized."""

    class_weights: np.ndarray
    teacher: Teacher
    temperature: float

    def __call__(self, view: View) -> Metrics:
        targets = view.run(self.teacher).logits + self.temperature * jnp.log(self.class_weights)
        values = losses.distillation_loss(view.outputs.logits, targets, view.live, self.temperature)
        return {"loss": view.mean(values)}


class Foster(Replay):
    """Trains a second backbone beside the frozen one, and distills both into the stored one."""

    reads = [*Replay.reads, "loss.temperature", "foster"]
    defaults = {"loss.kd": 1}

    def phases(self, task: Task) -> PhaseGenerator:
        config, (images, labels) = self.config, self.with_memory(task)
        module, temperature = expansion.ExpandedNetwork(config.backbone), config.loss.temperature
        weigh_classes = partial(compute_class_weights, labels, task.classes)
        cross_entropy = CrossEntropy.over(labels, task.classes)
        class_weights, teacher = weigh_classes(config.foster.boosting_beta), self.teacher(task)
        boosted = yield Phase(
            images,
            labels,
            BoostingLoss(cross_entropy, class_weights, teacher, config.loss.kd, temperature),
            network=module,
            weights=expansion.expand_weights(task, config.backbone.feature_size),
            is_trainable=expansion.is_unfrozen,
            temporary=expansion.AUXILIARY_HEAD_NAMES,
        )
        teacher = Teacher(*network.pad_class_rows(boosted))
        compression = Phase(
            images,
            labels,
            CompressionLoss(weigh_classes(config.foster.compression_beta), teacher, temperature),
            network=module,
            weights=network.add_class_rows(task.old, task.classes, task.rng),
            optimizer=partial(build_optimizer, replace(config.train, weight_decay=0.0)),
            epochs=config.foster.compression_length * config.train.effective_later_epochs,
        )
        return (yield compression)
