"""The inputs of one `learn` or `forget`, as a method receives them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from svcil_jax.data.lazy_images import concatenate_images
from svcil_jax.data.tiled_images import TiledImages
from svcil_jax.data.tiles import compute_image_hashes
from svcil_jax.runtime.monitor import NULL_MONITOR, Monitor
from svcil_jax.storage.store import ArrayTree

if TYPE_CHECKING:
    import flax.linen as nn


@dataclass(frozen=True)
class SampleRemoval:
    """The stored samples that a task replaces: by hash, and all those of some class indices."""

    hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    classes: tuple[int, ...] = ()


@dataclass(frozen=True)
class ExemplarSet:
    """Stored uint8 images and their class indices.

    Compressed `images` are a TiledImages, which `np.asarray` decodes. `features` are their
    unit-length features if the current task has computed them. They are not stored.
    """

    images: np.ndarray
    labels: np.ndarray
    features: np.ndarray | None = None

    @classmethod
    def from_arrays(cls, arrays: ArrayTree) -> Self | None:
        if "tiles" in arrays:
            images, labels = TiledImages.from_arrays(arrays["tiles"])
            return cls(cast(np.ndarray, images), labels)
        return cls(arrays["images"], arrays["labels"]) if "images" in arrays else None

    def to_arrays(self) -> ArrayTree:
        if isinstance(self.images, TiledImages):
            return {"tiles": self.images.to_arrays(self.labels)}
        return {"images": self.images, "labels": self.labels}

    @property
    def is_compressed(self) -> bool:
        return isinstance(self.images, TiledImages)

    def compute_hashes(self) -> np.ndarray:
        """Return the hash of each original image."""
        return self.images.hashes if self.is_compressed else compute_image_hashes(self.images)

    def remove_samples(self, removal: SampleRemoval, quality: int) -> Self:
        """Return the other samples. A tile that loses some is encoded again, at `quality`."""
        removed_mask = np.isin(self.labels, removal.classes)
        if len(removal.hashes):
            removed_mask |= np.isin(self.compute_hashes(), removal.hashes)
        return type(self)(self._select_images(~removed_mask, quality), self.labels[~removed_mask])

    def remove_classes(self, retained_class_mask: np.ndarray) -> Self:
        mask = retained_class_mask[self.labels]
        images = self._select_images(mask, quality=0)  # A tile has one class, so none is encoded.
        return type(self)(images, reindex_labels(self.labels[mask], retained_class_mask))

    def _select_images(self, mask: np.ndarray, quality: int) -> np.ndarray:
        return self.images.select_rows(mask, quality) if self.is_compressed else self.images[mask]


@dataclass(frozen=True, kw_only=True)
class Task:
    """One call of `learn` or `forget`.

    Attributes:
        examples: uint8 images, or a frozen backbone's quantized features. If the exemplars are
            compressed, a trainer gets the images after the same compression.
        labels: int32 class indices. New classes follow the old ones.
        hashes: The hash of each example.
        classes: The number of classes, old and new.
        rng: The operation's random generator.
        old: The weights before the task.
        kept: The arrays that the method returned from the previous task.
        measure: Takes metrics, as keyword arguments, for the model's history.
        monitor: Receives the progress.
        overhead_bytes: The part of `memory.bytes` that is not available to the memory.
        repeated_mask: The examples that an earlier task has counted, or None if there are none.
        removal: The stored samples that this task replaces.
        has_few_images: In a `forget`, whether the images are a small part of those learned.
        memory: The deserialized `kept`, without those samples. The method sets it.
        exemplars: The images of that memory, if it has any. The method sets it.
        network: The module of the weights, unless it is the default one. The method sets it.
    """

    examples: np.ndarray
    labels: np.ndarray
    hashes: np.ndarray
    classes: int
    rng: np.random.Generator
    old: ArrayTree = field(default_factory=dict)
    kept: ArrayTree = field(default_factory=dict)
    measure: Callable[..., object] = dict
    monitor: Monitor = NULL_MONITOR
    overhead_bytes: int = 0
    repeated_mask: np.ndarray | None = None
    removal: SampleRemoval = field(default_factory=SampleRemoval)
    has_few_images: bool = False
    memory: Any = None
    exemplars: ExemplarSet | None = None
    network: "nn.Module | None" = None

    def select_examples(self, rows: np.ndarray | slice) -> Self:
        """Return this task with only the examples at `rows`."""
        examples, labels, hashes = self.examples[rows], self.labels[rows], self.hashes[rows]
        return replace(self, examples=examples, labels=labels, hashes=hashes, repeated_mask=None)

    def select_new_examples(self) -> Self:
        """Return this task without the examples that an earlier task has counted."""
        return self if self.repeated_mask is None else self.select_examples(~self.repeated_mask)

    def append_exemplars(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the task's images followed by the exemplars, and their labels."""
        if self.exemplars is None:
            return self.examples, self.labels
        images = concatenate_images(self.examples, np.asarray(self.exemplars.images))
        return images, np.concatenate([self.labels, self.exemplars.labels])


def reindex_labels(labels: np.ndarray, retained_class_mask: np.ndarray) -> np.ndarray:
    """Map class indices to their positions after class removal."""
    return (np.cumsum(retained_class_mask, dtype=np.int32) - 1)[labels]
