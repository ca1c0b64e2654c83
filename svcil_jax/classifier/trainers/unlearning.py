"""Unlearning of classes, by training the upper stages again from random weights.

No image, logit or parameter row of a forgotten class takes part. Distillation of the old features
would transfer the class, so it is reserved for cases in which the others would be lost without it.
"""

import math
import re
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from flax import struct

from svcil_jax.classifier import inference, network
from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.objectives import compute_cross_entropy
from svcil_jax.classifier.phase_runner import train_phase
from svcil_jax.classifier.task import Task, reindex_labels
from svcil_jax.classifier.training import Phase, Teacher, View
from svcil_jax.config.fields import flatten_tree, unflatten_tree
from svcil_jax.errors import InputError, format_list
from svcil_jax.losses import classification as losses
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.stage_cache import StageCache
from svcil_jax.training.step import Metrics

_LABEL_WEIGHT, _TEMPERATURE, _FEATURE_WEIGHT = 0.3, 2.0, 10.0
_FEATURE_CUTMIX = 0.5  # Mixed images show the teacher's function between the few real ones.
_MIN_STEP_COUNT = 200
_MAX_ACCURACY_DROP, _CHECK_SAMPLE_COUNT = 0.2, 256
_VARIANT_HEAD_NAMES = "variant_head", "variant_bias"  # `train_phase` initializes them.


@struct.dataclass
class RetrainingLoss:
    """0.3·CE + T²·KL(teacher ‖ student) + feature_weight·(distance of normalized features).

    Attributes:
        teacher: The old network without the forgotten rows. With None there is no feature term,
            and the targets are the column "teacher_logits", which saves a forward pass.
        feature_weight: The weight of the feature term.
        frozen_stage_count: The number of leading stages, whose maps that term omits.
    """

    teacher: Teacher | None
    feature_weight: float
    frozen_stage_count: int = struct.field(pytree_node=False)

    def __call__(self, view: View) -> Metrics:
        new, mask, feature = view.outputs, view.batch["sample_mask"], jnp.zeros(())
        if self.teacher is None:
            targets = view.batch["teacher_logits"]
            mask &= view.batch.get("variant", 0) == 0  # The column does not describe a variant.
        else:
            old, start = view.run(self.teacher), self.frozen_stage_count
            targets = old.logits
            layers = ([*outputs.maps[start:], outputs.features] for outputs in (new, old))
            for pair in zip(*layers, strict=True):
                rows = (layer.reshape(len(layer), -1).astype(jnp.float32) for layer in pair)
                feature += view.mean(losses.boundary_alignment_loss(*rows))
        ce = view.mean(view.mix(lambda y: compute_cross_entropy(new.logits, y, view.live)))
        divergences = losses.distillation_loss(new.logits, targets, view.live, _TEMPERATURE)
        kd = losses.masked_mean(divergences, mask)
        loss = _LABEL_WEIGHT * ce + _TEMPERATURE**2 * kd + self.feature_weight * feature
        return {"loss": loss, "ce": ce, "kd": kd, "feature": feature}


@dataclass(frozen=True)
class RetrainedFilter:
    """Selects the variables that train again, by path. Equal filters share a program.

    Attributes:
        frozen_stage_count: The number of leading stages to exclude, with the stem unless it is 0.
        added_names: The top-level variables that a method added to its network, also excluded.
    """

    frozen_stage_count: int
    added_names: tuple[str, ...]

    def __call__(self, path: str) -> bool:
        if match := re.match(r"backbone/(?:stem|stage(\d+)_)", path):
            return int(match[1] or 1) > self.frozen_stage_count
        return path.partition("/")[0] not in self.added_names


