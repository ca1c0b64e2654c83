"""Listing, deletion and relabelling of single samples, from the stored features alone.

Each class that gains or loses a sample is removed from the feature bank and added again with its
new rows. Without a memory cap, the result is therefore the model that learned those rows.
"""

from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from svcil_jax.classifier.adaptation import AdapterSamples
from svcil_jax.classifier.learner import ClassifierLearner
from svcil_jax.classifier.memory.bank_memory import FeatureBankMemory
from svcil_jax.classifier.memory.feature_bank import FeatureBank
from svcil_jax.classifier.task import SampleRemoval, Task, reindex_labels
from svcil_jax.errors import InputError, format_list
from svcil_jax.model.encoders import hash_inputs
from svcil_jax.model.ingestion import index_labels
from svcil_jax.model.labels import Label
from svcil_jax.model.samples import SampleTable
from svcil_jax.model.sources import ImageInputs
from svcil_jax.model.state import HistoryEntry
from svcil_jax.model.transaction import ModelUpdate
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.stage_cache import StageCache

_DELETED = -1  # the class index of a sample that is deleted
_REMEDY = (
    "Nothing has changed. Give the corrected images of the affected classes to `svcil learn "
    "--replace`, or forget a whole class."
)


@dataclass(frozen=True)
class SampleChanges:
    """What a deletion, relabelling or merge did. It is false if nothing changed.

    Attributes:
        sample_count: The number of samples that were deleted or have a new label.
        added: The class that was created for them, if any.
        emptied: The classes that were removed because they have no sample left.
    """

    sample_count: int = 0
    added: list[Label] = field(default_factory=list)
    emptied: list[Label] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.sample_count)


def list_samples(learner: ClassifierLearner) -> SampleTable:
    """Return the recorded samples, and the stored features that `deduplicate=False` left out."""
    state = learner.state
    if not (state.kept and isinstance(learner.method.memory, FeatureBankMemory)):
        return state.learned
    bank = learner.feature_bank
    mask = (state.learned.find_rows(bank.hashes) < 0) & (bank.sample_counts == 1)
    if not mask.any():
        return state.learned
    ids = np.full(mask.sum(), "", object)
    return state.learned.upsert_rows(bank.hashes[mask], bank.labels[mask], ids)


def find_sample_hashes(
    learner: ClassifierLearner, images: ImageInputs, cache: StageCache
) -> np.ndarray:
    """Return the hash of each of `images`, or raise InputError if one is not a learned sample."""
    listed = learner.reader.list_sources(images, cache.monitor)
    encoder = learner.build_encoder(listed.sources, cache)
    hashes = hash_inputs(listed.sources, encoder, cache.monitor)
    rows = np.flatnonzero(list_samples(learner).find_rows(hashes) < 0)
    paths = zip(listed.get_paths(rows), rows, strict=True)
    if unknown := [path or f"image {row}" for path, row in paths]:
        raise InputError(
            f"The model has no sample with the content of {format_list(unknown)}. Nothing has "
            "changed. An edited or recompressed image has another hash: use its id instead."
        )
    return hashes


