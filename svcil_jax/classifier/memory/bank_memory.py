"""A memory of features that are also the training set of the SVM."""

from dataclasses import replace

import numpy as np

from svcil_jax.classifier.memory import selection
from svcil_jax.classifier.memory.base import Memory, StoredSamples
from svcil_jax.classifier.memory.feature_bank import (
    FeatureBank,
    choose_neighbor_count,
    get_unit_gamma,
)
from svcil_jax.classifier.task import SampleRemoval, Task
from svcil_jax.config.resolution import IgnoredKeys
from svcil_jax.errors import InputError
from svcil_jax.storage.store import ArrayTree
from svcil_jax.svm.fit import resolve_backend


class FeatureBankMemory(Memory[FeatureBank]):
    """Stores every feature or, under a cap, merges or selects them by `memory.rule`."""

    def from_arrays(self, arrays: ArrayTree) -> FeatureBank | None:
        return FeatureBank.from_arrays(arrays) if arrays else None

    def to_arrays(self, state: FeatureBank) -> ArrayTree:
        return state.to_arrays(self._is_packed)

    def add_samples(self, task: Task, weights: ArrayTree) -> FeatureBank:
        quota = self.compute_quota(task.classes, task.examples.shape[1:], task.overhead_bytes)
        bank = task.memory or FeatureBank.create_empty(task.examples.shape[1])
        bank = bank.append_samples(task.examples, task.hashes, task.labels)
        return self.fit_within_budget(bank, quota, task)

    def rebuild(self, task: Task, weights: ArrayTree) -> FeatureBank:
        return self._refit_pairs(task.memory, task)

    def fit_within_budget(self, bank: FeatureBank, quota: int, task: Task) -> FeatureBank:
        """Reduce each class of `bank` to `quota` rows, solve its pairs, and report to `task`."""
        memory, svm_config = self.config.memory, self.config.svm
        if memory.rule == "merge":
            bank = bank.merge_samples(quota)
        if self._is_packed:
            bank = bank.reduce_precision()
        bank = self._refit_pairs(bank, task)
        if bank.row_counts.max() > quota:
            labels, ranking = bank.labels, self._rank_rows(bank)
            rows = selection.select_exemplars(memory, bank.points, labels, ranking, quota, task.rng)
            mask = np.isin(np.arange(len(labels)), rows)
            bank = replace(bank, exemplar_mask=mask)
            if svm_config.refit:
                bank = self._refit_pairs(bank.select_rows(mask), task)
            else:  # The SVMs keep their vectors until the next task, as in the paper.
                selected = bank.select_rows(mask | bank.coefficients.any(1))
                bank = replace(selected, stale_classes=bank.stale_classes)
        excess_count = int((~bank.exemplar_mask).sum())
        task.measure(
            memory_items=int(bank.exemplar_mask.sum()),
            support_vectors=len(bank.support),
            excess_vectors=excess_count,
            excess_bytes=excess_count * self.count_bytes(task.classes, bank.features.shape[1:])[0],
        )
        return bank

    def remove_samples(self, state: FeatureBank, removal: SampleRemoval) -> FeatureBank:
        # A merged row has the hash of its first sample, but stands for other samples too.
        removed_mask = np.isin(state.hashes, removal.hashes) & (state.sample_counts == 1)
        removed_mask |= np.isin(state.labels, removal.classes)
        return state.select_rows(state.exemplar_mask & ~removed_mask)

    def remove_classes(self, state: FeatureBank, retained_class_mask: np.ndarray) -> FeatureBank:
        return state.select_classes(retained_class_mask)

    def can_remove_sample(self, state: FeatureBank, sample_hash: int, class_index: int) -> bool:
        rows = state.get_class_rows(class_index)
        single_mask = state.sample_counts[rows] == 1
        return single_mask.all() or np.uint64(sample_hash) in state.hashes[rows][single_mask]

    def list_samples(self, state: FeatureBank) -> StoredSamples:
        mask = state.exemplar_mask
        return StoredSamples(state.labels[mask], state.sample_counts[mask] > 1)

    def count_bytes(self, class_count: int, shape: tuple[int, ...]) -> tuple[int, int]:
        (feature_size,) = shape
        metadata_bytes = 8 + (4 if self.config.memory.rule == "merge" else 0)  # hash, sample count
        column_count = self.count_neighbors(class_count)
        entry_count = class_count * column_count
        # Row counts and intercepts, and the head's prototypes and logit scale.
        fixed_bytes = 4 * (class_count * (1 + feature_size) + entry_count + 1)
        if column_count < class_count:
            fixed_bytes += 4 * entry_count  # the rivals
        if self._is_packed:
            packed_size = (feature_size + 1) // 2
            return packed_size + metadata_bytes + column_count, fixed_bytes + entry_count
        return feature_size + metadata_bytes + 4 * column_count, fixed_bytes

    def count_neighbors(self, class_count: int) -> int:
        """Return the number of columns of a bank of `class_count` classes."""
        memory = self.config.memory
        if memory.is_capped and memory.rule == "boundary":  # It measures against every class.
            return class_count
        return choose_neighbor_count(class_count, has_byte_cap=memory.bytes is not None)

    @property
    def uses_rng(self) -> bool:
        return self.config.memory.is_capped and self.config.memory.rule in ("random", "boundary")

    def get_ignored_keys(self) -> IgnoredKeys:
        ignored = dict.fromkeys(["loss", "svm.normalize"], "backbone.name")
        return ignored | selection.get_ignored_selection_keys(self.config.memory)

    def validate(self) -> None:
        if self.config.memory.store == "images":
            raise InputError(
                f"memory.store is images, but the backbone {self.config.backbone.name} is frozen, "
                "and so it must be features."
            )
        resolve_backend(self.config.svm.backend)
        if self.config.svm.gamma == "scale":
            raise InputError(
                "svm.gamma is scale, which would change every pair's SVM whenever the classes "
                "change. With a frozen backbone give a number, or leave it at 1."
            )

    def _refit_pairs(self, bank: FeatureBank, task: Task) -> FeatureBank:
        svm_config = replace(self.config.svm, gamma=get_unit_gamma(self.config.svm))
        return bank.refit_pairs(svm_config, task.monitor, self.count_neighbors(bank.class_count))

    def _rank_rows(self, bank: FeatureBank) -> selection.Ranking | None:
        memory, svm_config = self.config.memory, self.config.svm
        svm = bank.to_svm(get_unit_gamma(svm_config)) if memory.rule == "boundary" else None
        row_count = len(bank.labels)
        return selection.rank_by_boundary(memory, svm, bank.support, row_count, svm_config.tol)

    @property
    def _is_packed(self) -> bool:
        return self.config.memory.packed and self.config.memory.bytes is not None


class AllPairsBankMemory(FeatureBankMemory):
    """Has an SVM for every pair of classes, which one-vs-one voting needs."""

    def count_neighbors(self, class_count: int) -> int:
        return class_count
