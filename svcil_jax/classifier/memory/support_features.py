"""The memory of Zhang et al. without images: the selected support vectors are features."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from svcil_jax.classifier import inference
from svcil_jax.classifier.memory.base import Memory, StoredSamples
from svcil_jax.classifier.memory.selection import (
    Ranking,
    get_ignored_selection_keys,
    select_exemplars,
)
from svcil_jax.classifier.memory.support_vectors import store_support_vectors
from svcil_jax.classifier.task import SampleRemoval, Task, reindex_labels
from svcil_jax.config.resolution import IgnoredKeys
from svcil_jax.errors import InputError
from svcil_jax.storage.store import ArrayTree
from svcil_jax.svm.fit import resolve_backend
from svcil_jax.svm.parameters import SvmParameters, count_svm_bytes, count_vector_bytes


@dataclass(frozen=True, kw_only=True)
class SupportFeatureState:
    """The state of a SupportFeatureMemory.

    Attributes:
        features: float32 rows, each from the network of the task that learned its image.
        labels: Their int32 class indices.
        hashes: The uint64 hashes of their images.
        svm: The classifier. A change of the rows discards it.
    """

    features: np.ndarray
    labels: np.ndarray
    hashes: np.ndarray
    svm: SvmParameters | None = None

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the state with only `rows`, a mask or indices, and without the SVM."""
        features, labels, hashes = self.features[rows], self.labels[rows], self.hashes[rows]
        return type(self)(features=features, labels=labels, hashes=hashes)


class SupportFeatureMemory(Memory[SupportFeatureState]):
    """Fits the SVM on the stored features and the new task's. It does not compensate for drift."""

    def from_arrays(self, arrays: ArrayTree) -> SupportFeatureState | None:
        if not arrays:
            return None
        svm = SvmParameters.from_arrays(arrays["svm"]) if "svm" in arrays else None
        return SupportFeatureState(
            features=arrays["features"], labels=arrays["labels"], hashes=arrays["hashes"], svm=svm
        )

    def to_arrays(self, state: SupportFeatureState) -> ArrayTree:
        arrays = {"features": state.features, "labels": state.labels, "hashes": state.hashes}
        return arrays | ({"svm": state.svm.to_arrays()} if state.svm else {})

    def add_samples(self, task: Task, weights: ArrayTree) -> SupportFeatureState:
        backbone, normalize = self.config.backbone, self.config.svm.normalize
        extract = inference.build_feature_extractor(backbone, weights, normalize)
        features = inference.require_finite(extract(task.examples))
        state = SupportFeatureState(features=features, labels=task.labels, hashes=task.hashes)
        if stored := task.memory:
            state = SupportFeatureState(
                features=np.concatenate([state.features, stored.features]),
                labels=np.concatenate([state.labels, stored.labels]),
                hashes=np.concatenate([state.hashes, stored.hashes]),
            )
        quota = self.compute_quota(task.classes, task.examples.shape[1:], task.overhead_bytes)
        columns = state.features, state.labels

        def store(ranking: Ranking | None) -> tuple[SupportFeatureState, np.ndarray]:
            rows = select_exemplars(self.config.memory, *columns, ranking, quota, task.rng)
            return state.select_rows(rows), rows

        selected, svm = store_support_vectors(self.config, task, *columns, store)
        return replace(selected, svm=svm)

    def remove_samples(
        self, state: SupportFeatureState, removal: SampleRemoval
    ) -> SupportFeatureState:
        mask = np.isin(state.labels, removal.classes) | np.isin(state.hashes, removal.hashes)
        return state.select_rows(~mask)

    def remove_classes(
        self, state: SupportFeatureState, retained_class_mask: np.ndarray
    ) -> SupportFeatureState:
        state = state.select_rows(retained_class_mask[state.labels])
        return replace(state, labels=reindex_labels(state.labels, retained_class_mask))

    def list_samples(self, state: SupportFeatureState) -> StoredSamples:
        return StoredSamples(state.labels, np.zeros(len(state.labels), bool))

    def count_bytes(self, class_count: int, shape: tuple[int, ...]) -> tuple[int, int]:
        # A feature with its label and hash. Every row may also be a support vector.
        feature_size = inference.get_feature_size(self.config.backbone)
        item_bytes = 4 * feature_size + 4 + 8 + count_vector_bytes(class_count, feature_size)
        return item_bytes, count_svm_bytes(0, class_count, feature_size)

    def get_ignored_keys(self) -> IgnoredKeys:
        return {"memory.packed": "method"} | get_ignored_selection_keys(self.config.memory)

    def validate(self) -> None:
        if self.config.memory.is_capped and self.config.memory.rule == "merge":
            raise InputError(
                f"memory.rule is merge, but {self.config.method} selects its support vectors where "
                "its backbone trains. Remove the setting, or use the method svcil."
            )
        resolve_backend(self.config.svm.backend)
