"""Memories of training images."""

from dataclasses import dataclass, replace

import numpy as np

from svcil_jax.classifier import inference
from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.memory import selection
from svcil_jax.classifier.memory.base import Memory, StoredSamples
from svcil_jax.classifier.memory.exemplar_storage import ImageBudget, Selector, store_exemplars
from svcil_jax.classifier.memory.support_vectors import store_support_vectors
from svcil_jax.classifier.task import ExemplarSet, SampleRemoval, Task
from svcil_jax.config.resolution import IgnoredKeys
from svcil_jax.data.tiles import count_raw_bytes
from svcil_jax.errors import InputError
from svcil_jax.storage.store import ArrayTree
from svcil_jax.svm.fit import resolve_backend
from svcil_jax.svm.parameters import SvmParameters, count_svm_bytes, count_vector_bytes


class ExemplarMemory[State: ExemplarSet](Memory[State]):
    """What memories of images share. A subclass decides which images to store."""

    depends_on_weights = True

    def to_arrays(self, state: State) -> ArrayTree:
        return state.to_arrays()

    def remove_samples(self, state: State, removal: SampleRemoval) -> State:
        return state.remove_samples(removal, self.config.memory.quality)

    def remove_classes(self, state: State, retained_class_mask: np.ndarray) -> State:
        return state.remove_classes(retained_class_mask)

    def list_samples(self, state: State) -> StoredSamples:
        return StoredSamples(state.labels, np.zeros(len(state.labels), bool))

    def get_exemplars(self, state: State) -> ExemplarSet:
        return state

    def validate(self) -> None:
        _reject_feature_setting(self.config, "store", "features")

    def _store_exemplars(
        self, task: Task, select: Selector, reserved_bytes: int = 0
    ) -> tuple[ExemplarSet, np.ndarray]:
        shape = task.examples.shape[1:]
        quota = self.compute_quota(task.classes, shape, task.overhead_bytes)
        budget = ImageBudget(quota, self.count_free_bytes(task, shape), reserved_bytes)
        return store_exemplars(self.config.memory, task, select, budget)


class HerdingMemory(ExemplarMemory[ExemplarSet]):
    """Algorithms 4 and 5 of iCaRL: a class is ranked once by herding, and then only truncated."""

    def from_arrays(self, arrays: ArrayTree) -> ExemplarSet | None:
        return ExemplarSet.from_arrays(arrays)

    def add_samples(self, task: Task, weights: ArrayTree) -> ExemplarSet:
        images, labels = task.append_exemplars()
        features = None
        if self.config.memory.is_capped and len(task.labels):
            backbone = self.config.backbone
            extract = inference.build_feature_extractor(backbone, weights, network=task.network)
            features = extract(images)

        def select(rows: np.ndarray, quota: int) -> np.ndarray:
            if features is None or labels[rows[0]] not in task.labels:
                return rows[:quota]
            points = features[rows].astype(np.float64)
            return rows[selection.select_by_herding(points, min(quota, len(rows)))]

        exemplars, rows = self._store_exemplars(task, select)
        task.measure(memory_items=len(rows))
        if features is None or exemplars.is_compressed:  # The features are those of the originals.
            return exemplars
        return replace(exemplars, features=features[rows])

    def count_bytes(self, class_count: int, shape: tuple[int, ...]) -> tuple[int, int]:
        return count_raw_bytes(shape), 0

    def get_ignored_keys(self) -> IgnoredKeys:
        return {"memory.size": "memory.bytes"} if self.config.memory.bytes else {}


@dataclass(frozen=True)
class SupportVectorState(ExemplarSet):
    """Exemplars and the SVM that selected them. A change of the exemplars discards the SVM."""

    svm: SvmParameters | None = None

    def to_arrays(self) -> ArrayTree:
        return super().to_arrays() | ({"svm": self.svm.to_arrays()} if self.svm else {})


class SupportVectorMemory(ExemplarMemory[SupportVectorState]):
    """The memory of Zhang et al.: an SVM is fitted after each task, and selects the exemplars."""

    def from_arrays(self, arrays: ArrayTree) -> SupportVectorState | None:
        svm = SvmParameters.from_arrays(arrays["svm"]) if "svm" in arrays else None
        state = SupportVectorState.from_arrays(arrays)
        return state and replace(state, svm=svm)

    def add_samples(self, task: Task, weights: ArrayTree) -> SupportVectorState:
        config, (images, labels) = self.config, task.append_exemplars()
        extract = inference.build_feature_extractor(config.backbone, weights, config.svm.normalize)
        features = inference.require_finite(extract(images))
        vector_bytes = count_vector_bytes(task.classes, features.shape[1])

        def store(ranking: selection.Ranking | None) -> tuple[ExemplarSet, np.ndarray]:
            select = selection.build_selector(config.memory, features, ranking, task.rng)
            return self._store_exemplars(task, select, vector_bytes)

        exemplars, svm = store_support_vectors(config, task, features, labels, store)
        return SupportVectorState(exemplars.images, exemplars.labels, svm=svm)

    def count_bytes(self, class_count: int, shape: tuple[int, ...]) -> tuple[int, int]:
        # Every exemplar may also be a support vector.
        feature_size = inference.get_feature_size(self.config.backbone)
        item_bytes = count_raw_bytes(shape) + count_vector_bytes(class_count, feature_size)
        return item_bytes, count_svm_bytes(0, class_count, feature_size)

    def get_ignored_keys(self) -> IgnoredKeys:
        ignored = selection.get_ignored_selection_keys(self.config.memory)
        return {"memory.packed": "method"} | ignored

    def validate(self) -> None:
        super().validate()
        if self.config.memory.is_capped:
            _reject_feature_setting(self.config, "rule", "merge")
        resolve_backend(self.config.svm.backend)


def _reject_feature_setting(config: ClassifierConfig, name: str, value: str) -> None:
    if getattr(config.memory, name) == value:
        raise InputError(
            f"memory.{name} is {value}, but {config.method} keeps images where its backbone "
            "trains. Remove the setting, or use the method svcil."
        )
