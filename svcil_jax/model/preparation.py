"""The checks and confirmations of a `learn`, which a dry run shares."""

from dataclasses import replace

import numpy as np

from svcil_jax.errors import InputError, format_list
from svcil_jax.model.encoders import disable_backbone
from svcil_jax.model.ingestion import (
    Confirmation,
    IngestionOptions,
    TrainingData,
    build_training_data,
)
from svcil_jax.model.labels import Label, find_similar_labels
from svcil_jax.model.learner import Learner
from svcil_jax.model.sources import SourceList
from svcil_jax.training.stage_cache import StageCache

_MIN_CHECKPOINTED_IMAGE_COUNT = 2048  # With fewer, extracting features again is quick.


def prepare_learning(
    learner: Learner, listed: SourceList, options: IngestionOptions, cache: StageCache
) -> tuple[TrainingData, tuple[int, ...]]:
    """Check and encode the inputs of a `learn`.

    Args:
        learner: The model before the `learn`.
        listed: The inputs, with their labels and ids.
        options: The caller's options. In a dry run, the result's examples are not usable.
        cache: Keeps the features of a long operation.

    Returns:
        The examples to learn, and the model's input shape.

    Raises:
        InputError: If the input is invalid, or a risk is not confirmed.
    """
    state, sources = learner.state, listed.sources

    def report_risk(risk: str) -> bool:
        cache.monitor.notice(risk)
        return True

    confirmation = report_risk if options.dry_run else options.confirmation
    confirm_similar_labels(listed.labels, state.labels, confirmation)
    cache.is_long_running = len(sources) > _MIN_CHECKPOINTED_IMAGE_COUNT and not options.dry_run
    encoder = learner.build_encoder(sources, cache)
    learner.check_capacity(len({*state.classes, *listed.labels}), encoder.input_shape)
    deduplicate, has_ids = options.deduplicate, listed.ids is not None
    if deduplicate is None:
        deduplicate = has_ids or learner.has_fixed_features or not isinstance(sources, np.ndarray)
    elif has_ids and not deduplicate:
        raise InputError("deduplicate=False records no samples, so it cannot store ids. Remove it.")
    if options.dry_run:
        encoder = disable_backbone(encoder)
    include_repeated = learner.trains_on_repeated_images
    options = replace(options, deduplicate=deduplicate, include_repeated=include_repeated)
    data = build_training_data(listed, encoder, state, options, cache.monitor)
    if data.changes.has_examples:
        learner.check_training_data(data)
    if data.changes.has_examples and (emptied := learner.find_emptied_classes(data)):
        risk = f"Every image of {format_list([*map(repr, emptied)], 10)} has a new label"
        _require_confirmation(confirmation, f"{risk}, which would leave the class empty.")
        data = replace(data, emptied_classes=(*emptied,))
        data.changes.emptied = emptied if learner.removes_emptied_classes else []
    return data, encoder.input_shape


def confirm_similar_labels(
    labels: list[Label], known_labels: list[Label], confirmation: Confirmation
) -> None:
    """Raise InputError if a new one of `labels` resembles another and that is not confirmed."""
    if groups := find_similar_labels(labels, known_labels):
        names = format_list([" and ".join(map(repr, group)) for group in groups], 10)
        risk = f"These labels differ only in case or whitespace: {names}."
        _require_confirmation(confirmation, f"{risk} Each would be a class of its own.")


def _require_confirmation(confirmation: Confirmation, risk: str) -> None:
    if not (confirmation(risk) if callable(confirmation) else confirmation):
        raise InputError(
            f"{risk} Nothing has changed. Check the input and its class names. If this is "
            "intended, pass --yes (yes=True in Python)."
        )
