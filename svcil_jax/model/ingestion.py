"""Comparison of the images of a `learn` with those that the model has learned before."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from svcil_jax.data.parallel_decode import describe_source
from svcil_jax.model.encoders import Encoder, encode_inputs
from svcil_jax.model.labels import Label
from svcil_jax.model.samples import SampleTable
from svcil_jax.model.sources import SourceList
from svcil_jax.model.state import ModelState
from svcil_jax.runtime.monitor import Monitor

# True, False, or a function that receives a description of the risk and decides.
type Confirmation = bool | Callable[[str], bool]


@dataclass
class Changes:
    """What a `learn` did. It is false if nothing changed.

    Attributes:
        added: The image count of each new class.
        extended: The count of images added to each known class.
        replaced: The image count of each class whose examples were replaced.
        emptied: The classes that were removed because all their images have a new label.
        repeated: The count of images that were learned before, or given twice.
        relabelled: The images that were learned before under another label.
        ambiguous: The images that were skipped because they were given under two labels.
        unreadable: The images that were skipped because they cannot be decoded.
        updated_ids: The count of images that were learned before under another id.
    """

    added: dict[Label, int] = field(default_factory=dict)
    extended: dict[Label, int] = field(default_factory=dict)
    replaced: dict[Label, int] = field(default_factory=dict)
    emptied: list[Label] = field(default_factory=list)
    repeated: int = 0
    relabelled: list[str] = field(default_factory=list)
    ambiguous: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    updated_ids: int = 0

    def __bool__(self) -> bool:
        return self.has_examples or bool(self.updated_ids)

    @property
    def has_examples(self) -> bool:
        """Whether there is anything to learn."""
        return bool(self.added or self.extended or self.replaced)


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The examples of one `learn`.

    Attributes:
        examples: Pixels or features.
        labels: The label of each example.
        hashes: The hash of each example.
        repeated_mask: The examples that already count under this label.
        learned: The model's learned images after this `learn`.
        changes: The summary for the user.
        superseded_hashes: The stored samples that these examples replace.
        previous_labels: The old label of each relabelled image whose old class is not replaced.
        emptied_classes: The classes that the relabelling leaves with no example.
    """

    examples: np.ndarray
    labels: list[Label]
    hashes: np.ndarray
    repeated_mask: np.ndarray
    learned: SampleTable
    changes: Changes
    superseded_hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    previous_labels: dict[int, Label] = field(default_factory=dict)
    emptied_classes: tuple[Label, ...] = ()

    def index_labels(self, known_labels: list[Label]) -> tuple[list[Label], np.ndarray]:
        """Return `known_labels` followed by the new ones, and each example's index into them."""
        return index_labels(self.labels, known_labels)

    def list_populated_classes(self) -> set[Label]:
        """Return the classes that have a learned sample or one of these examples."""
        counts = self.learned.count_samples().tolist()
        return {*compress(self.learned.classes, counts), *self.labels}


@dataclass(frozen=True, kw_only=True)
class IngestionOptions:
    """The options of `Model.learn`, and whether the model trains on repeated images."""

    replace: bool
    skip_unreadable: bool
    deduplicate: bool | None
    confirmation: Confirmation
    dry_run: bool
    include_repeated: bool = False


