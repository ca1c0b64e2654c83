"""A method: the composition of a backbone trainer, a memory and a head."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.heads.base import Head
from svcil_jax.classifier.memory.base import Memory, RowwiseMemory
from svcil_jax.classifier.task import Task, reindex_labels
from svcil_jax.classifier.trainers.base import BackboneTrainer
from svcil_jax.config.fields import Settings, dump_config, flatten_tree, unflatten_tree
from svcil_jax.config.resolution import IgnoredKeys
from svcil_jax.data.round_trip import round_trip_images
from svcil_jax.pretrained.loader import BackboneLoader
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.stage_cache import StageCache

if TYPE_CHECKING:
    import flax.linen as nn

    from svcil_jax.classifier.training import Phases

CODEC_KEYS = ["memory.codec", "memory.quality"]
_ADAPTER_KEYS = "backbone.adapter_rank", "backbone.adapter_scale"
_COMMON_SECTIONS = ("kind", "method", "seed", "backbone", "augment", "train", "data", "protocol")


class Method(ABC):
    """A class-incremental learning method. docs/own-method.md describes the hooks.

    Attributes:
        defaults: Values of config keys, which replace the usual defaults.
        reads: The keys and sections that it uses, beyond those that every method does.
        supports_frozen_backbone: Whether it accepts a pretrained backbone. With `backbone.adapter`,
            `first_phases` trains the adapter, which is then frozen.
        trains_adapter: Whether it accepts a pretrained backbone with `backbone.adapter`, and trains
            the adapter in every task.
        memory_class: The class of `memory`. Override `memory` if it needs more than the config.
        head_class: Likewise for `head`.
        network_class: Likewise for `network`, from the section `backbone`. None is the default.
        backbone_loader: Loads the pretrained backbone, if the config names one.
    """

    defaults: ClassVar[Settings] = {}
    reads: ClassVar[list[str]] = []
    supports_frozen_backbone: ClassVar[bool] = False
    trains_adapter: ClassVar[bool] = False
    memory_class: ClassVar[type[Memory]] = RowwiseMemory
    head_class: ClassVar[type[Head]]
    network_class: ClassVar["type[nn.Module] | None"] = None

    def __init__(self, config: ClassifierConfig) -> None:
        self.config = config
        self.backbone_loader = BackboneLoader(config.backbone)

    @cached_property
    @abstractmethod
    def trainer(self) -> BackboneTrainer: ...

    @cached_property
    def memory(self) -> Memory:
        return self.memory_class(self.config)

    @cached_property
    def head(self) -> Head:
        return self.head_class(self.config)

    @cached_property
    def network(self) -> "nn.Module | None":
        return self.network_class(self.config.backbone) if self.network_class else None

    @property
    def can_forget(self) -> bool:
        can_unlearn = "forget" in self.reads and not self.config.backbone.has_adapter
        return not self.trainer.is_trainable or can_unlearn

    def first_phases(self, task: Task) -> "Phases":
        """Return the training of the first task. Methods that keep this share it in a sweep."""
        from svcil_jax.classifier.trainers.network import build_base_phases  # It imports Flax.

        return build_base_phases(self.config, task)

    def get_defaults(self) -> Settings:
        """Return `defaults`, with any that depend on other settings."""
        if self.memory.config.memory.bytes or self.defaults.get("memory.bytes"):
            return {"memory.codec": "avif", **self.defaults}
        return self.defaults

    def get_ignored_keys(self) -> IgnoredKeys:
        """Return the keys and sections that have no effect under this config."""
        used = {*_COMMON_SECTIONS, *self.reads, *self.defaults}
        keys = dump_config(self.config)
        unused = [key for key in keys if used.isdisjoint({key, key.split(".")[0]})]
        ignored = {"memory.quality": "memory.codec"} if self.config.memory.codec == "raw" else {}
        if self.config.memory.store == "features":
            ignored = dict.fromkeys(CODEC_KEYS, "memory.store")
        ignored |= self.memory.get_ignored_keys() | dict.fromkeys(unused, "method")
        backbone = self.config.backbone
        if not (self.trainer.is_trainable or backbone.has_adapter or self.memory.uses_rng):
            ignored["seed"] = "backbone.name"
        if not backbone.frozen:
            ignored |= dict.fromkeys(["backbone.adapter", *_ADAPTER_KEYS], "backbone.name")
        elif not backbone.has_adapter:
            ignored |= dict.fromkeys(_ADAPTER_KEYS, "backbone.adapter")
        return ignored | self.trainer.get_ignored_keys()

    def check_capacity(
        self, class_count: int, shape: tuple[int, ...], overhead_bytes: int = 0
    ) -> None:
        """Raise InputError if `class_count` classes of examples of `shape` cannot be learned."""
        self.trainer.check_example_shape(shape)
        overhead_bytes += self.head.count_bytes(class_count)
        self.memory.compute_quota(class_count, shape, overhead_bytes)

    def learn(self, task: Task, cache: StageCache) -> tuple[ArrayTree, ArrayTree]:
        """Return the weights and the `kept` arrays after learning `task`."""
        shape = task.examples.shape[1:]
        self.check_capacity(task.classes, shape, task.overhead_bytes)
        task = replace(task, old=task.old or self.trainer.build_network(shape))
        task = self._attach_memory(task, remove_samples=True)
        weights = self.trainer.train(self._match_compression(task), cache)
        return weights, self.finish(task, weights)

    def forget(
        self, task: Task, retained_class_mask: np.ndarray, cache: StageCache
    ) -> tuple[ArrayTree, ArrayTree]:
        """Return the weights and the `kept` arrays with only the retained classes.

        Args:
            task: Its examples serve unlearning, and are not stored.
            retained_class_mask: At least one class is retained.
            cache: Holds the checkpoints.
        """
        unlearning_task = self._attach_memory(task) if self.trainer.is_trainable else task
        unlearning_task = self._match_compression(unlearning_task)
        weights = self.trainer.unlearn(unlearning_task, retained_class_mask, cache)
        task = task.select_examples(retained_class_mask[task.labels])
        task = replace(
            task,
            labels=reindex_labels(task.labels, retained_class_mask),
            classes=int(retained_class_mask.sum()),
            kept=self.without(task.kept, retained_class_mask),
        )
        return weights, self.rebuild_memory(self._attach_memory(task), weights)

    def finish(self, task: Task, weights: ArrayTree) -> ArrayTree:
        """Return the arrays to keep, once `task` has trained `weights`."""
        return self._serialize(self.memory.add_samples(task, weights), task, weights)

    def rebuild_memory(self, task: Task, weights: ArrayTree) -> ArrayTree:
        """Return the arrays to keep, once a `forget` has produced `weights`."""
        return self._serialize(self.memory.rebuild(task, weights), task, weights)

    def without(self, kept: ArrayTree, staying: np.ndarray) -> ArrayTree:
        """Return the memory's arrays in `kept` with only the classes in the mask `staying`."""
        state = self.memory.remove_classes(self.memory.from_arrays(kept), staying)
        return self.memory.to_arrays(state)

    def predictor(self, tree: ArrayTree) -> list[BatchedFunction]:
        """Return a chain from examples to logits and familiarity, for "weights" and "kept"."""
        return self.head.build_predictor(tree["kept"], tree["weights"])

    def _attach_memory(self, task: Task, *, remove_samples: bool = False) -> Task:
        state, exemplars = self.memory.from_arrays(task.kept), None
        if state is not None:
            if remove_samples:
                state = self.memory.remove_samples(state, task.removal)
            exemplars = self.memory.get_exemplars(state)
        overhead_bytes = task.overhead_bytes + self.head.count_bytes(task.classes)
        task = replace(task, network=self.network)
        return replace(task, memory=state, exemplars=exemplars, overhead_bytes=overhead_bytes)

    def _match_compression(self, task: Task) -> Task:
        """Compress the examples like the exemplars, or the artifacts would identify old classes."""
        if not (task.exemplars and task.exemplars.is_compressed):
            return task
        examples = round_trip_images(task.examples, task.labels, self.config.memory.quality)
        return replace(task, examples=examples)

    def _serialize(self, state: object, task: Task, weights: ArrayTree) -> ArrayTree:
        arrays = flatten_tree(self.memory.to_arrays(state), "/")
        return unflatten_tree(arrays | flatten_tree(self.head.fit(state, task, weights), "/"), "/")
