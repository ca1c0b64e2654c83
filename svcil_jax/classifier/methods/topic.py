"""TOPIC (Tao et al., 2020), in its variant with the anchor loss only.

A neural gas selects anchor images, whose features later tasks must preserve.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from flax import struct
from scipy.special import softmax

from svcil_jax.classifier import inference
from svcil_jax.classifier.memory.exemplars import HerdingMemory
from svcil_jax.classifier.methods.trained import EXEMPLAR_KEYS, Trained
from svcil_jax.classifier.objectives import compute_cross_entropy
from svcil_jax.classifier.task import ExemplarSet, Task
from svcil_jax.classifier.training import Phase, Teacher, View
from svcil_jax.losses import classification as losses
from svcil_jax.runtime.devices import pad_rows
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.samplers import Batch, RandomSampler, RowSelection
from svcil_jax.training.step import Metrics

# The published weight applies to a mean over this many features. A mean over the actual number
# would weaken the loss on a wider network, since the features have unit length.
_PUBLISHED_FEATURE_SIZE = 64
_GAS_ITERATION_COUNT, _FINAL_GAS_RANGE = 30, 0.01


def select_by_neural_gas(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Fit a batch neural gas (Cottrell et al., 2006), and select the point nearest to each node.

    Args:
        points: The features of one class.
        count: The number of nodes, at most that of `points`.
        rng: Draws the initial nodes.

    Returns:
        Distinct indices, by descending number of points that their node represents.
    """

    def compute_distances(nodes: np.ndarray) -> np.ndarray:
        return np.square(nodes).sum(1)[:, None] - 2 * nodes @ points.T + np.square(points).sum(1)

    nodes = points[rng.permutation(len(points))[:count]]
    for gas_range in np.geomspace(count / 2, _FINAL_GAS_RANGE, _GAS_ITERATION_COUNT):
        ranks = compute_distances(nodes).argsort(0).argsort(0)
        nodes = softmax(-ranks / gas_range, axis=1) @ points
    distances, indices = compute_distances(nodes), []
    for node in np.argsort(-np.bincount(distances.argmin(0), minlength=count), kind="stable"):
        indices.append(distances[node].argmin())
        distances[:, indices[-1]] = np.inf
    return np.array(indices)


class AnchorMemory(HerdingMemory):
    """A class is ranked by a neural gas when it gains images, and is otherwise truncated."""

    def add_samples(self, task: Task, weights: ArrayTree) -> ExemplarSet:
        images, labels = task.append_exemplars()
        features = inference.build_feature_extractor(self.config.backbone, weights)(images)

        def select(rows: np.ndarray, quota: int) -> np.ndarray:
            if labels[rows[0]] not in task.labels or not self.config.memory.is_capped:
                return rows[:quota]
            return rows[select_by_neural_gas(features[rows], min(quota, len(rows)), task.rng)]

        anchors, rows = self._store_exemplars(task, select)
        task.measure(memory_items=len(rows))
        return anchors


class AnchorSampler(RandomSampler):
    """Samples `batch_size` of the task's images, and then as many anchors."""

    columns: Batch
    batch_size: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil((~self.columns["anchor_mask"]).sum() / self.batch_size)

    @classmethod
    def create(cls, columns: Batch, batch_size: int, seed: int) -> Self:
        return cls(seed, columns, batch_size)

    def draw_batch(self, rng: np.random.Generator) -> Batch:
        mask = self.columns["anchor_mask"]
        # There are no anchors if the task replaces every class.
        groups = [np.flatnonzero(group) for group in (~mask, mask) if group.any()]
        rows = np.concatenate([np.resize(rng.permutation(g), self.batch_size) for g in groups])
        batch = {"label": self.columns["label"][rows], "anchor_mask": mask[rows]}
        return batch | {"image": RowSelection(self.columns["image"], rows)}


@struct.dataclass
class TopicLoss:
    """Cross-entropy on the task's images and on the anchors, plus the anchors' displacement."""

    teacher: Teacher
    weight: float
    anchor_ce_weight: float

    def __call__(self, view: View) -> Metrics:
        sample_mask, anchor_mask = view.batch["sample_mask"], view.batch["anchor_mask"]
        features, logits = view.outputs.features, view.outputs.logits
        errors = compute_cross_entropy(logits, view.labels, view.live)
        ce = losses.masked_mean(errors, sample_mask & ~anchor_mask)
        ce += self.anchor_ce_weight * losses.masked_mean(errors, sample_mask & anchor_mask)
        distances = losses.boundary_alignment_loss(features, view.run(self.teacher).features)
        anchor = losses.masked_mean(distances, sample_mask & anchor_mask) / _PUBLISHED_FEATURE_SIZE
        return {"loss": ce + self.weight * anchor, "ce": ce, "anchor": anchor}


class Topic(Trained):
    """Trains the last residual block, and the head's rows of the new classes."""

    reads = [*EXEMPLAR_KEYS, "topic"]
    defaults = {"memory.size": 400}
    memory_class = AnchorMemory

    def phases(self, task: Task) -> list[Phase]:
        config, train = self.config.topic, self.config.train
        images, labels = self.with_memory(task)
        names = "head", "head_bias"
        epoch_step_count = math.ceil(len(task.labels) / train.batch_size)
        phase = Phase(
            images,
            labels,
            TopicLoss(self.teacher(task), config.weight, config.anchor_ce),
            {"anchor_mask": np.arange(len(labels)) >= len(task.labels)},
            start={name: pad_rows(task.old["params"][name], task.classes) for name in names},
            fixed=names,
            sampler=AnchorSampler.create,
            is_trainable=_LastBlockFilter.from_weights(task.old),
            use_running_statistics=True,
            step_count=max(config.min_steps, train.effective_later_epochs * epoch_step_count),
            # A mixed or rotated anchor would not mark the features of its class.
            augment=replace(self.config.augment, cutmix=0, rotate=0, permute=0),
        )
        return [phase]


@dataclass(frozen=True)
class _LastBlockFilter:
    """Selects the head and the last residual block. Equal filters share a program."""

    block_name: str

    @classmethod
    def from_weights(cls, weights: ArrayTree) -> Self:
        names = (name for name in weights["params"]["backbone"] if "_block" in name)
        return cls(max(names, key=lambda name: [*map(int, re.findall(r"\d+", name))]))

    def __call__(self, path: str) -> bool:
        return path.startswith(("head", f"backbone/{self.block_name}/"))