def build_training_data(
    listed: SourceList,
    encoder: Encoder,
    state: ModelState,
    options: IngestionOptions,
    monitor: Monitor,
) -> TrainingData:
    """Encode the images of a `learn`, and classify each as new, repeated or relabelled.

    Args:
        listed: The images, with their labels and ids.
        encoder: The model's encoder.
        state: The model before the `learn`.
        options: The caller's options.
        monitor: Receives the progress.

    Returns:
        The examples to learn.

    Raises:
        InputError: If an image is unreadable and not skipped, or an id is not unique.
    """
    classes, given_labels = index_labels(listed.labels, state.classes)
    previous = state.learned.select_classes(classes)
    skips_repeated = options.deduplicate and not options.replace

    def is_needed(index: int, sample_hash: int) -> bool:
        if options.include_repeated or not skips_repeated:
            return True
        return bool(previous.find_labels(np.array([sample_hash], np.uint64)) != given_labels[index])

    def describe_sources(rows: np.ndarray) -> list[str]:
        return [describe_source(listed.sources, index) for index in inputs.indices[rows].tolist()]

    inputs = encode_inputs(
        listed.sources, encoder, monitor, skip_unreadable=options.skip_unreadable, select=is_needed
    )
    hashes, labels = inputs.hashes, given_labels[inputs.indices]
    previous_labels, changes = previous.find_labels(hashes), Changes(unreadable=inputs.unreadable)
    unique_mask = np.ones(len(hashes), bool)
    if options.deduplicate:
        unique_mask, ambiguous_rows = _find_unique_samples(hashes, labels)
        changes.ambiguous = describe_sources(ambiguous_rows)
    new_mask = unique_mask & (previous_labels != labels) if skips_repeated else unique_mask
    used_mask = unique_mask if options.include_repeated else new_mask
    changes.repeated = int((~new_mask).sum()) - len(changes.ambiguous)

    counts = np.bincount(labels[new_mask], minlength=len(classes))
    known_class_counts = changes.replaced if options.replace else changes.extended
    for index in sorted(np.flatnonzero(counts).tolist(), key=classes.__getitem__):
        class_counts = known_class_counts if index < len(state.classes) else changes.added
        class_counts[classes[index]] = int(counts[index])
    replaced_class_mask = (counts > 0) & options.replace
    learned = previous.select_rows(~replaced_class_mask[previous.labels])
    superseded_hashes, moved_mask = hashes[:0], np.zeros(len(hashes), bool)
    if options.deduplicate:
        known_mask = unique_mask & (previous_labels >= 0)
        relabelled_mask = known_mask & (previous_labels != labels)
        changes.relabelled = describe_sources(relabelled_mask)
        moved_mask = relabelled_mask & ~replaced_class_mask[previous_labels]
        previous_ids = previous.find_custom_ids(hashes)
        ids = previous_ids if listed.ids is None else listed.ids[inputs.indices]
        changes.updated_ids = int((known_mask & (ids != previous_ids)).sum())
        learned = learned.upsert_rows(hashes[unique_mask], labels[unique_mask], ids[unique_mask])
        # An exemplar memory identifies its images by their pixels, which a crop changes.
        pixel_hashes = inputs.pixel_hashes[used_mask & known_mask]
        superseded_hashes = np.union1d(hashes[used_mask], pixel_hashes)

    examples, class_array = inputs.examples, np.array(classes, object)
    moved_labels = class_array[previous_labels[moved_mask]]
    return TrainingData(
        examples=examples if used_mask.all() else examples[used_mask[inputs.selected_mask]],
        labels=class_array[labels[used_mask]].tolist(),
        hashes=hashes[used_mask],
        repeated_mask=~new_mask[used_mask],
        learned=learned,
        changes=changes,
        superseded_hashes=superseded_hashes,
        previous_labels=dict(zip(hashes[moved_mask].tolist(), moved_labels, strict=True)),
    )


def index_labels(labels: list[Label], known_labels: list[Label]) -> tuple[list[Label], np.ndarray]:
    """Return `known_labels` followed by the new `labels`, sorted, and each label's index."""
    all_labels = [*known_labels, *sorted(set(labels) - set(known_labels))]
    indices = {label: index for index, label in enumerate(all_labels)}
    return all_labels, np.fromiter(map(indices.__getitem__, labels), np.int32, len(labels))


def _find_unique_samples(hashes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of the first copies that have one label, and the rows that have two."""
    _, first_rows, groups = np.unique(hashes, return_index=True, return_inverse=True)
    first_rows = first_rows[groups]
    ambiguous_mask = np.isin(groups, groups[labels != labels[first_rows]])
    rows = np.flatnonzero(ambiguous_mask)
    rows = rows[np.argsort(first_rows[rows], kind="stable")]  # Copies are listed together.
    return (first_rows == np.arange(len(hashes))) & ~ambiguous_mask, rows
