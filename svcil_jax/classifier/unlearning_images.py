"""Whether the available images suffice to retrain a backbone without some classes."""

from itertools import compress

import numpy as np

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.memory.base import Memory
from svcil_jax.errors import InputError, format_list
from svcil_jax.model.state import ModelState

# The mean class size at which labels and logits alone preserve the classes, and its bounds as
# fractions of the learned images.
_SUFFICIENT_CLASS_SIZE, _MIN_FRACTION, _MAX_FRACTION = 100, 0.25, 0.75
_MIN_CLASS_SIZE = 10  # on average, even with distillation of the features
_ASSUMED_CLASS_SIZE = 400  # where the model has no record of it


def check_unlearning_images(
    state: ModelState[ClassifierConfig],
    memory: Memory,
    retained_class_mask: np.ndarray,
    labels: np.ndarray,
    hashes: np.ndarray,
) -> bool:
    """Check the distinct images of the retained classes, in memory and given to `forget`.

    Args:
        state: The model before `forget`.
        memory: Its method's memory.
        retained_class_mask: The classes that remain.
        labels: The class index of each given image.
        hashes: The hash of each given image.

    Returns:
        Whether they are too few to preserve those classes without distillation of the features.

    Raises:
        InputError: If a retained class has none, or retraining on so few would lose the classes.
    """
    stored = memory.from_arrays(state.kept)
    if exemplars := memory.get_exemplars(stored):
        labels = np.concatenate([labels, exemplars.labels])
        hashes = np.concatenate([hashes, exemplars.compute_hashes()])
    pairs = np.unique(np.stack([labels.astype(np.uint64), hashes]), axis=1)
    counts = np.bincount(pairs[0].astype(int), minlength=len(retained_class_mask))
    remedy = (
        f"It trains the backbone, {state.config.backbone.name}, again on the classes that stay. "
        "Give a directory with a subdirectory for each class: --images."
    )
    if missing := [*compress(state.classes, retained_class_mask & (counts == 0))]:
        raise InputError(f"forget needs images of {format_list([*map(repr, missing)])}. {remedy}")
    image_count, class_count = counts[retained_class_mask].sum(), retained_class_mask.sum()
    learned_count = _estimate_learned_count(state, memory, stored, retained_class_mask)
    bounds = np.ceil(learned_count * np.array([_MIN_FRACTION, _MAX_FRACTION])).astype(int)
    sufficient_count = np.clip(_SUFFICIENT_CLASS_SIZE * class_count, *bounds)
    min_count = min(_MIN_CLASS_SIZE * class_count, bounds[0])
    if image_count < min_count:
        raise InputError(
            f"forget needs at least {min_count} images of the classes that stay, got "
            f"{image_count}. Fewer than {sufficient_count} leave traces of the class. {remedy}"
        )
    return bool(image_count < sufficient_count)


def _estimate_learned_count(
    state: ModelState[ClassifierConfig],
    memory: Memory,
    stored: object,
    retained_class_mask: np.ndarray,
) -> int:
    """Return the number of images that the retained classes were learned from."""
    if count := memory.count_learned_examples(stored, retained_class_mask):
        return count
    # The table omits the images that were learned without `deduplicate`.
    if (counts := state.learned.count_samples()[retained_class_mask]).all():
        return int(counts.sum())
    if (exemplars := memory.get_exemplars(stored)) and state.image_shape:
        max_class_count = max(entry["classes"] for entry in state.history)
        quota = memory.compute_quota(max_class_count, state.image_shape, 0)
        if np.bincount(exemplars.labels).max() < quota / 2:  # The cap has discarded no image.
            return int(retained_class_mask[exemplars.labels].sum())
    return _ASSUMED_CLASS_SIZE * len(counts)
