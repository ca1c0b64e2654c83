"""One generation of a model, as an immutable value."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from svcil_jax.config.fields import build_config
from svcil_jax.model.labels import Label
from svcil_jax.model.samples import SampleTable
from svcil_jax.storage.store import ArrayTree, count_tree_bytes

type HistoryEntry = dict[str, Any]

_RECORD_ONLY_OPERATIONS = {"rename", "calibrate"}  # They change no array, and so no seed.


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelState[Config]:
    """The contents of a model directory. docs/format.md describes the stored form.

    Attributes:
        config: The settings, which never change.
        record: The stored JSON record that this state was read from or derived from.
        classes: The current labels, in the order in which they were learned.
        labels: The classes and, in a generator, the forgotten labels, in the order of their rows.
        image_shape: The network's input shape, or None before the first `learn`.
        weights: The network's variables. They are empty for a frozen backbone.
        kept: The method's serialized memory.
        learned_arrays: The serialized `learned`.
    """

    config: Config
    record: dict[str, Any]
    classes: list[Label]
    labels: list[Label]
    image_shape: tuple[int, ...] | None
    weights: ArrayTree = field(default_factory=dict)
    kept: ArrayTree = field(default_factory=dict)
    learned_arrays: ArrayTree = field(default_factory=dict)

    @classmethod
    def from_arrays(
        cls, config_class: type[Config], record: dict[str, Any], arrays: ArrayTree
    ) -> Self:
        """Deserialize a stored record and its arrays."""
        return cls(
            config=build_config(config_class, record["config"]),
            record=record,
            classes=record["classes"],
            labels=record.get("labels", record["classes"]),
            image_shape=record["image_shape"] and tuple(record["image_shape"]),
            weights=arrays.get("weights", {}),
            kept=arrays.get("kept", {}),
            learned_arrays=arrays.get("learned", {}),
        )

    def to_arrays(self) -> ArrayTree:
        """Return the arrays to store."""
        return {"weights": self.weights, "kept": self.kept, "learned": self.learned_arrays}

    def to_record(self, history_entry: HistoryEntry) -> dict[str, Any]:
        """Return the record to store, with one more entry in its history."""
        labels = {"labels": self.labels} if self.record["kind"] == "generator" else {}
        return {
            **self.record,
            **labels,
            "classes": self.classes,
            "image_shape": self.image_shape,
            "images": self.learned.count_samples().tolist(),
            "memory_bytes": self.memory_bytes,
            "history": [*self.history, history_entry],
        }

    def with_learned(self, learned: SampleTable) -> Self:
        """Return this state with those of the `learned` samples that belong to its classes."""
        return replace(self, learned_arrays=learned.select_classes(self.classes).to_arrays())

    @cached_property
    def learned(self) -> SampleTable:
        return SampleTable.from_arrays(self.learned_arrays, self.classes)

    @cached_property
    def class_array(self) -> np.ndarray:
        """`classes` as an array, to be indexed by predictions."""
        return np.array(self.classes)

    @property
    def history(self) -> list[HistoryEntry]:
        return self.record["history"]

    @property
    def memory_bytes(self) -> int:
        return count_tree_bytes(self.to_arrays() | {"weights": {}})

    @property
    def has_legacy_preprocessing(self) -> bool:
        return self.record.get("legacy_preprocessing", False)

    def create_rng(self, seed: int) -> np.random.Generator:
        """Return the random generator of the next operation."""
        operations = [entry.get("operation") for entry in self.history]
        step = sum(operation not in _RECORD_ONLY_OPERATIONS for operation in operations)
        return np.random.default_rng([seed, step])