@dataclass(frozen=True)
class SampleEditor:
    """Deletes or relabels the samples of one state of a classifier.

    Attributes:
        learner: The model, which has at least one class.
        bank: Its memory.
    """

    learner: ClassifierLearner
    bank: FeatureBank

    @classmethod
    def create(cls, learner: ClassifierLearner) -> SampleEditor:
        """Return the editor of `learner`, or raise InputError if its method cannot be exact."""
        config, memory = learner.state.config, learner.method.memory
        if learner.method.trainer.is_trainable:
            cause = f"its backbone, {config.backbone.name}, was trained on them"
        elif not isinstance(memory, FeatureBankMemory):
            cause = f"the method {config.method} does not store each sample's features"
        elif not learner.state.kept:
            cause = "it has none"
        else:
            return cls(learner, learner.feature_bank)
        raise InputError(
            f"This classifier cannot delete, relabel or merge samples exactly: {cause}. Nothing "
            "has changed. The method svcil on a frozen backbone can."
        )

    def move_samples(
        self, hashes: np.ndarray, label: Label | None, monitor: Monitor
    ) -> tuple[ModelUpdate, SampleChanges]:
        """Give the samples of `hashes` the class `label`, or delete them if it is None.

        Raises:
            InputError: If a memory cap has merged one of them with samples that are not given,
                or an adapter trained on one.
        """
        AdapterSamples.from_state(self.learner.state).check_samples_retained(hashes, label)
        bank, learned = self.bank, self.learner.state.learned
        sample_mask = np.isin(learned.hashes, hashes)
        row_mask = np.isin(bank.hashes, hashes) & (bank.sample_counts == 1)
        # A merged row can move only with its whole class, all of which must then be recorded.
        given_counts = np.bincount(learned.labels[sample_mask], minlength=bank.class_count)
        stored_counts = np.bincount(bank.labels, bank.sample_counts)
        is_whole = given_counts == np.maximum(stored_counts, learned.count_samples())
        is_merged = np.bincount(bank.labels, bank.sample_counts > 1) > 0
        row_mask |= (is_whole & is_merged)[bank.labels]
        moving_mask = sample_mask & (np.array(learned.classes, object) != label)[learned.labels]
        blocked_mask = moving_mask & (is_merged & ~is_whole)[learned.labels]
        blocked_mask &= ~np.isin(learned.hashes, bank.hashes[row_mask])
        if blocked := learned.get_ids(learned.hashes[blocked_mask]):
            raise InputError(
                f"The memory cap has averaged the sample {format_list([*map(repr, blocked)])} "
                f"with others, from which it cannot be separated. {_REMEDY}"
            )
        return self._move(sample_mask, row_mask, label, monitor)

    def merge_classes(
        self, class_mask: np.ndarray, label: Label, monitor: Monitor
    ) -> tuple[ModelUpdate, SampleChanges]:
        """Give all samples of the classes in `class_mask` the class `label`."""
        state = self.learner.state
        retained_classes = [*compress(state.classes, ~class_mask), label]
        AdapterSamples.from_state(state).check_classes_retained(retained_classes)
        sample_mask = class_mask[state.learned.labels]
        return self._move(sample_mask, class_mask[self.bank.labels], label, monitor)

    def _move(
        self, sample_mask: np.ndarray, row_mask: np.ndarray, label: Label | None, monitor: Monitor
    ) -> tuple[ModelUpdate, SampleChanges]:
        """Move the learned samples in `sample_mask`, and the bank's rows in `row_mask`."""
        bank, state = self.bank, self.learner.state
        classes, target = state.classes, _DELETED
        if label is not None:
            classes, (target,) = index_labels([label], classes)
        sample_labels = np.where(sample_mask, target, state.learned.labels).astype(np.int32)
        row_labels = np.where(row_mask, target, bank.labels).astype(np.int32)
        moved_rows = row_labels != bank.labels
        sample_count = max(
            (sample_labels != state.learned.labels).sum(), bank.sample_counts[moved_rows].sum()
        )
        if not sample_count:
            return ModelUpdate(state, {}), SampleChanges()
        learned = replace(state.learned, classes=classes, labels=sample_labels)
        learned = learned.select_rows(sample_labels != _DELETED)
        row_labels[~bank.exemplar_mask] = _DELETED  # Every operation drops these support vectors.
        class_mask = np.isin(np.arange(len(classes)), row_labels)
        if depleted := [*map(repr, compress(classes, ~class_mask & (learned.count_samples() > 0)))]:
            raise InputError(
                f"The class {format_list(depleted)} would have no features in memory, because the "
                f"memory cap has discarded those of its other samples. {_REMEDY}"
            )
        remaining = list(compress(classes, class_mask))
        AdapterSamples.from_state(state).check_classes_retained(remaining)
        next_state = replace(state, classes=remaining, labels=remaining, kept={})
        next_state = next_state.with_learned(learned)
        metrics: HistoryEntry = {}
        if remaining:
            changed_indices = np.union1d(bank.labels[moved_rows], row_labels[moved_rows])
            memory = self._replace_classes(changed_indices, row_labels, class_mask)
            kept, metrics = self._refit(memory, next_state.learned.nbytes, monitor)
            next_state = replace(next_state, kept=kept)
        added, emptied = classes[len(state.classes) :], list(compress(classes, ~class_mask))
        return ModelUpdate(next_state, metrics), SampleChanges(int(sample_count), added, emptied)

    def _replace_classes(
        self, class_indices: np.ndarray, row_labels: np.ndarray, class_mask: np.ndarray
    ) -> FeatureBank:
        """Return the unsolved bank of `class_mask`, with new rows for `class_indices`."""
        bank, memory = self.bank, self.learner.method.memory
        rows = np.flatnonzero(np.isin(row_labels, class_indices) & (row_labels != _DELETED))
        labels = reindex_labels(row_labels[rows], class_mask)
        if (old_class_mask := class_mask[: bank.class_count]).any():
            removal = SampleRemoval(classes=tuple(np.unique(labels).tolist()))
            result = memory.remove_samples(memory.remove_classes(bank, old_class_mask), removal)
        else:
            result = FeatureBank.create_empty(bank.features.shape[1])
        features, hashes = bank.features[rows], bank.hashes[rows]
        return result.append_samples(features, hashes, labels, bank.sample_counts[rows])

    def _refit(
        self, bank: FeatureBank, overhead_bytes: int, monitor: Monitor
    ) -> tuple[ArrayTree, HistoryEntry]:
        """Return the arrays to keep after solving `bank`, and the metrics for the history."""
        method, state = self.learner.method, self.learner.state
        metrics: HistoryEntry = {}
        task = Task(
            examples=bank.features[:0],
            labels=np.zeros(0, np.int32),
            hashes=bank.hashes[:0],
            classes=bank.class_count,
            rng=state.create_rng(state.config.seed),
            kept=state.kept,
            measure=metrics.update,
            monitor=monitor,
            overhead_bytes=overhead_bytes + method.head.count_bytes(bank.class_count),
            memory=bank,
        )
        return method.finish(task, state.weights), metrics
