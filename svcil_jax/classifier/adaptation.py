"""An adapter that trains on the first task and is then frozen, and the samples that it retains.

Later samples are only features, so they can be removed exactly. The adapter's own samples cannot,
and every operation that would delete or relabel one is rejected.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from svcil_jax.classifier.methods.base import Method
from svcil_jax.classifier.task import Task
from svcil_jax.errors import InputError, format_list
from svcil_jax.model.ingestion import TrainingData
from svcil_jax.model.labels import Label
from svcil_jax.model.state import ModelState
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.stage_cache import StageCache

REMEDY = (
    "Nothing has changed. To remove data from the adapter, learn the remaining images into a new "
    "model and delete this one. Forgetting all classes at once also deletes the adapter."
)


def train_first_adapter(method: Method, task: Task, cache: StageCache) -> ArrayTree:
    """Train an adapter by `method.first_phases`.

    Args:
        method: A method whose examples are pretrained features.
        task: The model's first task, with pixels as its examples.
        cache: Holds the checkpoints.

    Returns:
        The model's weights: "adapter", and the arrays of its AdapterSamples.
    """
    # They import Flax, which `forget` does not need.
    from svcil_jax.classifier.adapter_network import ADAPTER_NAME, AdapterNetwork
    from svcil_jax.classifier.trainers.adapter import AdapterTrainer
    from svcil_jax.nets.lora import scale_adapter

    module = AdapterNetwork(method.backbone_loader)
    trainer = AdapterTrainer(method.config, method.first_phases, None, module)
    shape, rng = task.examples.shape[1:], np.random.default_rng(method.config.seed)
    trainer.check_example_shape(shape)
    task = replace(task, old=trainer.build_network(shape), rng=rng, network=module)
    adapter = trainer.train(task, cache)["params"][ADAPTER_NAME]
    # Interpolating toward the pretrained weights limits overfitting (Wortsman et al., 2022).
    adapter = scale_adapter(adapter, method.config.backbone.adapter_scale)
    order = np.argsort(task.hashes, kind="stable")  # It hides the order of learning.
    samples = {"hashes": task.hashes[order], "labels": task.labels[order]}
    return {"adapter": adapter, "adapter_samples": samples}


@dataclass(frozen=True)
class AdapterSamples:
    """The samples that a frozen adapter trained on. There are none in any other model.

    Attributes:
        classes: The model's classes. The adapter's come first, and are never removed.
        hashes: The hash of each sample.
        labels: Its index into `classes`.
    """

    classes: list[Label]
    hashes: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_state(cls, state: ModelState) -> Self:
        empty = {"hashes": np.zeros(0, np.uint64), "labels": np.zeros(0, np.int32)}
        return cls(state.classes, **state.weights.get("adapter_samples", empty))

    def check_classes_retained(self, remaining_classes: Sequence[Label]) -> None:
        """Raise InputError if `remaining_classes` lacks a class of the adapter."""
        remaining = set(remaining_classes)
        removed_mask = np.array([label not in remaining for label in self.classes], bool)
        self._reject(removed_mask[self.labels], "remove")

    def check_samples_retained(self, hashes: np.ndarray, new_label: Label | None) -> None:
        """Raise InputError unless the adapter's samples among `hashes` have `new_label` already."""
        changed_mask = np.array([label != new_label for label in self.classes], bool)[self.labels]
        verb = "delete" if new_label is None else "relabel"
        self._reject(changed_mask & np.isin(self.hashes, hashes), f"{verb} these samples of")

    def check_training_data(self, data: TrainingData) -> None:
        """Raise InputError if learning `data` would relabel or discard a sample of the adapter."""
        if not len(self.hashes):
            return
        relabelled = np.fromiter(data.previous_labels, np.uint64)
        self._reject(np.isin(self.hashes, relabelled), "relabel these samples of")
        given = set(zip(data.hashes.tolist(), data.labels, strict=True))
        for index in np.unique(self.labels):
            if (label := self.classes[index]) in data.changes.replaced:
                missing_mask = np.array([(h, label) not in given for h in self.hashes.tolist()])
                self._reject(missing_mask & (self.labels == index), "replace the samples of")

    def _reject(self, sample_mask: np.ndarray, action: str) -> None:
        if labels := [repr(self.classes[index]) for index in np.unique(self.labels[sample_mask])]:
            raise InputError(
                f"This classifier cannot {action} {format_list(labels)}: its adapter trained on "
                f"those images in the first task, and would retain them. {REMEDY}"
            )
