"""The memory interface, and the memories that hold one row of statistics for each class."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.task import ExemplarSet, SampleRemoval, Task
from svcil_jax.config.resolution import IgnoredKeys
from svcil_jax.errors import InputError
from svcil_jax.runtime.devices import pad_rows
from svcil_jax.storage.store import ArrayTree

type FeatureExtractor = Callable[[ArrayTree, np.ndarray], np.ndarray]  # of weights and examples


class StoredSamples(NamedTuple):
    """The class index of each row in a memory, and whether the row is a mean of several samples."""

    labels: np.ndarray
    merged_mask: np.ndarray


@dataclass(frozen=True)
class Memory[State](ABC):
    """What a method retains of its training data, as pure operations on an immutable state.

    The state is None before the first task. Operations that take a Task read it from
    `task.memory`.
    """

    config: ClassifierConfig

    depends_on_weights: ClassVar[bool] = False  # so that it is rebuilt after unlearning

    @abstractmethod
    def from_arrays(self, arrays: ArrayTree) -> State | None:
        """Deserialize a state. `arrays` may also hold those of the head."""

    @abstractmethod
    def to_arrays(self, state: State) -> ArrayTree:
        """Serialize a state."""

    @abstractmethod
    def add_samples(self, task: Task, weights: ArrayTree) -> State:
        """Return the state with the examples of `task`, under the trained `weights`."""

    @abstractmethod
    def remove_classes(self, state: State, retained_class_mask: np.ndarray) -> State:
        """Return the state with only the retained classes, of which there is at least one."""

    def remove_samples(self, state: State, removal: SampleRemoval) -> State:
        """Return the state without the samples that a task replaces."""
        return state

    def rebuild(self, task: Task, weights: ArrayTree) -> State:
        """Return the state under unlearned `weights`. The examples of `task` must not join it."""
        if self.depends_on_weights:
            return self.add_samples(task.select_examples(slice(0)), weights)
        return task.memory

    def can_remove_sample(self, state: State, sample_hash: int, class_index: int) -> bool:
        """Return whether a learned sample can leave its class without affecting the others."""
        return True

    def list_samples(self, state: State) -> StoredSamples:
        """Return the rows that stand for individual samples or clusters of them."""
        return StoredSamples(np.zeros(0, np.int32), np.zeros(0, bool))

    def count_learned_examples(self, state: State, class_mask: np.ndarray) -> int | None:
        """Return the number of examples that some classes were learned from, if it is recorded."""
        return None

    def get_exemplars(self, state: State) -> ExemplarSet | None:
        """Return the stored images, if there are any."""
        return None

    def count_bytes(self, class_count: int, shape: tuple[int, ...]) -> tuple[int, int] | None:
        """Return the size of one item and of everything else, or None if no cap applies."""
        return None

    def compute_quota(self, class_count: int, shape: tuple[int, ...], overhead_bytes: int) -> int:
        """Return the number of items for each class that `memory.bytes` or `memory.size` allows.

        Args:
            class_count: The number of classes.
            shape: The shape of an example.
            overhead_bytes: The part of `memory.bytes` that is used otherwise.

        Raises:
            InputError: If that number is 0.
        """
        config, sizes = self.config.memory, self.count_bytes(class_count, shape)
        if sizes and config.bytes:
            name, cap = "bytes", config.bytes
            item_size, fixed_size = sizes[0], sizes[1] + overhead_bytes
        elif sizes and config.size:
            name, cap, item_size, fixed_size = "size", config.size, 1, 0
        else:
            return sys.maxsize
        if cap < (min_cap := fixed_size + class_count * item_size):
            raise InputError(
                f"memory.{name} is {cap}, which cannot hold one image of each of {class_count} "
                f"classes. The smallest cap that works is {min_cap}."
            )
        return (cap - fixed_size) // (class_count * item_size)

    def count_free_bytes(self, task: Task, shape: tuple[int, ...]) -> int | None:
        """Return the part of `memory.bytes` that is available to items, or None without it."""
        cap, sizes = self.config.memory.bytes, self.count_bytes(task.classes, shape)
        return cap - sizes[1] - task.overhead_bytes if cap and sizes else None

    @property
    def uses_rng(self) -> bool:
        """Whether the seed affects the state."""
        return False

    def get_ignored_keys(self) -> IgnoredKeys:
        """Return the config keys that other settings of this memory disable."""
        return {}

    def validate(self) -> None:  # noqa: B027 (most memories accept every config)
        """Raise InputError if the config cannot work, whatever the images."""


class RowwiseMemory(Memory[ArrayTree]):
    """Holds the arrays that a method's `finish` returns, if any, with one row for each class."""

    def from_arrays(self, arrays: ArrayTree) -> ArrayTree:
        return arrays

    def to_arrays(self, state: ArrayTree) -> ArrayTree:
        return state

    def add_samples(self, task: Task, weights: ArrayTree) -> ArrayTree:
        return {}

    def remove_classes(self, state: ArrayTree, retained_class_mask: np.ndarray) -> ArrayTree:
        return {name: rows[retained_class_mask] for name, rows in state.items()}


@dataclass(frozen=True)
class ClassSumMemory(RowwiseMemory):
    """Accumulates statistics of each class's features.

    Attributes:
        extract_features: Computes the features of a task's examples.
        compute_sums: Maps the features of one class to named statistics that add up.
    """

    extract_features: FeatureExtractor
    compute_sums: Callable[[np.ndarray], ArrayTree]

    def add_samples(self, task: Task, weights: ArrayTree) -> ArrayTree:
        task = task.select_new_examples()
        features = self.extract_features(weights, task.examples)
        state: ArrayTree = {}
        order, replaced_classes = np.argsort(task.labels, kind="stable"), set(task.removal.classes)
        labels, starts = np.unique(task.labels[order], return_index=True)
        for label, rows in zip(labels, np.split(order, starts)[1:], strict=True):
            for name, total in self.compute_sums(features[rows]).items():
                if name not in state:
                    no_rows = np.zeros((0, *np.shape(total)), np.float32)
                    state[name] = pad_rows(task.memory.get(name, no_rows), task.classes).copy()
                is_replaced = label in replaced_classes
                state[name][label] = total if is_replaced else total + state[name][label]
        return state

    def can_remove_sample(self, state: ArrayTree, sample_hash: int, class_index: int) -> bool:
        return False
