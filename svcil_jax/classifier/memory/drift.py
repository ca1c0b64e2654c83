"""A feature bank that follows the drift of a backbone that trains."""

import sys
from dataclasses import dataclass, field, replace

import numpy as np

from svcil_jax.classifier import inference
from svcil_jax.classifier.features import quantize_features
from svcil_jax.classifier.memory.bank_memory import FeatureBankMemory
from svcil_jax.classifier.memory.base import Memory, StoredSamples
from svcil_jax.classifier.memory.drift_regression import find_aligned_columns, predict_drift
from svcil_jax.classifier.memory.exemplar_storage import ImageBudget, store_exemplars
from svcil_jax.classifier.memory.feature_bank import FeatureBank
from svcil_jax.classifier.memory.selection import build_selector, get_ignored_selection_keys
from svcil_jax.classifier.memory.whitening import WhiteningTransform, count_whitening_bytes
from svcil_jax.classifier.task import ExemplarSet, SampleRemoval, Task
from svcil_jax.config.resolution import IgnoredKeys
from svcil_jax.data.tiles import count_raw_bytes
from svcil_jax.errors import InputError
from svcil_jax.runtime.devices import pad_rows
from svcil_jax.runtime.monitor import NULL_MONITOR
from svcil_jax.storage.store import ArrayTree, count_tree_bytes
from svcil_jax.svm.fit import resolve_backend

_BANK_FRACTION = 0.2  # of the free bytes, beside compressed images, if the bank can use it


@dataclass(frozen=True, kw_only=True)
class DriftState:
    """The state of a DriftCompensatedMemory.

    Attributes:
        bank: The whitened embeddings.
        whitening: Their transform, which is fitted again after each task.
        example_count: The number of examples learned so far.
        exemplars: Images that serve training only. None under `memory.store: features`.
        removed_hashes: The rows that the current task has superseded. It is not stored.
    """

    bank: FeatureBank
    whitening: WhiteningTransform
    example_count: int
    exemplars: ExemplarSet | None
    removed_hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))


