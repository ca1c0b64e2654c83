"""Feature-space replay with bias correction: a reading of the abstract of Sun, Yu and Xu (2024).

After the first task the lower stages are frozen, so the class means of their output never drift. A
new image's maps, translated from its class's mean to another's, represent that other class.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from scipy.optimize import minimize
from scipy.special import log_softmax

from svcil_jax.classifier.methods.prototype_replay import update_class_rows
from svcil_jax.classifier.methods.trained import Trained
from svcil_jax.classifier.network import (
    Network,
    Outputs,
    get_class_count,
    pad_class_rows,
    round_up_row_count,
)
from svcil_jax.classifier.objectives import compute_cross_entropy
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, View
from svcil_jax.config.resolution import IgnoredKeys
from svcil_jax.errors import InputError
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.runtime.devices import pad_rows
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.optimizers import Adam
from svcil_jax.training.step import Metrics

_BALANCED_COUNT = 32  # examples of each class, on which the scales are fitted
_SCALE_PENALTY = 0.1  # Separable examples would otherwise make the scales grow without bound.
_BATCH_SIZE = 32


@dataclass(frozen=True)
class StageSplit:
    """A network divided after its first `frozen_count` stages. Calling it filters parameters."""

    config: BackboneConfig
    frozen_count: int

    def __call__(self, path: str) -> bool:
        """Return whether the parameter at `path` is above the frozen stages."""
        stages = range(self.frozen_count + 1, self.config.stage_count + 1)
        prefixes = tuple(f"backbone/stage{stage}" for stage in stages)
        return not path.startswith("backbone/") or path.startswith(prefixes)

    def compute_maps(self, weights: ArrayTree, class_mask: Array, images: Array) -> Array:
        """Return the output of the frozen stages."""
        outputs = cast(Outputs, Network(self.config).apply(weights, images, class_mask))
        return outputs.maps[self.frozen_count - 1]

    def compute_logits(self, weights: ArrayTree, class_mask: Array, maps: Array) -> Array:
        """Return the network's logits, with `maps` in place of the frozen stages' output."""
        first_call = f"stage{self.frozen_count + 1}_block1", "__call__"

        def replace_input(
            call: Callable, args: tuple, kwargs: dict, context: nn.module.InterceptorContext
        ) -> object:
            if (context.module.name, context.method_name) == first_call:
                args = maps.transpose(1, 2, 0, 3), *args[1:]
            return call(*args, **kwargs)

        # The frozen stages' result on this placeholder is unused, so the compiler removes them.
        channel_count = weights["params"]["backbone"]["stem"]["kernel"].shape[2]
        pixels = jnp.zeros((len(maps), 1, 1, channel_count))
        with nn.intercept_methods(replace_input):
            return cast(Outputs, Network(self.config).apply(weights, pixels, class_mask)).logits


def translate_maps(maps: Array, means: Array, sources: Array, targets: Array) -> Array:
    """Compute relu(h − μ_source + μ_target). Negative values would identify replayed maps."""
    return nn.relu(maps + (means[targets] - means[sources])).astype(maps.dtype)


@struct.dataclass
class FserLoss:
    """Cross-entropy on the images, and on their translations to uniformly drawn old classes.

    Attributes:
        split: The network.
        statistics: Its batch statistics, which are frozen.
        means: The mean maps of every class, old and new, padded like the head.
        old_class_count: The number of leading classes that are replayed.
        weight: The weight of the replay term.
    """

    split: StageSplit = struct.field(pytree_node=False)
    statistics: ArrayTree
    means: np.ndarray
    old_class_count: int
    weight: float

    def __call__(self, view: View) -> Metrics:
        targets = jax.random.randint(view.key, view.labels.shape, 0, self.old_class_count)
        maps = view.outputs.maps[self.split.frozen_count - 1]
        maps = translate_maps(maps, jnp.asarray(self.means), view.labels, targets)
        weights = {"params": view.params, "batch_stats": self.statistics}
        logits = self.split.compute_logits(weights, view.live, maps)
        ce = view.mean(compute_cross_entropy(view.outputs.logits, view.labels, view.live))
        replay = view.mean(compute_cross_entropy(logits, targets, view.live))
        return {"loss": ce + self.weight * replay, "ce": ce, "replay": replay}


def fit_task_scales(logits: np.ndarray, labels: np.ndarray, class_tasks: np.ndarray) -> np.ndarray:
    """Return the logit scale of each class, which the classes of one task share.

    Args:
        logits: Those of a balanced set, without padding.
        labels: Its class indices.
        class_tasks: The index of the task that added each class.

    Returns:
        The scales s that minimize the mean cross-entropy plus a penalty on each task's (log s)².
    """
    label_mask = labels[:, None] == np.arange(len(class_tasks))

    def compute_loss(log_scales: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = logits * np.exp(log_scales)[class_tasks]
        log_probabilities = log_softmax(scaled, 1)
        loss = _SCALE_PENALTY * log_scales @ log_scales - log_probabilities[label_mask].mean()
        class_gradients = ((np.exp(log_probabilities) - label_mask) * scaled).mean(0)
        return loss, np.bincount(class_tasks, class_gradients) + 2 * _SCALE_PENALTY * log_scales

    result = minimize(compute_loss, np.zeros(class_tasks.max() + 1), method="L-BFGS-B", jac=True)
    return np.exp(result.x)[class_tasks].astype(np.float32)


class Fser(Trained):
    """Stores each class's mean maps, the index of its task, and that task's logit scale."""

    reads = ["fser"]

    @property
    def split(self) -> StageSplit:
        backbone = self.config.backbone
        return StageSplit(backbone, backbone.stage_count - self.config.fser.trained_stages)

    def get_ignored_keys(self) -> IgnoredKeys:
        keys = "augment.cutmix", "train.later_learning_rate"
        return super().get_ignored_keys() | dict.fromkeys(keys, "method")

    def check_capacity(
        self, class_count: int, shape: tuple[int, ...], overhead_bytes: int = 0
    ) -> None:
        super().check_capacity(class_count, shape, overhead_bytes)
        if self.split.frozen_count < 1:
            backbone = self.config.backbone
            raise InputError(
                f"fser.trained_stages must be below the {backbone.stage_count} stages of "
                f"{backbone.name}, got {self.config.fser.trained_stages}. The default is 1."
            )

    def phases(self, task: Task) -> list[Phase]:
        config, old = self.config.fser, task.old
        means = pad_rows(self._compute_means(task, old), round_up_row_count(task.classes))
        phase = Phase(
            task.examples,
            task.labels,
            FserLoss(self.split, old["batch_stats"], means, get_class_count(old), config.weight),
            optimizer=partial(Adam, weight_decay=self.config.train.weight_decay),
            learning_rate=config.learning_rate,
            is_trainable=self.split,
            use_running_statistics=True,
        )
        return [phase]

    def finish(self, task: Task, weights: ArrayTree) -> ArrayTree:
        means, old_tasks = self._compute_means(task, weights), task.kept.get("tasks", [])
        class_tasks = np.full(task.classes, max(old_tasks, default=-1) + 1, np.int32)
        class_tasks[: len(old_tasks)] = old_tasks
        scales = np.ones(task.classes, np.float32)
        if class_tasks.any():
            scales = fit_task_scales(*self._score_balanced_set(task, weights, means), class_tasks)
        return {"means": means, "tasks": class_tasks, "scales": scales}

    def predictor(self, tree: ArrayTree) -> list[BatchedFunction]:
        params, scales = tree["weights"]["params"], tree["kept"]["scales"]
        head = {"head": scales[:, None] * params["head"], "head_bias": scales * params["head_bias"]}
        return super().predictor(tree | {"weights": tree["weights"] | {"params": params | head}})

    def _compute_means(self, task: Task, weights: ArrayTree) -> np.ndarray:
        arrays = pad_class_rows(weights)
        extract = BatchedFunction(StageSplit.compute_maps, (self.split,), arrays, _BATCH_SIZE)
        return update_class_rows(task, "means", lambda mask: extract(task.examples[mask]).mean(0))

    def _score_balanced_set(
        self, task: Task, weights: ArrayTree, means: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return logits and labels, of real images for the task's classes and replayed others."""
        labels = np.arange(task.classes, dtype=np.int32).repeat(_BALANCED_COUNT)
        rows = task.rng.integers(len(task.labels), size=len(labels))
        for label in np.unique(task.labels):
            class_rows = np.flatnonzero(task.labels == label)
            rows[labels == label] = task.rng.choice(class_rows, _BALANCED_COUNT)
        weights, class_mask = pad_class_rows(weights)
        arrays = weights, class_mask, pad_rows(means, len(class_mask))
        replay = BatchedFunction(_compute_replay_logits, (self.split,), arrays, _BATCH_SIZE)
        return replay(task.examples[rows], task.labels[rows], labels)[:, : task.classes], labels


def _compute_replay_logits(
    split: StageSplit,
    weights: ArrayTree,
    class_mask: Array,
    means: Array,
    images: Array,
    sources: Array,
    targets: Array,
) -> Array:
    maps = translate_maps(split.compute_maps(weights, class_mask, images), means, sources, targets)
    return split.compute_logits(weights, class_mask, maps)