def unlearn_classes(
    config: ClassifierConfig,
    task: Task,
    retained_class_mask: np.ndarray,
    initial: ArrayTree,
    cache: StageCache,
) -> ArrayTree:
    """Replace the upper stages of `task.old`, and train them on the retained classes.

    Args:
        config: The model's settings.
        task: Its examples and exemplars must include every retained class.
        retained_class_mask: The classes that remain.
        initial: Random weights of the network, with no class row.
        cache: Holds the checkpoints.

    Returns:
        The weights, with rows for the retained classes only.

    Raises:
        InputError: If the default step count does not restore the retained classes.
    """
    images, labels = task.append_exemplars()
    rows = np.flatnonzero(retained_class_mask[labels])
    images, labels = images[rows], reindex_labels(labels[rows], retained_class_mask)
    old = network.select_class_rows(task.old, retained_class_mask)
    initial = network.add_class_rows(initial, network.get_class_count(old), task.rng)
    frozen_stage_count = max(config.backbone.stage_count - config.forget.stages, 0)
    weights, is_retrained = reinitialize_weights(old, initial, frozen_stage_count)

    feature_weight = _choose_feature_weight(config, task, is_retrained.added_names)
    teacher = Teacher(*network.pad_class_rows(old)) if feature_weight else None
    old_logits = inference.build_logit_function(config.backbone, old, task.network)(images)[0]
    step_count = config.train.epochs * math.ceil(len(labels) / config.train.batch_size)
    step_count = max(min(step_count, config.train.max_steps or step_count), _MIN_STEP_COUNT)
    phase = Phase(
        images,
        labels,
        RetrainingLoss(teacher, feature_weight, frozen_stage_count),
        {} if teacher else {"teacher_logits": np.nan_to_num(old_logits, neginf=0)},
        network=task.network,
        is_trainable=is_retrained,
        step_count=config.forget.steps or step_count,
        augment=replace(config.augment, cutmix=_FEATURE_CUTMIX if teacher else 0),
    )
    config = replace(config, train=replace(config.train, decay="cosine", max_steps=None))
    weights = train_phase(phase, weights, 0, config, int(task.rng.integers(2**31)), cache)
    _check_accuracy(config, task, phase, weights, old_logits)
    task.measure(retraining_images=len(labels), feature_weight=feature_weight)
    return weights


def reinitialize_weights(
    old: ArrayTree, initial: ArrayTree, frozen_stage_count: int
) -> tuple[ArrayTree, RetrainedFilter]:
    """Return `old` with the variables to retrain taken from `initial`, and their filter."""
    old = network.remove_variables(old, _VARIANT_HEAD_NAMES)
    added_names = tuple(sorted(old["params"].keys() - initial["params"].keys()))
    is_retrained = RetrainedFilter(frozen_stage_count, added_names)
    replacements = {
        path: value
        for path, value in flatten_tree(initial, "/").items()
        if is_retrained(path.partition("/")[2])
    }
    return unflatten_tree(flatten_tree(old, "/") | replacements, "/"), is_retrained


def _choose_feature_weight(
    config: ClassifierConfig, task: Task, added_names: tuple[str, ...]
) -> float:
    """Return `forget.feature_weight` or its default, with a notice unless it is 0."""
    if (weight := config.forget.feature_weight) is not None:
        reason = f"forget.feature_weight is {weight}"
    elif added_names:
        weight = _FEATURE_WEIGHT
        reason = f"the method's parameters depend on them ({format_list(added_names)})"
    else:
        weight = _FEATURE_WEIGHT if task.has_few_images else 0.0
        reason = "the images are too few to preserve the other classes otherwise"
    if weight:
        task.monitor.notice(
            f"Traces of the class will remain: forget distills the old features, because {reason}."
        )
    return weight


def _check_accuracy(
    config: ClassifierConfig, task: Task, phase: Phase, weights: ArrayTree, old_logits: np.ndarray
) -> None:
    """Detect underfitting. The old network has seen every image, so none could test more."""
    rows = np.sort(task.rng.permutation(len(phase.labels))[:_CHECK_SAMPLE_COUNT])
    compute_outputs = inference.build_output_function(
        config.backbone, weights, task.network, "logits", "features"
    )
    logits, features = compute_outputs(phase.images[rows])
    inference.require_finite(features)
    before, after = (np.mean(z.argmax(1) == phase.labels[rows]) for z in (old_logits[rows], logits))
    if before - after <= _MAX_ACCURACY_DROP + len(rows) ** -0.5:  # The root is sampling error.
        return
    message = (
        f"After {phase.step_count} steps of forget, the network classifies {after:.0%} of the "
        f"retained classes' images correctly, and before it {before:.0%}."
    )
    if config.forget.steps is None:
        raise InputError(f"{message} Nothing has changed. Give more of them with --images.")
    task.monitor.notice(f"{message} forget.steps is too low.")