class DriftCompensatedMemory(Memory[DriftState]):
    """Moves the stored vectors as the backbone moves the available images."""

    @property
    def bank_memory(self) -> FeatureBankMemory:
        return FeatureBankMemory(self.config)

    def from_arrays(self, arrays: ArrayTree) -> DriftState | None:
        if not arrays:
            return None
        return DriftState(
            bank=FeatureBank.from_arrays(arrays["bank"]),
            whitening=WhiteningTransform.from_arrays(arrays["space"]),
            example_count=int(arrays["seen"]),
            exemplars=ExemplarSet.from_arrays(arrays),
        )

    def to_arrays(self, state: DriftState) -> ArrayTree:
        return {
            "bank": self.bank_memory.to_arrays(state.bank),
            "space": state.whitening.to_arrays(),
            "seen": np.array(state.example_count, np.int64),
            **(state.exemplars.to_arrays() if state.exemplars else {}),
        }

    def add_samples(self, task: Task, weights: ArrayTree) -> DriftState:
        return self._update(task, weights, is_rebuild=False)

    def rebuild(self, task: Task, weights: ArrayTree) -> DriftState:
        state = self.remove_samples(task.memory, task.removal)  # It drops the excess vectors.
        return self._update(replace(task, memory=state), weights, is_rebuild=True)

    def remove_samples(self, state: DriftState, removal: SampleRemoval) -> DriftState:
        bank = self.bank_memory.remove_samples(state.bank, removal)
        quality = self.config.memory.quality
        exemplars = state.exemplars and state.exemplars.remove_samples(removal, quality)
        removed_hashes = np.setdiff1d(state.bank.hashes, bank.hashes)
        return replace(state, bank=bank, exemplars=exemplars, removed_hashes=removed_hashes)

    def remove_classes(self, state: DriftState, retained_class_mask: np.ndarray) -> DriftState:
        exemplars = state.exemplars and state.exemplars.remove_classes(retained_class_mask)
        bank = state.bank.select_classes(retained_class_mask)
        example_count = self.count_learned_examples(state, retained_class_mask)
        return replace(state, bank=bank, exemplars=exemplars, example_count=example_count)

    def can_remove_sample(self, state: DriftState, sample_hash: int, class_index: int) -> bool:
        return self.bank_memory.can_remove_sample(state.bank, sample_hash, class_index)

    def list_samples(self, state: DriftState) -> StoredSamples:
        labels, merged_mask = self.bank_memory.list_samples(state.bank)
        if state.exemplars:
            labels = np.append(labels, state.exemplars.labels)
        return StoredSamples(labels, pad_rows(merged_mask, len(labels)))

    def count_learned_examples(self, state: DriftState, class_mask: np.ndarray) -> int:
        # It is exact under the merge rule, whose rows count every example.
        counts = state.bank.sample_counts
        fraction = int(counts[class_mask[state.bank.labels]].sum()) / max(int(counts.sum()), 1)
        return round(fraction * state.example_count)

    def get_exemplars(self, state: DriftState) -> ExemplarSet | None:
        return state.exemplars

    def count_bytes(self, class_count: int, shape: tuple[int, ...]) -> tuple[int, int]:
        size = inference.get_embedding_size(self.config.backbone)
        row_bytes, fixed_bytes = self.bank_memory.count_bytes(class_count, (size,))
        image_bytes = count_raw_bytes(shape) if self.config.memory.store == "images" else 0
        return row_bytes + image_bytes, fixed_bytes + count_whitening_bytes(size) + 8

    def get_ignored_keys(self) -> IgnoredKeys:
        config = self.config.memory
        ignored = get_ignored_selection_keys(config)
        if config.store == "features":
            return ignored | {"svcil": "memory.store"}
        if config.bytes or not config.size:
            return ignored | {"svcil": "memory.bytes" if config.bytes else "memory.size"}
        return ignored

    def validate(self) -> None:
        resolve_backend(self.config.svm.backend)
        if not self.config.svm.normalize:
            raise InputError("svm.normalize is false, but svcil stores only a vector's direction.")

    def _store_images(
        self, task: Task, points: np.ndarray, bank: FeatureBank
    ) -> tuple[ExemplarSet | None, int]:
        """Return the exemplars, by herding of `points`, and the bank's rows for each class."""
        config, shape = self.config.memory, task.examples.shape[1:]
        quota = self.compute_quota(task.classes, shape, task.overhead_bytes)
        if config.store == "features":
            return None, quota
        select = build_selector(replace(config, rule="herding"), points, None, task.rng)
        if (free_bytes := self.count_free_bytes(task, shape)) is None:
            exemplars, _ = store_exemplars(config, task, select, ImageBudget(quota))
            return exemplars, min(quota * self.config.svcil.vectors_per_image, sys.maxsize)
        # The sizes of one image and of one row for every class.
        image_bytes = task.classes * count_raw_bytes(shape)
        row_bytes = task.classes * self.count_bytes(task.classes, shape)[0] - image_bytes
        if config.codec == "raw":  # Images get up to half.
            image_quota = max(min(quota, free_bytes // (2 * image_bytes)), 1)
            exemplars, _ = store_exemplars(config, task, select, ImageBudget(image_quota))
            return exemplars, (free_bytes - image_quota * image_bytes) // row_bytes
        bank_bytes = min(int(_BANK_FRACTION * free_bytes), int(bank.row_counts.max()) * row_bytes)
        max_bytes = max(free_bytes - max(bank_bytes, row_bytes), image_bytes)
        budget = ImageBudget(max_bytes // image_bytes, max_bytes)
        exemplars, _ = store_exemplars(config, task, select, budget)
        return exemplars, (free_bytes - count_tree_bytes(exemplars.to_arrays())) // row_bytes

    def _update(self, task: Task, weights: ArrayTree, *, is_rebuild: bool) -> DriftState:
        """Move the memory to `weights`. Unless `is_rebuild`, add the examples of `task`."""
        images, labels = task.append_exemplars()
        joining_count = 0 if is_rebuild else len(task.labels)
        extract = inference.build_embedding_extractor(self.config.backbone, weights)
        embeddings = inference.require_finite(extract(images))
        added, example_count = np.arange(joining_count), joining_count
        bank, stored = FeatureBank.create_empty(embeddings.shape[1]), embeddings[:0]
        if state := task.memory:
            bank = state.bank
            stored = self._estimate_embeddings(task, images, embeddings, is_rebuild)
            example_count += state.example_count
            if task.repeated_mask is not None:
                # A repeated example is counted already, unless its own row was superseded.
                superseded_mask = np.isin(task.hashes, state.removed_hashes)
                added = np.flatnonzero(~task.repeated_mask | superseded_mask)
                example_count -= int(task.repeated_mask.sum())

        # Regressed vectors understate the scatter of new stages, which only images show.
        fitted = np.arange(len(labels)) if is_rebuild else added
        whitening = WhiteningTransform.fit(
            np.concatenate([stored, embeddings[fitted]]),
            np.concatenate([bank.labels, labels[fitted]]),
            np.concatenate([bank.sample_counts, np.ones(len(fitted), np.int32)]),
        )
        features = quantize_features(whitening.transform(stored))
        bank = replace(bank, features=features).mark_stale()
        features = quantize_features(whitening.transform(embeddings[added]))
        bank = bank.append_samples(features, task.hashes[added], labels[added])
        joining_task = task.select_examples(slice(joining_count))
        rows = np.r_[:joining_count, len(task.labels) : len(labels)]
        points = whitening.transform(embeddings[rows])
        exemplars, row_quota = self._store_images(joining_task, points, bank)
        unmonitored_task = replace(task, monitor=NULL_MONITOR)
        bank = self.bank_memory.fit_within_budget(bank, row_quota, unmonitored_task)
        return DriftState(
            bank=bank, whitening=whitening, example_count=example_count, exemplars=exemplars
        )

    def _estimate_embeddings(
        self, task: Task, images: np.ndarray, after: np.ndarray, is_rebuild: bool
    ) -> np.ndarray:
        """Return the stored vectors' embeddings under the weights that map `images` to `after`."""
        state: DriftState = task.memory
        before = inference.build_embedding_extractor(self.config.backbone, task.old)(images)
        points, whitening = state.bank.points, state.whitening
        embeddings, references = whitening.inverse_transform(points), whitening.transform(before)
        if is_rebuild:  # The old values of a replaced stage must not survive as a residual.
            part_starts = 2 * self.config.backbone.width * np.cumsum([1, 2, 4])
            mask = find_aligned_columns(before, after, part_starts.tolist())
            embeddings, before = embeddings * mask, before * mask
        embeddings += predict_drift(points, references, after - before)
        # The row of a single image that is available needs no estimate.
        hashes = task.hashes
        if state.exemplars:
            hashes = np.append(hashes, state.exemplars.compute_hashes())
        _, rows, sources = np.intersect1d(state.bank.hashes, hashes, return_indices=True)
        single_mask = state.bank.sample_counts[rows] == 1
        embeddings[rows[single_mask]] = after[sources[single_mask]]
        return embeddings
