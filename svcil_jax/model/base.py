"""The public interface that classifiers and generators share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace as replace_fields
from functools import partial
from pathlib import Path
from typing import Any, Self

from svcil_jax.config.fields import Settings, flatten_tree
from svcil_jax.config.resolution import ConfigResolver
from svcil_jax.errors import InputError
from svcil_jax.model import record
from svcil_jax.model.audit import Auditor, audit_class
from svcil_jax.model.ingestion import Changes, Confirmation, IngestionOptions, TrainingData
from svcil_jax.model.labels import (
    Label,
    LabelInputs,
    parse_label,
    validate_labels,
)
from svcil_jax.model.learner import Learner
from svcil_jax.model.preparation import prepare_learning
from svcil_jax.model.record import PathLike
from svcil_jax.model.samples import SampleIds
from svcil_jax.model.sources import IdSource, ImageInputs
from svcil_jax.model.state import HistoryEntry, ModelState
from svcil_jax.model.transaction import ModelConfig, ModelRepository, ModelTransaction, ModelUpdate
from svcil_jax.runtime.monitor import NULL_MONITOR, Monitor
from svcil_jax.storage.store import Store, count_tree_bytes
from svcil_jax.training.stage_cache import StageCache

# The settings that a new model pins, and a function that copies files into its assets directory.
type Dependencies = tuple[Settings, Callable[[Path], None]]


class Model[Config: ModelConfig, LearnerType: Learner](ABC):
    """A model in a directory. Every call sees the current generation, and stores its change."""

    _resolver: ConfigResolver[Config]
    _learner_class: type[LearnerType]
    _auditor: Auditor[Config, LearnerType]

    def __init__(self, store: Store) -> None:
        self._repository = ModelRepository(store, self._resolver.config_class)
        self._learner = self._learner_class(self._repository.state, store.assets_directory)

    @classmethod
    def create(cls, path: PathLike, settings: Settings | None = None) -> Self:
        """Create a model that has no class.

        Args:
            path: A missing or empty directory.
            settings: Config keys and their values, such as `{"seed": 1}`.

        Returns:
            The model.

        Raises:
            InputError: If a setting is invalid or has no effect, or `path` is in use.
        """
        settings = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in flatten_tree(settings or {}).items()
        }
        config = cls._resolver.resolve(settings)
        cls._resolver.check_keys_have_effect(settings, [config])
        store = record.get_model_store(path)
        record.check_vacant(store)  # before a download
        pinned_settings, install_assets = cls._resolve_dependencies(config)
        settings = {**cls._resolver.get_effective_settings(config), **pinned_settings}
        record.create_model(store, settings, install_assets)
        return cls(store)

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Open the model in the directory `path`.

        Raises:
            InputError: If it holds no model of this kind, or a corrupt one.
        """
        return cls(record.get_model_store(path))

    @property
    def config(self) -> Config:
        """The model's settings."""
        return self._repository.state.config

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order in which they were learned."""
        return list(self._repository.refresh().classes)

    @property
    def history(self) -> list[HistoryEntry]:
        """For each operation: its name, date and seconds, the class count after it, and metrics."""
        return [dict(entry) for entry in self._repository.refresh().history]

    @property
    def memory_bytes(self) -> int:
        """The size of all stored arrays except the network's weights."""
        return self._repository.refresh().memory_bytes

    @property
    def weight_bytes(self) -> int:
        """The size of the stored weights. A frozen backbone's are not stored as such."""
        return count_tree_bytes(self._repository.refresh().weights)

    @property
    def checksum(self) -> str:
        """A hash of the model's arrays."""
        return self._repository.refresh().record["sha256"]

    def learn(
        self,
        images: ImageInputs,
        labels: LabelInputs = None,
        *,
        ids: SampleIds | None = None,
        id_from: IdSource = None,
        replace: bool = False,
        skip_unreadable: bool = False,
        deduplicate: bool | None = None,
        yes: Confirmation = False,
        dry_run: bool = False,
        monitor: Monitor = NULL_MONITOR,
        cache_directory: Path | None = None,
    ) -> Changes:
        """Add new classes, and examples to known ones, and store the model.

        If this is interrupted the model is unchanged, and the same call resumes from a checkpoint.

        Args:
            images: Images, or embeddings if `backbone.name` is none. Without `labels`: a directory
                of classes, a manifest, a Hugging Face data set or an .npz file.
            labels: One label for each image: all strings or all integers.
            ids: One unique id for each image.
            id_from: "content" or "path", to use instead of `ids` and of a file's ids. By default, a
                sample without an id is identified by its content hash.
            replace: Whether the images replace the earlier examples of their classes.
            skip_unreadable: Whether to continue without the images that cannot be decoded.
            deduplicate: Whether to skip repeated images and record the hashes of new ones. The
                default is true, except for an array that is given to a network that trains.
            yes: Confirms relabelling every image of a class, or adding a label that differs from
                another only in case or whitespace.
            dry_run: Whether to return the changes without learning or writing anything. What would
                need confirmation is reported to `monitor`.
            monitor: Receives notices and progress.
            cache_directory: Keeps intermediate results for other models with the same inputs.

        Returns:
            What changed.

        Raises:
            InputError: If the input is invalid or needs confirmation. Nothing has changed then.
            DivergedError: If training produces a value that is not finite.
        """

        def compare_images(
            learner: LearnerType, cache: StageCache
        ) -> tuple[TrainingData, tuple[int, ...]]:
            known_labels = learner.state.labels
            listed = learner.reader.list_labelled_sources(images, labels, known_labels, monitor)
            listed = listed.assign_ids(ids, id_from)
            return prepare_learning(learner, listed, options, cache)

        options = IngestionOptions(
            replace=replace,
            skip_unreadable=skip_unreadable,
            deduplicate=deduplicate,
            confirmation=yes,
            dry_run=dry_run,
        )
        if dry_run:
            cache = self._repository.create_stage_cache(monitor, None)
            return compare_images(self._get_current_learner(), cache)[0].changes
        with self._begin_transaction(monitor, cache_directory) as (transaction, learner):
            data, image_shape = compare_images(learner, transaction.cache)
            if data.changes.has_examples:
                update = learner.learn(data, transaction.cache)
                next_state = replace_fields(update.state, image_shape=image_shape)
                transaction.commit("learn", ModelUpdate(next_state, update.metrics), data.learned)
            elif data.changes:
                transaction.commit("learn", learner.update_ids(data.learned), data.learned)
        return data.changes

    def audit(
        self,
        label: Label,
        images: ImageInputs,
        labels: LabelInputs = None,
        *,
        monitor: Monitor = NULL_MONITOR,
    ) -> dict[str, Any]:
        """Measure what the model retains of a class. The model does not change.

        Args:
            label: A class that is known, forgotten or was never learned.
            images: Images of that class and of others, as for `learn`.
            labels: As for `learn`.
            monitor: Receives notices and progress.

        Returns:
            The object that `svcil audit --json` prints.

        Raises:
            InputError: If the model has no class, or there are too few readable images.
        """
        learner = self._get_fitted_learner()
        known_labels = learner.state.labels
        listed = learner.reader.list_labelled_sources(images, labels, known_labels, monitor)
        (label,) = validate_labels([parse_label(known_labels, str(label))], 1, known_labels)
        return audit_class(learner, self._auditor, label, listed.sources, listed.labels, monitor)

    def rename(self, old: Label, new: Label) -> None:
        """Change the label of a class from `old` to `new`.

        Raises:
            InputError: If `old` is unknown, or `new` is empty or in use.
        """
        record.rename_class(self._repository.store.path, old, new)

    @classmethod
    @abstractmethod
    def _resolve_dependencies(cls, config: Config) -> Dependencies:
        """Validate the config of a new model, and locate the files that it needs."""

    @contextmanager
    def _begin_transaction(
        self, monitor: Monitor, cache_directory: Path | None = None
    ) -> Iterator[tuple[ModelTransaction[Config], LearnerType]]:
        with self._repository.begin_transaction(monitor, cache_directory) as transaction:
            learner = self._get_learner(transaction.state)
            finalize = partial(learner.finalize_state, monitor=monitor)
            yield replace_fields(transaction, finalize=finalize), learner
        self._get_learner(self._repository.state)  # It releases the previous generation's arrays.

    def _get_learner(self, state: ModelState[Config]) -> LearnerType:
        """Return the learner of `state`, which caches what it derives from that state."""
        if (learner := self._learner).state is not state:
            learner = self._learner = replace_fields(learner, state=state)
        return learner

    def _get_current_learner(self) -> LearnerType:
        return self._get_learner(self._repository.refresh())

    def _get_fitted_learner(self) -> LearnerType:
        if not (state := self._repository.refresh()).classes:
            path = self._repository.store.path
            raise InputError(f"The model in {path} knows no class. Learn some first.")
        return self._get_learner(state)
