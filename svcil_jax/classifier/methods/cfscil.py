"""C-FSCIL (Hersche et al., 2022): a projection makes the class prototypes nearly orthogonal.

The backbone is fixed after the base task. Each task refits the projection to the class means.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from svcil_jax.classifier import inference
from svcil_jax.classifier.heads.base import scorer
from svcil_jax.classifier.methods.episodic import (
    MOMENTUM,
    EpisodeLayout,
    Episodic,
    scale_to_unit_rms,
)
from svcil_jax.classifier.network import round_up_row_count
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, View
from svcil_jax.losses.classification import l2_normalize_smooth, masked_mean
from svcil_jax.runtime import devices
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.stage_cache import StageCache
from svcil_jax.training.step import Metrics

_STEEPNESS = 10
_LOGIT_SCALE = 16  # It changes no label.
_NUDGING_STEP_COUNT, _NUDGING_LEARNING_RATE = 100, 0.1
_REFIT_STEP_COUNTS = {2: 10, 3: 50}  # by mode


def project_features(params: ArrayTree, features: Array) -> Array:
    """Apply the linear layer g."""
    return features @ params["kernel"] + params["bias"]


def compute_similarities(a: Array, b: Array) -> Array:
    """Return the cosine of tanh aᵢ and tanh bⱼ, for all pairs of rows."""
    return l2_normalize_smooth(jnp.tanh(a)) @ l2_normalize_smooth(jnp.tanh(b)).T


@struct.dataclass
class CfscilLoss:
    """Binary cross-entropy of an episode's soft absolute similarities, normalized over classes."""

    layout: EpisodeLayout

    def __call__(self, view: View) -> Metrics:
        means, queries, targets = self.layout.split_features(view)
        project = partial(project_features, view.params["projection"])
        keys = jax.lax.stop_gradient(self.layout.shot_count * project(means))
        similarities = compute_similarities(project(queries), keys)
        scores = sum(jax.nn.sigmoid(_STEEPNESS * (s - 0.5)) for s in (similarities, -similarities))
        scores /= jnp.sum(scores, 1, keepdims=True)
        target_mask = targets[:, None] == np.arange(len(means))
        return {"loss": -jnp.log(jnp.where(target_mask, scores, 1 - scores)).mean()}


def compute_alignment_loss(rows: Array, targets: Array, class_mask: Array) -> Array:
    """Return the mean over the classes of 1 − similarity(row, target)."""
    products = l2_normalize_smooth(jnp.tanh(rows)) * l2_normalize_smooth(jnp.tanh(targets))
    return masked_mean(1 - products.sum(1), class_mask)


def compute_nudging_loss(targets: Array, prototypes: Array, class_mask: Array) -> Array:
    """Return the mean over pairs of e^4s + e^−4s − 2, plus the deviation from `prototypes`."""
    pair_mask = jnp.triu(class_mask[:, None] & class_mask, 1)
    penalties = 2 * jnp.cosh(4 * compute_similarities(targets, targets)) - 2
    deviation = compute_alignment_loss(targets, prototypes, class_mask)
    return masked_mean(penalties.ravel(), pair_mask.ravel()) + deviation


@partial(devices.jit, static_argnums=0)
def refit_projection(
    mode: int,
    params: ArrayTree,
    means: Array,
    class_mask: Array,
    learning_rate: float,
    weight_decay: float,
) -> ArrayTree:
    """Fit the projection of the class means to bipolar (mode 2) or nudged (mode 3) prototypes.

    Args:
        mode: 2 or 3.
        params: The projection's parameters.
        means: Each class's mean feature.
        class_mask: The rows of `means` that are not padding.
        learning_rate: SGD's learning rate.
        weight_decay: Its L2 penalty.

    Returns:
        The new parameters.
    """
    prototypes = project_features(params, means)
    if mode == 2:
        targets = jnp.sign(prototypes)
    else:
        nudging_loss = partial(compute_nudging_loss, prototypes=prototypes, class_mask=class_mask)
        targets = _minimize(nudging_loss, prototypes, _NUDGING_LEARNING_RATE, _NUDGING_STEP_COUNT)

    def compute_loss(params: ArrayTree) -> Array:
        loss = compute_alignment_loss(project_features(params, means), targets, class_mask)
        return loss + weight_decay / 2 * optax.tree.norm(params, squared=True)

    return _minimize(compute_loss, params, learning_rate, _REFIT_STEP_COUNTS[mode])


def _minimize[T](loss: Callable[[T], Array], start: T, learning_rate: float, step_count: int) -> T:
    optimizer = optax.sgd(learning_rate, MOMENTUM, nesterov=True)

    def run_step(_: int, state: tuple) -> tuple:
        values, optimizer_state = state
        updates, optimizer_state = optimizer.update(jax.grad(loss)(values), optimizer_state)
        return optax.apply_updates(values, updates), optimizer_state

    return jax.lax.fori_loop(0, step_count, run_step, (start, optimizer.init(start)))[0]


class Cfscil(Episodic):
    """Stores each class's mean feature, and predicts by the absolute similarity of projections."""

    reads = ["cfscil"]

    def build_episode_phase(self, task: Task) -> Phase:
        config, size = self.config.cfscil, inference.get_feature_size(self.config.backbone)
        layout = EpisodeLayout(min(config.ways, task.classes), config.shots, config.queries)
        bound = (6 / (size + config.width)) ** 0.5
        kernel = task.rng.uniform(-bound, bound, (size, config.width))
        start = {"projection": {"kernel": kernel, "bias": np.zeros(config.width)}}
        loss, rate = CfscilLoss(layout), config.learning_rate
        return self._build_phase(task, loss, config.length, start=start, learning_rate=rate)

    def learn(self, task: Task, cache: StageCache) -> tuple[ArrayTree, ArrayTree]:
        (weights, kept), config = super().learn(task, cache), self.config.cfscil
        if config.mode == 1:
            return weights, kept
        row_count, params = round_up_row_count(task.classes), weights["params"]
        projection = refit_projection(
            config.mode,
            params["projection"],
            devices.pad_rows(self.compute_means(kept), row_count),
            np.arange(row_count) < task.classes,
            config.learning_rate,
            self.config.train.weight_decay,
        )
        projection = jax.tree.map(inference.require_finite, jax.device_get(projection))
        return weights | {"params": params | {"projection": projection}}, kept

    def scorer(self, kept: ArrayTree) -> BatchedFunction:
        prototypes = project_features(kept["projection"], self.compute_means(kept))
        return scorer(_compute_logits, prototypes, shared=(kept["projection"],))


def _compute_logits(features: Array, prototypes: Array, params: ArrayTree) -> Array:
    queries = project_features(params, scale_to_unit_rms(features))
    return _LOGIT_SCALE * abs(compute_similarities(queries, prototypes))
