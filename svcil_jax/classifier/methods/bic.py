"""Bias correction (Wu et al., 2019).

A task's scale and offset are multiplied into its rows of the head, so they also apply in the next
teacher, and the network needs no further layer.
"""

import numpy as np

from svcil_jax.classifier import network
from svcil_jax.classifier.methods.replay import Replay
from svcil_jax.classifier.methods.wa import InterpolatedLoss
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, PhaseGenerator
from svcil_jax.storage.store import ArrayTree


def select_validation_mask(
    labels: np.ndarray, count_per_class: int, rng: np.random.Generator
) -> np.ndarray:
    """Select up to `count_per_class` rows, equally many of each class, and never a whole class."""
    count = min(count_per_class, np.bincount(labels).min() - 1)
    mask = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        mask[rng.permutation(np.flatnonzero(labels == label))[: max(count, 0)]] = True
    return mask


def fit_correction(
    logits: np.ndarray, labels: np.ndarray, old_class_count: int, weight_decay: float
) -> tuple[float, float]:
    """Fit α·z + β for the logits z of the new classes.

    Args:
        logits: The unpadded logits of the held-out images.
        labels: Their class indices.
        old_class_count: The number of leading columns that are not corrected.
        weight_decay: The weight of ((α − 1)² + β²) / 2, which is added to the cross-entropy.

    Returns:
        α and β at the minimum of this convex loss.
    """
    from scipy.optimize import minimize  # Its import is slow, and prediction does not need it.
    from scipy.special import log_softmax

    new_mask = np.arange(logits.shape[1]) >= old_class_count

    def compute_loss(pair: np.ndarray) -> float:
        corrected = np.where(new_mask, pair[0] * logits.astype(np.float64) + pair[1], logits)
        penalty = weight_decay * np.square(pair - [1, 0]).sum() / 2
        return penalty - log_softmax(corrected, axis=1)[np.arange(len(labels)), labels].mean()

    scale, offset = minimize(compute_loss, [1.0, 0.0], tol=1e-7).x
    return float(scale), float(offset)


def apply_correction(
    weights: ArrayTree, old_class_count: int, scale: float, offset: float
) -> ArrayTree:
    """Return `weights` whose logits z after `old_class_count` are `scale`·z + `offset`."""
    head, biases = (np.array(weights["params"][name]) for name in ("head", "head_bias"))
    head[old_class_count:] *= scale
    biases[old_class_count:] = scale * biases[old_class_count:] + offset
    return network.set_parameters(weights, {"head": head, "head_bias": biases}, ())


class Bic(Replay):
    """Trains with the loss of `wa`, and fits a correction on a balanced held-out set."""

    reads = [*Replay.reads, "loss.temperature", "bic"]

    def phases(self, task: Task) -> PhaseGenerator:
        config, (images, labels) = self.config, self.with_memory(task)
        old_count, exemplar_count = (
            network.get_class_count(task.old),
            len(labels) - len(task.labels),
        )
        count = max(int(config.bic.validation * exemplar_count / old_count), 1)
        has_correction = config.bic.validation and task.classes > old_count
        mask = select_validation_mask(labels, count if has_correction else 0, task.rng)
        teacher, temperature = self.teacher(task), config.loss.temperature
        loss = InterpolatedLoss.from_teacher(teacher, task.classes, temperature)
        weights = yield Phase(images[np.flatnonzero(~mask)], labels[~mask], loss)
        if not mask.any():
            return weights
        logits = self.to_outputs(weights, "logits")(images[np.flatnonzero(mask)])[:, : task.classes]
        scale, offset = fit_correction(logits, labels[mask], old_count, config.bic.weight_decay)
        task.measure(bias_scale=scale, bias_offset=offset)
        return apply_correction(weights, old_count, scale, offset)
