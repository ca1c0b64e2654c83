"""The effect on a classifier's memory of learning known images under new labels."""

import numpy as np

from svcil_jax.classifier.methods.base import Method
from svcil_jax.classifier.task import SampleRemoval
from svcil_jax.errors import InputError, format_list
from svcil_jax.model.ingestion import TrainingData
from svcil_jax.model.labels import Label
from svcil_jax.model.state import ModelState


def find_emptied_classes(
    method: Method, model_state: ModelState, data: TrainingData
) -> list[Label]:
    """Return the classes of `model_state` that lose all their examples to other labels in `data`.

    Raises:
        InputError: If `method` cannot relabel these images.
    """
    memory, classes = method.memory, model_state.classes
    state = memory.from_arrays(model_state.kept) if len(data.superseded_hashes) else None
    if state is None:
        return []
    removal = get_sample_removal(data, classes)
    remaining = memory.list_samples(memory.remove_samples(state, removal))
    # The classes of which the memory would hold nothing.
    indices = np.setdiff1d(memory.list_samples(state).labels, remaining.labels)
    depleted = {classes[index] for index in indices} - set(data.labels)
    # Examples that were learned without `deduplicate` are known only to the memory.
    unmerged = np.unique(remaining.labels[~remaining.merged_mask])
    populated = {classes[index] for index in unmerged} | data.list_populated_classes()
    emptied = sorted((depleted | set(data.previous_labels.values())) - populated)
    if emptied and method.trainer.is_trainable:
        raise InputError(
            f"Every image of {emptied[0]!r} has a new label, but the backbone was trained on "
            "that class. Rename the class or forget it first, if this is intended."
        )
    class_indices = {label: index for index, label in enumerate(classes)}
    inseparable = {
        label
        for sample_hash, label in data.previous_labels.items()
        if not memory.can_remove_sample(state, sample_hash, class_indices[label])
    }
    if blocked := sorted((inseparable | depleted) - set(emptied)):
        raise InputError(
            f"Some images of {format_list([*map(repr, blocked)])} have a new label, but the "
            "memory holds only a summary of that class, from which they cannot be removed "
            "alone. Nothing has changed. Give all the images of the old and new classes with "
            "--replace (replace=True in Python)."
        )
    return emptied


def get_sample_removal(data: TrainingData, classes: list[Label]) -> SampleRemoval:
    """Return the stored samples that `data` replaces, with indices into `classes`."""
    replaced = (index for index, label in enumerate(classes) if label in data.changes.replaced)
    return SampleRemoval(data.superseded_hashes, tuple(replaced))
