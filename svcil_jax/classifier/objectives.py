"""Losses that several methods use, as pytrees that hold their own frozen arrays."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from svcil_jax.classifier.network import Outputs, resize_parameter_tree, round_up_row_count
from svcil_jax.classifier.training import Teacher, View
from svcil_jax.config.resolution import IgnoredKeys, collect_ignored_keys
from svcil_jax.losses import classification as losses
from svcil_jax.losses.config import LossConfig
from svcil_jax.losses.generative import ewc_penalty
from svcil_jax.runtime.devices import pad_rows
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.step import Metrics


@struct.dataclass
class CrossEntropy:
    """Cross-entropy with a log prior added to the logits.

    A prior of −∞ excludes a class from the softmax, and its examples from the mean.
    """

    log_prior: np.ndarray

    @classmethod
    def over(cls, labels: np.ndarray, classes: int, balance: bool = False) -> Self:
        """Build the loss over all classes.

        Args:
            labels: The class indices of the training images.
            classes: The number of classes.
            balance: Whether the prior is the class frequencies of `labels`, and not uniform.

        Returns:
            The loss.
        """
        counts = np.maximum(np.bincount(labels), 1) if balance else np.ones(1)
        # Zero for classes of equal size, so that a balanced task trains identically either way.
        log_prior = np.log(counts / counts.max()).astype(np.float32)
        return cls(pad_rows(log_prior, round_up_row_count(classes)))

    @classmethod
    def within(cls, labels: np.ndarray, classes: int, balance: bool = False) -> Self:
        """Build the loss over only the classes in `labels`. The arguments are those of `over`."""
        present_mask = np.bincount(labels, minlength=round_up_row_count(classes)) > 0
        included_mask = present_mask | (present_mask.sum() == 1)  # One class has no alternative.
        log_prior = cls.over(labels, classes, balance).log_prior
        return cls(np.where(included_mask, log_prior, -np.inf).astype(np.float32))

    def __call__(self, view: View) -> Metrics:
        log_prior = jnp.where(view.live, self.log_prior, -jnp.inf)
        included_mask = log_prior != -jnp.inf

        def compute_losses(labels: Array) -> Array:
            values = losses.cross_entropy(view.outputs.logits, labels, log_prior)
            return jnp.where(included_mask[labels], values, 0)

        sample_mask = view.batch["sample_mask"]
        count = view.mix(lambda labels: 1.0 * included_mask[labels]).sum(where=sample_mask)
        return {"loss": view.mix(compute_losses).sum(where=sample_mask) / jnp.maximum(count, 1)}


@struct.dataclass
class Distilled:
    """CE + kd·KL(teacher ‖ student) over the teacher's classes."""

    cross_entropy: CrossEntropy
    teacher: Teacher
    kd: float
    temperature: float

    def __call__(self, view: View) -> Metrics:
        return self.compute_metrics(view, view.run(self.teacher))

    def compute_metrics(self, view: View, old: Outputs) -> Metrics:
        """Compute the loss from the teacher's outputs `old`."""
        class_mask, ce = jnp.asarray(self.teacher.class_mask), self.cross_entropy(view)["loss"]
        logits = view.outputs.logits
        kd = view.mean(losses.distillation_loss(logits, old.logits, class_mask, self.temperature))
        return {"loss": ce + self.kd * kd, "ce": ce, "kd": kd}


@struct.dataclass
class Svdl:
    """CE + λ₁·KD + λ₂·(α·boundary + (1 − α)·feature): equations 8 and 11 of Zhang et al.

    The last two terms use the examples that the batch's "exemplar_mask" column selects.
    `sums_feature_map` selects the feature term's reduction.
    """

    distilled: Distilled
    weight: float
    alpha: float
    sums_feature_map: bool = False

    def __call__(self, view: View) -> Metrics:
        new, old = view.outputs, view.run(self.distilled.teacher)
        mask = view.batch["sample_mask"] & view.batch["exemplar_mask"]
        distances = losses.boundary_alignment_loss(new.features, old.features)
        boundary = losses.masked_mean(distances, mask)
        errors = losses.feature_alignment_loss(new.maps[2], old.maps[2], self.sums_feature_map)
        feature = losses.masked_mean(errors, mask)
        metrics = self.distilled.compute_metrics(view, old)
        loss = metrics["loss"] + self.weight * (self.alpha * boundary + (1 - self.alpha) * feature)
        return metrics | {"loss": loss, "boundary": boundary, "feature": feature}


@struct.dataclass
class EwcPenalty:
    """½·Σ importance·(θ − anchor)² (Kirkpatrick et al., 2017)."""

    anchor: ArrayTree
    importance: ArrayTree

    @classmethod
    def from_fisher(
        cls, weights: ArrayTree, fisher: ArrayTree, scale: float, rate: float, class_count: int
    ) -> Self:
        """Build the penalty.

        Args:
            weights: The network whose parameters are the anchor.
            fisher: The diagonal Fisher information of those parameters.
            scale: The weight of the penalty, λ.
            rate: The learning rate. SGD would diverge with an importance above its inverse.
            class_count: The number of classes of the network that trains.

        Returns:
            The penalty.
        """
        importance = jax.tree.map(lambda leaf: np.minimum(scale * leaf, 1 / rate), fisher)
        trees, row_count = (weights["params"], importance), round_up_row_count(class_count)
        return cls(*(resize_parameter_tree(tree, row_count, weights) for tree in trees))

    def __call__(self, params: ArrayTree) -> Array:
        return ewc_penalty(params, self.anchor, self.importance) / 2


def compute_cross_entropy(logits: Array, labels: Array, output_mask: Array) -> Array:
    """Return each row's cross-entropy over the outputs in `output_mask`."""
    return losses.cross_entropy(logits, labels, jnp.where(output_mask, 0, -jnp.inf))


def get_ignored_svdl_keys(config: LossConfig) -> IgnoredKeys:
    """Return the keys of `Svdl` that a weight of 0 in `config` disables."""
    kd_rule = not config.kd, "loss.kd", ["loss.temperature"]
    return collect_ignored_keys([kd_rule, (not config.svdl, "loss.svdl", ["loss.alpha"])])
